use std::time::Duration;
use tokio::time::Instant;

const SAMPLES: usize = 256;
const SPACING: Duration = Duration::from_micros(100);
const SHORTEST_HOLD: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(10 * 60);

/// With no answer yet there is nothing to go by, and a short guess would let calls pile up.
pub(crate) const UNINFORMED_HOLD: Duration = Duration::from_secs(60);

/// The latencies of the most recent answers.
#[derive(Default)]
pub(super) struct Latencies {
    recent: Vec<Duration>,
    next: usize,
    next_sample: Option<Instant>,
}

impl Latencies {
    pub(super) fn record(&mut self, latency: Duration, now: Instant) {
        // Under heavy traffic a sample of the answers says as much, and costs less.
        if self.next_sample.is_some_and(|at| now < at) {
            return;
        }
        self.next_sample = Some(now + SPACING);
        match self.recent.get_mut(self.next) {
            Some(oldest) => *oldest = latency,
            None => self.recent.push(latency),
        }
        self.next = (self.next + 1) % SAMPLES;
    }

    /// How long an abandoned call is assumed to keep running: three times the 99th percentile.
    pub(super) fn abandoned_hold(&self) -> Option<Duration> {
        if self.recent.is_empty() {
            return None;
        }
        let mut samples = self.recent.clone();
        let (_, p99, _) = samples.select_nth_unstable(self.recent.len() * 99 / 100);
        Some(p99.saturating_mul(3).clamp(SHORTEST_HOLD, LONGEST_HOLD))
    }
}
