use crate::{
    Priority,
    admission::{Attempt, CallId, Closed, Cx, Fate, Gate, Reason, Report, Serial},
    classify::Verdict,
    clock::{Backoff, after},
    pool::{BreakerState, Identity, IdentityId, IdentitySnapshot, PerIdentity},
};
use tokio::time::Instant;

pub(super) struct BreakerGate {
    pub(super) threshold: usize,
    pub(super) cooldown: Backoff,
    circuits: PerIdentity<Circuit>,
}

enum Circuit {
    Closed {
        /// The call behind each failure in a row; `None` for one that was reported.
        failures: Vec<Option<CallId>>,
        /// Attempts before this one overlapped a failure that has been counted.
        counts_from: Serial,
    },
    /// Half open once `until` has passed.
    Open { until: Instant, trips: u32, probe: Option<Serial> },
}

impl Circuit {
    fn closed(counts_from: Serial) -> Self {
        Self::Closed { failures: Vec::new(), counts_from }
    }

    fn open(trips: u32, cooldown: Backoff, now: Instant) -> Self {
        Self::Open { until: after(now, cooldown.delay(trips)), trips, probe: None }
    }
}

impl BreakerGate {
    pub(super) fn new() -> Self {
        Self { threshold: 3, cooldown: Backoff::COOLDOWN, circuits: PerIdentity::new() }
    }

    fn circuit(&mut self, id: IdentityId) -> &mut Circuit {
        self.circuits.get_or_insert_with(id, || Circuit::closed(Serial::default()))
    }

    /// Returns whether the failure opened the breaker.
    fn count_failure(
        &mut self,
        id: IdentityId,
        call: Option<CallId>,
        serial: Serial,
        cx: &Cx,
    ) -> bool {
        let (threshold, cooldown) = (self.threshold, self.cooldown);
        let circuit = self.circuit(id);
        let Circuit::Closed { failures, counts_from } = circuit else { return false };
        if serial < *counts_from || (call.is_some() && failures.contains(&call)) {
            return false;
        }
        failures.push(call);
        *counts_from = cx.next_serial();
        let trips = failures.len() >= threshold;
        if trips {
            *circuit = Circuit::open(0, cooldown, cx.now);
        }
        trips
    }
}

impl Gate for BreakerGate {
    fn poll(&mut self, identity: &mut Identity, _: Priority, cx: &mut Cx) -> Result<(), Closed> {
        match self.circuits.get(identity.id) {
            Some(&Circuit::Open { until, .. }) if cx.now < until => {
                Err(Closed::until(Reason::Broken, until))
            }
            Some(Circuit::Open { probe: Some(_), .. }) => Err(Closed::because(Reason::Broken)),
            _ => Ok(()),
        }
    }

    fn take(&mut self, identity: &Identity, attempt: &mut Attempt) {
        if let Circuit::Open { until, probe, .. } = self.circuit(identity.id)
            && attempt.admitted >= *until
        {
            probe.get_or_insert(attempt.serial);
        }
    }

    fn settle(
        &mut self,
        identity: &mut Identity,
        attempt: &Attempt,
        Fate { verdict, .. }: Fate,
        cx: &mut Cx,
    ) {
        let name = &*identity.name;
        let answered = verdict == Some(Verdict::Answered);
        let failed = matches!(verdict, Some(Verdict::Failed | Verdict::Unreachable));
        let cooldown = self.cooldown;
        let circuit = self.circuit(identity.id);
        match circuit {
            Circuit::Closed { failures, .. } if answered && !failures.is_empty() => {
                failures.clear()
            }
            Circuit::Closed { .. } if failed => {
                let opened =
                    self.count_failure(identity.id, Some(attempt.call), attempt.serial, cx);
                if opened {
                    let cause = identity.last_failure.as_deref();
                    tracing::warn!(identity = name, cause, "circuit breaker opened");
                }
            }
            Circuit::Open { probe, trips, .. } if *probe == Some(attempt.serial) => {
                *probe = None;
                if answered {
                    tracing::info!(identity = name, "circuit breaker closed");
                    *circuit = Circuit::closed(cx.next_serial());
                } else if failed {
                    *circuit = Circuit::open(trips.saturating_add(1), cooldown, cx.now);
                }
            }
            _ => {}
        }
    }

    fn report(&mut self, id: IdentityId, report: Report, cx: &mut Cx) {
        let cooldown = self.cooldown;
        match (report, self.circuit(id)) {
            (Report::Replaced | Report::Recovered, circuit) => {
                *circuit = Circuit::closed(cx.next_serial());
            }
            (Report::Unhealthy, circuit @ Circuit::Closed { .. }) => {
                *circuit = Circuit::open(0, cooldown, cx.now);
            }
            (Report::Unhealthy, Circuit::Open { until, trips, .. }) => {
                *until = after(cx.now, cooldown.delay(*trips)).max(*until);
            }
            (Report::Failure, _) => _ = self.count_failure(id, None, cx.next_serial(), cx),
        }
    }

    fn describe(&self, identity: &Identity, snapshot: &mut IdentitySnapshot, now: Instant) {
        let state = match self.circuits.get(identity.id) {
            Some(&Circuit::Open { until, .. }) if now < until => BreakerState::Open,
            Some(Circuit::Open { .. }) => BreakerState::HalfOpen,
            _ => BreakerState::Closed,
        };
        snapshot.breaker = snapshot.breaker.max(Some(state));
    }
}
