//! Limits the calls that each identity has in flight.
//!
//! The limit can be changed while requests run. Growth admits waiting requests at once. Shrinking
//! cancels nothing: new requests wait until enough calls have ended.
//!
//! The count lives in the layer, so all services made from it, and from its clones, share it.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{Body, ConcurrencyLimitLayer, Pool};
//! use http::{Request, Response};
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let pool = Pool::new(["a"])?;
//! let limit = ConcurrencyLimitLayer::new(&pool, 8);
//! let client = ServiceBuilder::new()
//!     .layer(limit.clone())
//!     .service_fn(async |_: Request<()>| Ok::<_, BoxError>(Response::new(Body::empty())));
//! client.clone().oneshot(Request::new(())).await?;
//!
//! limit.resize(16);
//! assert_eq!(pool.snapshot().identities[0].limit, Some(16));
//! # Ok(()) }
//! ```

mod gate;

use crate::{
    Pool,
    admission::{GateHandle, Gated, gate_service},
};
use gate::LimitGate;
use std::sync::Arc;
use tower::Layer;

/// Applies [`ConcurrencyLimit`], and is the handle that resizes it. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct ConcurrencyLimitLayer {
    gate: Arc<GateHandle>,
}

impl ConcurrencyLimitLayer {
    /// Allows each identity of `pool` this many calls in flight. At 0, requests wait.
    pub fn new(pool: &Pool, limit: usize) -> Self {
        Self { gate: GateHandle::new(pool, LimitGate::new(limit)) }
    }

    /// Changes the limit of every identity.
    pub fn resize(&self, limit: usize) {
        self.gate.update(|gate: &mut LimitGate| gate.resize(limit));
    }
}

impl<S> Layer<S> for ConcurrencyLimitLayer {
    type Service = ConcurrencyLimit<S>;

    fn layer(&self, inner: S) -> Self::Service {
        ConcurrencyLimit(Gated::new(inner, &self.gate))
    }
}

gate_service! {
    /// Limits the calls that each identity has in flight. See the [module docs](self).
    ConcurrencyLimit(S) -> S::Future
}
