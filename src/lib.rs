//! Tower layers that get the most work through Microsoft Dataverse's per-user limits, without ever
//! duplicating or losing a write.
//!
//! Dataverse limits each application user separately. These layers spread traffic over several of
//! them, called *identities*, and keep each inside its limits.
//!
//! # The recommended stack
//!
//! ```no_run
//! # #[cfg(feature = "client")]
//! # async fn run() -> Result<(), tower::BoxError> {
//! use dataverse_tower::{Body, Dataverse};
//!
//! // One identity from each of DATAVERSE_CONNECTION_STRING and DATAVERSE_CONNECTION_STRING_*.
//! let dataverse = Dataverse::from_env()?;
//!
//! let request = http::Request::get("/api/data/v9.2/accounts?$top=3").body(Body::empty())?;
//! let accounts = dataverse.send(request).await?.into_body().bytes().await?;
//! # Ok(()) }
//! ```
//!
//! # A stack of your own
//!
//! Each layer does one job, works alone, and can be left out. This is the order:
//!
//! ```no_run
//! # #[cfg(feature = "client")]
//! # fn build(http_client: dataverse_tower::Transport) -> Result<(), tower::BoxError> {
//! use dataverse_tower::{balance::LeastLoaded, budget::Budget, limit::Auto, *};
//!
//! let pool = pool_from_env()?;
//! let limit = ConcurrencyLimitLayer::new(&pool, Auto::new());
//!
//! let client = tower::ServiceBuilder::new()
//!     .layer(MetricsLayer::new(&opentelemetry::global::meter("import")))
//!     .layer(RequestIdLayer::new())
//!     .layer(ThrottleRetryLayer::new())
//!     .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
//!     .layer(CircuitBreakerLayer::new(&pool))
//!     .layer(limit.clone())
//!     .layer(BudgetLayer::new(&pool, Budget::learned()))
//!     .layer(BearerAuthLayer::new(&pool))
//!     .layer(StripAffinityLayer::new())
//!     .service(http_client);
//!
//! limit.resize(16);
//! # Ok(()) }
//! ```
//!
//! A call ends in a response with a [`Receipt`], or in an [`Error`] whose [`Delivery`] says
//! whether the request can have taken effect.
//!
//! # Features
//!
//! | Feature | Adds | Default |
//! |---|---|---|
//! | `client` | `Dataverse` and `Config`; turns on the next four | yes |
//! | `api` | the typed client and the bulk writer | yes |
//! | `azure` | `Credential`, on azure_identity | yes |
//! | `transport` | `Https`, on hyper and rustls | yes |
//! | `metrics` | `MetricsLayer`, on OpenTelemetry | yes |
//! | `sqlite`, `redis` | the stores of a shared budget | yes |
//! | `proxy` | `Proxy`, the service behind the sidecar | no |
//! | `config-file` | `Config::from_file`, for TOML | no |
//! | `reqwest` | `TowerMiddleware`, for reqwest-middleware | no |
//! | `certificate` | certificate credentials; links OpenSSL | no |

#![forbid(unsafe_code)]

#[cfg(feature = "api")]
pub mod api;
#[cfg(feature = "api")]
pub mod bulk;
#[cfg(feature = "client")]
mod client;
#[cfg(feature = "client")]
mod config;
#[cfg(feature = "client")]
mod connection_string;
#[cfg(feature = "azure")]
mod credential;
#[cfg(feature = "transport")]
mod https;
#[cfg(feature = "reqwest")]
pub mod middleware;
#[cfg(feature = "api")]
mod odata;
#[cfg(feature = "proxy")]
pub mod proxy;
pub mod store;

#[cfg(feature = "azure")]
pub use credential::Credential;
pub use dataverse_tower_layers::*;
#[cfg(feature = "transport")]
pub use https::Https;
#[cfg(feature = "reqwest")]
#[doc(inline)]
pub use middleware::TowerMiddleware;
#[cfg(feature = "client")]
pub use {
    client::{Builder, Dataverse, ResponseFuture, SignedIn, WarmUpError},
    config::{Config, pool_from_env},
    connection_string::ConnectionString,
};
