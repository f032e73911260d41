//! Runs a stack of Tower layers as reqwest middleware.
//!
//! Each attempt goes through the rest of the middleware chain and the reqwest client. Values set
//! with `with_extension`, such as a [`Priority`](crate::Priority), reach the layers. Our
//! [`Error`] comes back as [`reqwest_middleware::Error::Middleware`], to be downcast.
//!
//! Build the client with `redirect(Policy::none())`: reqwest follows redirects below all
//! middleware, and a write that fails after one has an unknown outcome. To tell that from a write
//! that never connected, middleware further down gets the body of a write as a stream. Add no other
//! retry middleware, since it would multiply attempts and can resend writes.
//!
//! # Example
//!
//! ```
//! use dataverse_tower::{balance::LeastLoaded, *};
//!
//! # let pool = Pool::new(["a"])?;
//! let layers = tower::ServiceBuilder::new()
//!     .layer(ThrottleRetryLayer::new())
//!     .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
//!     .layer(ConcurrencyLimitLayer::new(&pool, 8))
//!     .layer(BearerAuthLayer::new(&pool))
//!     .layer(StripAffinityLayer::new());
//!
//! let reqwest = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?;
//! let client = reqwest_middleware::ClientBuilder::new(reqwest)
//!     .with(TowerMiddleware::new(layers))
//!     .build();
//! # Ok::<(), tower::BoxError>(())
//! ```

mod attempt;

use crate::{Body, Error, Transport, affinity::CookieStoreBelow};
use attempt::{send, with_url};
use bytes::Bytes;
use http::{Extensions, Request, Response, header::COOKIE};
use reqwest::cookie::CookieStore;
use reqwest_middleware::{Middleware, Next};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};
use tokio::sync::{mpsc, oneshot};
use tower::{BoxError, Layer, Service};

type Outcome = Result<Response<Body>, BoxError>;

/// A stack of Tower layers as reqwest middleware. See the [module docs](self).
#[derive(Clone)]
pub struct TowerMiddleware {
    stack: Transport,
    cookies: Option<Arc<dyn CookieStore>>,
}

impl TowerMiddleware {
    /// Builds the stack once, for all requests.
    pub fn new<L, B>(layers: L) -> Self
    where
        L: Layer<NextMiddleware>,
        L::Service: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
        <L::Service as Service<Request<Body>>>::Future: Send,
        <L::Service as Service<Request<Body>>>::Error: Into<BoxError>,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        Self { stack: Transport::new(layers.layer(NextMiddleware)), cookies: None }
    }

    /// Shows the layers the cookies in `store`, which should be the client's `cookie_provider`.
    ///
    /// reqwest adds stored cookies below all middleware, so without this the affinity stripper can
    /// keep the affinity cookie out only by keeping all stored cookies out.
    #[must_use]
    pub fn cookie_store(self, store: Arc<dyn CookieStore>) -> Self {
        Self { cookies: Some(store), ..self }
    }
}

#[async_trait::async_trait]
impl Middleware for TowerMiddleware {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let url = request.url().clone();
        let mut request = Request::<reqwest::Body>::try_from(request)?.map(Body::new);
        if let Some(cookies) = self.cookies.as_ref().and_then(|store| store.cookies(&url)) {
            request.headers_mut().entry(COOKIE).or_insert(cookies);
        }
        let (attempts, mut inbox) = mpsc::unbounded_channel();
        request.extensions_mut().extend(extensions.clone());
        request.extensions_mut().insert(CookieStoreBelow);
        request.extensions_mut().insert(Caller(attempts));

        // `next` is borrowed and the stack is `'static`, so attempts come back here to be sent.
        let send_attempts = async {
            while let Some((attempt, mut reply)) = inbox.recv().await {
                tokio::select! {
                    biased;
                    () = reply.closed() => {}
                    outcome = send(attempt, extensions, next.clone()) => drop(reply.send(outcome)),
                }
            }
            std::future::pending().await
        };
        let response = tokio::select! {
            biased;
            response = self.stack.send(request) => response,
            never = send_attempts => never,
        };
        extensions.remove::<crate::Ticket>();
        let response = response.map_err(reqwest_middleware::Error::middleware)?;
        Ok(with_url(response, url).map(reqwest::Body::wrap).into())
    }
}

/// Where to hand a request's attempts.
#[derive(Clone)]
struct Caller(mpsc::UnboundedSender<(Request<Body>, oneshot::Sender<Outcome>)>);

/// The innermost service of a [`TowerMiddleware`]: the rest of the middleware chain.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NextMiddleware;

impl<B> Service<Request<B>> for NextMiddleware
where
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Outcome> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut request = request.map(Body::new);
        Box::pin(async move {
            let caller = request.extensions_mut().remove::<Caller>();
            let (reply, outcome) = oneshot::channel();
            (caller.and_then(|caller| caller.0.send((request, reply)).ok())).ok_or_else(|| {
                Error::connect("a layer dropped the request's extensions, or its caller left")
            })?;
            outcome.await?
        })
    }
}

impl fmt::Debug for TowerMiddleware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TowerMiddleware").finish_non_exhaustive()
    }
}
