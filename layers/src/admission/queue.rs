use super::{GateHandle, gates::GateSet, line::Line};
use crate::{
    Pool, WaitLimit,
    balance::{Strategy, WhenUnavailable},
    classify::{Classify, DataverseClassifier},
    handle::Handle,
};
use std::{sync::Arc, time::Duration};

pub(super) type QueueKey = usize;

/// The waiting requests of one balancer, and the gates that it takes for them.
pub(super) struct Queue {
    pub(super) strategy: Box<dyn Strategy>,
    pub(super) is_ranked: bool,
    pub(super) settings: Settings,
    pub(super) gates: GateSet,
    pub(super) line: Line,
    /// A long wait has been logged, and no new request has found the line empty since.
    pub(super) stall_logged: bool,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) when_unavailable: WhenUnavailable,
    pub(crate) wait_limit: Option<WaitLimit>,
    pub(crate) most_waiting: usize,
    pub(crate) pause_cap: Option<Duration>,
    pub(crate) attempt_timeout: Duration,
    pub(crate) classifier: Arc<dyn Classify>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            when_unavailable: WhenUnavailable::Wait,
            wait_limit: None,
            most_waiting: 10_000,
            pause_cap: None,
            attempt_timeout: Duration::from_secs(4 * 60),
            classifier: Arc::new(DataverseClassifier),
        }
    }
}

/// Owns a queue that lives under its pool's lock.
pub(crate) struct QueueHandle {
    pub(crate) pool: Pool,
    pub(super) key: QueueKey,
    /// A copy, to be read without the lock.
    pub(super) settings: Settings,
}

impl QueueHandle {
    pub(crate) fn new(
        pool: &Pool,
        strategy: Box<dyn Strategy>,
        settings: Settings,
        gate: Option<&GateHandle>,
    ) -> Handle<Self> {
        let queue = Queue {
            is_ranked: strategy.is_ranking(),
            strategy,
            settings: settings.clone(),
            gates: gate.iter().map(|gate| gate.key).collect(),
            line: Line::default(),
            stall_logged: false,
        };
        let key = pool.0.with(|state| state.queues.insert(queue));
        Handle::new(Self { pool: pool.clone(), key, settings })
    }
}

impl Drop for QueueHandle {
    fn drop(&mut self) {
        // Dropped outside the lock, since a user's strategy may own a layer of this pool.
        let _queue = self.pool.0.with(|state| state.queues.remove(self.key));
    }
}

impl std::fmt::Debug for QueueHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.pool.fmt(f)
    }
}
