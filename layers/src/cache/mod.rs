//! Lets identical reads share one request, and answers those that allow it from memory.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{CacheLayer, MaxAge, ThrottleRetryLayer};
//! use std::time::Duration;
//!
//! let stack = tower::ServiceBuilder::new()
//!     .layer(CacheLayer::new().capacity(8 * 1024 * 1024))
//!     .layer(ThrottleRetryLayer::new());
//!
//! let request = http::Request::get("/api/data/v9.2/transactioncurrencies")
//!     .extension(MaxAge(Duration::from_secs(60)));
//! ```
//!
//! A `GET` that finds an identical one still waiting for admission shares its reply. That reply is
//! never stale, since the request is sent after both were made.
//!
//! A `GET` with a [`MaxAge`](crate::MaxAge), or with `Cache-Control: max-age`, also takes the reply
//! to a request that was sent at most that long ago. An older reply is revalidated by its ETag.
//!
//! Reads are identical if they agree in their URI, their [`Pinned`](crate::Pinned) identity, and all
//! headers but those that only trace a request. A read with a [`Lease`](crate::Lease) never shares,
//! and other extensions are not compared.
//!
//! A create, an update or a bulk message through this layer outdates the replies from its table,
//! and those that can show several tables. Any other write outdates all. The layer reads no bodies,
//! so it does not know of rows that are nested in a create.

mod key;
mod service;
mod state;

pub use service::{Cache, ResponseFuture};

use state::Shared;
use std::sync::Arc;
use tower::Layer;

/// Applies [`Cache`]. It belongs above the retry layer. Its clones and services share one cache.
#[derive(Clone, Debug)]
pub struct CacheLayer {
    shared: Arc<Shared>,
    shares_waiting: bool,
}

impl CacheLayer {
    /// A cache of 32 MiB.
    pub fn new() -> Self {
        Self { shared: Arc::new(Shared::new(32 * 1024 * 1024)), shares_waiting: true }
    }

    /// A new cache of this many bytes, which drops what was used least recently. It keeps no reply
    /// of more than a quarter of that.
    #[must_use]
    pub fn capacity(self, bytes: usize) -> Self {
        Self { shared: Arc::new(Shared::new(bytes)), ..self }
    }

    /// Leaves alone every read that gives no maximum age.
    #[must_use]
    pub fn only_with_max_age(self) -> Self {
        Self { shares_waiting: false, ..self }
    }
}

impl Default for CacheLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for CacheLayer {
    type Service = Cache<S>;

    fn layer(&self, inner: S) -> Cache<S> {
        Cache::new(inner, self.clone())
    }
}
