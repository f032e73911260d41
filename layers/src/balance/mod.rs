//! Spreads requests over the identities of a pool.
//!
//! Requests wait in one queue, and the identity is chosen at dispatch: each request goes to
//! whichever identity can take it first. None waits behind a paused or busy identity, or behind a
//! [`Pinned`](crate::Pinned) request, while another identity is free. A [`Strategy`] decides among
//! those that are free.
//!
//! The balancer takes the gates of the layers below it (breaker, limit, budget, auth) in one step.
//! It classifies each reply, then publishes any pause and frees the slot, also in one step. A call
//! that is dropped after it was sent keeps its slot for three times the recent 99th percentile of
//! latency (1 s to 10 min), because hanging up does not stop the server.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{balance::RoundRobin, Body, IdentityBalancerLayer, Pool, Ticket};
//! use http::{Request, Response};
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let pool = Pool::new(["a", "b"])?;
//! let client = ServiceBuilder::new()
//!     .layer(IdentityBalancerLayer::new(&pool, RoundRobin))
//!     .service_fn(async |request: Request<()>| {
//!         let ticket = request.extensions().get::<Ticket>().ok_or("not admitted")?;
//!         Ok::<_, BoxError>(Response::new(Body::from(ticket.identity().to_owned())))
//!     });
//!
//! for expected in ["a", "b", "a"] {
//!     let response = client.clone().oneshot(Request::new(())).await?;
//!     assert_eq!(response.into_body().bytes().await?, expected);
//! }
//! # Ok(()) }
//! ```

mod layer;
mod service;
mod strategy;

pub use layer::{IdentityBalancerBuilder, IdentityBalancerLayer, WhenUnavailable};
pub use service::{IdentityBalancer, ResponseFuture};
pub use strategy::{Candidate, Candidates, Headroom, LeastLoaded, RoundRobin, Strategy};
