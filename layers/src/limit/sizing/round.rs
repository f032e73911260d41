//! Measures latency against load, over a batch of attempts.

use super::Sample;
use std::ops::RangeInclusive;

/// A delay shorter than this, in seconds, is not worth avoiding.
pub(super) const NEGLIGIBLE_DELAY: f64 = 0.005;

/// The attempts in a round: enough to keep its mean latency within this error, in this range.
const WANTED_ERROR: f64 = 0.04;
const SIZE: (usize, usize) = (16, 1000);

/// Older answers than this many are forgotten, so that a mean can drift.
const MEMORY: f64 = 200.0;

/// The attempts are chosen as they are sent, not as they end: the first to end are the fastest.
#[derive(Clone, Debug, Default)]
pub(super) struct Round {
    size: usize,
    /// The burst that follows a change is not typical of the new load, so it is let pass.
    is_open: bool,
    members: Option<RangeInclusive<u64>>,
    sent: usize,
    ended: usize,
    overtaken: usize,
    load_sum: usize,
    answers: f64,
    weight: f64,
    latency_sum: f64,
    latency_squares: f64,
    fastest: Option<f64>,
}

/// The means of one round, or of several.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measure {
    /// The calls in flight.
    pub(super) load: f64,
    /// In seconds for each unit of weight, so that larger calls do not pass for a queue.
    pub(super) latency: f64,
    pub(super) weight: f64,
    /// The standard deviation of one latency, as a share of the mean.
    pub(super) spread: f64,
    answers: f64,
    fastest: f64,
}

/// What two measures at different loads show of the knee.
#[derive(Clone, Copy, Debug)]
pub(super) enum Finding {
    /// Neither load met a queue.
    AtLeast(f64),
    At(f64),
    /// Latency grew in step with load, so both may have met one.
    AtMost(f64),
}

impl Finding {
    /// `None` if the loads are too close to tell.
    pub(super) fn of(low: Measure, high: Measure) -> Option<Self> {
        let (span, noise) = (high.load / low.load, high.noise(&low));
        let slowdown = high.slowdown_from(&low).min(span);
        let knee = high.load / slowdown;
        if span < 1.15 {
            None
        } else if slowdown < 1.0 + 2.0 * noise {
            Some(Self::AtLeast(knee))
        } else if slowdown * (1.0 + noise) > span {
            Some(Self::AtMost(knee))
        } else {
            Some(Self::At(knee))
        }
    }
}

impl Round {
    /// The first calls after a lull. They meet no queue, so they are measured from the very first.
    pub(super) fn first() -> Self {
        Self { size: SIZE.0, is_open: true, ..Self::default() }
    }

    /// A round that is large enough for latencies of this `spread`.
    pub(super) fn next(spread: f64, load: usize) -> Self {
        let size = ((spread / WANTED_ERROR).powi(2) as usize).max(load / 2);
        Self { size: size.clamp(SIZE.0, SIZE.1), ..Self::default() }
    }

    pub(super) fn is_all_sent(&self) -> bool {
        self.sent == self.size
    }

    pub(super) fn sent(&mut self, attempt: u64, load: usize) {
        if self.is_open && !self.is_all_sent() {
            self.members =
                Some(self.members.as_ref().map_or(attempt, |all| *all.start())..=attempt);
            self.sent += 1;
            self.load_sum += load;
        }
    }

    /// Returns whether the round is over.
    pub(super) fn ended(&mut self, sample: &Sample) -> bool {
        self.is_open = true;
        if !self.members.as_ref().is_some_and(|members| members.contains(&sample.attempt)) {
            // The last few may hang. They are given up on once many later attempts have ended.
            let is_nearly_over =
                self.is_all_sent() && self.ended >= self.size - self.size.div_ceil(8);
            self.overtaken += usize::from(is_nearly_over);
            return self.overtaken > 3 * self.load_sum / self.size + self.size;
        }
        self.ended += 1;
        if let Some(latency) = sample.latency_per_weight() {
            self.answers += 1.0;
            self.weight += sample.weight as f64;
            self.fastest = Some(self.fastest.map_or(latency, |fastest| fastest.min(latency)));
            self.latency_sum += latency;
            self.latency_squares += latency * latency;
        }
        self.ended == self.size
    }

    /// The mean latency so far, which is on the low side until the round is over.
    pub(super) fn latency(&self) -> Option<f64> {
        (self.answers > 0.0).then(|| self.latency_sum / self.answers)
    }

    /// `None` if too few were answered to tell.
    pub(super) fn measure(&self) -> Option<Measure> {
        // The floor keeps ratios finite for a server that answers in no time.
        let latency = self.latency().filter(|_| self.answers * 2.0 > self.size as f64)?.max(1e-6);
        Some(Measure {
            load: self.load_sum as f64 / self.sent as f64,
            latency,
            weight: self.weight / self.answers,
            spread: (self.latency_squares / self.answers / latency.powi(2) - 1.0).max(0.0).sqrt(),
            answers: self.answers,
            fastest: self.fastest?,
        })
    }
}

impl Measure {
    /// The standard deviation of the ratio of the two latencies.
    fn noise(&self, other: &Self) -> f64 {
        let error = |of: &Self| of.spread / of.answers.sqrt();
        error(self).hypot(error(other)).max(0.025)
    }

    /// Whether neither chance nor a little drift explains the difference between their latencies.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        let change = (self.latency / other.latency).ln().abs();
        change > (3.0 * self.noise(other)).max(0.15)
            && (self.latency - other.latency).abs() * self.weight > NEGLIGIBLE_DELAY
    }

    pub(super) fn is_slower_than(&self, other: &Self) -> bool {
        self.latency > other.latency && self.differs_from(other)
    }

    /// How many times longer than those of `base` its calls may have taken because of a queue.
    fn slowdown_from(&self, base: &Self) -> f64 {
        // A queue delays every call, so it cannot be much longer than the fastest of them.
        let delay = (self.latency - base.latency).min(2.0 * self.fastest);
        if delay * self.weight < NEGLIGIBLE_DELAY { 1.0 } else { 1.0 + delay / base.latency }
    }

    /// The two as one, at the load of `later`.
    pub(super) fn and(self, later: Self) -> Self {
        let answers = self.answers + later.answers;
        let mean = |old: f64, new: f64| old + (new - old) * later.answers / answers;
        Self {
            latency: mean(self.latency, later.latency),
            spread: mean(self.spread, later.spread),
            answers: answers.min(MEMORY),
            ..later
        }
    }
}
