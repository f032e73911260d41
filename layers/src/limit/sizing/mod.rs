//! Strategies that decide the concurrency limit.

mod aimd;
mod auto;
mod combine;
mod gradient;
mod round;
mod start;

pub use aimd::Aimd;
pub use auto::Auto;
pub(crate) use auto::leaving_room;
pub use combine::{Bounded, Smallest};
pub use gradient::Gradient;

use crate::{
    Priority,
    classify::Verdict,
    gate::{Attempt, AttemptOutcome},
};
use std::time::Duration;
use tokio::time::Instant;

/// Decides how many calls each identity may have in flight. A `usize` is a fixed limit.
///
/// One strategy serves all identities of a layer. It runs under the pool's lock, so it must be
/// quick and must not call the pool. While `limit` panics, the limit is 1. Waiting requests are
/// looked at again whenever a call ends, not as time passes.
///
/// ```
/// use dataverse_tower_layers::limit::{FollowHint, Load, Sizing};
/// use dataverse_tower_layers::{ConcurrencyLimitLayer, Pool, Priority};
///
/// /// Keeps imports to two calls at a time.
/// struct GentleImports;
///
/// impl Sizing for GentleImports {
///     fn limit(&self, load: &Load) -> usize {
///         if load.priority == Priority::Background { 2 } else { usize::MAX }
///     }
/// }
///
/// let sizing = FollowHint.bounded(4, 16).and(GentleImports);
/// let limit = ConcurrencyLimitLayer::new(&Pool::new(["a"])?, sizing);
/// # Ok::<(), tower::BoxError>(())
/// ```
pub trait Sizing: Send + 'static {
    /// The limit for a request that wants to go now.
    fn limit(&self, load: &Load) -> usize;

    /// An attempt was admitted, and `load` counts it. Later attempts have higher numbers.
    fn sent(&mut self, load: &Load, attempt: u64) {
        let _ = (load, attempt);
    }

    /// An attempt has ended, and `load` still counts it.
    fn ended(&mut self, load: &Load, sample: &Sample) {
        let _ = (load, sample);
    }

    /// From now on, this [`Load::identity`] stands for a new identity.
    fn forget(&mut self, identity: usize) {
        let _ = identity;
    }

    /// The smaller of this limit and `other`.
    fn and<S: Sizing>(self, other: S) -> Smallest<Self, S>
    where
        Self: Sized,
    {
        Smallest(self, other)
    }

    /// This limit, kept from `floor` to `ceiling`. The ceiling wins if they cross.
    fn bounded(self, floor: usize, ceiling: usize) -> Bounded<Self>
    where
        Self: Sized,
    {
        Bounded { inner: self, floor, ceiling }
    }
}

/// One identity at one moment, as a [`Sizing`] strategy sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Load {
    /// A small number that stands for the identity, fit to index a `Vec`.
    pub identity: usize,
    /// Its calls in flight through this layer.
    pub in_flight: usize,
    /// The calls in flight of all identities.
    pub total_in_flight: usize,
    /// How many identities the layer has seen.
    pub identities: usize,
    /// Its latest `x-ms-dop-hint`.
    pub hint: Option<usize>,
    /// The priority of the request in question.
    pub priority: Priority,
    /// The most urgent priority that the pool expects: see [`GateContext::most_urgent`].
    ///
    /// [`GateContext::most_urgent`]: crate::gate::GateContext::most_urgent
    pub most_urgent: Priority,
    /// The present.
    pub now: Instant,
}

impl Load {
    /// The only identity, with this many `Normal` calls in flight. For a test, which can then set
    /// the other fields.
    pub fn new(in_flight: usize, now: Instant) -> Self {
        Self {
            identity: 0,
            in_flight,
            total_in_flight: in_flight,
            identities: 1,
            hint: None,
            priority: Priority::Normal,
            most_urgent: Priority::Normal,
            now,
        }
    }

    /// The identity's limit, if all identities together may have `total` calls in flight.
    pub fn share_of(&self, total: usize) -> usize {
        total.saturating_sub(self.total_in_flight - self.in_flight)
    }
}

/// An attempt that has ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// Its number, as given to [`Sizing::sent`].
    pub attempt: u64,
    /// When it was sent.
    pub sent: Instant,
    /// The calls that its identity then had in flight in all stacks, itself included.
    pub in_flight_when_sent: usize,
    /// How long it took.
    pub latency: Duration,
    /// The requests that it carried: more than one if [`BatchLayer`](crate::BatchLayer) filled it.
    pub parts: usize,
    /// Its [`Weight`](crate::Weight), or for a batch its parts.
    pub weight: usize,
    /// What it showed. `None` if it was not sent, or if its reply was not heard.
    pub verdict: Option<Verdict>,
}

impl Sample {
    /// An attempt of one request that was sent alone. For a test, which can then set the other
    /// fields.
    pub fn new(attempt: u64, sent: Instant, latency: Duration, verdict: Verdict) -> Self {
        Self {
            attempt,
            sent,
            in_flight_when_sent: 1,
            latency,
            parts: 1,
            weight: 1,
            verdict: Some(verdict),
        }
    }

    #[inline]
    pub(in crate::limit) fn of(attempt: &Attempt, outcome: &AttemptOutcome) -> Self {
        Self {
            attempt: attempt.serial.0,
            sent: attempt.admitted,
            in_flight_when_sent: attempt.in_flight,
            latency: outcome.latency,
            parts: attempt.parts.into(),
            weight: attempt.weight.into(),
            verdict: outcome.verdict,
        }
    }

    /// In seconds, if it says anything about the server's speed.
    fn latency_per_weight(&self) -> Option<f64> {
        let is_answered = self.verdict == Some(Verdict::Answered);
        is_answered.then(|| self.latency.as_secs_f64() / self.weight.max(1) as f64)
    }
}

impl Sizing for usize {
    fn limit(&self, _: &Load) -> usize {
        *self
    }
}

/// Follows the server's `x-ms-dop-hint`, up to the documented limit of 52. Until there is a hint
/// it allows 5, as Microsoft's SDK does.
#[derive(Clone, Copy, Debug, Default)]
pub struct FollowHint;

/// Dataverse's documented limit on concurrent requests.
const DOCUMENTED_LIMIT: usize = 52;

/// The lowest concurrency limit reported. The pause for passing one lasts minutes.
const LOWEST_SEEN: usize = 40;
pub(crate) const SAFE_LIMIT: usize = 32;

/// A refusal at this load comes from another client that uses the same identity.
pub(crate) const MIN_LIMIT: usize = 8;

/// The limit for an identity that was refused for concurrency with this many calls in flight.
pub(crate) fn limit_after_refusal(in_flight: usize) -> usize {
    (in_flight * 3 / 4).max(1)
}

impl Sizing for FollowHint {
    fn limit(&self, load: &Load) -> usize {
        load.hint.unwrap_or(5).min(DOCUMENTED_LIMIT)
    }
}
