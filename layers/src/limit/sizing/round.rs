//! Measures latency against load, over a batch of attempts.

use std::ops::RangeInclusive;

/// The attempts are chosen as they are sent, not as they end: the first to end are the fastest.
#[derive(Clone, Debug)]
pub(super) struct Round {
    size: usize,
    members: Option<RangeInclusive<u64>>,
    sent: usize,
    ended: usize,
    in_flight_sum: usize,
    answers: f64,
    latency_sum: f64,
    latency_squares: f64,
}

/// The means of one round.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measure {
    pub(super) in_flight: f64,
    pub(super) latency: f64,
    /// The standard deviation of one latency, as a share of the mean.
    pub(super) spread: f64,
    /// That of the mean itself.
    pub(super) error: f64,
}

impl Round {
    pub(super) fn new(size: usize) -> Self {
        Self {
            size,
            members: None,
            sent: 0,
            ended: 0,
            in_flight_sum: 0,
            answers: 0.0,
            latency_sum: 0.0,
            latency_squares: 0.0,
        }
    }

    pub(super) fn sent(&mut self, attempt: u64, in_flight: usize) {
        if self.sent < self.size {
            self.members =
                Some(self.members.as_ref().map_or(attempt, |members| *members.start())..=attempt);
            self.sent += 1;
            self.in_flight_sum += in_flight;
        }
    }

    /// Returns whether the round is over. It does not wait for the last few, which may hang.
    pub(super) fn ended(&mut self, attempt: u64, latency: Option<f64>) -> bool {
        if !self.members.as_ref().is_some_and(|members| members.contains(&attempt)) {
            return false;
        }
        self.ended += 1;
        if let Some(latency) = latency {
            self.answers += 1.0;
            self.latency_sum += latency;
            self.latency_squares += latency * latency;
        }
        self.sent == self.size && self.ended >= self.size - self.size.div_ceil(32)
    }

    /// `None` if too few were answered to tell.
    pub(super) fn measure(&self) -> Option<Measure> {
        let latency = self.latency_sum / self.answers;
        let spread =
            (self.latency_squares / self.answers / (latency * latency) - 1.0).max(0.0).sqrt();
        (self.answers * 2.0 > self.size as f64).then(|| Measure {
            in_flight: self.in_flight_sum as f64 / self.sent as f64,
            // Keeps ratios finite for a server that answers in no time.
            latency: latency.max(1e-6),
            spread,
            error: spread / self.answers.sqrt(),
        })
    }
}
