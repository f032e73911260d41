//! A worker's side of one scope: what it holds, what it has yet to say, and what it last heard.

use crate::{
    Backoff, Priority,
    admission::{Closed, Severity},
    budget::{Amounts, ByPriority},
    clock::after,
    shared::record::{End, HEARTBEAT, Obstacle, Record, Slot, View},
};
use std::{collections::BTreeMap, sync::Arc, task::Waker, time::Duration};
use tokio::{sync::oneshot, time::Instant};

/// A worker keeps up its heartbeat for this long after its last call, so that what others remember
/// of it can be put right if the store is lost.
const LINGER: Duration = Duration::from_secs(10);

/// Short, since a store that comes back empty waits only so long for every worker.
const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(750));

pub(super) struct Link {
    /// By the serial of the attempt.
    pub(super) calls: BTreeMap<u64, Call>,
    pub(super) ended: Vec<End>,
    /// The latest pause of the worker's own, and whether the store has heard of it.
    pub(super) pause: Option<(Instant, bool)>,
    /// The priorities for which the gate has been found closed since the last exchange, and those that
    /// the store has heard of.
    pub(super) wants: ByPriority<bool>,
    pub(super) told_wants: ByPriority<bool>,
    pub(super) heard: Option<Heard>,
    pub(super) failure: Option<Failure>,
    /// The number of the exchange that is under way, and when to stop waiting for it.
    pub(super) exchange: Option<(u64, Instant)>,
    pub(super) is_outdated: bool,
    pub(super) last_active: Instant,
    /// To be told when the store has heard of every call that has ended.
    pub(super) listeners: Vec<oneshot::Sender<()>>,
}

pub(super) enum Call {
    /// Its future has yet to ask.
    Offered,
    Asking {
        slot: Slot,
        waker: Waker,
    },
    Refused,
    Granted(Grant),
}

pub(super) struct Grant {
    pub(super) slot: Slot,
    pub(super) asked: Instant,
    pub(super) spent_before: Amounts,
    pub(super) in_use_before: usize,
}

pub(super) struct Heard {
    pub(super) record: Arc<Record>,
    pub(super) view: View,
    pub(super) limit: usize,
    pub(super) asked: Instant,
    pub(super) at: Instant,
}

pub(super) struct Failure {
    pub(super) cause: Arc<str>,
    repeats: u32,
    retry_at: Instant,
}

impl Link {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            calls: BTreeMap::new(),
            ended: Vec::new(),
            pause: None,
            wants: [false; _],
            told_wants: [false; _],
            heard: None,
            failure: None,
            exchange: None,
            is_outdated: false,
            last_active: now,
            listeners: Vec::new(),
        }
    }

    /// Whether the store is likely to grant one more slot.
    pub(super) fn poll(&mut self, priority: Priority, now: Instant) -> Result<(), Closed> {
        self.last_active = now;
        let pending =
            self.calls.values().filter(|call| matches!(call, Call::Offered | Call::Asking { .. }));
        let asking = Closed::new(Severity::Pending, "the shared budget's store is being asked");
        let closed = match (&self.failure, &self.heard) {
            (Some(_), _) => Closed::new(Severity::Broken, "the shared budget cannot be used"),
            (None, None) => asking,
            (None, Some(heard)) => match heard.view.room[priority as usize] {
                (room, _) if room > pending.count() => {
                    let is_exploring = heard.view.is_exploring[priority as usize];
                    return if is_exploring { Err(Closed::last_resort()) } else { Ok(()) };
                }
                _ if let Some(end) = heard.pause_end().filter(|&end| now < end) => {
                    let reason = "every usable identity is paused by throttling";
                    Closed::new(Severity::Paused, reason).until(end)
                }
                // Not even a request that fails fast is to fail on old news.
                _ if !self.told_wants[priority as usize] && (now > heard.at || self.has_news()) => {
                    asking
                }
                (_, Obstacle::Recovering) => asking,
                (_, Obstacle::Held) => {
                    Closed::new(Severity::Held, "an operator holds the shared budget")
                }
                (_, Obstacle::Budget) => {
                    let reason = "every usable identity has spent its budget";
                    let closed = Closed::new(Severity::OverBudget, reason);
                    let wait = heard.view.refills_in.map(Duration::from_millis);
                    let refill = wait.map(|wait| after(heard.at, wait)).filter(|&at| now < at);
                    refill.map_or(closed, |at| closed.until(at))
                }
                (_, Obstacle::Full | Obstacle::Paused) => {
                    Closed::new(Severity::Full, "every usable identity is at its limit")
                }
            },
        };
        self.wants[priority as usize] = true;
        Err(closed)
    }

    pub(super) fn note_pause(&mut self, end: Option<Instant>, now: Instant) {
        let is_news = |&end: &Instant| now < end && self.pause.is_none_or(|(known, _)| known < end);
        self.pause = end.filter(is_news).map(|end| (end, false)).or(self.pause);
    }

    /// Whether the store has yet to hear of a call's end, or of a pause.
    pub(super) fn has_news(&self) -> bool {
        !self.ended.is_empty() || self.pause.is_some_and(|(_, is_told)| !is_told)
    }

    /// When the next exchange is due, if one is.
    pub(super) fn due(&self, now: Instant) -> Option<Instant> {
        if let Some(failure) = &self.failure {
            return (self.has_news() || self.is_active(now)).then_some(failure.retry_at);
        }
        let is_asking = self.calls.values().any(|call| matches!(call, Call::Asking { .. }));
        let has_new_wants =
            self.wants.iter().zip(self.told_wants).any(|(&wants, told)| wants && !told);
        let is_urgent = is_asking || has_new_wants || self.has_news() || self.is_outdated;
        let Some(heard) = self.heard.as_ref().filter(|_| !is_urgent) else {
            return is_urgent.then_some(now);
        };
        let looks =
            Priority::ALL.into_iter().filter(|&priority| self.told_wants[priority as usize]);

        let waits = looks
            .map(|priority| heard.view.next_look[priority as usize])
            .chain(self.is_active(now).then_some(HEARTBEAT));
        waits.min().map(|wait| heard.at + Duration::from_millis(wait))
    }

    pub(super) fn is_active(&self, now: Instant) -> bool {
        // Requests that wait out a pause of the worker's own never reach the gate.
        let last_active = self.pause.map_or(self.last_active, |(end, _)| end.max(self.last_active));
        !self.calls.is_empty() || now < last_active + LINGER
    }

    /// Whether the store knows of no slot of this worker's, or cannot be told.
    pub(super) fn is_flushed(&self) -> bool {
        let owes = self.has_news() || self.is_outdated || self.exchange.is_some();
        !(owes || self.grants().next().is_some()) || self.failure.is_some()
    }

    /// Keeps no stale news for a worker that has stopped listening.
    pub(super) fn go_idle(&mut self) {
        (self.wants, self.told_wants, self.is_outdated) = ([false; _], [false; _], false);
        let Some(heard) = &mut self.heard else { return self.failure = None };
        if self.failure.take().is_some() {
            heard.view.room = [(0, Obstacle::Full); _];
        }
        if !heard.record.workers.is_empty() {
            Arc::make_mut(&mut heard.record).workers.clear();
        }
    }

    /// Returns whether the store was working until now.
    pub(super) fn fail(
        &mut self,
        cause: Arc<str>,
        now: Instant,
        wakers: &mut impl Extend<Waker>,
    ) -> bool {
        let repeats = self.failure.as_ref().map_or(0, |failure| failure.repeats.saturating_add(1));
        self.failure = Some(Failure { cause, repeats, retry_at: now + RECONNECT.delay(repeats) });
        for call in self.calls.values_mut().filter(|call| matches!(call, Call::Asking { .. })) {
            wakers.extend(call.answer(Call::Refused));
        }
        self.listeners.clear();
        repeats == 0
    }

    pub(super) fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.calls
            .values()
            .filter_map(|call| if let Call::Granted(grant) = call { Some(grant) } else { None })
    }

    /// Whether work of this priority could go as this identity, once a slot is free.
    pub(super) fn is_usable(&self, priority: Priority, now: Instant) -> bool {
        let is_open =
            |heard: &Heard| matches!(heard.view.room[priority as usize], (_, Obstacle::Full));
        self.is_active(now) && self.failure.is_none() && self.heard.as_ref().is_none_or(is_open)
    }
}

impl Call {
    /// Returns the waker of the future that asked.
    pub(super) fn answer(&mut self, answer: Self) -> Option<Waker> {
        match std::mem::replace(self, answer) {
            Self::Asking { waker, .. } => Some(waker),
            _ => None,
        }
    }
}

impl Heard {
    pub(super) fn is_closed(&self, now: Instant) -> bool {
        self.record.orders.is_held || self.pause_end().is_some_and(|end| now < end)
    }

    pub(super) fn pause_end(&self) -> Option<Instant> {
        let left =
            self.record.paused_until.checked_sub(self.record.now).filter(|&left| left > 0)?;
        Some(after(self.at, Duration::from_millis(left)))
    }
}
