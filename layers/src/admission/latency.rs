//! Estimates how long the server goes on with a call whose reply nobody will hear.

use std::time::Duration;
use tokio::time::Instant;

const SAMPLES: usize = 256;
const SAMPLE_SPACING: Duration = Duration::from_micros(100);
const MIN_RUN_ON: Duration = Duration::from_secs(1);
const MAX_RUN_ON: Duration = Duration::from_secs(10 * 60);

/// With no answer yet there is nothing to go by, and a short guess would let calls pile up.
pub(crate) const DEFAULT_RUN_ON: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Latencies {
    /// Of the most recent answers.
    recent: Vec<Duration>,
    next: usize,
    next_sample: Option<Instant>,
    /// The calls that have been abandoned since the last answer, and the age of the oldest.
    abandoned: (u32, Duration),
}

impl Latencies {
    pub(super) fn record_answer(&mut self, latency: Duration, now: Instant) {
        // Under heavy traffic a sample of the answers says as much, and costs less.
        if self.next_sample.is_some_and(|at| now < at) {
            return;
        }
        self.next_sample = Some(now + SAMPLE_SPACING);
        self.abandoned = Default::default();
        match self.recent.get_mut(self.next) {
            Some(oldest) => *oldest = latency,
            None => self.recent.push(latency),
        }
        self.next = (self.next + 1) % SAMPLES;
    }

    pub(super) fn record_abandoned(&mut self, age: Duration) {
        self.abandoned = (self.abandoned.0.saturating_add(1), self.abandoned.1.max(age));
    }

    /// Three times the 99th percentile of latency. Callers leave the slow calls, which that misses,
    /// so it is at least 6 times the age of a call that was just left, and 12 times if several were.
    pub(super) fn run_on(&self) -> Option<Duration> {
        if self.recent.is_empty() {
            return None;
        }
        let mut samples = self.recent.clone();
        let (_, p99, _) = samples.select_nth_unstable(self.recent.len() * 99 / 100);
        let (count, age) = self.abandoned;
        let estimate = p99.saturating_mul(3).max(age.saturating_mul(6 * count.min(2)));
        Some(estimate.clamp(MIN_RUN_ON, MAX_RUN_ON))
    }
}
