//! Attaches each identity's bearer token.
//!
//! An identity takes requests only while it has a token, so a slow or failing sign-in holds up no
//! request that another identity could serve. Each identity has one fetch at a time, in a task of
//! its own. Tokens are refreshed about five minutes before they expire, and one that is still
//! valid stays in use if that fails.
//!
//! A 401 replaces the token. If the replacement is refused too, or a 403 says that a user is unknown
//! or disabled, a `WhoAmI` decides whether to quarantine the identity. Once that has passed, such a
//! 403 goes straight to its caller for ten seconds, since it is about some other user.
//!
//! A token goes only to the pool's environment. A URI that is only a path is sent there, and one
//! of any other origin fails as not sent.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::auth::{Token, TokenError};
//! use dataverse_tower_layers::{BearerAuthLayer, Body, Environment, Pool, Transport};
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let http_client = dataverse_emulator::Emulator::default();
//! # let (url, user) = (http_client.url(), http_client.add_user("a"));
//! # let fetch_token = move || std::future::ready(user.token());
//! let environment = Environment::new(url.parse()?, Transport::new(http_client.clone()));
//! let pool = Pool::for_environment(environment);
//! pool.add_with_credential("a", move || {
//!     let secret = fetch_token();
//!     async { Token::new(&secret.await, Duration::from_secs(3600)) }
//! })?;
//!
//! let client = ServiceBuilder::new().layer(BearerAuthLayer::new(&pool)).service(http_client);
//! let request = http::Request::get("/api/data/v9.2/WhoAmI").body(Body::empty())?;
//! assert_eq!(client.oneshot(request).await?.status(), 200);
//! # Ok(()) }
//! ```

mod attach;

pub use crate::credentials::{Token, TokenError, TokenFuture, TokenSource};

use crate::{
    Pool,
    gate::{GateHandle, GatedBy, gate_service},
};
use attach::AttachToken;
use std::sync::Arc;
use tower::Layer;

/// Applies [`BearerAuth`]. See the [module docs](self).
///
/// Tokens belong to the pool, so all its stacks share them.
#[derive(Clone, Debug)]
pub struct BearerAuthLayer {
    gate: Arc<GateHandle>,
}

impl BearerAuthLayer {
    /// Signs in with the credentials of the identities of `pool`.
    pub fn new(pool: &Pool) -> Self {
        Self { gate: GateHandle::credentials(pool) }
    }
}

impl<S> Layer<S> for BearerAuthLayer {
    type Service = BearerAuth<S>;

    fn layer(&self, inner: S) -> Self::Service {
        BearerAuth(GatedBy::new(inner, &self.gate))
    }
}

gate_service! {
    /// Attaches each identity's bearer token. See the [module docs](self).
    BearerAuth, AttachToken
}
