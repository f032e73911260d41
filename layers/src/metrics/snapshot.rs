use crate::{classify::ThrottleKind, pool::PoolSnapshot};
use std::{collections::BTreeMap, time::Duration};

/// What a [`MetricsLayer`](super::MetricsLayer) has seen since it was made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MetricsSnapshot {
    /// Calls that have ended, in any way.
    pub calls: u64,
    /// Calls that ended in a status of 400 or more.
    pub http_errors: u64,
    /// Calls that failed without being sent.
    pub not_sent: u64,
    /// Calls that failed with an unknown outcome.
    pub unknown: u64,
    /// Calls whose future was dropped.
    pub cancelled: u64,
    /// Attempts that have ended in a reply or a failure.
    pub attempts: u64,
    /// Those that were not the first of their call.
    pub retries: u64,
    /// Those that were throttled, by the limit that was hit.
    pub throttles: BTreeMap<ThrottleKind, u64>,
    /// The waits that the server asked for.
    pub retry_after: Summary,
    /// The time that attempts waited for admission.
    pub queue_wait: Summary,
    /// The time from sending an attempt to classifying its reply.
    pub attempt_time: Summary,
    /// The time of whole calls.
    pub total_time: Summary,
    /// The pools that served the calls, as they are now.
    pub pools: Vec<PoolSnapshot>,
}

/// A series of durations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// How many there were.
    pub count: u64,
    /// Their sum.
    pub total: Duration,
    /// The longest.
    pub max: Duration,
}

impl Summary {
    /// Their mean, or zero if there were none.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.count.max(1) as f64)
    }

    pub(super) fn add(&mut self, duration: Duration) {
        self.count += 1;
        self.total = self.total.saturating_add(duration);
        self.max = self.max.max(duration);
    }
}
