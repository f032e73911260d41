use crate::{
    Backoff, Priority,
    admission::{CallId, PerIdentity, Serial},
    classify::Verdict,
    clock::after,
    gate::{
        Attempt, AttemptOutcome, Closed, Gate, GateContext, IdentityId, IdentityView, Report,
        Severity,
    },
    pool::{BreakerState, IdentitySnapshot},
};
use smol_str::SmolStr;
use std::time::Duration;
use tokio::time::Instant;

/// For this long, requests wait for the pool's probe. After that it is likely to fail.
const PROBE_GRACE: Duration = Duration::from_secs(2);

/// A request that is the probe and hangs makes way for another after this long.
const REQUEST_PROBE_TIMEOUT: Duration = Duration::from_secs(30);

const FAILING: &str = "every identity is failing";

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) threshold: usize,
    pub(super) cooldown: Backoff,
}

pub(super) struct BreakerGate {
    settings: Settings,
    circuits: PerIdentity<Circuit>,
}

#[derive(Default)]
struct Circuit {
    name: SmolStr,
    has_credential: bool,
    /// The call behind each failure in a row.
    failures: Vec<CallId>,
    /// Attempts before this one overlapped an event that has been counted, so they say nothing new.
    counts_from: Serial,
    /// The cooldowns since it was last closed.
    trips: u32,
    state: State,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Closed,
    /// A probe is due at `until`.
    Open {
        until: Instant,
        /// Only requests that are not interactive have failed lately, and the pool cannot probe.
        spares_interactive: bool,
    },
    /// The pool is asking `WhoAmI`.
    PoolProbe {
        since: Instant,
    },
    RequestProbe {
        since: Instant,
        attempt: Serial,
        spares_interactive: bool,
    },
}

impl BreakerGate {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, circuits: PerIdentity::new() }
    }

    fn circuit(&mut self, id: IdentityId) -> &mut Circuit {
        self.circuits.get_or_insert_with(id, Circuit::default)
    }
}

impl Circuit {
    /// Returns whether the failure is the last that `threshold` allows.
    fn count_failure(&mut self, call: CallId, threshold: usize, cx: &GateContext) -> bool {
        if !self.failures.contains(&call) {
            self.failures.push(call);
            self.counts_from = cx.next_serial();
        }
        self.failures.len() >= threshold
    }

    fn open(&mut self, spares_interactive: bool, cooldown: Backoff, cx: &GateContext) {
        if self.trips == 0 {
            tracing::warn!(identity = &*self.name, "circuit breaker opened");
        }
        let until = after(cx.now(), cooldown.delay(self.trips));
        self.state = State::Open { until, spares_interactive };
        (self.trips, self.counts_from) = (self.trips.saturating_add(1), cx.next_serial());
    }

    fn close(&mut self, cx: &GateContext) {
        if self.trips > 0 {
            tracing::info!(identity = &*self.name, "circuit breaker closed");
        }
        (self.state, self.trips, self.counts_from) = (State::Closed, 0, cx.next_serial());
        self.failures.clear();
    }

    fn start_pool_probe(&mut self, id: IdentityId, cx: &mut GateContext) {
        self.state = State::PoolProbe { since: cx.now() };
        cx.probe(id);
    }

    /// When a request may next go as the probe.
    fn probe_due(&self) -> Option<(Instant, bool)> {
        match self.state {
            State::Open { until, spares_interactive } => Some((until, spares_interactive)),
            State::RequestProbe { since, spares_interactive, .. } => {
                Some((since + REQUEST_PROBE_TIMEOUT, spares_interactive))
            }
            State::Closed | State::PoolProbe { .. } => None,
        }
    }
}

impl Gate for BreakerGate {
    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        let circuit = self.circuit(identity.id());
        if circuit.name.is_empty() || circuit.has_credential != identity.has_credential() {
            (circuit.name, circuit.has_credential) =
                (identity.name().into(), identity.has_credential());
        }
        let is_due = circuit.probe_due().is_some_and(|(due, _)| due <= cx.now());
        if is_due && circuit.has_credential {
            circuit.start_pool_probe(identity.id(), cx);
        }
        let failing = Closed::new(Severity::Broken, FAILING).may_fail_open();
        match (circuit.state, circuit.probe_due()) {
            (State::PoolProbe { since }, _) if cx.now() < since + PROBE_GRACE => {
                let pending = Closed::new(Severity::Pending, "the server is being probed");
                Err(pending.recheck_at(since + PROBE_GRACE))
            }
            (State::PoolProbe { .. }, _) => Err(failing),
            (_, None) => Ok(()),
            (_, Some((_, spares))) if is_due || spares && priority == Priority::Interactive => {
                Ok(())
            }
            (State::Open { until, .. }, _) => Err(failing.until(until)),
            (_, Some((due, _))) => Err(failing.recheck_at(due)),
        }
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        let circuit = self.circuit(attempt.identity);
        if let Some((due, spares_interactive)) = circuit.probe_due()
            && due <= attempt.admitted
        {
            let (since, attempt) = (attempt.admitted, attempt.serial);
            circuit.state = State::RequestProbe { since, attempt, spares_interactive };
        }
    }

    fn on_finish(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, cx: &mut GateContext) {
        let Settings { threshold, cooldown } = self.settings;
        let circuit = self.circuit(attempt.identity);
        let is_news = attempt.serial >= circuit.counts_from;
        let is_closed = matches!(circuit.state, State::Closed);
        let is_probe = matches!(circuit.state, State::RequestProbe { attempt: own, .. } if own == attempt.serial);
        // A refused connection is no fault of any request's.
        let may_be_the_request = outcome.verdict == Some(Verdict::Failed);
        let spares_interactive = may_be_the_request
            && !circuit.has_credential
            && attempt.priority != Priority::Interactive;
        match outcome.verdict {
            Some(Verdict::Answered) if is_closed && circuit.failures.is_empty() => {}
            Some(Verdict::Answered) if is_closed => circuit.failures.clear(),
            Some(Verdict::Answered) if is_news => circuit.close(cx),
            Some(Verdict::Failed | Verdict::Unreachable) if is_news && is_closed => {
                let is_last = circuit.count_failure(attempt.call, threshold, cx);
                if is_last && may_be_the_request && circuit.has_credential {
                    circuit.start_pool_probe(attempt.identity, cx);
                } else if is_last {
                    circuit.open(spares_interactive, cooldown, cx);
                }
            }
            Some(Verdict::Failed | Verdict::Unreachable)
                if is_probe || is_news && !attempt.is_forced =>
            {
                circuit.open(spares_interactive, cooldown, cx);
            }
            _ if is_probe => {
                circuit.state = State::Open { until: cx.now(), spares_interactive: false };
            }
            _ => {}
        }
    }

    fn on_report(&mut self, id: IdentityId, report: Report, cx: &mut GateContext) {
        let cooldown = self.settings.cooldown;
        let circuit = self.circuit(id);
        match (report, circuit.state) {
            (Report::Replaced, _) => *circuit = Circuit::default(),
            (Report::Recovered, _) | (Report::ProbeAnswered, State::PoolProbe { .. }) => {
                circuit.close(cx);
            }
            (Report::ProbeFailed, State::Closed | State::PoolProbe { .. }) => {
                circuit.open(false, cooldown, cx);
            }
            (Report::Unhealthy, state) => {
                // Repeated reports keep it open, and do not lengthen the cooldown.
                circuit.trips -=
                    u32::from(matches!(state, State::Open { .. }) && circuit.trips > 0);
                circuit.open(false, cooldown, cx);
            }
            _ => {}
        }
    }

    fn describe(&self, identity: IdentityId, snapshot: &mut IdentitySnapshot, now: Instant) {
        let state = match self.circuits.get(identity).map_or(State::Closed, |own| own.state) {
            State::Closed => BreakerState::Closed,
            State::Open { until, .. } if now < until => BreakerState::Open,
            _ => BreakerState::HalfOpen,
        };
        snapshot.breaker = snapshot.breaker.max(Some(state));
    }
}
