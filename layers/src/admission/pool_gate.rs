//! Gates as the pool holds them.

use super::{
    Attempt, AttemptOutcome, Closed, Gate, GateContext, Identities, Identity, IdentityId, Report,
    RequestHead, Severity,
};
use crate::{Priority, snapshot::IdentitySnapshot};
use http::HeaderValue;
use smallvec::SmallVec;
use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
};
use tokio::time::Instant;

/// A gate's place in its pool.
pub(crate) type GateKey = usize;

pub(crate) type GateSet = SmallVec<[GateKey; 4]>;

/// A [`Gate`] that may also change identities, keep timers, and confirm each attempt before it is
/// sent. The methods that `Gate` has too mean the same.
pub(crate) trait PoolGate: Any + Send {
    fn applies_to(&self, _: &RequestHead<'_>) -> bool {
        true
    }

    fn check(&mut self, _: &mut Identity, _: Priority, _: &mut GateContext) -> Result<(), Closed>;

    fn on_admit(&mut self, _: &Attempt) {}

    /// The last word on an attempt, when its caller is about to send it.
    fn confirm(
        &mut self,
        _: &Attempt,
        _: &RequestHead<'_>,
        _: &Waker,
        _: &mut GateContext,
    ) -> Confirmation {
        Confirmation::Granted(None)
    }

    fn on_finish(&mut self, _: &mut Identity, _: &Attempt, _: &AttemptOutcome, _: &mut GateContext);

    fn on_release(&mut self, _: &Attempt, _: &mut GateContext) {}

    fn on_report(&mut self, _: &mut Identity, _: Report, _: &mut GateContext) {}

    /// The pool's alarm went off. A gate that still needs it sets it again.
    fn on_alarm(&mut self, _: &mut Identities, _: &mut GateContext) {}

    /// Whether the process can exit without the gate losing anything.
    fn is_flushed(&self) -> bool {
        true
    }

    fn limit(&self, _: &Identity, _now: Instant) -> Option<usize> {
        None
    }

    fn describe(&self, _: IdentityId, _: &mut IdentitySnapshot, _now: Instant) {}
}

pub(crate) enum Confirmation {
    /// The attempt may go. The value, if any, travels with it to the gate's layer.
    Granted(Option<HeaderValue>),
    /// The gate will wake the caller when it knows.
    Pending,
    /// The request must give its slot back, and wait again.
    Denied,
}

/// Runs a [`Gate`] in a pool.
pub(crate) struct PublicGate<G>(pub(crate) G);

/// A gate runs in other requests' futures and destructors, which its panic must not reach.
fn contain<R>(call: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}

impl<G: Gate> PoolGate for PublicGate<G> {
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        contain(|| self.0.applies_to(request)).unwrap_or(true)
    }

    fn check(
        &mut self,
        identity: &mut Identity,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        contain(|| self.0.check(identity.view(), priority, cx))
            .unwrap_or(Err(Closed::new(Severity::Refused, "a gate panicked")))
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        contain(|| self.0.on_admit(attempt));
    }

    fn on_finish(
        &mut self,
        _: &mut Identity,
        attempt: &Attempt,
        outcome: &AttemptOutcome,
        cx: &mut GateContext,
    ) {
        contain(|| self.0.on_finish(attempt, outcome, cx));
    }

    fn on_release(&mut self, attempt: &Attempt, _: &mut GateContext) {
        contain(|| self.0.on_release(attempt));
    }

    fn on_report(&mut self, identity: &mut Identity, report: Report, cx: &mut GateContext) {
        contain(|| self.0.on_report(identity.id, report, cx));
    }

    fn limit(&self, identity: &Identity, now: Instant) -> Option<usize> {
        contain(|| self.0.limit(identity.view(), now)).flatten()
    }

    fn describe(&self, identity: IdentityId, snapshot: &mut IdentitySnapshot, now: Instant) {
        contain(|| self.0.describe(identity, snapshot, now));
    }
}
