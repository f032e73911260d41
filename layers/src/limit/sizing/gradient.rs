use super::{
    DOCUMENTED_LIMIT, Load, Sample, Sizing,
    round::{Finding, Measure, Round},
    start::Start,
};
use crate::{
    Priority,
    classify::{ThrottleKind, Verdict},
};
use std::time::Duration;
use tokio::time::Instant;

/// The total until something is known: for one or two identities, for each further one, and at most.
const FIRST_TOTAL: (usize, usize, usize) = (16, 12, 128);

/// The knee that a careful start assumes: for each identity, and the least and most for all.
const FIRST_KNEE: (usize, usize, usize) = (4, 10, 32);
const MIN_KNEE: f64 = 2.0;

/// The total as a multiple of the knee: until a queue has been seen, and from then on.
const AT_START: f64 = 2.0;
const USUALLY: f64 = 1.05;

/// The latency, in seconds, from which a queue of such calls would be felt by each priority.
const FELT_FROM: [f64; 3] = [0.2, 2.5, f64::INFINITY];

/// After a refusal for execution time the total stays at the knee for this long, since queueing may
/// be charged.
const TIME_LIMITED: Duration = Duration::from_secs(6 * 60);

/// What a test multiplies or divides the load by.
const STEP: f64 = 1.35;

/// Rounds between tests: after the knee has moved, and at most.
const REST: (u32, u32) = (4, 256);

/// Allows as many calls in flight as add throughput, judged by latency.
///
/// Up to some load, the *knee*, latency is constant. Past it calls only queue at the server, so
/// latency grows in step with load. Two loads on either side of the knee therefore give it away:
/// it is the higher load, divided by the ratio of the two latencies.
///
/// The strategy starts by allowing twice what the server is seen to deliver. Once calls queue,
/// it stays just past the knee. From then on only a test moves the knee: one round of calls at a
/// higher or lower load, compared with the rounds before and after it. Costlier calls and jitter
/// affect all three alike, and so change nothing.
///
/// Where a queue would delay the [more urgent requests](Load::most_urgent) that are expected, it is
/// *careful*: it climbs by tests from the start, and stays a little short of the knee.
///
/// All identities share one backend, so the limit is on their total, and one identity may use it
/// all. Give it a ceiling with [`bounded`](Sizing::bounded), or use [`Auto`](super::Auto).
#[derive(Clone, Debug)]
pub struct Gradient {
    /// Until a queue has been seen, the most that the server has taken without one.
    knee: f64,
    /// `None` once a queue has been seen.
    start: Option<Start>,
    round: Round,
    /// The latest rounds outside tests, for as long as they have agreed.
    usual: Option<Measure>,
    test: Option<Test>,
    rounds_until_test: u32,
    /// The rounds that were put between the last test and the next.
    last_rest: Option<u32>,
    /// The priority of the calls that are measured.
    priority: Priority,
    /// What the calls of each priority took when they were last measured, in seconds.
    latencies: [Option<f64>; 3],
    time_limited_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Test {
    total: f64,
    direction: Direction,
    /// The tests that led to it began in the other direction.
    has_turned: bool,
    /// Its round, if that showed a queue and the round after it is under way.
    result: Option<Measure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Up,
    Down,
}

impl Gradient {
    /// Starts at 16 calls for one or two identities and 12 for each further one, up to 128, or at
    /// twice the server's hint if that is higher.
    pub fn new() -> Self {
        Self {
            knee: 0.0,
            start: Some(Start::default()),
            round: Round::first(),
            usual: None,
            test: None,
            rounds_until_test: REST.0,
            last_rest: None,
            priority: Priority::Normal,
            latencies: [None; 3],
            time_limited_until: None,
        }
    }

    /// The load that the server has been seen to take without queueing.
    pub(super) fn proven_load(&self) -> f64 {
        self.knee
    }

    /// The calls that all identities together may have in flight. A test's load lasts only until its
    /// calls have been sent.
    pub(super) fn total(&self, load: &Load) -> f64 {
        match self.test {
            Some(Test { total, result: None, .. }) if !self.round.is_all_sent() => total,
            _ => self.usual_total(load),
        }
    }

    pub(super) fn note_time_limit(&mut self, now: Instant) {
        self.time_limited_until = Some(now + TIME_LIMITED);
    }

    /// The calls from now on are of another kind than those that have been measured.
    pub(super) fn begin_anew(&mut self, priority: Priority) {
        self.start = self.start.as_ref().map(|_| Start::default());
        (self.round, self.usual, self.test, self.priority) = (Round::first(), None, None, priority);
    }

    /// Calls that have not been measured are assumed to take a second.
    fn is_careful(&self, load: &Load) -> bool {
        let priority = self.priority.max(load.priority);
        let latency = self.latencies[priority as usize].unwrap_or(1.0);
        load.most_urgent < priority && latency > FELT_FROM[load.most_urgent as usize]
    }

    fn assumed_knee(&self, load: &Load) -> f64 {
        let (each, least, most) = FIRST_KNEE;
        let first = (each * load.identities).clamp(least, most).max(hint(load));
        if self.start.is_some() { self.knee.max(first as f64) } else { self.knee }
    }

    fn usual_total(&self, load: &Load) -> f64 {
        let knee = self.assumed_knee(load);
        if self.is_careful(load) {
            // A small backend needs a larger share left free, as its slots come free less often.
            (knee - 3.0).clamp(0.75 * knee, 0.9 * knee)
        } else if self.time_limited_until.is_some_and(|until| load.now < until) {
            knee
        } else if self.start.is_some() {
            let (first, further, most) = FIRST_TOTAL;
            let first = (first + further * load.identities.saturating_sub(2)).min(most);
            (AT_START * self.knee).max(first.max(2 * hint(load)) as f64)
        } else {
            USUALLY * knee
        }
    }

    /// Whether the total is what holds the load at `measure`.
    fn holds_back(&self, measure: &Measure, load: &Load) -> bool {
        measure.load > 0.8 * self.usual_total(load)
    }

    fn count_answer(&mut self, load: &Load, sample: &Sample) {
        let latency = self.usual.map(|usual| usual.latency).or(self.round.latency());
        let latency = latency.filter(|_| !self.is_careful(load));
        let Some((start, latency)) = self.start.as_mut().zip(latency) else { return };
        let latency = latency * sample.weight as f64;
        let is_queueing = start.answered(&mut self.knee, latency, load.total_in_flight, load.now);
        if is_queueing && self.usual.is_some() {
            // The highest of many counts is somewhat above their mean.
            self.end_start(0.92 * self.knee);
        }
    }

    /// What the start has found is rough, so a test follows soon.
    fn end_start(&mut self, knee: f64) {
        (self.knee, self.start, self.rounds_until_test) = (knee.max(MIN_KNEE), None, 0);
        (self.usual, self.test, self.round) = (None, None, Round::next(0.0, 0));
    }

    fn end_round(&mut self, now: Measure, load: &Load) {
        self.latencies[self.priority as usize] = Some(now.latency * now.weight);
        let Some(usual) = self.usual else { return self.usual = Some(now) };
        let Some(test) = self.test.take() else { return self.end_usual_round(usual, now, load) };
        let Some(result) = test.result else {
            // No cut is made until the round after the test has shown that the calls are the same.
            return match test.finding(usual, now) {
                Some(Finding::AtLeast(_)) | None => self.conclude(test, usual, now, load),
                _ => self.test = Some(Test { result: Some(now), ..test }),
            };
        };
        let is_same = !now.differs_from(&usual);
        let usual = *self.usual.insert(if is_same { usual.and(now) } else { now });
        if is_same || test.direction == Direction::Up && result.is_slower_than(&now) {
            self.conclude(test, usual, result, load);
        } else {
            self.rounds_until_test = 0;
        }
    }

    fn end_usual_round(&mut self, usual: Measure, now: Measure, load: &Load) {
        let (is_starting, is_careful) = (self.start.is_some(), self.is_careful(load));
        // At the start the load rises by itself, which is as good as a test. But no queue can raise
        // latency by more than the load has risen.
        let may_be_queue = now.latency / usual.latency < 1.6 * now.load / usual.load;
        match Finding::of(usual, now).filter(|_| is_starting && may_be_queue) {
            Some(Finding::At(knee) | Finding::AtMost(knee)) => return self.end_start(knee),
            Some(Finding::AtLeast(knee)) => self.knee = self.knee.max(knee),
            None => {}
        }
        if now.differs_from(&usual) {
            // Other calls may have another knee. The next round shows whether they have settled.
            self.usual = Some(now);
            if !is_careful {
                self.rounds_until_test = 0;
            }
            return;
        }
        let is_at_same_load = (now.load / usual.load).ln().abs() < 0.15;
        self.usual = Some(if is_at_same_load || is_starting { usual.and(now) } else { now });

        self.rounds_until_test = self.rounds_until_test.saturating_sub(1);
        let (is_due, is_held) = (self.rounds_until_test == 0, self.holds_back(&now, load));
        // A load that something else has capped since the start may have been queueing all along.
        let is_suspect = is_starting && now.load >= FIRST_KNEE.1 as f64;
        if is_careful && is_held && (is_due || is_starting && self.last_rest.is_none()) {
            self.begin_test(Direction::Up, false, STEP, load);
        } else if !is_careful && is_due && (is_held || is_suspect) {
            self.begin_test(Direction::Down, false, STEP, load);
        }
    }

    fn begin_test(&mut self, direction: Direction, has_turned: bool, step: f64, load: &Load) {
        let usual = self.usual_total(load);
        let total = match direction {
            Direction::Up => self.assumed_knee(load).max(usual) * step,
            Direction::Down => self.usual.map_or(usual, |measure| measure.load.min(usual)) / step,
        };
        self.test = Some(Test { total, direction, has_turned, result: None });
    }

    /// Moves the knee. If the test shows only on which side it lies, another test goes that way.
    fn conclude(&mut self, test: Test, usual: Measure, result: Measure, load: &Load) {
        let (old, is_careful) = (self.assumed_knee(load), self.is_careful(load));
        let could_use_more = match test.direction {
            Direction::Up => result.load > 0.9 * test.total,
            Direction::Down => !is_careful && self.holds_back(&usual, load),
        };
        let onward = match test.finding(usual, result) {
            Some(Finding::AtLeast(knee)) => {
                self.knee = knee.max(old);
                could_use_more.then_some(Direction::Up)
            }
            Some(Finding::AtMost(knee)) => {
                (self.knee, self.start) = (knee.min(old).max(MIN_KNEE), None);
                if test.direction == Direction::Down {
                    self.usual = Some(result);
                }
                Some(Direction::Down)
            }
            Some(Finding::At(knee)) => {
                (self.knee, self.start) = (knee.max(MIN_KNEE), None);
                None
            }
            None => None,
        };
        match onward {
            Some(Direction::Up) if is_careful => {
                self.begin_test(Direction::Up, test.has_turned, STEP, load)
            }
            Some(way) if way == test.direction => {
                self.begin_test(way, test.has_turned, STEP * STEP, load)
            }
            Some(way) if !test.has_turned => self.begin_test(way, true, STEP, load),
            _ => {
                // A careful test that meets a queue delays more urgent calls, so it is seldom repeated.
                let rest = if is_careful
                    && test.direction == Direction::Up
                    && result.is_slower_than(&usual)
                {
                    REST.1
                } else if (self.knee / old).ln().abs() > 0.15 {
                    REST.0
                } else {
                    self.last_rest.map_or(REST.0, |rest| (4 * rest).min(REST.1))
                };
                (self.rounds_until_test, self.last_rest) = (rest, Some(rest));
            }
        }
    }
}

impl Test {
    fn finding(&self, usual: Measure, result: Measure) -> Option<Finding> {
        match self.direction {
            Direction::Up => Finding::of(usual, result),
            Direction::Down => Finding::of(result, usual),
        }
    }
}

fn hint(load: &Load) -> usize {
    load.hint.unwrap_or(0).min(DOCUMENTED_LIMIT)
}

impl Default for Gradient {
    fn default() -> Self {
        Self::new()
    }
}

impl Sizing for Gradient {
    fn limit(&self, load: &Load) -> usize {
        load.share_of(self.total(load).round().max(1.0) as usize)
    }

    fn sent(&mut self, load: &Load, attempt: u64) {
        // Whatever comes after a lull may be another kind of work.
        if self.start.is_some() && load.total_in_flight == 1 {
            self.begin_anew(load.priority);
        }
        self.round.sent(attempt, load.total_in_flight);
    }

    fn ended(&mut self, load: &Load, sample: &Sample) {
        if self.round.ended(sample) {
            let (before, measure) = (self.usual, self.round.measure());
            match measure {
                Some(measure) => self.end_round(measure, load),
                None => self.test = None,
            }
            tracing::trace!(self.knee, ?self.test, ?measure, "resized");
            // A round that straddles a change of cost looks more jittery than either side of it.
            let spread = before.into_iter().chain(measure).map(|of| of.spread).reduce(f64::min);
            self.round = Round::next(spread.unwrap_or(0.0), load.total_in_flight);
        }
        match sample.verdict {
            Some(Verdict::Answered) => self.count_answer(load, sample),
            Some(Verdict::Throttled(throttle)) if throttle.kind == ThrottleKind::ExecutionTime => {
                self.note_time_limit(load.now);
            }
            _ => {}
        }
    }
}
