use crate::verdict::Signals;
use std::{sync::Arc, time::Duration};

/// The state of a [`Pool`](crate::Pool) at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolSnapshot {
    /// The name of the pool.
    pub name: Arc<str>,
    /// Its identities.
    pub identities: Vec<IdentitySnapshot>,
    /// Requests that are waiting for admission, in all stacks.
    pub waiting: usize,
    /// How long the oldest of them has waited.
    pub oldest_wait: Option<Duration>,
}

/// The state of one identity at one moment.
///
/// A layer shows here once a request has passed through it. Where several stacks have a layer of
/// the same kind, the strictest value is shown.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IdentitySnapshot {
    /// The name of the identity.
    pub name: Arc<str>,
    /// Slots taken, including those of abandoned calls that may still be running.
    pub in_flight: usize,
    /// The concurrency limit.
    pub limit: Option<usize>,
    /// The latest value of each header in which the server describes its capacity.
    pub signals: Signals,
    /// What is left of the pause.
    pub paused_for: Option<Duration>,
    /// The state of the circuit breaker.
    pub breaker: Option<BreakerState>,
    /// Whether the identity is in quarantine.
    pub quarantined: bool,
    /// Whether the last change to its shared budget failed.
    pub store_is_down: bool,
    /// The cause of the quarantine, or else of the latest failure since the last answer.
    pub trouble: Option<Arc<str>>,
}

/// The state of one identity's circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BreakerState {
    /// Requests pass.
    Closed,
    /// One request may pass, as a probe.
    HalfOpen,
    /// No request passes.
    Open,
}

impl PoolSnapshot {
    /// The identity of this name.
    pub fn identity(&self, name: &str) -> Option<&IdentitySnapshot> {
        self.identities.iter().find(|identity| &*identity.name == name)
    }
}
