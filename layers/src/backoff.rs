use crate::clock::FOREVER;
use std::time::Duration;

/// A delay that doubles with each repeat. Up to a quarter is added at random, so that callers which
/// failed together do not try again together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a throttle that came without a usable `Retry-After`, and for a database's failover.
    pub const THROTTLE: Self = Self::new(Duration::from_secs(1), Duration::from_secs(60));
    /// For an identity that keeps failing.
    pub(crate) const COOLDOWN: Self = Self::new(Duration::from_secs(1), Duration::from_secs(30));

    /// Delays that start at `first`, and never pass `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The delay after `repeats` earlier ones.
    pub fn delay(self, repeats: u32) -> Duration {
        self.delay_with_jitter(repeats, fastrand::f64())
    }

    /// The same with a given `jitter` from 0 to 1, for waits that are to end together.
    pub fn delay_with_jitter(self, repeats: u32, jitter: f64) -> Duration {
        const MAX_JITTER: f64 = 0.25;
        let (first, longest) = (self.first.min(FOREVER), self.longest.min(FOREVER));
        let doubled = first.saturating_mul(2u32.saturating_pow(repeats));
        let base = doubled.min(longest.div_f64(1.0 + MAX_JITTER)).max(first);
        base.mul_f64(1.0 + jitter * MAX_JITTER).min(longest)
    }
}
