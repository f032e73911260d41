use super::{
    DOCUMENTED_LIMIT, Load, Sample, Sizing,
    round::{Measure, Round},
};

/// Calls in flight, over all identities, until something is known.
const FIRST_TOTAL: f64 = 16.0;
const LEAST_TOTAL: f64 = 2.0;

/// The total settles this far past the knee, so that the backend never runs dry.
const SURPLUS: f64 = 1.1;

/// The error that a round is sized to keep its mean latency within.
const WANTED_ERROR: f64 = 0.05;

/// Rounds between looks at a lower load: at first, and at most.
const FIRST_PATIENCE: u32 = 2;
const MOST_PATIENCE: u32 = 32;

/// Allows as many calls in flight as add throughput, judged by latency.
///
/// Up to some load, the *knee*, latency stays at its base. Past it calls only queue at the server,
/// so latency grows in step with load, and the knee is `load × base ÷ latency`. The strategy
/// doubles the load until it sees queueing, and then stays a tenth past the knee.
///
/// Higher latency can also mean costlier calls or plain jitter. So it is never taken on trust: the
/// strategy lowers the load for one round, and whatever latency remains is the new base. Rounds
/// grow with the jitter, to keep their means within 5%.
///
/// All identities share one backend, so the limit is on their total, and one identity may use it
/// all. Give it a ceiling with [`bounded`](Sizing::bounded), or use [`Auto`](super::Auto).
#[derive(Clone, Debug)]
pub struct Gradient {
    total: f64,
    /// Seconds that a call takes when nothing queues.
    base: Option<f64>,
    phase: Phase,
    round: Round,
    patience: u32,
    has_hint: bool,
    /// Set when a round shows queueing, for [`Auto`](super::Auto) to take.
    pub(super) found_knee: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// No queueing has been seen, so the total is multiplied by this each round.
    Growing {
        factor: f64,
    },
    Steady {
        rounds: u32,
    },
    /// The load has been lowered from this, to see what that does to latency.
    Testing {
        before: Measure,
    },
}

impl Gradient {
    /// Starts at 16 calls in all, and at twice the server's hint once that is known and higher.
    pub fn new() -> Self {
        Self {
            total: FIRST_TOTAL,
            base: None,
            phase: Phase::Growing { factor: 2.0 },
            round: Round::new(FIRST_TOTAL as usize),
            patience: FIRST_PATIENCE,
            has_hint: false,
            found_knee: None,
        }
    }

    pub(super) fn total(&self) -> f64 {
        self.total
    }

    fn adjust(&mut self, now: Measure) {
        let base = *self.base.get_or_insert(now.latency);
        let is_first = base == now.latency;
        match self.phase {
            Phase::Testing { before } => self.conclude_test(before, now, base),
            // The callers are the limit, so there is nothing to learn but the base.
            _ if now.in_flight < self.total / 2.0 => self.base = Some(blend(base, now)),
            _ if now.latency < base * 1.05 => {
                self.base = Some(base.min(blend(base, now)));
                let factor = match self.phase {
                    Phase::Growing { factor } => factor,
                    _ => 1.2,
                };
                // In the first round the load was still building up.
                let reached = if is_first { FIRST_TOTAL } else { now.in_flight };
                self.total = self.total.max(reached * factor + 1.0);
                self.phase = Phase::Growing { factor: (factor * factor).min(2.0) };
            }
            phase => {
                let knee = now.in_flight * base / now.latency;
                let rounds = if let Phase::Steady { rounds } = phase { rounds + 1 } else { 0 };
                if past(knee) < now.in_flight * 0.8 {
                    self.test(now, knee.max(now.in_flight / 2.0));
                } else if rounds >= self.patience {
                    self.test(now, now.in_flight * 0.75);
                } else {
                    let weight = if rounds == 0 { 1.0 } else { 0.5 };
                    self.total += (past(knee) - self.total) * weight;
                    self.phase = Phase::Steady { rounds };
                }
            }
        }
    }

    fn test(&mut self, before: Measure, total: f64) {
        self.total = total.max(LEAST_TOTAL);
        self.phase = Phase::Testing { before };
    }

    fn conclude_test(&mut self, before: Measure, now: Measure, old_base: f64) {
        let eased = (before.in_flight / now.in_flight).ln();
        let relief = (before.latency / now.latency).ln();
        // Latency fell in step with load, so calls may be queueing still.
        let was_queueing = eased > 0.0 && relief > 0.8 * eased;
        let base =
            if was_queueing { old_base.min(blend(old_base, now)) } else { blend(old_base, now) };
        self.base = Some(base);

        let knee = (before.in_flight * base / before.latency).min(before.in_flight);
        let moved = (base / old_base).ln().abs() > 0.1;
        self.patience = if moved { FIRST_PATIENCE } else { (self.patience * 4).min(MOST_PATIENCE) };
        self.found_knee = (relief > 3.0 * now.error).then_some(knee);
        if past(knee) < now.in_flight * 0.8 {
            self.test(now, knee.max(now.in_flight / 2.0));
        } else {
            self.total = past(knee);
            self.phase = Phase::Steady { rounds: 0 };
        }
    }
}

fn past(knee: f64) -> f64 {
    (knee * SURPLUS + 1.0).max(LEAST_TOTAL)
}

/// A new measure of the base: averaged with the old if chance explains the difference.
fn blend(base: f64, now: Measure) -> f64 {
    match (now.latency / base).ln().abs() < 4.0 * now.error {
        true => f64::midpoint(base, now.latency),
        false => now.latency,
    }
}

impl Default for Gradient {
    fn default() -> Self {
        Self::new()
    }
}

impl Sizing for Gradient {
    fn limit(&self, load: &Load) -> usize {
        load.share_of(self.total.round() as usize)
    }

    fn sent(&mut self, load: &Load, attempt: u64) {
        self.round.sent(attempt, load.total_in_flight);
    }

    fn ended(&mut self, load: &Load, sample: &Sample) {
        if let Some(hint) = load.hint.filter(|_| !self.has_hint) {
            self.has_hint = true;
            self.total = self.total.max(2.0 * hint.min(DOCUMENTED_LIMIT) as f64);
        }
        if !self.round.ended(sample.attempt, sample.answered_in()) {
            return;
        }
        let measure = self.round.measure();
        measure.inspect(|&measure| self.adjust(measure));
        let for_jitter = measure.map_or(0.0, |measure| (measure.spread / WANTED_ERROR).powi(2));
        self.round = Round::new(for_jitter.max(self.total).clamp(FIRST_TOTAL, 1000.0) as usize);
    }
}
