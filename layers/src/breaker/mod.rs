//! Stops using an identity that keeps failing, until a probe gets through.
//!
//! Three failures in a row make the breaker suspect an identity: connect errors, timeouts, resets,
//! 502 to 504, and other server errors that are not Dataverse's own. Attempts that overlap count
//! once, and so do the attempts of one request. Any answer, even a 404, resets the count. Throttles
//! neither count nor reset.
//!
//! The pool then probes with a `WhoAmI` of its own, while requests wait. If that is answered, the
//! failures were those of some route, such as one table with a broken plug-in, and all goes on. If
//! not, the breaker opens, and the pool probes again after a cooldown of 1 s, doubling to 30 s.
//! Connect errors open it with no first probe.
//!
//! An identity that has no credential cannot be probed like that, so its breaker opens at once, and
//! the probe is the next request. Interactive requests then go on passing until one of them fails.
//!
//! An identity that needs a person, such as one with an expired secret, is quarantined by the
//! [`auth`](crate::auth) layer or through [`Pool::quarantine`].
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{pool::BreakerState, Body, CircuitBreakerLayer, Pool};
//! use http::{Request, Response};
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let pool = Pool::new(["a"])?;
//! let client = ServiceBuilder::new()
//!     .layer(CircuitBreakerLayer::new(&pool))
//!     .service_fn(async |_: Request<()>| Response::builder().status(503).body(Body::empty()));
//!
//! for _ in 0..3 {
//!     client.clone().oneshot(Request::new(())).await?;
//! }
//! assert_eq!(pool.snapshot().identities[0].breaker, Some(BreakerState::Open));
//! # Ok(()) }
//! ```

mod gate;

use crate::{
    Backoff, Pool,
    gate::{GateHandle, GatedBy, gate_service},
};
use gate::{BreakerGate, Settings};
use std::{sync::Arc, time::Duration};
use tower::Layer;

/// Applies [`CircuitBreaker`]. See the [module docs](self).
///
/// Clones of the layer, and all services made from them, share one breaker per identity. Changing a
/// setting makes new breakers, and leaves those of the clones as they are.
#[derive(Clone, Debug)]
pub struct CircuitBreakerLayer {
    gate: Arc<GateHandle>,
    settings: Settings,
}

impl CircuitBreakerLayer {
    /// A breaker for each identity of `pool`.
    pub fn new(pool: &Pool) -> Self {
        Self::with(pool, Settings { threshold: 3, cooldown: Backoff::COOLDOWN })
    }

    /// How many failures in a row make the breaker act. The default is 3.
    #[must_use]
    pub fn failures(self, failures: usize) -> Self {
        Self::with(self.gate.pool(), Settings { threshold: failures, ..self.settings })
    }

    /// The first cooldown and the longest. The defaults are 1 and 30 seconds.
    #[must_use]
    pub fn cooldown(self, first: Duration, longest: Duration) -> Self {
        let cooldown = Backoff::new(first, longest);
        Self::with(self.gate.pool(), Settings { cooldown, ..self.settings })
    }

    fn with(pool: &Pool, settings: Settings) -> Self {
        Self { gate: GateHandle::public(pool, BreakerGate::new(settings)), settings }
    }
}

impl<S> Layer<S> for CircuitBreakerLayer {
    type Service = CircuitBreaker<S>;

    fn layer(&self, inner: S) -> Self::Service {
        CircuitBreaker(GatedBy::new(inner, &self.gate))
    }
}

gate_service! {
    /// Holds back identities that keep failing. See the [module docs](self).
    CircuitBreaker
}
