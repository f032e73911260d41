use super::{
    DOCUMENTED_LIMIT, LOWEST_SEEN, Load, SAFE_LIMIT, Sample, Sizing,
    round::{Base, Measure, Round},
    throughput::Throughput,
};

use crate::classify::{ThrottleKind, Verdict};
use std::time::Duration;
use tokio::time::Instant;

/// Calls in flight until something is known: for each identity, and the least and most for all.
const FIRST_EACH: usize = 8;
const FIRST_TOTAL: (usize, usize) = (16, 64);
const MIN_TOTAL: f64 = 2.0;

/// What the total is multiplied by in one step of growth: at first, and at most.
const GAIN: (f64, f64) = (1.12, 2.0);

/// The attempts in a round: enough to keep its mean latency within this error, in this range.
const WANTED_ERROR: f64 = 0.05;
const ROUND: (usize, usize) = (16, 1000);

/// Rounds between looks at a lower load: at first, and at most.
const PROBE_ROUNDS: (u32, u32) = (2, 32);

/// The total settles this far past the knee, so that the backend never runs dry.
const SURPLUS: f64 = 1.1;

/// After a refusal for execution time the budget is the limit, and queueing may be charged to it.
/// So for a little over one window, this share of the total is used: it undoes the surplus.
const TIME_LIMITED: (Duration, f64) = (Duration::from_secs(6 * 60), 0.88);

/// Allows as many calls in flight as add throughput, judged by latency.
///
/// Up to some load, the *knee*, latency stays at its base. Past it calls only queue at the server,
/// so latency grows in step with load, and the knee is `load × base ÷ latency`. The strategy
/// allows twice what the server is seen to deliver until it sees queueing, and then stays a tenth
/// past the knee. While execution time is short it stays at the knee, as queueing may be charged.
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
    base: Option<Base>,
    phase: Phase,
    round: Round,
    /// The round began with nothing in flight, so its calls met no queue.
    from_idle: bool,
    throughput: Throughput,
    /// The parts of the latest answer. Latencies are for one part.
    parts: f64,

    served: f64,
    /// Rounds that have shown queueing since the last test, and how many make the next one due.
    untested: u32,
    probe_rounds: u32,
    time_limited_until: Option<Instant>,

    /// Set when a test shows queueing, for [`Auto`](super::Auto) to take.
    pub(super) found_knee: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// No queueing has ever been seen. Once the load has levelled off the base may go stale.
    Starting {
        is_fresh: bool,
    },
    /// None has been seen lately, so the load was last multiplied by this.
    Growing {
        gain: f64,
    },
    Steady,
    /// The load has been lowered from this, to see what that does to latency.
    Testing {
        before: Measure,
    },
}

impl Gradient {
    /// Starts at 8 calls for each identity, from 16 to 64 in all, or at twice the server's hint if
    /// that is higher.
    pub fn new() -> Self {
        Self {
            total: FIRST_TOTAL.0 as f64,
            base: None,
            phase: Phase::Starting { is_fresh: true },
            round: Round::new(ROUND.0, true),
            from_idle: true,
            throughput: Throughput::default(),
            parts: 1.0,

            served: 0.0,
            untested: 0,
            probe_rounds: PROBE_ROUNDS.0,
            time_limited_until: None,
            found_knee: None,
        }
    }

    /// A load that the backend has been seen to serve without queueing, or else the first total.
    pub(super) fn served(&self) -> f64 {
        self.served.max(FIRST_TOTAL.0 as f64).min(self.total / SURPLUS)
    }

    /// The most for one identity. The hint can be wrong, so the risk of passing the lowest limit seen
    /// is taken only once the backend has shown a use for it.
    pub(super) fn max_each(&self, load: &Load) -> usize {
        let hint = load.hint.unwrap_or(0).clamp(SAFE_LIMIT, DOCUMENTED_LIMIT);
        let is_of_use = || self.served() >= 0.9 * (LOWEST_SEEN * load.identities) as f64;
        if hint <= LOWEST_SEEN || is_of_use() { hint } else { LOWEST_SEEN }
    }

    pub(super) fn total_for(&mut self, load: &Load) -> usize {
        self.start(load);
        self.limit(load)
    }

    /// Execution time has run out.
    pub(super) fn note_time_limit(&mut self, now: Instant) {
        self.time_limited_until = Some(now + TIME_LIMITED.0);
    }

    pub(super) fn has_met_knee(&self) -> bool {
        !matches!(self.phase, Phase::Starting { .. })
    }

    fn start(&mut self, load: &Load) {
        if let Phase::Starting { .. } = self.phase {
            let by_hint = 2 * load.hint.unwrap_or(0).min(DOCUMENTED_LIMIT);
            let first = (FIRST_EACH * load.identities).min(FIRST_TOTAL.1).max(by_hint);
            self.total = self.total.max(first as f64);
        }
    }

    /// Overshoots the knee by no more than the gain, however late a round shows it.
    fn ramp_up(&mut self, load: &Load, parts: usize) {
        let Phase::Starting { is_fresh } = self.phase else { return };
        let settled = self.base.filter(|_| !self.from_idle);
        let Some(base) = settled.map(Base::latency).or(self.round.latency()) else { return };
        self.parts = parts as f64;
        let serving = self.throughput.answered(base * self.parts, self.total, load.now);
        self.total = self.total.max(serving * GAIN.1);

        let in_flight = load.total_in_flight as f64;
        if let Some(settled) = settled.filter(|_| is_fresh)
            && in_flight > (1.5 * serving).max(0.9 * self.total)
            && self.throughput.has_levelled(base * self.parts, load.now)
        {
            let before = Measure { in_flight, latency: base * in_flight / serving, ..settled.0 };
            self.test(before, serving);
            self.begin_round(settled.0.spread);
        }
    }

    fn adjust(&mut self, now: Measure, at: Instant) {
        let base = *self.base.insert(self.base.map_or(Base(now), |base| base.allowing_for(now)));
        let ratio = now.latency / base.latency();
        if !self.from_idle {
            self.served = now.in_flight / ratio.max(1.0);
        }
        let noise = now.error().hypot(base.0.error()).max(0.025);
        let (is_queueing, is_clear) = (ratio > 1.0 + 2.0 * noise, ratio < 1.0 + noise);
        match self.phase {
            _ if self.from_idle && now.in_flight < 0.7 * self.total => {
                self.base = Some(base.with(now))
            }
            Phase::Testing { before } => self.conclude_test(before, now, base),
            Phase::Starting { .. } if !is_queueing => {
                self.base = Some(base.at_similar_load(now));
                self.phase = Phase::Starting {
                    is_fresh: !self.throughput.has_levelled(base.latency() * self.parts, at),
                };
            }
            Phase::Growing { gain } if is_clear => {
                self.base = Some(base.at_similar_load(now));
                self.grow(now, (gain * gain).min(GAIN.1));
            }
            // At the knee there is no queue to measure, and acting on jitter would wear the total down.
            Phase::Steady
                if self.time_limited_until.is_some() && ratio < 1.0 + (3.0 * noise).max(0.15) => {}
            // The callers are the limit, so the base is all there is to learn.
            _ if now.in_flight < (self.total / 2.0).min(FIRST_TOTAL.0 as f64) => {
                self.base = Some(base.with(now))
            }
            // Something else held the load back, so it says nothing about the total.
            _ if !is_queueing && now.in_flight < 0.9 * self.total => {
                self.base = Some(base.at_similar_load(now))
            }
            _ if is_clear => {
                self.base = Some(base.lowered_by(now));
                self.grow(now, GAIN.0);
            }
            phase => {
                let knee = now.in_flight / ratio;
                self.untested += 1;
                if past(knee) < now.in_flight * 0.8 {
                    // An old base may be for cheaper calls, and a small step is enough to find that out.
                    let is_fresh = matches!(phase, Phase::Starting { is_fresh: true });
                    self.test(now, if is_fresh { knee } else { now.in_flight * 0.7 });
                } else if self.untested
                    > self.probe_rounds.max(if base.is_from_below(knee) { 8 } else { 0 })
                {
                    // A small backend may have been queueing even while the base was measured.
                    let is_suspect =
                        self.probe_rounds == PROBE_ROUNDS.0 && 2.0 * base.0.in_flight > knee;
                    self.test(now, now.in_flight * if is_suspect { 0.6 } else { 0.8 });
                } else {
                    let weight = if let Phase::Steady = phase { 0.5 } else { 1.0 };
                    self.total += (past(knee) - self.total) * weight;
                    self.phase = Phase::Steady;
                }
            }
        }
    }

    fn grow(&mut self, from: Measure, gain: f64) {
        self.total = self.total.max(from.in_flight * gain + 0.5);
        self.phase = Phase::Growing { gain };
    }

    fn test(&mut self, before: Measure, total: f64) {
        self.total = total.max(before.in_flight * 0.45).max(MIN_TOTAL);
        self.phase = Phase::Testing { before };
    }

    fn conclude_test(&mut self, before: Measure, now: Measure, old: Base) {
        let eased = (before.in_flight / now.in_flight).ln();
        let excess = (before.latency / old.latency()).ln();
        let relief = (before.latency / now.latency).ln();
        let base = if relief < 0.3 * eased.min(excess) {
            // Load made no difference, so neither round met a queue.
            old.with(before).with(now)
        } else if eased < excess + 0.05 || relief > 0.8 * eased {
            // The load was not clearly below the knee, so calls may be queueing still.
            old.lowered_by(now)
        } else {
            old.with(now)
        };
        self.base = Some(base);

        let knee = (before.in_flight * base.latency() / before.latency).min(before.in_flight);
        let has_moved = (base.latency() / old.latency()).ln().abs() > 0.1;
        if has_moved {
            self.probe_rounds = PROBE_ROUNDS.0;
        } else if eased > excess + 0.05 {
            self.probe_rounds = (self.probe_rounds * 4).min(PROBE_ROUNDS.1);
        }
        self.untested = 0;
        self.found_knee = (relief > 3.0 * now.error()).then_some(knee);
        if past(knee) < now.in_flight * 0.8 {
            self.test(now, knee);
        } else {
            self.total = past(knee);
            self.phase = Phase::Steady;
        }
    }

    fn begin_round(&mut self, spread: f64) {
        // Precision matters once the total has settled; until then, speed does.
        let share = match self.phase {
            Phase::Steady => 1.0,
            Phase::Testing { before } if self.total > 0.75 * before.in_flight => 1.0,
            _ => 0.4,
        };
        let size = (spread / WANTED_ERROR).powi(2).max(self.total * share) as usize;
        (self.round, self.from_idle) = (Round::new(size.clamp(ROUND.0, ROUND.1), false), false);
    }
}

fn past(knee: f64) -> f64 {
    (knee * SURPLUS + 0.5).max(MIN_TOTAL)
}

impl Default for Gradient {
    fn default() -> Self {
        Self::new()
    }
}

impl Sizing for Gradient {
    fn limit(&self, load: &Load) -> usize {
        let is_time_limited =
            self.time_limited_until.is_some() && matches!(self.phase, Phase::Steady);
        load.share_of(
            (self.total * if is_time_limited { TIME_LIMITED.1 } else { 1.0 }).round() as usize
        )
    }

    fn sent(&mut self, load: &Load, attempt: u64) {
        self.start(load);
        // Whatever comes after a lull may be another kind of work.
        if load.total_in_flight == 1 && self.total > 2.0 * MIN_TOTAL {
            let size = ((self.total / 3.0) as usize).clamp(ROUND.0, ROUND.1);
            (self.round, self.from_idle) = (Round::new(size, true), true);
            self.throughput = Throughput::default();
            if let Phase::Starting { is_fresh } = &mut self.phase {
                (*is_fresh, self.base) = (true, None);
            }
        }
        self.round.sent(attempt, load.total_in_flight);
    }

    fn ended(&mut self, load: &Load, sample: &Sample) {
        self.start(load);
        let is_over = self.round.ended(sample.attempt, sample.per_part());
        if is_over {
            self.time_limited_until.take_if(|until| *until <= load.now);
            let measure = self.round.measure();
            if let Some(measure) = measure {
                self.adjust(measure, load.now);
            }
            // A round that straddles a change of cost looks more jittery than either side of it.
            let spreads = measure
                .into_iter()
                .chain(self.base.map(|base| base.0))
                .map(|measure| measure.spread);
            self.begin_round(spreads.reduce(f64::min).unwrap_or(0.0));
            tracing::trace!(total = self.total, phase = ?self.phase, ?measure, "resized");
        }
        match sample.verdict {
            Some(Verdict::Answered) => self.ramp_up(load, sample.parts),
            Some(Verdict::Throttled(throttle)) if throttle.kind == ThrottleKind::ExecutionTime => {
                self.note_time_limit(load.now);
            }
            _ => {}
        }
    }
}
