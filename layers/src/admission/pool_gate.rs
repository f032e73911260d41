//! Gates as the pool holds them.

use super::{
    Attempt, AttemptOutcome, Closed, Gate, GateContext, Identities, Identity, IdentityId, Report,
    RequestHead, Severity,
};
use crate::{Priority, snapshot::IdentitySnapshot};
use http::HeaderValue;
use slab::Slab;
use smallvec::SmallVec;
use std::{
    any::Any,
    ops::{Index, IndexMut},
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
};
use tokio::time::Instant;

/// A gate's place in its pool. Small, since every entry and ticket holds sets of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GateKey(u32);

impl GateKey {
    pub(crate) const FIRST: Self = Self(0);
}

#[derive(Default)]
pub(super) struct Gates(Slab<HeldGate>);

pub(super) struct HeldGate {
    pub(super) gate: Box<dyn PoolGate>,
    /// The end of the latest hold or refill that the gate has announced, for each priority.
    pub(super) held_until: [Option<Instant>; Priority::ALL.len()],
    /// Its layer has gone, and it is dropped when this many more of its slots are released.
    pub(super) slots_until_dropped: Option<usize>,
}

impl Gates {
    pub(super) fn insert(&mut self, gate: Box<dyn PoolGate>) -> GateKey {
        GateKey(self.0.insert(HeldGate { gate, held_until: [None; _], slots_until_dropped: None })
            as u32)
    }

    pub(super) fn remove(&mut self, key: GateKey) -> Box<dyn PoolGate> {
        self.0.remove(key.0 as usize).gate
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (GateKey, &dyn PoolGate)> {
        self.0.iter().map(|(key, held)| (GateKey(key as u32), &*held.gate))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn PoolGate> {
        self.0.iter_mut().map(|(_, held)| &mut *held.gate)
    }
}

impl Index<GateKey> for Gates {
    type Output = HeldGate;

    fn index(&self, key: GateKey) -> &HeldGate {
        &self.0[key.0 as usize]
    }
}

impl IndexMut<GateKey> for Gates {
    fn index_mut(&mut self, key: GateKey) -> &mut HeldGate {
        &mut self.0[key.0 as usize]
    }
}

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
