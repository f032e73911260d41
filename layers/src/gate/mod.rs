//! Adds a rule of your own for when an identity may send.
//!
//! A [`Gate`] is a small state machine, as the breaker, the limit and the budget are. The balancer
//! admits a request once some identity has all its gates open, and passes them in one step. Until
//! then the request waits in the queue, holds no slot, and delays no request that the gate does not
//! [apply to](Gate::applies_to).
//!
//! A gate is checked again whenever an attempt ends. For any other cause, give a time with
//! [`Closed::until`], or keep a [`GateContext::waker`]. [`TestPool`](crate::testing::TestPool)
//! unit-tests a gate.
//!
//! A gate counts attempts. Under a [`BatchLayer`](crate::BatchLayer), one attempt can carry several
//! requests to which the same gates apply, and which the server runs one after another.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::gate::{Closed, Gate, GateContext, IdentityView, RequestHead, Severity};
//! use dataverse_tower_layers::{Body, GateLayer, Pool, Priority};
//! use http::{Request, Response};
//! use std::time::Duration;
//! use tokio::time::Instant;
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//!
//! /// Holds writes until a maintenance window has ended.
//! struct NoWritesBefore(Instant);
//!
//! impl Gate for NoWritesBefore {
//!     fn applies_to(&self, request: &RequestHead<'_>) -> bool {
//!         !request.method.is_safe()
//!     }
//!
//!     fn check(&mut self, _: IdentityView<'_>, _: Priority, cx: &mut GateContext) -> Result<(), Closed> {
//!         if cx.now() < self.0 {
//!             return Err(Closed::new(Severity::Held, "maintenance is under way").until(self.0));
//!         }
//!         Ok(())
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), BoxError> {
//! let end = Instant::now() + Duration::from_secs(3600);
//! let client = ServiceBuilder::new()
//!     .layer(GateLayer::new(&Pool::new(["a"])?, NoWritesBefore(end)))
//!     .service_fn(async |_: Request<()>| Ok::<_, BoxError>(Response::new(Body::empty())));
//!
//! client.clone().oneshot(Request::get("/").body(())?).await?;
//! assert!(Instant::now() < end);
//! client.oneshot(Request::post("/").body(())?).await?;
//! assert!(Instant::now() >= end);
//! # Ok(()) }
//! ```

mod admit;
mod batching;
mod call;
mod handles;
mod send;
mod service;
mod ticket;

pub use crate::admission::{
    Attempt, AttemptOutcome, Closed, Gate, GateContext, IdentityId, IdentityView, Report,
    RequestHead, Severity,
};
pub(crate) use {
    admit::admit,
    batching::{BatchSender, PendingBatch},
    call::RetryContext,
    handles::{GateHandle, QueueHandle},
    service::{GatedBy, Prepare, gate_service},
};
pub use {service::GateFuture, ticket::Ticket};

use crate::Pool;
use std::sync::Arc;
use tower::Layer;

/// Applies a [`Gate`]. See the [module docs](self).
///
/// It goes below the balancer, among the other gates. Clones of the layer, and all services made
/// from them, share the one gate.
#[derive(Clone, Debug)]
pub struct GateLayer {
    gate: Arc<GateHandle>,
}

impl GateLayer {
    /// Has the identities of `pool` pass `gate`.
    pub fn new(pool: &Pool, gate: impl Gate) -> Self {
        Self { gate: GateHandle::public(pool, gate) }
    }
}

impl<S> Layer<S> for GateLayer {
    type Service = Gated<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated(GatedBy::new(inner, &self.gate))
    }
}

gate_service! {
    /// Sends a request only once a [`Gate`] has let it pass. See the [module docs](self).
    Gated
}
