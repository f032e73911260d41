//! Packs requests that are waiting anyway into `$batch` calls.
//!
//! A `$batch` counts as one request, so this is the way past the limit on requests. It does nothing
//! for the limit on execution time, and each part still counts against the licence entitlement.
//!
//! Every request joins the queue as it would without the layer, and one that finds a free slot goes
//! at once, alone. When a request's turn comes while others wait behind it, it takes some of them
//! along. Each caller then gets the response of its own part.
//!
//! **Who shares.** Requests of one [`Priority`](crate::Priority), pinned alike, that are all reads
//! or all writes, and agree in every header but those about one request alone, such as `If-Match`
//! and `Prefer`. So impersonation and bypass headers never reach another caller's request. A layer
//! below the balancer sees the batch, without the extensions of its parts.
//!
//! **Who goes alone.** Anything but a read or a JSON write of up to 64 KiB on a table: actions,
//! functions, metadata, files, FetchXML and later pages. Also a request with a
//! [`Lease`](crate::Lease), an [`AttemptTimeout`](crate::AttemptTimeout) or [`Alone`], and any
//! kind of request that has not yet been seen to be quick.
//!
//! **Size.** A batch is sized to take about half a second (a quarter of that if interactive) and to
//! move at most 4 MiB, by what requests of the same shape have cost. A short queue is spread over
//! the slots.
//!
//! **Failures.** A throttled part pauses the identity, and the retry layer sends that part again.
//! If a batch is lost, each write ends as outcome unknown and each read is replayed, in the end
//! alone. A caller that leaves before the batch is sent is left out of it.
//!
//! The layer goes between the retry layer and the balancer. Batches are sent from tasks of their
//! own, so that no caller's leaving harms another. If the inner service is not ready for a batch, its
//! requests go alone, since they may be what holds its permits.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{balance::LeastLoaded, *};
//! use futures_util::future::try_join_all;
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let http_client = dataverse_emulator::Emulator::default();
//! # let token = format!("Bearer {}", http_client.add_user("a").token());
//! let pool = Pool::new(["a"])?;
//! let client = ServiceBuilder::new()
//!     .layer(ThrottleRetryLayer::new())
//!     .layer(BatchLayer::new())
//!     .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
//!     .layer(ConcurrencyLimitLayer::new(&pool, 2))
//!     .service(http_client.clone());
//!
//! let create = http::Request::post("/api/data/v9.2/accounts")
//! #   .header("authorization", token)
//!     .header("content-type", "application/json")
//!     .body(r#"{"name":"Contoso"}"#.to_owned())?;
//! let responses = try_join_all((0..100).map(|_| client.clone().oneshot(create.clone()))).await?;
//!
//! assert!(responses.iter().all(|response| response.status() == 204));
//! assert!(http_client.usage().received < 30);
//! # Ok(()) }
//! ```

mod costs;
mod request;
mod send;
mod service;
mod shape;

#[doc(inline)]
pub use crate::multipart;
pub use service::{Batch, ResponseFuture};

use crate::{Body, Error};
use bytes::Bytes;
use costs::Costs;
use http::{Request, Response};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tower::{BoxError, Layer, Service, ServiceExt};

/// Applies [`Batch`]. See the [module docs](self).
///
/// Clones of the layer, and all services made from them, learn together what requests cost.
#[derive(Clone, Debug)]
pub struct BatchLayer {
    costs: Arc<Mutex<Costs>>,
}

impl BatchLayer {
    /// A layer with the default settings.
    pub fn new() -> Self {
        let costs = Costs::new(Duration::from_millis(500), multipart::MOST_OPERATIONS);
        Self { costs: Arc::new(Mutex::new(costs)) }
    }

    /// How long the server should work on one batch. The default is half a second.
    ///
    /// From 0.2 s on, the documented limit on execution time is reached before that on requests. A
    /// longer batch saves more round trips, and leaves more writes unknown if it is lost.
    #[must_use]
    pub fn target_time(self, time: Duration) -> Self {
        let max_parts = self.costs.lock().max_parts;
        Self { costs: Arc::new(Mutex::new(Costs::new(time, max_parts))) }
    }

    /// The most requests in one batch, up to Dataverse's 1,000, which is the default.
    #[must_use]
    pub fn max_parts(self, parts: usize) -> Self {
        let time = self.costs.lock().target;
        let parts = parts.clamp(1, multipart::MOST_OPERATIONS);
        Self { costs: Arc::new(Mutex::new(Costs::new(time, parts))) }
    }
}

impl Default for BatchLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S, ResBody> Layer<S> for BatchLayer
where
    S: Service<Request<Body>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Service = Batch<S>;

    fn layer(&self, inner: S) -> Self::Service {
        let service = inner.clone().map_response(|response| response.map(Body::new));
        let service = Mutex::new(service.map_err(Error::from_inner).boxed_clone());
        Batch::new(inner, request::Route { service, costs: self.costs.clone() })
    }
}

/// A request extension that keeps the request out of batches.
#[derive(Clone, Copy, Debug, Default)]
pub struct Alone;

/// A request extension that the retry layer sets: how many batches have been lost with the request
/// in them. The more, the likelier that it is what makes them fail.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LostBatches(pub(crate) u8);

impl LostBatches {
    /// The count from which a request goes alone.
    pub(crate) const MAX: Self = Self(2);
}
