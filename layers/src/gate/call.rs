//! What is kept of a request once it has been handed on, and the account that is given of its end.

use super::handles::EntryGuard;
use crate::{
    Body, Deadline, Delivery, Error, ErrorKind, HoldSlot, Pool, ReadBody, Receipt, WaitLimit,
    admission::{AttemptOutcome, CallId, EntryId, EntrySummary, Limits, SlotUse},
    classify::{self, Classified, Classify, StackClassifier},
    multipart::ReadParts,
    observe::{Observation, Observer},
    verdict::Verdict,
};
use http::{Request, Response};
use http_body::Body as _;
use smol_str::SmolStr;
use std::sync::Arc;
use tokio::{sync::oneshot, time::Instant};

pub(super) type Outcome = Result<Response<Body>, Error>;

pub(super) struct Call {
    pub(super) guard: EntryGuard,
    pub(super) limits: Limits,
    pub(super) classifier: Option<Arc<dyn Classify>>,
    /// Only a deadline that the caller has set covers the body.
    pub(super) body_deadline: Option<Instant>,
    pub(super) reads_parts: bool,
    pub(super) reads_body: bool,
    holds_slot: bool,
    observer: Option<Observer>,
}

/// What the retry layer needs to know of an attempt that was not answered. It is in the [`Receipt`].
#[derive(Clone)]
pub(crate) struct RetryContext {
    pub(crate) pool: Pool,
    pub(crate) call: CallId,
    pub(crate) wait_limit: WaitLimit,
    pub(crate) deadline: Option<Instant>,
    /// The pool has never had an answer, so its settings may be wrong.
    pub(crate) is_unproven: bool,
    /// It was the batch that failed, and the retry budget has paid for replaying its members.
    pub(crate) is_lost_with_batch: bool,
}

impl RetryContext {
    pub(crate) fn of(receipt: &Receipt) -> Option<&Self> {
        receipt.retry_context.as_ref()?.downcast_ref()
    }
}

impl Call {
    pub(super) fn new<B>(guard: EntryGuard, request: &Request<B>, limits: Limits) -> Self {
        let extensions = request.extensions();
        let observer = extensions.get::<Observer>().cloned();
        if let Some(observer) = &observer {
            observer.0.entering(&guard.queue.pool);
        }
        let of_retry_layer = || extensions.get().map(|StackClassifier(own)| own.clone());
        Self {
            limits,
            classifier: guard.queue.settings.classifier.clone().or_else(of_retry_layer),
            body_deadline: extensions.get().map(Deadline::instant),
            reads_parts: extensions.get::<ReadParts>().is_some(),
            reads_body: extensions.get::<ReadBody>().is_some(),
            holds_slot: extensions.get::<HoldSlot>().is_some(),
            observer,
            guard,
        }
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.guard.queue.pool
    }

    pub(super) fn entry(&self) -> EntryId {
        self.guard.id.unwrap_or_default()
    }

    /// Ends a request that admission has refused.
    pub(super) fn refused(&mut self, error: Error) -> Error {
        let (receipt, _) = self.end(AttemptOutcome::default());
        let mut error = self.limits.give_up(error, self.pool(), None);
        error.receipt_mut().waited = receipt.waited;
        error
    }

    /// Ends an attempt. A gate may ask that its reply wait for the receiver that this returns.
    pub(super) fn finish(
        &mut self,
        (mut result, verdict): Classified,
    ) -> (Outcome, Option<oneshot::Receiver<()>>) {
        let mut outcome = AttemptOutcome { verdict, ..Default::default() };
        match &result {
            Ok(response) => {
                let classifier = classify::or_default(self.classifier.as_ref());
                outcome.signals = classifier.signals(response.headers());
                let is_unread = self.holds_slot && !response.is_end_stream()
                    || self.reads_body && response.body().is_streaming();
                match verdict {
                    Some(Verdict::Answered) if is_unread => outcome.slot_use = SlotUse::Draining,
                    Some(Verdict::Failed) => {
                        let failure = format!("the server answered {}", response.status());
                        outcome.failure = Some(failure.into());
                    }
                    _ => {}
                }
            }
            Err(error) if verdict.is_some() => {
                outcome.failure = Some(error.message().into());
                if error.kind() == ErrorKind::TimedOut {
                    outcome.slot_use = SlotUse::Abandoned;
                }
            }
            Err(_) => {}
        }
        let (receipt, reply_delay) = self.end(outcome);

        if let (Ok(response), Some(id)) = (&mut result, self.guard.id) {
            response.body_mut().hold(EntryGuard { queue: self.guard.queue.clone(), id: Some(id) });
            self.guard.id = None;
        }
        let mut result = result.map_err(|error| {
            // An error from below a request that held no slot came before any sending.
            let delivery =
                if receipt.verdict.is_some() { error.delivery() } else { Delivery::NotSent };
            with_snapshot(error, self.pool()).with_delivery(delivery)
        });
        // A RequestIdLayer that is below has left its ids in the receipt.
        let own = Receipt::of(&mut result);
        *own = Receipt { ids: own.ids.take(), ..receipt };
        (result, reply_delay)
    }

    /// Tells the pool. The guard keeps the entry only if its slot is held for the body.
    fn end(&mut self, outcome: AttemptOutcome) -> (Receipt, Option<oneshot::Receiver<()>>) {
        let Some(id) = self.guard.id else { return (Receipt::new(), None) };
        let (verdict, is_draining) = (outcome.verdict, outcome.slot_use == SlotUse::Draining);
        let pool = &self.guard.queue.pool;
        // Unlike `take`, `take_if` writes nothing to the shared state when there is no delay.
        let (summary, reply_delay) = pool.with(|state| {
            (state.finish(id, outcome), state.cx.effects.reply_delay.take_if(|_| true))
        });
        self.guard.id = is_draining.then_some(id);

        let EntrySummary { call, waited, attempt, is_unproven } = summary;
        let (identity, latency) = attempt.filter(|_| verdict.is_some()).unzip();
        let verdict = verdict.filter(|_| identity.is_some());
        if let Some(observer) = &self.observer {
            let (identity, attempt) = (identity.as_deref(), verdict.zip(latency));
            observer.0.attempted(Observation { identity, waited: Some(waited), attempt });
        }
        let attempts = identity.is_some().into();
        let mut receipt = Receipt { identity, attempts, waited, verdict, ..Receipt::new() };
        match verdict {
            None => {}
            Some(Verdict::Answered) => pool.retry_budget().deposit(),
            Some(_) => {
                let context = RetryContext { call, is_unproven, ..self.limits.retry_context(pool) };
                receipt.retry_context = Some(Arc::new(context));
            }
        }
        (receipt, reply_delay)
    }
}

impl Limits {
    /// Completes the error of a caller that stops waiting. If the outcome is unknown, the request
    /// has been sent, and counts as an attempt that failed.
    pub(super) fn give_up(&self, error: Error, pool: &Pool, identity: Option<&SmolStr>) -> Error {
        let mut error = with_snapshot(error, pool);
        if error.delivery() == Delivery::Unknown {
            *error.receipt_mut() = Receipt {
                identity: identity.cloned(),
                attempts: 1,
                verdict: Some(Verdict::Failed),
                retry_context: Some(Arc::new(self.retry_context(pool))),
                ..Receipt::new()
            };
        }
        // Every error of a pool has a receipt, which tells the retry layer that it is classified.
        error.receipt_mut();
        error
    }

    fn retry_context(&self, pool: &Pool) -> RetryContext {
        RetryContext {
            pool: pool.clone(),
            call: CallId::default(),
            wait_limit: self.wait_limit,
            deadline: self.deadline,
            is_unproven: false,
            is_lost_with_batch: false,
        }
    }
}

fn with_snapshot(error: Error, pool: &Pool) -> Error {
    if error.pool().is_some() { error } else { error.with_pool(Arc::new(pool.snapshot()), None) }
}
