use super::{Load, Sample, Sizing};
use crate::{
    Priority,
    gate::{
        Attempt, AttemptOutcome, Closed, Gate, GateContext, IdentityId, IdentityView, Report,
        Severity,
    },
};
use smallvec::SmallVec;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tokio::time::Instant;

/// The counts of a small pool share one cache line, since every request writes them.
#[repr(align(64))]
pub(super) struct LimitGate {
    pub(super) sizing: Box<dyn Sizing>,
    /// By the id of the identity.
    in_flight: SmallVec<[u32; 8]>,
    total_in_flight: usize,
    /// As of the latest check.
    most_urgent: Priority,
}

impl LimitGate {
    pub(super) fn new(sizing: Box<dyn Sizing>) -> Self {
        Self {
            sizing,
            in_flight: SmallVec::new(),
            total_in_flight: 0,
            most_urgent: Priority::Normal,
        }
    }

    fn load(&self, id: IdentityId, hint: Option<usize>, priority: Priority, now: Instant) -> Load {
        Load {
            identity: id.0,
            in_flight: self.in_flight.get(id.0).map_or(0, |&calls| calls as usize),
            total_in_flight: self.total_in_flight,
            identities: self.in_flight.len().max(id.0 + 1),
            hint,
            priority,
            most_urgent: self.most_urgent,
            now,
        }
    }

    fn limit_for(&self, load: &Load) -> usize {
        catch_unwind(AssertUnwindSafe(|| self.sizing.limit(load))).unwrap_or(1)
    }
}

impl Gate for LimitGate {
    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        self.most_urgent = cx.most_urgent();
        let load = self.load(identity.id(), identity.signals().hint, priority, cx.now());
        if load.in_flight < self.limit_for(&load) {
            return Ok(());
        }
        Err(Closed::new(Severity::Full, "every usable identity is at its limit").may_fail_open())
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        let index = attempt.identity.0;
        if self.in_flight.len() <= index {
            self.in_flight.resize(index + 1, 0);
        }
        self.in_flight[index] += 1;
        self.total_in_flight += 1;
        let load = self.load(attempt.identity, attempt.hint, attempt.priority, attempt.admitted);
        self.sizing.sent(&load, attempt.number());
    }

    fn on_finish(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, cx: &mut GateContext) {
        let hint = outcome.signals.hint.or(attempt.hint);
        let load = self.load(attempt.identity, hint, attempt.priority, cx.now());
        self.sizing.ended(&load, &Sample::of(attempt, outcome));
    }

    fn on_release(&mut self, attempt: &Attempt) {
        self.in_flight[attempt.identity.0] -= 1;
        self.total_in_flight -= 1;
    }

    fn on_report(&mut self, identity: IdentityId, report: Report, _: &mut GateContext) {
        if report == Report::Replaced {
            self.sizing.forget(identity.0);
        }
    }

    fn limit(&self, identity: IdentityView<'_>, now: Instant) -> Option<usize> {
        let load = self.load(identity.id(), identity.signals().hint, Priority::Normal, now);
        Some(self.limit_for(&load))
    }
}
