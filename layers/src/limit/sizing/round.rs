//! Measures latency against load, over a batch of attempts.

use std::ops::RangeInclusive;

/// The attempts are chosen as they are sent, not as they end: the first to end are the fastest.
#[derive(Clone, Debug)]
pub(super) struct Round {
    size: usize,
    /// The burst that follows a change is not typical of the new load, so it is let pass.
    is_open: bool,
    members: Option<RangeInclusive<u64>>,
    sent: usize,
    ended: usize,
    overtaken: usize,
    in_flight_sum: usize,
    answers: f64,
    latency_sum: f64,
    latency_squares: f64,
    fastest: f64,
}

/// The means of one round.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measure {
    pub(super) in_flight: f64,
    pub(super) latency: f64,
    /// The standard deviation of one latency, as a share of the mean.
    pub(super) spread: f64,
    pub(super) answers: f64,
    pub(super) fastest: f64,
}

impl Measure {
    /// The standard deviation of the mean latency, as a share of it.
    pub(super) fn error(&self) -> f64 {
        self.spread / self.answers.sqrt()
    }
}

impl Round {
    pub(super) fn new(size: usize, is_open: bool) -> Self {
        Self {
            size,
            is_open,
            members: None,
            sent: 0,
            ended: 0,
            overtaken: 0,
            in_flight_sum: 0,
            answers: 0.0,
            latency_sum: 0.0,
            latency_squares: 0.0,
            fastest: f64::INFINITY,
        }
    }

    pub(super) fn sent(&mut self, attempt: u64, in_flight: usize) {
        if self.is_open && self.sent < self.size {
            self.members =
                Some(self.members.as_ref().map_or(attempt, |members| *members.start())..=attempt);
            self.sent += 1;
            self.in_flight_sum += in_flight;
        }
    }

    /// Returns whether the round is over.
    pub(super) fn ended(&mut self, attempt: u64, latency: Option<f64>) -> bool {
        self.is_open = true;
        if !self.members.as_ref().is_some_and(|members| members.contains(&attempt)) {
            // The last few may hang. They are given up on once many later attempts have ended.
            let is_nearly_over =
                self.sent == self.size && self.ended >= self.size - self.size.div_ceil(8);
            self.overtaken += usize::from(is_nearly_over);
            return self.overtaken > 3 * self.in_flight_sum / self.size + self.size;
        }
        self.ended += 1;
        if let Some(latency) = latency {
            self.answers += 1.0;
            self.fastest = self.fastest.min(latency);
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
        let latency = self.latency()?;
        let spread =
            (self.latency_squares / self.answers / (latency * latency) - 1.0).max(0.0).sqrt();
        (self.answers * 2.0 > self.size as f64).then(|| Measure {
            in_flight: self.in_flight_sum as f64 / self.sent as f64,
            // Keeps ratios finite for a server that answers in no time.
            latency: latency.max(1e-6),
            spread,
            answers: self.answers,
            fastest: self.fastest,
        })
    }
}

/// The latency when nothing queues, over the rounds that have measured it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Base(pub(super) Measure);

impl Base {
    /// Older answers than this many are forgotten, so that the base can drift.
    const MEMORY: f64 = 200.0;

    pub(super) fn latency(self) -> f64 {
        self.0.latency
    }

    /// Whether it was measured well, and so far below `knee` that it can hold no queueing.
    pub(super) fn is_from_below(self, knee: f64) -> bool {
        2.0 * self.0.in_flight < knee && self.0.answers >= 30.0
    }

    /// Averages in a round that met no queue, or starts anew if chance cannot explain it.
    pub(super) fn with(self, now: Measure) -> Self {
        let Self(old) = self;
        if (now.latency / old.latency).ln().abs() > 3.0 * now.error().hypot(old.error()) {
            return Self(now);
        }
        let answers = old.answers + now.answers;
        let latency = old.latency + (now.latency - old.latency) * now.answers / answers;
        Self(Measure { latency, answers: answers.min(Self::MEMORY), ..now })
    }

    /// For a round that shows no queue. It counts in full at a load no higher than the base's own,
    /// or the base would be a minimum and not a mean.
    pub(super) fn at_similar_load(self, now: Measure) -> Self {
        if now.in_flight <= self.0.in_flight * 1.05 {
            Self(Measure { in_flight: self.0.in_flight, ..self.with(now).0 })
        } else {
            self.lowered_by(now)
        }
    }

    /// A queue delays every call. If some were faster than the supposed delay, the calls have
    /// become costlier on average, as when added slots all go to the costly kind.
    pub(super) fn allowing_for(self, now: Measure) -> Self {
        if now.latency - self.latency() > 2.0 * now.fastest {
            Self(Measure { latency: now.latency - now.fastest / 2.0, ..now })
        } else {
            self
        }
    }

    /// For a round that may have met a queue, and so can only show the base to be lower.
    pub(super) fn lowered_by(self, now: Measure) -> Self {
        if now.latency < self.latency() { self.with(now) } else { self }
    }
}
