//! Arithmetic on time.

use std::time::Duration;
use tokio::time::Instant;

/// Stands in for any longer duration, as it does in tokio's own timers.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

pub(crate) fn after(start: Instant, delay: Duration) -> Instant {
    start + delay.min(FOREVER)
}

/// Sets `deadline` to `at` unless it is as early already. Returns whether it moved.
#[inline]
pub(crate) fn bring_forward(deadline: &mut Option<Instant>, at: Instant) -> bool {
    let is_sooner = deadline.is_none_or(|deadline| at < deadline);
    if is_sooner {
        *deadline = Some(at);
    }
    is_sooner
}

/// Takes a latency, in seconds, into a moving average over about the last eight.
pub(crate) fn smooth(average: &mut Option<f64>, latency: f64) {
    *average = Some(average.map_or(latency, |mean| mean + (latency - mean) / 8.0));
}

/// A delay that doubles with each repeat, with jitter that never takes it below `first`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a throttle that came without a usable `Retry-After`.
    pub(crate) const THROTTLE: Self = Self::new(Duration::from_secs(1), Duration::from_secs(60));
    /// For an identity that keeps failing.
    pub(crate) const COOLDOWN: Self = Self::new(Duration::from_secs(1), Duration::from_secs(30));

    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    pub(crate) fn delay(self, repeats: u32) -> Duration {
        const JITTER: f64 = 1.25;
        let (first, longest) = (self.first.min(FOREVER), self.longest.min(FOREVER));
        let doubled = first.saturating_mul(2u32.saturating_pow(repeats));
        let base = doubled.min(longest.div_f64(JITTER)).max(first);
        base.mul_f64(1.0 + fastrand::f64() * (JITTER - 1.0)).min(longest)
    }
}
