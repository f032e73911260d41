//! What the pool remembers of a request, from joining a queue to giving up its slot.

use super::{
    Attempt, Batchable, CallId, GateKey, GateSet, QueueKey, Settings, SlotUse,
    lanes::{LaneKey, Place},
    wait_policy::WaitTerms,
};
use crate::{
    AttemptTimeout, Deadline, Error, FairnessKey, Lease, Pinned, Priority, WaitLimit, Weight,
    clock::after, extensions::CallerDriven, send_watch::SendWatch,
};
use http::Extensions;
use smol_str::SmolStr;
use std::{sync::Arc, task::Waker, time::Duration};
use tokio::time::Instant;

/// What an interactive call has for its reply, beyond its wait limit, unless it asks for more.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// An entry's place in the pool. It is reused once the entry has gone.
pub(super) type EntryKey = usize;

/// Names one entry for good.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EntryId {
    pub(super) key: EntryKey,
    pub(super) arrival: CallId,
}

/// What the retry layer tells admission about a request that has been tried before.
#[derive(Clone, Debug)]
pub(crate) struct Replay {
    pub(crate) call: CallId,
    /// When its first attempt joined the queue.
    pub(crate) since: Instant,
    pub(crate) waited: Duration,
    /// It was refused, so it goes ahead of the requests that came after it.
    pub(crate) keeps_place: bool,
    pub(crate) avoid: Option<SmolStr>,
}

/// How long a request may wait and run.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) wait_limit: WaitLimit,
    pub(crate) deadline: Option<Instant>,
    pub(crate) attempt_timeout: Duration,
    /// The longest that the response body may stand still.
    pub(crate) idle_timeout: Duration,
    pub(crate) is_caller_driven: bool,
}

/// What a request asks of admission, with the defaults of its queue filled in.
pub(crate) struct RequestOptions {
    pub(crate) priority: Priority,
    pub(crate) limits: Limits,
    pub(super) fairness: Option<FairnessKey>,
    pub(super) pinned: Option<SmolStr>,
    pub(super) lease: Option<Lease>,
    pub(super) replay: Option<Box<Replay>>,
    pub(super) batchable: Option<Arc<dyn Batchable>>,
    pub(super) send_watch: Option<SendWatch>,
    /// The gates that applied to it further up the stack, whatever layers have changed since.
    pub(super) required: Vec<GateKey>,
    /// The requests that it carries: more than one for a batch.
    pub(super) parts: u16,
    pub(super) weight: u16,
}

impl RequestOptions {
    pub(crate) fn of(extensions: &Extensions, settings: &Settings) -> Box<Self> {
        let priority = extensions.get().copied().unwrap_or_default();
        let wait_limit = (extensions.get().copied().or(settings.wait_limit))
            .unwrap_or_else(|| WaitLimit::default_for(priority));
        let replay = extensions.get::<Replay>().cloned().map(Box::new);
        let own_timeout = extensions.get().map(|&AttemptTimeout(timeout)| timeout);
        let attempt_timeout = own_timeout.unwrap_or(settings.attempt_timeout);
        let mut deadline = extensions.get().map(Deadline::instant);
        let mut idle_timeout = attempt_timeout;
        if priority == Priority::Interactive && deadline.is_none() {
            let since = replay.as_ref().map_or_else(Instant::now, |replay| replay.since);
            let for_reply = own_timeout.unwrap_or(INTERACTIVE_TIMEOUT);
            deadline = Some(after(since, wait_limit.duration().saturating_add(for_reply)));
            idle_timeout = idle_timeout.min(for_reply);
        }
        let is_caller_driven = extensions.get::<CallerDriven>().is_some();
        Box::new(Self {
            priority,
            limits: Limits {
                wait_limit,
                deadline,
                attempt_timeout,
                idle_timeout,
                is_caller_driven,
            },
            fairness: extensions.get().copied(),
            pinned: extensions.get::<Pinned>().map(|pinned| pinned.0.clone()),
            lease: extensions.get().cloned(),
            replay,
            batchable: extensions.get().cloned(),
            send_watch: extensions.get().cloned(),
            required: Vec::new(),
            parts: 1,
            weight: extensions.get().map_or(1, |&Weight(weight)| weight.max(1)),
        })
    }
}

pub(super) struct Entry {
    /// Unique in the pool, unlike the entry's key.
    pub(super) arrival: CallId,
    pub(super) queue: QueueKey,
    pub(super) entered: Instant,
    /// Boxed, so that threads pass little memory between them when they reuse an entry's place.
    pub(super) options: Box<RequestOptions>,
    /// The gates of its queue that do not apply to it.
    pub(super) skipped: GateSet,
    /// Its place in the queue, once it has had one.
    pub(super) place: Option<Place>,
    /// When it last came back from [`Stage::Parked`].
    pub(super) resumed: Option<Instant>,
    pub(super) stage: Stage,
    pub(super) waker: Option<Waker>,
    /// Its caller has polled it since the pool last looked.
    pub(super) was_polled: bool,
    /// It is parked because its caller did not come for a slot.
    pub(super) has_lapsed: bool,
    /// Its caller has gone, so it must not be sent if it has not been.
    pub(super) is_cancelled: bool,
    /// No guard is left to remove it, so it goes with its slot.
    pub(super) is_orphan: bool,
    /// When the pool next looks at its slot.
    pub(super) slot_timer: Option<Instant>,
}

pub(super) enum Stage {
    /// Out of the queue until its caller next polls it. It keeps its place.
    Parked,
    Waiting(LaneKey, Place),
    /// In a batch, which answers its caller or parks it again.
    InBatch,
    Refused(Error),
    Admitted(Slot, Phase),
    /// It was sent, and has lost its slot because its caller stopped polling.
    Released(Attempt),
}

pub(super) struct Slot {
    pub(super) attempt: Attempt,
    pub(super) gates: GateSet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its caller has yet to take the slot.
    Offered,
    /// Its caller has come for the slot, and waits for a gate to confirm it.
    Confirming,
    Sent,
    Finished(SlotUse),
}

impl Entry {
    pub(super) fn call(&self) -> CallId {
        self.options.replay.as_ref().map_or(self.arrival, |replay| replay.call)
    }

    /// Puts it ahead of new requests, unless it has a place already.
    pub(super) fn keep_place(&mut self) {
        self.place = self.place.or(Some(Place::front(self.call())));
    }

    pub(super) fn phase(&self) -> Option<Phase> {
        if let Stage::Admitted(_, phase) = self.stage { Some(phase) } else { None }
    }

    pub(super) fn wait_terms(&self) -> WaitTerms {
        let RequestOptions { replay, limits: Limits { wait_limit, deadline, .. }, .. } =
            &*self.options;
        let (expires, stall_timeout) = match *wait_limit {
            WaitLimit::Total(limit) => {
                let waited = replay.as_ref().map_or(Duration::ZERO, |replay| replay.waited);
                (Some(after(self.entered, limit.saturating_sub(waited))), None)
            }
            WaitLimit::WithoutProgress(limit) => (None, Some(limit)),
        };
        let first_entered = replay.as_ref().map_or(self.entered, |replay| replay.since);
        WaitTerms {
            since: self.resumed.unwrap_or(first_entered),
            expires: expires.into_iter().chain(*deadline).min(),
            stall_timeout,
            is_first_attempt: replay.is_none(),
        }
    }
}
