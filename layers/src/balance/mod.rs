//! Spreads requests over the identities of a pool.
//!
//! Requests wait in one queue, and the identity is chosen at dispatch: each request goes to
//! whichever identity can take it first. None waits behind a paused or busy identity, or behind a
//! [`Pinned`](crate::Pinned) request, while another identity is free. A [`Strategy`] decides among
//! those that are free.
//!
//! The balancer takes the gates of the layers below it (breaker, limit, budget, auth) in one step.
//! It classifies each reply, then publishes any pause and frees the slot, also in one step.
//!
//! No slot depends on its caller. A request whose future is not polled when its turn comes keeps its
//! place, and the slot goes to the next. An attempt that was sent runs to its end in a task, even if
//! its future is dropped, because hanging up does not stop the server. A future that is dropped
//! before its turn sends nothing.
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
mod strategies;

pub use crate::admission::{Candidate, Candidates, LeastLoaded, Strategy, WhenUnavailable};
pub use layer::{IdentityBalancerBuilder, IdentityBalancerLayer};
pub use service::{IdentityBalancer, ResponseFuture};
pub use strategies::{Headroom, RoundRobin};
