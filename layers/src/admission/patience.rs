//! Decides when a waiting request stops waiting.

use super::{
    Closed, Reason, State,
    call::{Call, CallKey, Stage},
    line::{LaneKey, Route},
    queue::{QueueKey, Settings},
};
use crate::{
    Error, ErrorKind, Priority, WaitLimit,
    balance::WhenUnavailable,
    clock::{after, bring_forward},
    pool::PoolSnapshot,
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// How long identities that have never worked may keep failing: a wrong URL must not hang.
pub(crate) const UNPROVEN_PATIENCE: Duration = Duration::from_secs(30);

/// A wait this long is logged.
const STALL: Duration = Duration::from_secs(30);

/// A review looks at every waiting request, so timed ones are at least this far apart.
const REVIEW_GRAIN: Duration = Duration::from_millis(100);

/// The prospects of a lane: those of the most hopeful identity that may serve it.
#[derive(Clone, Copy)]
struct Outlook {
    /// `None` if no identity may serve it.
    reason: Option<Reason>,
    not_before: Option<Instant>,
    last_answer: Option<Instant>,
    /// Not even failing open would find an identity.
    binding: bool,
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
    ShutDown,
    NoIdentity,
    QueueFull,
    Unavailable,
    OutOfTime,
    Stalled,
}

impl State {
    /// Looks at every waiting request.
    pub(super) fn review(&mut self) {
        self.next_review = None;
        self.recent_snapshot = None;
        for queue in self.turns.clone() {
            let lanes = self.queues[queue].line.lanes();
            let lanes: Vec<_> =
                lanes.map(|(lane, calls)| (lane, calls.collect::<Vec<_>>())).collect();
            for (lane, calls) in lanes {
                let outlook = self.outlook(queue, lane);
                calls.into_iter().for_each(|key| self.review_call(key, lane, outlook));
            }
        }
    }

    /// Looks at a request that has just joined a line. Only a new one can find the line full.
    pub(super) fn review_newcomer(&mut self, key: CallKey, is_new: bool) {
        let Call { queue, stage: Stage::Waiting { lane, .. }, .. } = self.calls[key] else {
            return;
        };
        // One identity that is merely full is reason enough for a new request to wait.
        let patient =
            is_new && self.queues[queue].settings.when_unavailable == WhenUnavailable::Wait;
        let outlook = self.outlook_until(queue, lane, |so_far| {
            patient && so_far.reason <= Some(Reason::Full) && so_far.not_before.is_none()
        });
        let queue = &self.queues[queue];
        // An import that fills the line does not shut live traffic out.
        let waiting = match lane.priority {
            Priority::Interactive => queue.line.count(Priority::Interactive),
            _ => queue.line.len(),
        };
        match is_new && waiting > queue.settings.most_waiting {
            true => self.fail(key, lane, Failure::QueueFull, outlook),
            false => self.review_call(key, lane, outlook),
        }
    }

    /// Fails a request whose deadline has passed.
    pub(super) fn expire(&mut self, key: CallKey) {
        let Call { queue, stage: Stage::Waiting { lane, .. }, .. } = self.calls[key] else {
            return;
        };
        let outlook = self.outlook(queue, lane);
        self.fail(key, lane, Failure::OutOfTime, outlook);
    }

    pub(super) fn refuse(&mut self, key: CallKey, error: Error, retry_at: Option<Instant>) {
        self.wake(key);
        self.calls[key].stage = Stage::Refused(error.with_pool(self.shared_snapshot(), retry_at));
    }

    fn review_call(&mut self, key: CallKey, lane: LaneKey, outlook: Outlook) {
        let now = self.cx.now;
        let call = &self.calls[key];
        let queue = &mut self.queues[call.queue];
        let decision = match self.shut_down {
            true => Decision::Fail(Failure::ShutDown),
            false => decide(call, lane, outlook, &queue.settings, now),
        };
        match decision {
            Decision::Fail(failure) => self.fail(key, lane, failure, outlook),
            Decision::FailOpen => self.fail_open(key, lane),
            Decision::Wait { until } => {
                self.cx.effects.depends_on_timer |= outlook.reason > Some(Reason::Full);
                let stalls_at = call.entered + STALL;
                if !queue.stall_logged && stalls_at <= now {
                    queue.stall_logged = true;
                    let (waiting, cause) = (queue.line.len(), describe(outlook.reason));
                    tracing::warn!(pool = &*self.name, waiting, cause, "requests have waited 30 s");
                }
                let log_at = (!queue.stall_logged).then_some(stalls_at);
                if let Some(at) = until.into_iter().chain(log_at).min() {
                    self.review_at(at.max(now + REVIEW_GRAIN));
                }
            }
        }
    }

    fn review_at(&mut self, at: Instant) {
        if bring_forward(&mut self.next_review, at) {
            self.cx.wake_at(at);
        }
    }

    fn outlook(&mut self, queue: QueueKey, lane: LaneKey) -> Outlook {
        self.outlook_until(queue, lane, |_| false)
    }

    fn outlook_until(
        &mut self,
        queue: QueueKey,
        lane: LaneKey,
        is_enough: impl Fn(&Outlook) -> bool,
    ) -> Outlook {
        let mut outlook = Outlook {
            reason: None,
            not_before: None,
            last_answer: None,
            binding: true,
            has_worked: self.has_worked,
        };
        for id in self.identities.ids().filter(|&id| lane.route.allows(id)) {
            if self.identities[id].is_retired() {
                continue;
            }
            let closed = self.poll_identity(queue, id, lane.priority).err();
            let Closed { reason, not_before, binding, .. } =
                closed.unwrap_or(Closed::because(Reason::Full));
            outlook = Outlook {
                reason: Some(outlook.reason.map_or(reason, |best| best.min(reason))),
                not_before: outlook
                    .reason
                    .map_or(not_before, |_| outlook.not_before.min(not_before)),
                last_answer: outlook.last_answer.max(self.identities[id].last_answer),
                binding: outlook.binding && binding,
                has_worked: match lane.route {
                    Route::Only(_) => self.identities[id].last_answer.is_some(),
                    _ => self.has_worked,
                },
            };
            if is_enough(&outlook) {
                break;
            }
        }
        outlook
    }

    /// Admits a request on the identity that is nearest to opening.
    fn fail_open(&mut self, key: CallKey, lane: LaneKey) {
        let queue = self.calls[key].queue;
        let nearest = (self.identities.ids().filter(|&id| lane.route.allows(id)))
            .filter_map(|id| {
                let closed = self.poll_identity(queue, id, lane.priority).err()?;
                let rank = (closed.reason, closed.not_before, self.identities[id].in_flight);
                (!closed.binding).then_some((rank, id))
            })
            .min_by_key(|&(rank, _)| rank);
        if let Some((_, identity)) = nearest {
            self.admit(key, identity, true);
        }
    }

    fn fail(&mut self, key: CallKey, lane: LaneKey, failure: Failure, outlook: Outlook) {
        let cause = describe(outlook.reason);
        let broken = outlook.reason >= Some(Reason::Broken);
        let (kind, message) = match failure {
            Failure::ShutDown => return self.refuse(key, shut_down(), None),
            Failure::NoIdentity => {
                (ErrorKind::NoIdentity, "the pool has no identity for this request".to_owned())
            }
            Failure::QueueFull => {
                let most = self.queues[self.calls[key].queue].settings.most_waiting;
                (ErrorKind::QueueFull, format!("{most} requests are waiting already; {cause}"))
            }
            _ if broken => (ErrorKind::Broken, format!("{cause}: {}", self.troubles(lane.route))),
            Failure::Unavailable => (ErrorKind::Busy, cause.to_owned()),
            Failure::OutOfTime => {
                (ErrorKind::Busy, format!("it cannot be admitted within its wait limit; {cause}"))
            }
            Failure::Stalled => {
                (ErrorKind::Busy, format!("the pool has made no progress; {cause}"))
            }
        };
        self.refuse(key, Error::not_sent(kind, message), outlook.not_before);
    }

    fn troubles(&self, route: Route) -> String {
        let identities = self.identities.iter().filter(|identity| route.allows(identity.id));
        let troubles = identities.map(|identity| {
            let trouble = identity.trouble(self.cx.now).map_or("failing", |trouble| trouble);
            format!("`{}`: {trouble}", identity.name)
        });
        troubles.collect::<Vec<_>>().join("; ")
    }

    /// A snapshot takes time in proportion to the line, so refusals in a long one share it.
    fn shared_snapshot(&mut self) -> Arc<PoolSnapshot> {
        const LONG_LINE: usize = 100;
        match &self.recent_snapshot {
            Some((at, snapshot))
                if self.cx.now < *at + REVIEW_GRAIN && self.waiting() > LONG_LINE =>
            {
                snapshot.clone()
            }
            _ => self.recent_snapshot.insert((self.cx.now, Arc::new(self.snapshot()))).1.clone(),
        }
    }
}

fn decide(
    call: &Call,
    lane: LaneKey,
    outlook: Outlook,
    settings: &Settings,
    now: Instant,
) -> Decision {
    let Some(reason) = outlook.reason else { return Decision::Fail(Failure::NoIdentity) };
    match settings.when_unavailable {
        _ if reason == Reason::SigningIn => {}
        WhenUnavailable::FailFast => return Decision::Fail(Failure::Unavailable),
        // A replay that failed open would be a hot loop.
        WhenUnavailable::FailOpen if call.terms.replay.is_none() && !outlook.binding => {
            return Decision::FailOpen;
        }
        _ => {}
    }
    if outlook
        .not_before
        .zip(call.deadline(settings))
        .is_some_and(|(opens, deadline)| opens > deadline)
    {
        return Decision::Fail(Failure::OutOfTime);
    }

    let broken_limit = match (reason, outlook.has_worked) {
        (
            Reason::SigningIn | Reason::Full | Reason::OverBudget | Reason::Paused | Reason::Held,
            _,
        ) => None,
        // The caller has a response to fall back on.
        _ if matches!(lane.route, Route::Except(_)) => Some(now),
        (Reason::Quarantined, false) => Some(now),
        (_, false) => Some(call.since() + UNPROVEN_PATIENCE),
        (_, true) => (lane.priority == Priority::Interactive).then_some(now),
    };
    let stall_limit = match call.wait_limit(settings) {
        WaitLimit::Total(_) => None,
        WaitLimit::WithoutProgress(limit) => {
            // A budget that is refilling is no stall, however long its window.
            let refill = outlook.not_before.filter(|_| reason == Reason::OverBudget);
            Some(after(
                outlook.last_answer.max(refill).map_or(call.since(), |at| at.max(call.since())),
                limit,
            ))
        }
    };
    if broken_limit.is_some_and(|limit| limit < now + REVIEW_GRAIN) {
        Decision::Fail(Failure::Unavailable)
    } else if stall_limit.is_some_and(|limit| limit <= now) {
        Decision::Fail(Failure::Stalled)
    } else {
        Decision::Wait { until: broken_limit.into_iter().chain(stall_limit).min() }
    }
}

fn describe(reason: Option<Reason>) -> &'static str {
    match reason {
        None => "there is no identity",
        Some(Reason::SigningIn) => "signing in is still under way",
        Some(Reason::Full) => "every usable identity is at its limit",
        Some(Reason::OverBudget) => "every usable identity has spent its budget",
        Some(Reason::Paused) => "every usable identity is paused by throttling",
        Some(Reason::Held) => "an operator holds the shared budget",
        Some(Reason::Broken) => "every identity is failing",
        Some(Reason::Quarantined) => "every identity is quarantined",
    }
}

pub(super) fn shut_down() -> Error {
    Error::not_sent(ErrorKind::ShutDown, "the pool is shut down")
}
