use super::{Load, Sample, Sizing};
use crate::{
    Priority,
    admission::{Attempt, Closed, Cx, Fate, Gate, Reason, Report},
    pool::{Identity, IdentityId},
};
use smallvec::SmallVec;
use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};
use tokio::time::Instant;

/// The counts of a small pool share one cache line, since every request writes them.
#[repr(C, align(64))]
pub(super) struct LimitGate {
    total_in_flight: usize,
    in_flight: SmallVec<[u32; 8]>,
    sizing: Box<dyn Sizing>,
}

impl LimitGate {
    pub(super) fn new(sizing: Box<dyn Sizing>) -> Self {
        Self { sizing, in_flight: SmallVec::new(), total_in_flight: 0 }
    }

    pub(super) fn replace(&mut self, sizing: Box<dyn Sizing>) -> Box<dyn Sizing> {
        mem::replace(&mut self.sizing, sizing)
    }

    #[inline]
    fn load(&self, identity: &Identity, priority: Priority, now: Instant) -> Load {
        Load {
            identity: identity.id.0,
            in_flight: self.in_flight.get(identity.id.0).map_or(0, |&calls| calls as usize),
            total_in_flight: self.total_in_flight,
            identities: self.in_flight.len().max(identity.id.0 + 1),
            hint: identity.signals.hint,
            priority,
            now,
        }
    }

    #[inline]
    fn limit_for(&self, load: &Load) -> usize {
        contain(|| self.sizing.limit(load)).unwrap_or(1)
    }
}

/// A user's strategy runs in other requests' futures and destructors, which its panic must not
/// reach.
#[inline]
fn contain<R>(call: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}

impl Gate for LimitGate {
    fn poll(
        &mut self,
        identity: &mut Identity,
        priority: Priority,
        cx: &mut Cx,
    ) -> Result<(), Closed> {
        let load = self.load(identity, priority, cx.now);
        match load.in_flight < self.limit_for(&load) {
            true => Ok(()),
            false => Err(Closed::because(Reason::Full)),
        }
    }

    fn take(&mut self, identity: &Identity, attempt: &mut Attempt) {
        if self.in_flight.len() <= identity.id.0 {
            self.in_flight.resize(identity.id.0 + 1, 0);
        }
        self.in_flight[identity.id.0] += 1;
        self.total_in_flight += 1;
        let load = self.load(identity, attempt.priority, attempt.admitted);
        contain(|| self.sizing.sent(&load, attempt.serial.0));
    }

    fn settle(&mut self, identity: &mut Identity, attempt: &Attempt, fate: Fate, cx: &mut Cx) {
        let load = self.load(identity, attempt.priority, cx.now);
        contain(|| self.sizing.ended(&load, &Sample::of(attempt, fate)));
    }

    fn release(&mut self, attempt: &Attempt, _: &mut Cx) {
        self.in_flight[attempt.identity.0] -= 1;
        self.total_in_flight -= 1;
    }

    fn report(&mut self, id: IdentityId, report: Report, _: &mut Cx) {
        if report == Report::Replaced {
            contain(|| self.sizing.forget(id.0));
        }
    }

    fn limit(&self, identity: &Identity, now: Instant) -> Option<usize> {
        Some(self.limit_for(&self.load(identity, Priority::Normal, now)))
    }
}
