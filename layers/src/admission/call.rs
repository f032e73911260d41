//! What the pool remembers of a request, from entering a queue to giving up its slot.

use super::{
    Attempt,
    gates::GateSet,
    line::{LaneKey, Place},
    queue::{QueueKey, Settings},
};
use crate::{Error, FairnessKey, Lease, Pinned, Priority, WaitLimit, batch::Seat, clock::after};
use http::Extensions;
use smol_str::SmolStr;
use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    task::Waker,
    time::Duration,
};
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
    pub(crate) avoid: Option<SmolStr>,
    /// How likely the request is to be what makes calls fail: one for each batch lost with it.
    pub(crate) suspicion: u8,
}

impl Replay {
    /// The suspicion at which a request is no longer batched.
    pub(crate) const GUILTY: u8 = 2;
}

/// What a request asks of admission. Boxed, since threads pass each [`Call`] between them.
#[derive(Default)]
pub(super) struct Terms(Option<Box<Stated>>);

/// The terms themselves. Most requests state none.
pub(super) struct Stated {
    pub(super) priority: Priority,
    pub(super) wait_limit: Option<WaitLimit>,
    pub(super) fairness: Option<FairnessKey>,
    pub(super) pinned: Option<SmolStr>,
    pub(super) lease: Option<Lease>,
    pub(super) replay: Option<Replay>,
    pub(super) seat: Option<Arc<Seat>>,
    /// The requests that it carries: more than one for a batch.
    pub(super) parts: u16,
}

impl Stated {
    const NONE: Self = Self {
        priority: Priority::Normal,
        wait_limit: None,
        fairness: None,
        pinned: None,
        lease: None,
        replay: None,
        seat: None,
        parts: 1,
    };
}

impl Terms {
    #[inline]
    pub(super) fn of(extensions: &Extensions) -> Self {
        if extensions.is_empty() {
            return Self::default();
        }
        Self(Some(Box::new(Stated {
            priority: extensions.get().copied().unwrap_or_default(),
            wait_limit: extensions.get().copied(),
            fairness: extensions.get().copied(),
            pinned: extensions.get::<Pinned>().map(|pinned| pinned.0.clone()),
            lease: extensions.get().cloned(),
            replay: extensions.get().cloned(),
            seat: extensions.get().cloned(),
            parts: 1,
        })))
    }

    pub(super) fn into_seat(self) -> Option<Arc<Seat>> {
        self.0?.seat
    }
}

impl Deref for Terms {
    type Target = Stated;

    #[inline]
    fn deref(&self) -> &Stated {
        static NONE: Stated = Stated::NONE;
        self.0.as_deref().unwrap_or(&NONE)
    }
}

impl DerefMut for Terms {
    fn deref_mut(&mut self) -> &mut Stated {
        self.0.get_or_insert_with(|| Box::new(Stated::NONE))
    }
}

pub(super) struct Call {
    /// Unique, unlike the call's key, which is reused.
    pub(super) entry: CallId,
    pub(super) queue: QueueKey,
    pub(super) entered: Instant,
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

    pub(super) fn wait_limit(&self, settings: &Settings) -> WaitLimit {
        (self.terms.wait_limit.or(settings.wait_limit))
            .unwrap_or_else(|| WaitLimit::default_for(self.terms.priority))
    }

    pub(super) fn deadline(&self, settings: &Settings) -> Option<Instant> {
        let WaitLimit::Total(limit) = self.wait_limit(settings) else { return None };
        let waited = self.terms.replay.as_ref().map_or(Duration::ZERO, |replay| replay.waited);
        Some(after(self.entered, limit.saturating_sub(waited)))
    }
}
