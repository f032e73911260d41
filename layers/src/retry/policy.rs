//! Decides whether and when to replay, and what the caller gets in the end.

use super::{
    layer::Settings,
    wait::{self, Plan, RetryDecision},
};
use crate::{
    Backoff, Body, Deadline, Delivery, Error, Idempotent, Receipt, WaitLimit,
    admission::{Replay, UNPROVEN_TIMEOUT},
    batch::LostBatches,
    classify::{self, Throttle, Verdict},
    gate::RetryContext,
};
use http::{Method, Response, request::Parts};
use smol_str::SmolStr;
use std::time::Duration;
use tokio::time::Instant;

/// With the throttle's back-off these span about a minute, which is what a failover can take.
const MAX_INTERRUPTIONS: u32 = 7;

pub(super) type Outcome = Result<Response<Body>, Error>;

/// The attempts of one request, from the first that was not answered.
pub(super) struct History {
    since: Instant,
    attempts: u32,
    waited: Duration,
    /// The part of that spent between attempts, and not in a queue.
    slept: Duration,
    outage_waits: u32,
    throttles: u32,
    failures: u32,
    interruptions: u32,
    /// The `Retry-After` of the latest attempt, or zero.
    asked_to_wait: Duration,
    lost_batches: LostBatches,
    /// The identities that have rejected the request.
    rejected_by: Vec<Option<SmolStr>>,
    moved_on: bool,
    /// What the caller gets if nothing better comes.
    best: Option<Outcome>,
    may_have_run: bool,
}

impl History {
    pub(super) fn boxed() -> Box<Self> {
        Box::new(Self {
            since: Instant::now(),
            attempts: 0,
            waited: Duration::ZERO,
            slept: Duration::ZERO,
            outage_waits: 0,
            throttles: 0,
            failures: 0,
            interruptions: 0,
            asked_to_wait: Duration::ZERO,
            lost_batches: LostBatches(0),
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
        } else if let (Err(error), Some(best), None) = (outcome, &mut self.best, receipt.verdict) {
            Receipt::of(best).not_replayed_because = Some(error.message().into());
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
        let context = RetryContext::of(receipt);
        let delay = match receipt.verdict {
            None | Some(Verdict::Answered) => None,
            Some(Verdict::Throttled(throttle)) => self.after_throttle(throttle, context, settings),
            Some(Verdict::Unreachable) => self.after_unreachable(context, settings),
            Some(Verdict::Failed) if is_repeatable(request) => {
                let delay = self.after_failure(context, settings);
                if delay.is_none() && waits_out_outages(context, settings) {
                    let delay = settings.backoff.delay(self.outage_waits).max(self.asked_to_wait);
                    let is_in_time = delay <= self.time_left(context, request);
                    return is_in_time.then_some(Plan::AwaitProbe(delay));
                }
                delay.map(|delay| delay.max(self.asked_to_wait))
            }
            Some(Verdict::Interrupted) if is_repeatable(request) => {
                self.after_interruption(settings).map(|delay| delay.max(self.asked_to_wait))
            }
            Some(Verdict::Failed | Verdict::Interrupted) => None,
            Some(Verdict::Unauthorized) if !self.rejected_by.contains(&receipt.identity) => {
                self.rejected_by.push(receipt.identity.clone());
                Some(Duration::ZERO)
            }
            Some(Verdict::Unauthorized | Verdict::Disowned) if context.is_some() => {
                return Some(Plan::AwaitCheck);
            }
            Some(Verdict::Unauthorized | Verdict::Disowned) => None,
        };
        let in_time =
            |delay: &Duration| delay.is_zero() || *delay <= self.time_left(context, request);
        delay.filter(in_time).map(Plan::ReplayAfter)
    }

    fn after_throttle(
        &mut self,
        throttle: Throttle,
        context: Option<&RetryContext>,
        settings: &Settings,
    ) -> Option<Duration> {
        let repeats = self.throttles;
        self.throttles += 1;
        if throttle.partial || self.throttles >= settings.max_throttles {
            return None;
        }
        // A pause is kept by the queue, which may find another identity sooner.
        let queue_waits = context.is_some() && throttle.pauses_identity();
        Some(if queue_waits { Duration::ZERO } else { throttle.delay(repeats) })
    }

    fn after_failure(
        &mut self,
        context: Option<&RetryContext>,
        settings: &Settings,
    ) -> Option<Duration> {
        // Another part may be to blame, so this uses up none of the request's own attempts.
        if context.is_some_and(|context| context.is_lost_with_batch) && settings.max_failures > 1 {
            self.lost_batches.0 += 1;
            return Some(settings.backoff.delay(0));
        }
        self.lost_batches = LostBatches::MAX;
        let budget = context.map_or(&*settings.budget, |s| s.pool.retry_budget());
        self.count_failure(settings).filter(|_| budget.withdraw())
    }

    /// The budget does not apply: a failover fails every request at once, and the back-off is long.
    fn after_interruption(&mut self, settings: &Settings) -> Option<Duration> {
        self.interruptions += 1;
        (self.interruptions < MAX_INTERRUPTIONS && settings.max_failures > 1)
            .then(|| Backoff::THROTTLE.delay(self.interruptions - 1))
    }

    /// The budget does not apply, since the server saw nothing.
    fn after_unreachable(
        &mut self,
        context: Option<&RetryContext>,
        settings: &Settings,
    ) -> Option<Duration> {
        if context.is_some_and(|own| own.is_unproven) && self.since.elapsed() >= UNPROVEN_TIMEOUT {
            return None;
        }
        if !waits_out_outages(context, settings) {
            return self.count_failure(settings);
        }
        self.outage_waits = self.outage_waits.saturating_add(1);
        Some(settings.backoff.delay(self.outage_waits - 1))
    }

    fn count_failure(&mut self, settings: &Settings) -> Option<Duration> {
        self.failures += 1;
        (self.failures < settings.max_failures).then(|| settings.backoff.delay(self.failures - 1))
    }

    fn time_left(&self, context: Option<&RetryContext>, request: &Parts) -> Duration {
        let limit = context.map_or_else(|| WaitLimit::of(&request.extensions), |s| s.wait_limit);
        let left = match limit {
            WaitLimit::Total(limit) => limit.saturating_sub(self.waited),
            WaitLimit::WithoutProgress(limit) => limit.saturating_sub(self.slept),
        };
        let own_deadline = || request.extensions.get().map(Deadline::instant);
        let deadline = context.map_or_else(own_deadline, |s| s.deadline);
        deadline.map_or(left, |at| left.min(at.saturating_duration_since(Instant::now())))
    }

    /// The wait that `plan` calls for.
    pub(super) fn wait(
        &self,
        plan: Plan,
        receipt: &Receipt,
        request: &Parts,
    ) -> impl Future<Output = RetryDecision> + use<> {
        let context = RetryContext::of(receipt);
        let sender = context.map(|context| context.pool.clone()).zip(receipt.identity.clone());
        wait::wait(plan, sender, self.time_left(context, request))
    }

    /// Prepares `request` for its next attempt. Returns false if there is to be none.
    pub(super) fn resume(
        &mut self,
        decision: RetryDecision,
        slept: Duration,
        receipt: &Receipt,
        request: &mut Parts,
    ) -> bool {
        self.waited += slept;
        self.slept += slept;
        let avoid = match decision {
            RetryDecision::Replay => None,
            RetryDecision::ReplayAfterOutage => {
                (self.failures, self.outage_waits) = (0, self.outage_waits.saturating_add(1));
                None
            }
            RetryDecision::IdentityCleared
                if receipt.verdict == Some(Verdict::Unauthorized) && !self.moved_on =>
            {
                self.moved_on = true;
                receipt.identity.clone()
            }
            RetryDecision::IdentityCleared | RetryDecision::GiveUp => return false,
        };
        if let Some(context) = RetryContext::of(receipt) {
            request.extensions.insert(self.lost_batches);
            request.extensions.insert(Replay {
                call: context.call,
                since: self.since,
                waited: self.waited,
                // A failed request goes to the back, so that it cannot keep others from their turn.
                keeps_place: !matches!(
                    receipt.verdict,
                    Some(Verdict::Failed | Verdict::Unreachable)
                ),
                avoid,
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
        if self.may_have_run {
            outcome = outcome.map_err(|error| error.with_delivery(Delivery::Unknown));
        }
        Some(outcome)
    }
}

/// An outage of a server that has worked is waited out, by requests that may wait and may retry.
fn waits_out_outages(context: Option<&RetryContext>, settings: &Settings) -> bool {
    settings.max_failures > 1
        && context.is_some_and(|context| {
            !context.is_unproven && matches!(context.wait_limit, WaitLimit::WithoutProgress(_))
        })
}

fn is_repeatable(request: &Parts) -> bool {
    is_read(&request.method) || request.extensions.get::<Idempotent>().is_some()
}

fn is_read(method: &Method) -> bool {
    method == Method::GET || method == Method::HEAD
}
