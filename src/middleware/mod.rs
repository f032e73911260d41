//! Runs a stack of Tower layers as reqwest middleware.
//!
//! Each attempt goes through the rest of the middleware chain and the reqwest client. Values set
//! with `with_extension`, such as a [`Priority`](crate::Priority), reach the layers. Our
//! [`Error`] comes back as [`reqwest_middleware::Error::Middleware`], to be downcast.
//!
//! reqwest follows redirects below all middleware, where it turns a write that is answered with 301,
//! 302 or 303 into a `GET`. Such a write ends as outcome unknown, and is not sent again. To see
//! this happen, the adapter gives each write a header of its own, and middleware further down gets
//! the body as a stream. Add no other retry middleware, since it would multiply attempts and can
//! resend writes.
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
mod redirect;

use crate::{
    Body, CallerDriven, Error, Ticket, Transport, affinity::CookieStoreBelow, batch::Alone,
};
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
    can_batch: bool,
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
        Self::with_batches(layers, None)
    }

    /// The same, for a stack with a [`BatchLayer`](crate::BatchLayer).
    ///
    /// A batch belongs to no one caller's middleware chain, so it is sent with `client`. Without
    /// one, every request goes alone.
    pub fn with_batches<L, B>(layers: L, client: impl Into<Option<reqwest::Client>>) -> Self
    where
        L: Layer<NextMiddleware>,
        L::Service: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
        <L::Service as Service<Request<Body>>>::Future: Send,
        <L::Service as Service<Request<Body>>>::Error: Into<BoxError>,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let next = NextMiddleware { for_batches: client.into() };
        let can_batch = next.for_batches.is_some();
        Self { stack: Transport::new(layers.layer(next)), cookies: None, can_batch }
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
        request.extensions_mut().insert(CallerDriven);
        if !self.can_batch {
            request.extensions_mut().insert(Alone);
        }

        // `next` is borrowed and the stack is `'static`, so attempts come back here to be sent.
        let send_attempts = async {
            while let Some((mut attempt, mut reply)) = inbox.recv().await {
                // Middleware further down looks for the ticket there.
                attempt.extensions_mut().remove::<Ticket>().map(|ticket| extensions.insert(ticket));
                tokio::select! {
                    biased;
                    () = reply.closed() => {}
                    outcome = send(attempt, |request| next.clone().run(request, extensions)) => drop(reply.send(outcome)),
                }
            }
            std::future::pending().await
        };
        let response = tokio::select! {
            biased;
            response = self.stack.send(request) => response,
            never = send_attempts => never,
        };
        extensions.remove::<Ticket>();
        let response = response.map_err(reqwest_middleware::Error::middleware)?;
        Ok(with_url(response, url).map(reqwest::Body::wrap).into())
    }
}

/// Where to hand a request's attempts.
#[derive(Clone)]
struct Caller(mpsc::UnboundedSender<(Request<Body>, oneshot::Sender<Outcome>)>);

/// The innermost service of a [`TowerMiddleware`]: the rest of the middleware chain.
#[derive(Clone, Debug)]
pub struct NextMiddleware {
    for_batches: Option<reqwest::Client>,
}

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
        let caller = request.extensions_mut().remove::<Caller>();
        if let Some(client) = self.for_batches.clone().filter(|_| caller.is_none()) {
            return Box::pin(send(request, move |request| async move {
                Ok(client.execute(request).await?)
            }));
        }
        Box::pin(async move {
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
