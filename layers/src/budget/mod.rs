//! Keeps each identity within its requests and its execution time per five minutes.
//!
//! A smaller concurrency limit does not cure these two limits. The layer counts what each identity
//! has spent in the window, reserves the expected cost of its calls in flight, and delays requests
//! that would go over. Time is counted as the client sees it, which is never less than the
//! server's charge.
//!
//! **Learning.** Neither the charge nor the number of web servers is known, so by default an
//! identity runs freely until it is refused. What it had spent then is its budget. Near that
//! level it narrows to one call at a time, and past it widens again for as long as it is answered.
//! A refusal is forgotten after three windows.
//!
//! **The interactive reserve.** A pause stops interactive traffic too, so the reserve cannot wait for the
//! first refusal. For one window after any [`Interactive`](crate::Priority::Interactive) request,
//! other work leaves 15% of the budget unspent, or more if interactive traffic needs it. The budget is
//! then the documented 6,000 requests and 1,200 seconds, until there is evidence of another. To
//! get that evidence, one identity explores while another keeps the reserve.
//!
//! The `x-ms-ratelimit-*` headers only ever slow other work, when they say that a reserve is
//! nearly gone. They never grant capacity or end a pause.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{budget::Budget, Body, BudgetLayer, Pool};
//! use http::{Request, Response};
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), BoxError> {
//! let client = ServiceBuilder::new()
//!     .layer(BudgetLayer::new(&Pool::new(["a"])?, Budget::learned().requests(10)))
//!     .service_fn(async |_: Request<()>| Ok::<_, BoxError>(Response::new(Body::empty())));
//!
//! let started = tokio::time::Instant::now();
//! for _ in 0..11 {
//!     client.clone().oneshot(Request::new(())).await?;
//! }
//! assert!(started.elapsed().as_secs() >= 300);
//! # Ok(()) }
//! ```

mod account;
mod gate;
mod ledger;
pub(crate) mod rules;

use crate::{
    Pool,
    gate::{GateHandle, GatedBy, gate_service},
};
use gate::BudgetGate;
use std::{sync::Arc, time::Duration};
use tower::Layer;

/// What each identity may spend in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Budget {
    pub(crate) requests: Option<u64>,
    pub(crate) execution_time: Option<Duration>,
    pub(crate) window: Duration,
}

impl Budget {
    /// Whatever the server turns out to allow.
    pub fn learned() -> Self {
        Self { requests: None, execution_time: None, window: rules::WINDOW }
    }

    /// At most this many requests, over all web servers and of any priority. With 0, all wait.
    pub fn requests(self, requests: u64) -> Self {
        Self { requests: Some(requests), ..self }
    }

    /// At most this much time as the client sees it, over all web servers and of any priority.
    /// The cost of a call is an estimate until it ends, so this can be overshot by its error.
    pub fn execution_time(self, time: Duration) -> Self {
        Self { execution_time: Some(time), ..self }
    }

    /// The length of the sliding window, from a second to a day. The default is Dataverse's 300
    /// seconds. With a longer one, the server's own limits are still learned for each five minutes.
    pub fn window(self, window: Duration) -> Self {
        Self { window: window.clamp(Duration::from_secs(1), Duration::from_secs(86_400)), ..self }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::learned()
    }
}

/// Applies [`Budgeted`]. See the [module docs](self).
///
/// Clones of the layer, and all services made from them, spend from the same budgets.
#[derive(Clone, Debug)]
pub struct BudgetLayer {
    gate: Arc<GateHandle>,
}

impl BudgetLayer {
    /// Gives each identity of `pool` this budget.
    pub fn new(pool: &Pool, budget: Budget) -> Self {
        Self { gate: GateHandle::public(pool, BudgetGate::new(budget)) }
    }
}

impl<S> Layer<S> for BudgetLayer {
    type Service = Budgeted<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Budgeted(GatedBy::new(inner, &self.gate))
    }
}

gate_service! {
    /// Delays requests that would overspend an identity's budget. See the [module docs](self).
    Budgeted
}
