mod builder;
mod reload;
mod warm_up;

pub use builder::Builder;
pub use warm_up::{SignedIn, WarmUpError};

use crate::{
    Body, ConcurrencyLimitLayer, Config, ConfigError, Error, MetricsLayer, Origin, Pool,
    SharedBudgetLayer, Transport, api::Client, limit::Auto, metrics::MetricsSnapshot,
};
use bytes::Bytes;
use http::{Request, Response};
use std::{
    sync::Arc,
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// The future of a call to [`Dataverse`].
pub type ResponseFuture = <Transport as Service<Request<Body>>>::Future;

/// The recommended stack, transport included. Clones are cheap and share everything.
///
/// It is made of the public layers: metrics, request ids, cache, retry, batch if that is turned
/// on, balancer, breaker, limit, budget or shared budget, auth, any gates of your own and affinity. It
/// also adds the OData headers that a request lacks, and decompresses responses. A request's
/// URI is a path, or an absolute URL of the environment.
///
/// ```
/// use dataverse_tower::{Body, Dataverse, Receipt};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// # let emulator = dataverse_emulator::Emulator::default();
/// # let connection_string = emulator.add_user("a").connection_string(&emulator.url());
/// let dataverse = Dataverse::builder()
///     .connection_string("importer", &connection_string)
/// #   .authority_host(&emulator.url())
/// #   .transport(dataverse_tower::Transport::new(emulator))
///     .build()?;
///
/// let request = http::Request::post("/api/data/v9.2/accounts")
///     .header("content-type", "application/json")
///     .body(Body::from(r#"{"name":"Contoso"}"#))?;
/// let response = dataverse.send(request).await?;
///
/// assert_eq!(response.status(), 204);
/// assert_eq!(response.extensions().get().and_then(Receipt::identity), Some("importer"));
/// dataverse.shutdown().await;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Dataverse(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    stack: Transport,
    client: Client,
    origin: Origin,
    pool: Pool,
    limit: ConcurrencyLimitLayer,
    shared: Option<SharedBudgetLayer>,
    metrics: MetricsLayer,
}

impl Dataverse {
    /// The stack for the identities in the environment variables. See [`Config`].
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::builder().config(Config::from_env()?).build()
    }

    /// A stack with other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Sends a request, and replays it where that is safe.
    pub fn send<B>(&self, request: Request<B>) -> ResponseFuture
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        self.0.stack.send(request.map(Body::new))
    }

    /// The typed client, over this stack.
    pub fn client(&self) -> Client {
        self.0.client.clone()
    }

    /// The environment.
    pub fn origin(&self) -> &Origin {
        &self.0.origin
    }

    /// The identities: to add, remove or report one, or to build another stack on them.
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// The handle that resizes this process's concurrency limit.
    pub fn limit(&self) -> &ConcurrencyLimitLayer {
        &self.0.limit
    }

    /// The handle that resizes the limit for all processes, if they share a budget.
    pub fn shared_budget(&self) -> Option<&SharedBudgetLayer> {
        self.0.shared.as_ref()
    }

    /// Sets the calls that each identity may have in flight: in all processes if they share a budget,
    /// and else in this one. `None` is the automatic size.
    pub fn set_concurrency(&self, limit: Option<usize>) {
        match (self.shared_budget(), limit) {
            (Some(shared), limit) => shared.resize(limit),
            (None, Some(limit)) => self.limit().resize(limit),
            (None, None) => self.limit().resize(Auto::new()),
        }
    }

    /// The counts and times of the calls so far.
    pub fn metrics(&self) -> MetricsSnapshot {
        self.0.metrics.snapshot()
    }

    /// Stops admitting requests at once, and returns a future that resolves when the calls in
    /// flight have ended. Waiting requests fail as not sent.
    pub fn shutdown(&self) -> impl Future<Output = ()> + Send + use<> {
        self.0.pool.shutdown()
    }
}

impl<B> Service<Request<B>> for Dataverse
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        self.send(request)
    }
}
