//! The service behind every gate layer.

use super::{GateHandle, QueueHandle, Ticket, admit, call::Outcome};
use crate::{
    Body, Error, Pool,
    admission::{LeastLoaded, Settings},
    handle::Handle,
    transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use std::{
    fmt, future,
    marker::PhantomData,
    mem,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// What a gate layer does to a request that it lets through.
pub(crate) trait Prepare: Clone + Send + 'static {
    fn prepare<B>(_: &Pool, _: &mut Request<B>) -> Result<(), Error> {
        Ok(())
    }
}

impl Prepare for () {}

/// Lets a request through once it holds a [`Ticket`] that covers the gate.
#[derive(Clone, Debug)]
pub(crate) struct GatedBy<S, P = ()> {
    inner: S,
    shared: Handle<Shared>,
    prepare: PhantomData<P>,
}

#[derive(Debug)]
struct Shared {
    gate: Arc<GateHandle>,
    /// For requests that no balancer has admitted. It belongs to the service and not to the layer,
    /// since the gates below are added to it, and must not affect the layer's other stacks.
    own_queue: OnceLock<Handle<QueueHandle>>,
}

impl<S, P> GatedBy<S, P> {
    pub(crate) fn new(inner: S, gate: &Arc<GateHandle>) -> Self {
        let shared = Handle::new(Shared { gate: gate.clone(), own_queue: OnceLock::new() });
        Self { inner, shared, prepare: PhantomData }
    }
}

impl<S, P, B, ResBody> Service<Request<B>> for GatedBy<S, P>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    P: Prepare,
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
        let gate = &*self.shared.gate;
        let is_covered =
            request.extensions().get().is_some_and(|own: &Ticket| own.covers(gate, &request));
        let state = if !is_covered {
            State::Boxed { response: self.wait_for_ticket(request) }
        } else if let Err(error) = P::prepare(&gate.pool, &mut request) {
            State::Boxed { response: Box::pin(future::ready(Err(error))) }
        } else {
            State::Passed { response: self.inner.call(request) }
        };
        GateFuture { state }
    }
}

impl<S: Clone + Send + 'static, P: Prepare> GatedBy<S, P> {
    #[cold]
    fn wait_for_ticket<B, ResBody>(&mut self, mut request: Request<B>) -> BoxFuture<Outcome>
    where
        S: Service<Request<B>, Response = Response<ResBody>>,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: Send + 'static,
        ResBody: http_body::Body<Data = Bytes> + Send + 'static,
        ResBody::Error: Into<BoxError>,
    {
        let (gate, mut unready) = (self.shared.gate.clone(), self.clone());
        let Some(mut ticket) = request.extensions_mut().remove::<Ticket>() else {
            let new_queue = || {
                let strategy = Box::new(LeastLoaded);
                QueueHandle::new(&gate.pool, strategy, Settings::default(), Some(gate.clone()))
            };
            let queue = self.shared.own_queue.get_or_init(new_queue).clone();
            return Box::pin(admit(queue, mem::replace(self, unready), Box::new(request)));
        };
        // This gives up the readiness that was reserved, since the wait can be long.
        *self = self.clone();
        Box::pin(async move {
            ticket.extend(&gate, &mut request).await?;
            request.extensions_mut().insert(ticket);
            future::poll_fn(|cx| unready.poll_ready(cx)).await?;
            unready.call(request).await
        })
    }
}

pin_project! {
    /// The response future of every gate layer.
    pub struct GateFuture<F> {
        #[pin]
        state: State<F>,
    }
}

pin_project! {
    #[project = StateProj]
    enum State<F> {
        Passed { #[pin] response: F },
        // The request waits for a ticket, or has been refused.
        Boxed { response: BoxFuture<Outcome> },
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
        match self.project().state.project() {
            StateProj::Passed { response } => response
                .poll(cx)
                .map_ok(|response| response.map(Body::new))
                .map_err(Error::from_inner),
            StateProj::Boxed { response } => response.as_mut().poll(cx),
        }
    }
}

impl<F> fmt::Debug for GateFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateFuture").finish_non_exhaustive()
    }
}

/// Declares the public service of a gate layer, as a [`GatedBy`].
macro_rules! gate_service {
    ($(#[$doc:meta])* $name:ident $(, $prepare:ty)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name<S>($crate::gate::GatedBy<S $(, $prepare)?>);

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
