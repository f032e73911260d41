//! Decides when a waiting request stops waiting.

use super::{
    Closed, QueueKey, Severity, State, WhenUnavailable,
    entry::{Entry, EntryKey, Stage},
    lanes::{LaneKey, Route},
};
use crate::{
    Error, ErrorKind, Priority,
    clock::{after, bring_forward},
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// How long identities that have never worked may keep failing: a wrong URL must not hang.
pub(crate) const UNPROVEN_TIMEOUT: Duration = Duration::from_secs(30);

/// A wait this long is logged.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// Timed reviews are at least this far apart.
pub(super) const REVIEW_SPACING: Duration = Duration::from_millis(100);

/// How long one request is willing to wait.
#[derive(Clone, Copy)]
pub(super) struct WaitTerms {
    pub(super) since: Instant,
    pub(super) expires: Option<Instant>,
    /// How long it waits while the pool makes no progress.
    pub(super) stall_timeout: Option<Duration>,
    pub(super) is_first_attempt: bool,
}

impl WaitTerms {
    /// Terms that stop waiting whenever either of these would.
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            since: self.since.min(other.since),
            expires: self.expires.into_iter().chain(other.expires).min(),
            stall_timeout: self.stall_timeout.into_iter().chain(other.stall_timeout).min(),
            is_first_attempt: self.is_first_attempt || other.is_first_attempt,
        }
    }
}

/// The prospects of a lane: those of the most hopeful identity that may serve it.
#[derive(Clone, Copy)]
struct Outlook {
    /// `None` if no identity may serve the lane.
    closed: Option<Closed>,
    /// The latest answer. Until a hold ends or a long call is due, none is expected.
    last_progress: Option<Instant>,
    /// The settings have been seen to work, so failures are an outage.
    has_worked: bool,
}

enum Decision {
    Wait { until: Option<Instant> },
    FailOpen,
    Fail(Failure),
}

#[derive(Clone, Copy)]
enum Failure {
    QueueFull,
    Unavailable,
    OutOfTime,
    Stalled,
}

impl State {
    /// Fails the waiting requests that should wait no longer. A lane is walked only if its strictest
    /// terms would fail, so the time that this takes does not grow with the queue.
    pub(super) fn review(&mut self) {
        self.next_review = None;
        for queue in self.turns.clone() {
            let lanes = self.queues[queue].lanes.iter();
            let lanes: Vec<_> = lanes.map(|lane| (lane.key.clone(), lane.strictest)).collect();
            for (lane, strictest) in lanes {
                let outlook = self.outlook(queue, &lane, |_| false);
                match self.decide(queue, &lane, strictest, outlook) {
                    Decision::Wait { until } => self.keep_waiting(queue, &lane, until, outlook),
                    _ => self.review_each(queue, &lane, outlook),
                }
            }
        }
    }

    fn review_each(&mut self, queue: QueueKey, lane: &LaneKey, outlook: Outlook) {
        let entries = self.queues[queue].lanes.get(lane).into_iter().flat_map(|l| l.entries());
        for key in entries.collect::<Vec<_>>() {
            self.review_entry(key, lane, outlook);
        }
        if let Some(lane) = self.queues[queue].lanes.get_mut(lane) {
            let terms = lane.entries().map(|key| self.entries[key].wait_terms());
            lane.strictest = terms.reduce(WaitTerms::and).unwrap_or(lane.strictest);
        }
    }

    /// Reviews a request that has just joined a lane. Only a new one can find the queue full.
    pub(super) fn review_newcomer(&mut self, key: EntryKey, is_new: bool) {
        let Some((queue, lane)) = self.lane_of(key) else { return };
        // One identity that is merely full is reason enough for a new request to wait.
        let waits = is_new && self.queues[queue].settings.when_unavailable == WhenUnavailable::Wait;
        let outlook = self.outlook(queue, &lane, |closed| {
            waits && closed.severity <= Severity::Full && closed.not_before.is_none()
        });
        let queue = &self.queues[queue];
        // An import that fills the queue does not shut interactive requests out.
        let waiting = match lane.priority {
            Priority::Interactive => queue.lanes.count(Priority::Interactive),
            _ => queue.lanes.len(),
        };
        if is_new && waiting > queue.settings.max_waiting {
            self.fail(key, &lane, Failure::QueueFull, outlook);
        } else {
            self.review_entry(key, &lane, outlook);
        }
    }

    /// Fails a waiting request whose time is up.
    pub(super) fn expire(&mut self, key: EntryKey) {
        let Some((queue, lane)) = self.lane_of(key) else { return };
        let outlook = self.outlook(queue, &lane, |_| false);
        self.fail(key, &lane, Failure::OutOfTime, outlook);
    }

    pub(super) fn refuse(&mut self, key: EntryKey, error: Error, retry_at: Option<Instant>) {
        self.leave_lane(key);
        self.wake(key);
        let error = error.with_pool(Arc::new(self.snapshot()), retry_at);
        self.entries[key].stage = Stage::Refused(error);
    }

    fn lane_of(&self, key: EntryKey) -> Option<(QueueKey, LaneKey)> {
        let Entry { queue, stage: Stage::Waiting(lane, _), .. } = &self.entries[key] else {
            return None;
        };
        Some((*queue, lane.clone()))
    }

    fn review_entry(&mut self, key: EntryKey, lane: &LaneKey, outlook: Outlook) {
        let (queue, terms) = (self.entries[key].queue, self.entries[key].wait_terms());
        match self.decide(queue, lane, terms, outlook) {
            Decision::Fail(failure) => self.fail(key, lane, failure, outlook),
            Decision::FailOpen => self.fail_open(key, lane),
            Decision::Wait { until } => self.keep_waiting(queue, lane, until, outlook),
        }
    }

    fn decide(
        &self,
        queue: QueueKey,
        lane: &LaneKey,
        terms: WaitTerms,
        outlook: Outlook,
    ) -> Decision {
        let now = self.cx.now;
        let Some(closed) = outlook.closed.filter(|_| !self.cx.is_shut_down) else {
            return Decision::Fail(Failure::Unavailable);
        };
        match self.queues[queue].settings.when_unavailable {
            _ if closed.severity == Severity::Pending => {}
            WhenUnavailable::FailFast => return Decision::Fail(Failure::Unavailable),
            // A replay that failed open would be a hot loop.
            WhenUnavailable::FailOpen if terms.is_first_attempt && closed.may_fail_open => {
                return Decision::FailOpen;
            }
            _ => {}
        }
        if closed.not_before.zip(terms.expires).is_some_and(|(opens, expires)| opens > expires) {
            return Decision::Fail(Failure::OutOfTime);
        }

        let since = outlook.last_progress.map_or(terms.since, |at| at.max(terms.since));
        let gives_up = match closed.severity {
            severity if severity < Severity::Broken => None,
            Severity::Refused => Some(now),
            // The caller of such a replay has a response to fall back on.
            _ if matches!(lane.route, Route::Except(_)) => Some(now),
            _ if outlook.has_worked => (lane.priority == Priority::Interactive).then_some(now),
            Severity::Quarantined => Some(now),
            _ => Some(since + UNPROVEN_TIMEOUT),
        };
        let stalls = terms.stall_timeout.map(|timeout| after(since, timeout));
        if gives_up.is_some_and(|at| at < now + REVIEW_SPACING) {
            Decision::Fail(Failure::Unavailable)
        } else if stalls.is_some_and(|at| at <= now) {
            Decision::Fail(Failure::Stalled)
        } else {
            // A gate that has not made up its mind by then may say something worse.
            let settles = closed.recheck.filter(|_| closed.severity == Severity::Pending);
            Decision::Wait { until: [gives_up, stalls, settles].into_iter().flatten().min() }
        }
    }

    /// Sets the time of the lane's next review, and logs a long wait once.
    fn keep_waiting(
        &mut self,
        queue: QueueKey,
        lane: &LaneKey,
        until: Option<Instant>,
        outlook: Outlook,
    ) {
        let (now, queue) = (self.cx.now, &mut self.queues[queue]);
        let Some(closed) = outlook.closed else { return };
        self.cx.effects.needs_timer |= closed.severity > Severity::Full;
        let is_planned = closed.severity == Severity::Held && closed.not_before.is_some();
        let first = queue.lanes.get(lane).and_then(|lane| lane.entries().next());
        let mut log_at = (first.filter(|_| !queue.has_logged_stall && !is_planned))
            .map(|key| self.entries[key].entered + LONG_WAIT);
        if log_at.take_if(|at| *at <= now).is_some() {
            queue.has_logged_stall = true;
            let (waiting, cause) = (queue.lanes.len(), closed.reason);
            tracing::warn!(pool = &*self.name, waiting, cause, "requests have waited 30 s");
        }
        if let Some(at) = until.into_iter().chain(log_at).min() {
            self.review_at(at);
        }
    }

    pub(super) fn review_at(&mut self, at: Instant) {
        let at = at.max(self.cx.now + REVIEW_SPACING);
        if bring_forward(&mut self.next_review, at) {
            self.cx.wake_at(at);
        }
    }

    /// Looks at one identity after another, until what it has found `is_enough`.
    fn outlook(
        &mut self,
        queue: QueueKey,
        lane: &LaneKey,
        is_enough: impl Fn(&Closed) -> bool,
    ) -> Outlook {
        let mut outlook =
            Outlook { closed: None, last_progress: None, has_worked: self.has_worked };
        for id in self.identities.ids().filter(|&id| lane.route.allows(id)) {
            if self.identities[id].is_retired() {
                continue;
            }
            let own = self.obstacle(queue, lane, id);
            let own = own.unwrap_or(Closed::new(Severity::Full, "other requests are ahead of it"));
            let best = *outlook.closed.insert(outlook.closed.map_or(own, |best| best.or(own)));
            let identity = &self.identities[id];
            let long_call_due = identity.long_call_due.filter(|_| identity.in_flight > 0);
            outlook.last_progress =
                outlook.last_progress.max(identity.last_answer).max(long_call_due);
            if lane.route == Route::Only(id) {
                outlook.has_worked = identity.last_answer.is_some();
            }
            if is_enough(&best) {
                break;
            }
        }
        for &key in self.queues[queue].gates.iter().filter(|key| !lane.skipped.contains(key)) {
            outlook.last_progress =
                outlook.last_progress.max(self.gates[key].held_until[lane.priority as usize]);
        }
        outlook
    }

    /// Admits a request on the identity that is nearest to opening.
    fn fail_open(&mut self, key: EntryKey, lane: &LaneKey) {
        let queue = self.entries[key].queue;
        let nearest = (self.identities.ids().filter(|&id| lane.route.allows(id)))
            .filter_map(|id| {
                let closed = self.obstacle(queue, lane, id)?;
                let rank = (closed.severity, closed.not_before, self.identities[id].in_flight);
                closed.may_fail_open.then_some((rank, id))
            })
            .min_by_key(|&(rank, _)| rank);
        if let Some((_, identity)) = nearest {
            self.admit(key, identity, true);
        }
    }

    fn fail(&mut self, key: EntryKey, lane: &LaneKey, failure: Failure, outlook: Outlook) {
        if self.cx.is_shut_down {
            return self.refuse(key, Error::shut_down(), None);
        }
        let Some(Closed { severity, reason, not_before, .. }) = outlook.closed else {
            let message = "the pool has no identity for this request";
            return self.refuse(key, Error::not_sent(ErrorKind::NoIdentity, message), None);
        };
        let (kind, message) = match failure {
            Failure::QueueFull => {
                let max = self.queues[self.entries[key].queue].settings.max_waiting;
                (ErrorKind::QueueFull, format!("{max} requests are waiting already; {reason}"))
            }
            _ if matches!(severity, Severity::Broken | Severity::Quarantined) => {
                (ErrorKind::Broken, format!("{reason}{}", self.troubles(lane.route)))
            }
            Failure::Unavailable => (ErrorKind::Busy, reason.to_owned()),
            Failure::OutOfTime => {
                (ErrorKind::Busy, format!("it cannot be admitted within its wait limit; {reason}"))
            }
            Failure::Stalled => {
                (ErrorKind::Busy, format!("the pool has made no progress; {reason}"))
            }
        };
        self.refuse(key, Error::not_sent(kind, message), not_before);
    }

    /// What is known to be wrong with each identity, as the end of a message.
    fn troubles(&self, route: Route) -> String {
        let identities = self.identities.iter().filter(|identity| route.allows(identity.id));
        let troubles = identities.filter_map(|identity| {
            Some(format!("`{}`: {}", identity.name, identity.trouble(self.cx.now)?))
        });
        let troubles = troubles.collect::<Vec<_>>().join("; ");
        if troubles.is_empty() { troubles } else { format!(": {troubles}") }
    }
}
