//! The service behind every gate layer.

use super::{Admit, GateHandle, QueueHandle, Settings, Ticket};
use crate::{Body, Error, auth, balance::LeastLoaded, handle::Handle, transport::BoxFuture};
use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use std::{
    fmt, future, mem,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// Lets a request through once it holds a ticket that covers the gate. One that `SIGNS` gives it the
/// identity's token.
#[derive(Clone, Debug)]
pub(crate) struct Gated<S, const SIGNS: bool> {
    inner: S,
    post: Handle<Post>,
}

#[derive(Debug)]
struct Post {
    gate: Arc<GateHandle>,
    /// For requests that no balancer has admitted. It belongs to the service and not the layer,
    /// since the gates below enlist with it and must not affect the layer's other stacks.
    own_queue: OnceLock<Handle<QueueHandle>>,
}

impl<S, const SIGNS: bool> Gated<S, SIGNS> {
    pub(crate) fn new(inner: S, gate: &Arc<GateHandle>) -> Self {
        Self { inner, post: Handle::new(Post { gate: gate.clone(), own_queue: OnceLock::new() }) }
    }
}

impl<S, B, ResBody, const SIGNS: bool> Service<Request<B>> for Gated<S, SIGNS>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Send + 'static,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = GateFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let gate = &*self.post.gate;
        let ticket = request.extensions_mut().get_mut::<Ticket>();
        let Some(ticket) = ticket.filter(|ticket| ticket.covers(gate)) else {
            return GateFuture { path: Path::Held { response: self.admit(request) } };
        };
        if SIGNS && let Err(error) = auth::attach(ticket.take_token(), &gate.pool, &mut request) {
            return GateFuture {
                path: Path::Held { response: Box::pin(future::ready(Err(error))) },
            };
        }
        GateFuture { path: Path::Covered { response: self.inner.call(request) } }
    }
}

impl<S: Clone + Send + 'static, const SIGNS: bool> Gated<S, SIGNS> {
    #[cold]
    fn admit<B, ResBody>(
        &mut self,
        mut request: Request<B>,
    ) -> BoxFuture<Result<Response<Body>, Error>>
    where
        S: Service<Request<B>, Response = Response<ResBody>>,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: Send + 'static,
        ResBody: http_body::Body<Data = Bytes> + Send + 'static,
        ResBody::Error: Into<BoxError>,
    {
        let unready = self.clone();
        let mut ready = mem::replace(self, unready);
        let gate = self.post.gate.clone();
        let Some(mut ticket) = request.extensions_mut().remove::<Ticket>() else {
            let queue = self.post.own_queue.get_or_init(|| {
                QueueHandle::new(
                    &gate.pool,
                    Box::new(LeastLoaded),
                    Settings::default(),
                    Some(&gate),
                )
            });
            let response = Admit::new(queue.clone(), ready, request);
            // The gate must outlive the call, even if the service does not.
            return Box::pin(async move { (response.await, gate).0 });
        };
        Box::pin(async move {
            ticket.extend(&gate, &mut request).await?;
            request.extensions_mut().insert(ticket);
            ready.call(request).await
        })
    }
}

pin_project! {
    /// The response future of the breaker, limit, budget and auth layers.
    pub struct GateFuture<F> {
        #[pin]
        path: Path<F>,
    }
}

pin_project! {
    #[project = PathProj]
    enum Path<F> {
        Covered { #[pin] response: F },
        // Waiting for a ticket, or refused.
Held { response: BoxFuture<Result<Response<Body>, Error>> },
    }
}

impl<F, ResBody, E> Future for GateFuture<F>
where
    F: Future<Output = Result<Response<ResBody>, E>>,
    E: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Output = Result<Response<Body>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().path.project() {
            PathProj::Covered { response } => response
                .poll(cx)
                .map_ok(|response| response.map(Body::new))
                .map_err(Error::from_inner),
            PathProj::Held { response } => response.as_mut().poll(cx),
        }
    }
}

impl<F> fmt::Debug for GateFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateFuture").finish_non_exhaustive()
    }
}

/// Declares the public service of a gate layer, as a [`Gated`].
macro_rules! gate_service {
    ($(#[$doc:meta])* $name:ident, signs: $signs:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name<S>($crate::admission::Gated<S, $signs>);

        impl<S, B, ResBody> tower::Service<http::Request<B>> for $name<S>
        where
            S: tower::Service<http::Request<B>, Response = http::Response<ResBody>>,
            S: Clone + Send + 'static,
            S::Future: Send,
            S::Error: Into<tower::BoxError>,
            B: Send + 'static,
            ResBody: http_body::Body<Data = bytes::Bytes> + Send + 'static,
            ResBody::Error: Into<tower::BoxError>,
        {
            type Response = http::Response<$crate::Body>;
            type Error = $crate::Error;
            type Future = $crate::GateFuture<S::Future>;

            #[inline]
            fn poll_ready(
                &mut self,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<Result<(), Self::Error>> {
                self.0.poll_ready(cx)
            }

            #[inline]
            fn call(&mut self, request: http::Request<B>) -> Self::Future {
                self.0.call(request)
            }
        }
    };
}
pub(crate) use gate_service;
