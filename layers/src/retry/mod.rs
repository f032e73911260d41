//! Sends a request again when that is safe and can help.
//!
//! | Reply | What happens |
//! |---|---|
//! | 429, a limit of the identity | replayed, any method, as whichever identity is free |
//! | 429 about the request or the environment | replayed after its own back-off |
//! | 429 with a multipart body | returned: earlier parts may have committed |
//! | 401 | replayed with a new token, then as another identity |
//! | 403 for an unknown or disabled user | replayed if the identity gets quarantined for it |
//! | Could not connect | replayed, any method; once the pool has worked, until a [`WithoutProgress`](crate::WaitLimit::WithoutProgress) limit runs out |
//! | 502 to 504, a 500 that is not Dataverse's, a web page with status 200, a reset, a timeout | `GET` and `HEAD` are replayed, after any `Retry-After`; a write only if it is marked [`Idempotent`](crate::Idempotent) |
//! | 500 for an SQL error that may pass, such as a failover | the same, for about a minute |
//! | Anything else | returned untouched |
//!
//! Throttled requests are replayed for as long as their [`WaitLimit`](crate::WaitLimit) allows, up
//! to 64 times. Failed ones get three attempts. The pool shares 100 retry tokens for those, and every
//! five answers add one back. A sleeping retry holds no slot.
//!
//! When a read that may wait has used up its attempts, the pool asks `WhoAmI`. If that fails too,
//! the server is down, and the read waits for it as it would after a refused connection.
//!
//! When retries end, the caller gets the last real response if there is one, and else the error.
//! A refusal is never passed off as the outcome of a write that may have run since.
//!
//! Every attempt carries the same bytes. A streamed body is buffered up to 32 MiB; a larger one is
//! sent once, whole.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{Body, Receipt, ThrottleRetryLayer};
//! use std::sync::atomic::{AtomicU16, Ordering};
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! static STATUS: AtomicU16 = AtomicU16::new(429);
//!
//! let client = ServiceBuilder::new().layer(ThrottleRetryLayer::new()).service_fn(async |_| {
//!     let status = STATUS.swap(204, Ordering::Relaxed);
//!     http::Response::builder().status(status).header("retry-after", 5).body(Body::empty())
//! });
//!
//! let response = client.oneshot(http::Request::post("/").body(Body::from("{}"))?).await?;
//! assert_eq!(response.status(), 204);
//! assert_eq!(response.extensions().get().map(Receipt::attempts), Some(2));
//! # Ok(()) }
//! ```

mod buffer;
mod future;
mod layer;
mod policy;
mod service;
mod wait;

pub use future::ResponseFuture;
pub use layer::ThrottleRetryLayer;
pub use service::ThrottleRetry;
