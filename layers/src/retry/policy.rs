//! Decides whether and when to replay, and what the caller gets in the end.

use super::layer::Settings;
use crate::{
    Body, Delivery, Error, Idempotent, Pool, Receipt, WaitLimit,
    admission::{Replay, State, UNPROVEN_PATIENCE},
    classify::{self, Throttle, Verdict},
    clock::Backoff,
    receipt::Setback,
};
use http::{Method, Response, request::Parts};
use smol_str::SmolStr;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const FAILURE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

/// With the throttle's back-off these span about a minute, which is what a failover can take.
const MOST_INTERRUPTIONS: u32 = 7;

pub(super) type Outcome = Result<Response<Body>, Error>;

/// The attempts of one request, from the first that was not answered.
pub(super) struct History {
    since: Instant,
    attempts: u32,
    waited: Duration,
    /// The part of that spent between attempts, and not in a queue.
    slept: Duration,
    unreachable: u32,
    throttles: u32,
    failures: u32,
    interruptions: u32,
    /// The `Retry-After` of the latest attempt, or zero.
    asked_to_wait: Duration,
    suspicion: u8,
    /// The identities that have rejected the request.
    rejected_by: Vec<Option<SmolStr>>,
    moved_on: bool,
    /// What the caller gets if nothing better comes.
    best: Option<Outcome>,
    may_have_run: bool,
}

/// What must happen before the next attempt.
pub(super) enum Plan {
    ReplayAfter(Duration),
    /// The auth layer is checking the identity; the request is replayed if it gets quarantined.
    AwaitCheck,
}

impl History {
    pub(super) fn boxed() -> Box<Self> {
        Box::new(Self {
            since: Instant::now(),
            attempts: 0,
            waited: Duration::ZERO,
            slept: Duration::ZERO,
            unreachable: 0,
            throttles: 0,
            failures: 0,
            interruptions: 0,
            asked_to_wait: Duration::ZERO,
            suspicion: 0,
            rejected_by: Vec::new(),
            moved_on: false,
            best: None,
            may_have_run: false,
        })
    }

    /// Takes in the result of an attempt, and returns its receipt.
    pub(super) fn record(&mut self, mut outcome: Outcome, request: &Parts) -> Receipt {
        Receipt::of(&mut outcome).is_repeat = self.may_have_run;
        let receipt = Receipt::of(&mut outcome).clone();
        let retry_after = match &outcome {
            Ok(response) => classify::retry_after(response.headers()),
            Err(error) => error.retry_after(),
        };
        self.asked_to_wait = retry_after.unwrap_or_default();
        if self.best.is_none() {
            self.since = self.since.checked_sub(receipt.waited).unwrap_or(self.since);
        }
        self.attempts += receipt.attempts;
        self.waited += receipt.waited;

        let ran = receipt.verdict.is_some_and(Verdict::may_have_run);
        let supersedes = match (&outcome, &self.best) {
            (Ok(_), _) | (_, None) => true,
            // An earlier refusal would tell the caller that this write did not run.
            (Err(_), Some(Ok(earlier))) => {
                let verdict =
                    earlier.extensions().get().and_then(|earlier: &Receipt| earlier.verdict);
                ran && !verdict.is_some_and(Verdict::may_have_run) && !is_read(&request.method)
            }
            (Err(_), Some(Err(_))) => ran || !self.may_have_run,
        };
        if supersedes {
            self.best = Some(outcome);
        } else if let (Err(error), Some(best), None) = (outcome, &mut self.best, receipt.verdict)
            && let Some(setback) = &mut Receipt::of(best).setback
        {
            setback.refusal = Some(error.message().to_owned());
        }
        self.may_have_run |= ran;
        receipt
    }

    pub(super) fn plan(
        &mut self,
        receipt: &Receipt,
        request: &Parts,
        settings: &Settings,
    ) -> Option<Plan> {
        let setback = receipt.setback.as_deref();
        let delay = match receipt.verdict {
            None | Some(Verdict::Answered) => None,
            Some(Verdict::Throttled(throttle)) => self.after_throttle(throttle, setback, settings),
            Some(Verdict::Unreachable) => self.after_unreachable(setback, settings),
            Some(Verdict::Failed) if is_repeatable(request) => {
                self.after_failure(setback, settings).map(|delay| delay.max(self.asked_to_wait))
            }
            Some(Verdict::Interrupted) if is_repeatable(request) => {
                self.after_interruption(settings).map(|delay| delay.max(self.asked_to_wait))
            }
            Some(Verdict::Failed | Verdict::Interrupted) => None,
            Some(Verdict::Unauthorized) if !self.rejected_by.contains(&receipt.identity) => {
                self.rejected_by.push(receipt.identity.clone());
                Some(Duration::ZERO)
            }
            Some(Verdict::Unauthorized | Verdict::Disowned) if setback.is_some() => {
                return Some(Plan::AwaitCheck);
            }
            Some(Verdict::Unauthorized | Verdict::Disowned) => None,
        };
        let in_time =
            |delay: &Duration| delay.is_zero() || *delay <= self.time_left(setback, request);
        delay.filter(in_time).map(Plan::ReplayAfter)
    }

    fn after_throttle(
        &mut self,
        throttle: Throttle,
        setback: Option<&Setback>,
        settings: &Settings,
    ) -> Option<Duration> {
        let repeats = self.throttles;
        self.throttles += 1;
        if throttle.partial || self.throttles >= settings.most_throttles {
            return None;
        }
        // A pause is kept by the queue, which may find another identity sooner.
        let queue_waits = setback.is_some() && throttle.pauses_identity();
        Some(if queue_waits { Duration::ZERO } else { throttle.delay(repeats) })
    }

    fn after_failure(
        &mut self,
        setback: Option<&Setback>,
        settings: &Settings,
    ) -> Option<Duration> {
        // Another part may be to blame, so this uses up none of the request's own attempts.
        if setback.is_some_and(|setback| setback.lost_with_batch) && settings.most_failures > 1 {
            self.suspicion += 1;
            return Some(FAILURE_BACKOFF.delay(0));
        }
        self.suspicion = Replay::GUILTY;
        let budget = setback.map_or(&*settings.budget, |s| &s.pool.0.retry_budget);
        self.count_failure(settings).filter(|_| budget.withdraw())
    }

    /// The budget does not apply: a failover fails every request at once, and the back-off is long.
    fn after_interruption(&mut self, settings: &Settings) -> Option<Duration> {
        self.interruptions += 1;
        (self.interruptions < MOST_INTERRUPTIONS && settings.most_failures > 1)
            .then(|| Backoff::THROTTLE.delay(self.interruptions - 1))
    }

    /// The budget does not apply, since the server saw nothing.
    fn after_unreachable(
        &mut self,
        setback: Option<&Setback>,
        settings: &Settings,
    ) -> Option<Duration> {
        match setback {
            Some(Setback { unproven: true, .. }) if self.since.elapsed() >= UNPROVEN_PATIENCE => {
                None
            }
            // An outage of a server that has worked is waited out, by requests that may wait.
            Some(Setback {
                unproven: false, wait_limit: WaitLimit::WithoutProgress(_), ..
            }) if settings.most_failures > 1 => {
                self.unreachable = self.unreachable.saturating_add(1);
                Some(FAILURE_BACKOFF.delay(self.unreachable - 1))
            }
            _ => self.count_failure(settings),
        }
    }

    fn count_failure(&mut self, settings: &Settings) -> Option<Duration> {
        self.failures += 1;
        (self.failures < settings.most_failures).then(|| FAILURE_BACKOFF.delay(self.failures - 1))
    }

    fn time_left(&self, setback: Option<&Setback>, request: &Parts) -> Duration {
        let limit = setback.map_or_else(|| WaitLimit::of(&request.extensions), |s| s.wait_limit);
        match limit {
            WaitLimit::Total(limit) => limit.saturating_sub(self.waited),
            WaitLimit::WithoutProgress(limit) => limit.saturating_sub(self.slept),
        }
    }

    /// The wait that `plan` calls for. It resolves to whether the request is to be replayed.
    pub(super) fn wait(
        &self,
        plan: Plan,
        receipt: &Receipt,
        request: &Parts,
    ) -> impl Future<Output = Sequel> + use<> {
        let pool = receipt.setback.as_ref().map(|setback| setback.pool.clone());
        let identity = receipt.identity.clone();
        let time_left = self.time_left(receipt.setback.as_deref(), request);
        async move {
            match (plan, pool, identity) {
                (Plan::ReplayAfter(Duration::ZERO), ..) => Sequel::Replay,
                (Plan::ReplayAfter(delay), None, _) => {
                    sleep(delay).await;
                    Sequel::Replay
                }
                // A shutdown cuts the sleep short, and the queue then refuses the replay.
                (Plan::ReplayAfter(delay), Some(Pool(pool)), _) => {
                    let _ = timeout(delay, pool.until(|state| state.is_shut_down().then_some(())))
                        .await;
                    Sequel::Replay
                }
                (Plan::AwaitCheck, Some(Pool(pool)), Some(identity)) => {
                    let checked = pool.until(|state| after_check(state, &identity));
                    timeout(time_left, checked).await.unwrap_or(Sequel::GiveUp)
                }
                _ => Sequel::GiveUp,
            }
        }
    }

    /// Prepares `request` for its next attempt. Returns false if there is to be none.
    pub(super) fn resume(
        &mut self,
        sequel: Sequel,
        slept: Duration,
        receipt: &Receipt,
        request: &mut Parts,
    ) -> bool {
        self.waited += slept;
        self.slept += slept;
        let avoid = match sequel {
            Sequel::Replay => None,
            Sequel::Cleared if receipt.verdict == Some(Verdict::Unauthorized) && !self.moved_on => {
                self.moved_on = true;
                receipt.identity.clone()
            }
            Sequel::Cleared | Sequel::GiveUp => return false,
        };
        if let Some(setback) = &receipt.setback {
            request.extensions.insert(Replay {
                call: setback.call,
                since: self.since,
                waited: self.waited,
                // A failed request goes to the back, or it would be every breaker's next probe.
                keeps_place: !matches!(
                    receipt.verdict,
                    Some(Verdict::Failed | Verdict::Unreachable)
                ),
                avoid,
                suspicion: self.suspicion,
            });
        }
        tracing::debug!(
            attempts = self.attempts,
            after = receipt.verdict.map(Verdict::as_str),
            "replaying"
        );
        true
    }

    /// What the caller gets. There is nothing before the first [`record`](Self::record).
    pub(super) fn conclude(&mut self) -> Option<Outcome> {
        let mut outcome = self.best.take()?;
        let receipt = Receipt::of(&mut outcome);
        (receipt.attempts, receipt.waited) = (self.attempts, self.waited);
        Some(outcome.map_err(|error| match self.may_have_run {
            true => error.with_delivery(Delivery::Unknown),
            false => error,
        }))
    }
}

/// How a wait between attempts ended.
pub(super) enum Sequel {
    Replay,
    /// The identity is fine, so it was the request that was rejected.
    Cleared,
    GiveUp,
}

fn after_check(state: &State, name: &str) -> Option<Sequel> {
    let Ok(id) = state.identities.named(name) else { return Some(Sequel::Replay) };
    let identity = &state.identities[id];
    match &identity.tokens {
        _ if identity.quarantine_cause(state.cx.now).is_some() => Some(Sequel::Replay),
        _ if state.is_shut_down() => Some(Sequel::GiveUp),
        Some(tokens) if tokens.awaits_check() => None,
        _ => Some(Sequel::Cleared),
    }
}

fn is_repeatable(request: &Parts) -> bool {
    is_read(&request.method) || request.extensions.get::<Idempotent>().is_some()
}

fn is_read(method: &Method) -> bool {
    method == Method::GET || method == Method::HEAD
}
