//! Keeps each identity within its requests and its execution time per five minutes.
//!
//! A smaller concurrency limit does not cure these two limits. The layer counts what each identity
//! has spent in the window, reserves the expected cost of its calls in flight, and delays requests
//! that would go over. Time is counted as the client sees it, which is never less than the
//! server's charge.
//!
//! **Learning.** Neither the charge nor the number of web servers is known, so by default an
//! identity runs freely until it is refused. What it had spent then is its limit. Near that
//! level it narrows to one call at a time, and past it widens again for as long as it is answered.
//!
//! **The reserve.** A pause stops every request of an identity, so work must not run into a limit
//! while [more urgent requests are expected](crate::gate::GateContext::most_urgent). It then leaves
//! what those are seen to spend, and a margin. The limit comes from a refusal, or from the share that
//! the `x-ms-ratelimit-*` headers show as used. Without either it is taken to be the documented 6,000
//! requests and 1,200 seconds, or the most that has been answered.
//!
//! **Exploring.** Of several identities, the first keeps no reserve, and more urgent requests avoid
//! it. A lone identity spends evenly once its budget has run low, so that a refusal costs only
//! seconds, and looks for a higher limit that way. So does any identity whose calls are long.
//!
//! The headers never end a pause, or let a budget that you have set be passed.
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
mod evidence;
mod gate;
mod ledger;
mod outlook;
mod rules;

pub(crate) use {
    account::{Account, Charge, Terms},
    ledger::{Amounts, ByPriority, Millis, REQUESTS, TIME, millis},
    outlook::Outlook,
    rules::Demand,
};

use crate::{
    Pool,
    gate::{GateHandle, GatedBy, gate_service},
};
use gate::BudgetGate;
use std::{sync::Arc, time::Duration};
use tower::Layer;

/// Dataverse's window.
pub(crate) const WINDOW: Duration = Duration::from_secs(300);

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
        Self { requests: None, execution_time: None, window: WINDOW }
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

    pub(crate) fn caps(&self) -> [Option<u64>; 2] {
        [self.requests, self.execution_time.map(millis)]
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
