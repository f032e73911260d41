//! Stops using an identity that keeps failing, until a probe gets through.
//!
//! The breaker opens after three failures in a row: connect errors, timeouts, resets, 502 to 504,
//! and other server errors that are not Dataverse's own. Attempts that overlap count once, and so
//! do the attempts of one request, so neither one blip nor one bad request opens it. Any answer,
//! even a 404, resets the count. Throttles neither count nor reset.
//!
//! After a cooldown of 1 s, doubling to 30 s, one request passes as a probe. An answer closes the
//! breaker and a failure opens it again. On any other exit the next request is the probe.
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
    Pool,
    admission::{GateHandle, Gated, gate_service},
    clock::Backoff,
};
use gate::BreakerGate;
use std::{sync::Arc, time::Duration};
use tower::Layer;

/// Applies [`CircuitBreaker`]. See the [module docs](self).
///
/// Clones of the layer, and all services made from them, share one breaker per identity.
#[derive(Clone, Debug)]
pub struct CircuitBreakerLayer {
    gate: Arc<GateHandle>,
}

impl CircuitBreakerLayer {
    /// A breaker for each identity of `pool`.
    pub fn new(pool: &Pool) -> Self {
        Self { gate: GateHandle::new(pool, BreakerGate::new()) }
    }

    /// How many failures in a row open the breaker. The default is 3.
    #[must_use]
    pub fn failures(self, failures: usize) -> Self {
        self.gate.update(|gate: &mut BreakerGate| gate.threshold = failures);
        self
    }

    /// The first cooldown and the longest. The defaults are 1 and 30 seconds.
    #[must_use]
    pub fn cooldown(self, first: Duration, longest: Duration) -> Self {
        self.gate.update(|gate: &mut BreakerGate| gate.cooldown = Backoff::new(first, longest));
        self
    }
}

impl<S> Layer<S> for CircuitBreakerLayer {
    type Service = CircuitBreaker<S>;

    fn layer(&self, inner: S) -> Self::Service {
        CircuitBreaker(Gated::new(inner, &self.gate))
    }
}

gate_service! {
    /// Holds back identities that keep failing. See the [module docs](self).
    CircuitBreaker, signs: false
}
