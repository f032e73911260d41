//! What the pool remembers of a request, from entering a queue to giving up its slot.

use super::{
    Attempt,
    gate::GateSet,
    line::{LaneKey, Place},
    queue::QueueKey,
};
use crate::{Error, FairnessKey, Lease, Pinned, Priority, WaitLimit, batch::Seat, clock::after};
use http::Extensions;
use std::{sync::Arc, task::Waker, time::Duration};
use tokio::time::Instant;

/// Orders calls by arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub(super) u64);

pub(super) type CallKey = usize;

/// What the retry layer tells the admitter about a request that has been tried before.
#[derive(Clone, Debug)]
pub(crate) struct Replay {
    pub(crate) call: CallId,
    pub(crate) since: Instant,
    pub(crate) waited: Duration,
    /// A request that was refused goes ahead of those that came after it.
    pub(crate) keeps_place: bool,
    pub(crate) avoid: Option<Arc<str>>,
    /// How likely the request is to be what makes calls fail: one for each batch lost with it.
    pub(crate) suspicion: u8,
}

impl Replay {
    /// The suspicion at which a request is no longer batched.
    pub(crate) const GUILTY: u8 = 2;
}

/// What a request asks of admission.
#[derive(Default)]
pub(super) struct Terms {
    pub(super) priority: Priority,
    pub(super) wait_limit: Option<WaitLimit>,
    pub(super) fairness: Option<FairnessKey>,
    pub(super) pinned: Option<Arc<str>>,
    pub(super) lease: Option<Lease>,
    pub(super) replay: Option<Box<Replay>>,
    pub(super) seat: Option<Arc<Seat>>,
}

impl Terms {
    #[inline]
    pub(super) fn of(extensions: &Extensions) -> Self {
        if extensions.is_empty() {
            return Self::default();
        }
        Self {
            priority: extensions.get().copied().unwrap_or_default(),
            wait_limit: extensions.get().copied(),
            fairness: extensions.get().copied(),
            pinned: extensions.get::<Pinned>().map(|pinned| pinned.0.clone()),
            lease: extensions.get().cloned(),
            replay: extensions.get().cloned().map(Box::new),
            seat: extensions.get().cloned(),
        }
    }
}

pub(super) struct Call {
    /// Unique, unlike the call's key, which is reused.
    pub(super) entry: CallId,
    pub(super) queue: QueueKey,
    pub(super) entered: Instant,
    pub(super) wait_limit: WaitLimit,
    pub(super) terms: Terms,
    /// Its place in line, once it has had one.
    pub(super) place: Option<Place>,
    pub(super) stage: Stage,
    /// To be woken when the attempt times out.
    pub(super) owner: Option<Waker>,
}

pub(super) enum Stage {
    /// Neither in line nor holding a slot.
    Idle,
    Waiting {
        lane: LaneKey,
        place: Place,
        waker: Option<Waker>,
    },
    /// In a batch, which answers its caller or puts it back.
    Carried {
        waker: Option<Waker>,
    },
    Refused(Error),
    Admitted(Slot, Phase),
}

pub(super) struct Slot {
    pub(super) attempt: Attempt,
    pub(super) gates: GateSet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The request's future has yet to learn of it.
    Offered,
    Sent,
    /// Classified, and kept for the response body.
    Draining,
    /// Given up on, and kept because the server may still be working.
    Abandoned,
}

impl Call {
    /// The same for all attempts of the call.
    pub(super) fn id(&self) -> CallId {
        self.terms.replay.as_ref().map_or(self.entry, |replay| replay.call)
    }

    /// When the first attempt entered the queue.
    pub(super) fn since(&self) -> Instant {
        self.terms.replay.as_ref().map_or(self.entered, |replay| replay.since)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let WaitLimit::Total(limit) = self.wait_limit else { return None };
        let waited = self.terms.replay.as_ref().map_or(Duration::ZERO, |replay| replay.waited);
        Some(after(self.entered, limit.saturating_sub(waited)))
    }
}
