//! Records calls, attempts and the state of the pool on OpenTelemetry, and opens a span per call.
//!
//! | Instrument | Kind | Attributes besides `pool` |
//! |---|---|---|
//! | `dataverse.calls` | counter | `operation`, `outcome`, `error.type` |
//! | `dataverse.call.duration` | histogram, s | the same |
//! | `dataverse.attempts` | counter | `identity`, `operation`, `outcome` |
//! | `dataverse.attempt.duration` | histogram, s | the same |
//! | `dataverse.retries` | counter | `operation` |
//! | `dataverse.queue.duration` | histogram, s | `operation` |
//! | `dataverse.throttles` | counter | `identity`, `kind` |
//! | `dataverse.retry_after` | histogram, s | the same |
//! | `dataverse.identity.in_flight`, `.limit`, `.hint` | gauges | `identity` |
//! | `dataverse.identity.pause` | gauge, s left | `identity` |
//! | `dataverse.identity.breaker` | gauge: 0 closed, 1 half open, 2 open | `identity` |
//! | `dataverse.identity.quarantined` | gauge: 0 or 1 | `identity` |
//! | `dataverse.queue.waiting` | gauge | |
//! | `dataverse.queue.oldest_wait` | gauge, s | |
//!
//! A call's `outcome` is `success`, `http_error` (with the status as `error.type`), `not_sent` or
//! `unknown` (with the [`ErrorKind`](crate::ErrorKind)), or `cancelled`. An attempt's is its
//! [`Verdict`](crate::classify::Verdict). `operation` is the request's
//! [`Operation`](crate::Operation), or else its method. No URL is ever recorded.
//!
//! The layer goes outermost. It learns of a pool from the first request that enters its queue.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{Body, ConcurrencyLimitLayer, MetricsLayer, Operation, Pool};
//! use http::{Request, Response};
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let metrics = MetricsLayer::new(&opentelemetry::global::meter("import"));
//! let client = ServiceBuilder::new()
//!     .layer(metrics.clone())
//!     .layer(ConcurrencyLimitLayer::new(&Pool::new(["a"])?, 8))
//!     .service_fn(async |_: Request<()>| Ok::<_, BoxError>(Response::new(Body::empty())));
//!
//! let request = Request::get("/").extension(Operation::new("find_customer")).body(())?;
//! client.clone().oneshot(request).await?;
//!
//! let snapshot = metrics.snapshot();
//! assert_eq!((snapshot.calls, snapshot.attempts), (1, 1));
//! assert_eq!(snapshot.pools[0].identities[0].limit, Some(8));
//! # Ok(()) }
//! ```

mod call;
mod gauges;
mod recorder;
mod service;
mod snapshot;

pub use service::{Metrics, ResponseFuture};
pub use snapshot::{MetricsSnapshot, Summary};

use opentelemetry::metrics::Meter;
use recorder::Recorder;
use std::sync::Arc;
use tower::Layer;

/// Applies [`Metrics`], and is the handle that reads them. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct MetricsLayer {
    recorder: Arc<Recorder>,
}

impl MetricsLayer {
    /// Records on `meter`.
    pub fn new(meter: &Meter) -> Self {
        Self { recorder: Recorder::new(meter) }
    }

    /// The same figures as plain values, summed over all attributes. Needs no exporter.
    pub fn snapshot(&self) -> MetricsSnapshot {
        self.recorder.snapshot()
    }
}

impl<S> Layer<S> for MetricsLayer {
    type Service = Metrics<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Metrics { inner, recorder: self.recorder.clone() }
    }
}
