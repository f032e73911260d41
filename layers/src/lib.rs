//! The Tower layers of [`dataverse-tower`](https://docs.rs/dataverse-tower), with no sockets and no
//! Azure dependency. Most programs use that crate, which re-exports everything here.
//!
//! Each layer does one job, works alone, and can be left out. The order, outermost first:
//!
//! | Layer | Job |
//! |---|---|
//! | `MetricsLayer` | OpenTelemetry metrics and a span per call |
//! | [`RequestIdLayer`] | ids for Microsoft support |
//! | [`ThrottleRetryLayer`] | replays what is safe to replay |
//! | [`BatchLayer`] | packs waiting requests into `$batch` calls |
//! | [`IdentityBalancerLayer`] | one queue; chooses the identity at dispatch |
//! | [`CircuitBreakerLayer`] | holds back identities that keep failing |
//! | [`ConcurrencyLimitLayer`] | calls in flight per identity |
//! | [`BudgetLayer`] | requests and execution time per five minutes |
//! | [`SharedBudgetLayer`] | the limit, pauses and budgets across processes |
//! | [`BearerAuthLayer`] | tokens |
//! | [`GateLayer`] | a rule of your own |
//! | [`StripAffinityLayer`] | spreads requests over the web servers |
//!
//! The layers from the breaker to `GateLayer` are *gates*. They may come in any order, and the outermost
//! one admits requests by itself when there is no balancer. Any other wrong order either works or
//! fails as not sent, with a message that names the fix.
//!
//! The layers need a tokio runtime with timers enabled.

#![forbid(unsafe_code)]

pub mod affinity;
pub mod auth;
pub mod balance;
pub mod batch;
pub mod breaker;
pub mod budget;
pub mod cache;
pub mod classify;
pub mod gate;
pub mod limit;
#[cfg(feature = "metrics")]
pub mod metrics;
pub mod pool;
pub mod request_id;
pub mod retry;
pub mod shared;
pub mod testing;

mod admission;
mod backoff;
mod body;
mod clock;
mod credentials;
mod environment;
mod error;
mod extensions;
mod handle;
mod lease;
// Its public path is `batch::multipart`.
#[doc(hidden)]
pub mod multipart;
mod observe;
mod origin;
mod receipt;
mod retry_budget;
mod send_watch;
mod snapshot;
mod transport;
mod verdict;

#[cfg(feature = "metrics")]
#[doc(inline)]
pub use metrics::MetricsLayer;
// For the typed client and the reqwest adapter, which are in another crate.
#[doc(inline)]
pub use {
    affinity::StripAffinityLayer, auth::BearerAuthLayer, balance::IdentityBalancerLayer,
    batch::BatchLayer, breaker::CircuitBreakerLayer, budget::BudgetLayer, cache::CacheLayer,
    gate::GateLayer, limit::ConcurrencyLimitLayer, pool::Pool, request_id::RequestIdLayer,
    retry::ThrottleRetryLayer, shared::SharedBudgetLayer,
};
#[doc(hidden)]
pub use {backoff::Backoff, extensions::CallerDriven};
pub use {
    body::Body,
    environment::Environment,
    error::{ConfigError, Delivery, Error, ErrorKind},
    extensions::{
        AttemptTimeout, Deadline, FairnessKey, HoldSlot, Idempotent, Incidental, MaxAge, OnAdmit,
        Operation, Pinned, Priority, ReadBody, WaitLimit, Weight,
    },
    gate::{GateFuture, Ticket},
    lease::Lease,
    origin::Origin,
    receipt::Receipt,
    transport::Transport,
};
