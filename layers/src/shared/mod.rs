//! Keeps several processes, on any number of machines, within one application user's limits.
//!
//! Each worker asks a [`Store`] before it sends. The store has one record for each [`Scope`]: the
//! organization and the user, as `WhoAmI` gives them. One atomic step reads the pause and the slots
//! in use and takes a slot; another frees it and publishes the pause that it brought.
//!
//! **What is shared.** The concurrency limit, pauses, both five-minute budgets and the
//! reserve. The budgets are learned and reserved as in [`budget`](crate::budget), so this layer
//! takes that one's place.
//!
//! **Whose settings apply.** An [`Operator`]'s limit wins. Otherwise the strictest setting does, of
//! the workers heard from in the last 15 seconds. With no fixed limit, the longest-serving of the
//! busy workers sizes it for all, as [`Auto`](crate::limit::Auto) would from the calls of all.
//!
//! **Turns.** A free slot goes to the most urgent work first, then to the waiting worker that has the
//! fewest, then to the one that has waited longest. One that has waited for seconds goes
//! first. A worker that waits looks at the store 4 to 50
//! times a second, and once a second during a pause.
//!
//! **When the store fails,** nothing is admitted, and requests wait as they do for broken
//! identities. Responses are still delivered. If it comes back empty, the workers restore what they
//! knew, and admit nothing until all have had time to.
//!
//! **When a call times out, or its worker is silent for 15 seconds,** its slot stays taken for
//! about three times the recent p99 latency. A write whose outcome is unknown goes in an inventory that
//! an [`Operator`] can list.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::shared::{MemoryStore, Operator, SharedBudget};
//! use dataverse_tower_layers::{auth::Token, balance::LeastLoaded, *};
//! use tower::ServiceBuilder;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let http_client = dataverse_emulator::Emulator::default();
//! # let user = http_client.add_user("a");
//! # let new_pool = || {
//! #     let origin = http_client.url().parse().unwrap();
//! #     let pool = Pool::for_environment(Environment::new(origin, Transport::new(http_client.clone())));
//! #     let user = user.clone();
//! #     let token = move || std::future::ready(Token::new(&user.token(), std::time::Duration::MAX));
//! #     pool.add_with_credential("a", token).map(|()| pool)
//! # };
//! let store = MemoryStore::new();
//! let mut calls = Vec::new();
//! for _worker in 0..4 {
//!     let pool = new_pool()?;
//!     let client = Transport::new(
//!         ServiceBuilder::new()
//!             .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
//!             .layer(SharedBudgetLayer::new(&pool, SharedBudget::new(store.clone()).concurrency(2)))
//!             .layer(BearerAuthLayer::new(&pool))
//!             .service(http_client.clone()),
//!     );
//!     calls.push(client.send(http::Request::get("/api/data/v9.2/accounts").body(Body::empty())?));
//! }
//! futures_util::future::try_join_all(calls).await?;
//!
//! let budgets = Operator::new(store).status().await?;
//! assert_eq!((budgets[0].limit, budgets[0].workers.len(), budgets[0].requests), (2, 4, 4));
//! # Ok(()) }
//! ```

mod operator;
mod record;
mod store;
mod worker;

pub use operator::{
    AbandonedSlot, BudgetStatus, LimitSource, Operator, UnconfirmedWrite, WorkerStatus,
};
pub use store::{Change, MemoryStore, Scope, Store, StoreFuture};

use crate::{
    Pool,
    budget::Budget,
    gate::{GateHandle, GatedBy, gate_service},
};
use std::{collections::HashMap, fmt, sync::Arc};
use tower::Layer;
use worker::SharedGate;

/// The store that a worker shares, and the worker's own settings.
#[derive(Clone)]
#[must_use]
pub struct SharedBudget {
    store: Arc<dyn Store>,
    concurrency: Option<usize>,
    budget: Budget,
    is_strict: bool,
    name: String,
    scopes: HashMap<Arc<str>, Scope>,
}

impl SharedBudget {
    /// Shares limits through `store`.
    pub fn new(store: impl Store) -> Self {
        Self {
            store: Arc::new(store),
            concurrency: None,
            budget: Budget::learned(),
            is_strict: false,
            name: format!("pid {}", std::process::id()),
            scopes: HashMap::new(),
        }
    }

    /// Fixes the calls that all workers together may have in flight as one identity. By default
    /// that is sized automatically.
    pub fn concurrency(self, limit: usize) -> Self {
        Self { concurrency: Some(limit), ..self }
    }

    /// Sets what all workers together may spend as one identity. By default that is learned.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget, ..self }
    }

    /// Never takes back the slot of a call that was abandoned or whose worker died. It stays taken
    /// until an [`Operator`] resolves it.
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// Names this worker to an [`Operator`]. The default is its process id.
    pub fn worker_name(self, name: &str) -> Self {
        Self { name: record::clip(name), ..self }
    }

    /// Gives the scope of an identity that has no credential, from a `WhoAmI` of your own. For any
    /// other, the layer asks by itself, once for each credential; that call is outside the budget.
    pub fn scope(mut self, identity: &str, scope: Scope) -> Self {
        self.scopes.insert(identity.into(), scope);
        self
    }
}

impl fmt::Debug for SharedBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("SharedBudget").field("concurrency", &self.concurrency))
            .finish_non_exhaustive()
    }
}

/// Applies [`SharedBudgeted`]. See the [module docs](self).
///
/// The layer, its clones and all services made from them are one worker.
#[derive(Clone, Debug)]
pub struct SharedBudgetLayer {
    gate: Arc<GateHandle>,
}

impl SharedBudgetLayer {
    /// Has the identities of `pool` keep to a shared budget. The store is not used until a request
    /// comes.
    pub fn new(pool: &Pool, settings: SharedBudget) -> Self {
        Self { gate: GateHandle::new(pool, SharedGate::new(settings)) }
    }

    /// Changes this worker's [`concurrency`](SharedBudget::concurrency). `None` is automatic.
    pub fn resize(&self, limit: Option<usize>) {
        self.gate.update(|gate: &mut SharedGate| gate.resize(limit));
    }
}

impl<S> Layer<S> for SharedBudgetLayer {
    type Service = SharedBudgeted<S>;

    fn layer(&self, inner: S) -> Self::Service {
        SharedBudgeted(GatedBy::new(inner, &self.gate))
    }
}

gate_service! {
    /// Sends a request only once a store has given it a slot. See the [module docs](self).
    SharedBudgeted
}
