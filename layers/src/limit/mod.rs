//! Limits the calls that each identity has in flight.
//!
//! The limit is a number, or a [`Sizing`] strategy:
//!
//! | Strategy | Limit |
//! |---|---|
//! | [`Auto`] | what the server can use, with room kept for more urgent requests; the recommended one |
//! | [`FollowHint`] | the server's `x-ms-dop-hint` |
//! | [`Aimd`] | cut on a concurrency refusal, and grown back slowly |
//! | [`Gradient`] | as many as add throughput, judged by latency |
//! | [`a.and(b)`](Sizing::and), [`a.bounded(floor, ceiling)`](Sizing::bounded) | the smaller of two; kept in a range |
//!
//! It can be changed while requests run. Growth admits waiting requests at once. Shrinking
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
mod sizing;

pub use sizing::{Aimd, Auto, Bounded, FollowHint, Gradient, Load, Sample, Sizing, Smallest};

pub(crate) use sizing::{MIN_LIMIT, SAFE_LIMIT, leaving_room, limit_after_refusal};

use crate::{
    Pool,
    admission::PublicGate,
    gate::{GateHandle, GatedBy, gate_service},
};
use gate::LimitGate;
use std::{mem, sync::Arc};
use tower::Layer;

/// Applies [`ConcurrencyLimit`], and is the handle that resizes it. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct ConcurrencyLimitLayer {
    gate: Arc<GateHandle>,
}

impl ConcurrencyLimitLayer {
    /// Limits each identity of `pool` to a number of calls in flight, or as a strategy decides.
    /// At 0, requests wait.
    pub fn new(pool: &Pool, limit: impl Sizing) -> Self {
        Self { gate: GateHandle::public(pool, LimitGate::new(Box::new(limit))) }
    }

    /// Replaces the limit with another number or strategy.
    pub fn resize(&self, limit: impl Sizing) {
        // The old strategy is dropped here, outside the pool's lock.
        let _old = self.gate.update(|gate: &mut PublicGate<LimitGate>| {
            mem::replace(&mut gate.0.sizing, Box::new(limit))
        });
    }
}

impl<S> Layer<S> for ConcurrencyLimitLayer {
    type Service = ConcurrencyLimit<S>;

    fn layer(&self, inner: S) -> Self::Service {
        ConcurrencyLimit(GatedBy::new(inner, &self.gate))
    }
}

gate_service! {
    /// Limits the calls that each identity has in flight. See the [module docs](self).
    ConcurrencyLimit
}
