//! Forwards the Web API through a stack, for clients in any language. `dvtower proxy` serves it.
//!
//! A client changes only its URL and its token. Links in responses lead back through the proxy, and
//! links in requests are turned into the environment's. Row data is never altered.
//!
//! The proxy answers before common clients time out and send a write again. A request that is still
//! unsent after 60 seconds gets a 429, and a write that has no answer 110 seconds after it arrived
//! gets a 504. Its own errors have Dataverse's shape, and an `x-dvtower-delivery` header that says
//! `not-sent` or `unknown`. A reply of the server's that leaves a write in doubt gets `unknown` too.
//!
//! # Example
//!
//! ```
//! use dataverse_tower::{Body, proxy::Proxy};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let emulator = dataverse_emulator::Emulator::default();
//! # let dataverse = dataverse_tower::Dataverse::builder()
//! #     .connection_string("a", &emulator.add_user("a").connection_string(&emulator.url()))
//! #     .authority_host(&emulator.url())
//! #     .transport(dataverse_tower::Transport::new(emulator))
//! #     .build()?;
//! let proxy = Proxy::new(dataverse, "the callers' key")?;
//!
//! let request = http::Request::post("/api/data/v9.2/accounts")
//!     .header("host", "localhost:8080")
//!     .header("authorization", "Bearer the callers' key")
//!     .header("content-type", "application/json")
//!     .body(Body::from("{}"))?;
//! let response = proxy.forward(request).await;
//! assert!(response.headers()["location"].to_str()?.starts_with("http://localhost:8080/api/"));
//! # Ok(()) }
//! ```

mod body;
mod forward;
mod links;
mod refusal;
mod reply;
mod spool;

pub use links::LinkRewriter;
pub use refusal::refusal;

use crate::{Body, ConfigError, Dataverse};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, header};
use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};
use subtle::ConstantTimeEq;
use tower::{BoxError, Service};

/// The future of a call to a [`Proxy`].
pub type ResponseFuture = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

/// A service that forwards requests. Clones are cheap. See the [module docs](self).
#[derive(Clone)]
pub struct Proxy(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    dataverse: Dataverse,
    /// The environment's origin, with a slash at its end.
    environment: Arc<str>,
    key: String,
    scheme: &'static str,
    queue_timeout: Duration,
    write_timeout: Duration,
}

impl Proxy {
    /// A proxy for callers that send `Authorization: Bearer <key>`.
    pub fn new(dataverse: Dataverse, key: &str) -> Result<Self, ConfigError> {
        if key.trim().is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(ConfigError::new(
                "the callers' key must be printable ASCII, and not empty",
            ));
        }
        Ok(Self(Arc::new(Settings {
            environment: format!("{}/", dataverse.origin()).into(),
            dataverse,
            key: key.trim().to_owned(),
            scheme: "http",
            queue_timeout: Duration::from_secs(60),
            write_timeout: Duration::from_secs(110),
        })))
    }

    /// Says that callers reach the proxy over TLS, so that its links start with `https`.
    #[must_use]
    pub fn behind_tls(mut self) -> Self {
        Arc::make_mut(&mut self.0).scheme = "https";
        self
    }

    /// How long a request may stay unsent. The default is 60 seconds, and at most 30 for an
    /// interactive one. A wait that is known to be longer is refused at once.
    #[must_use]
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.0).queue_timeout = timeout;
        self
    }

    /// How long after its arrival a write is answered at the latest. The default is 110 seconds,
    /// since Microsoft's Python SDK sends it again after 120.
    #[must_use]
    pub fn write_timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.0).write_timeout = timeout;
        self
    }

    /// Whether a request with these headers carries the key.
    pub fn admits(&self, headers: &HeaderMap) -> bool {
        let credentials = headers.get(header::AUTHORIZATION).map(|value| value.as_bytes());
        credentials.and_then(|value| value.split_at_checked("Bearer ".len())).is_some_and(
            |(scheme, key)| {
                scheme.eq_ignore_ascii_case(b"Bearer ")
                    && key.trim_ascii().ct_eq(self.0.key.as_bytes()).into()
            },
        )
    }
}

impl<B> Service<Request<B>> for Proxy
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        let (proxy, request) = (self.clone(), request.map(Body::new));
        Box::pin(async move { Ok(proxy.forward(request).await) })
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("environment", &self.0.environment).finish_non_exhaustive()
    }
}
