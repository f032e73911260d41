use crate::{
    Body, Error,
    gate::{QueueHandle, admit},
    handle::Handle,
    transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response};
use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// Sends each request as an identity that can take it. See the [module docs](super).
///
/// Readiness is that of the inner service. A request that has to wait gives it up, and gets it
/// again at its turn. A slot is taken only when the future is polled.
#[derive(Clone, Debug)]
pub struct IdentityBalancer<S> {
    pub(super) inner: S,
    pub(super) queue: Handle<QueueHandle>,
}

impl<S, B, ResBody> Service<Request<B>> for IdentityBalancer<S>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    B: Send + 'static,
    S::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let unready = self.inner.clone();
        let ready = mem::replace(&mut self.inner, unready);
        ResponseFuture(Box::pin(admit(self.queue.hand_down(), ready, Box::new(request))))
    }
}

/// The response future of [`IdentityBalancer`].
pub struct ResponseFuture(BoxFuture<Result<Response<Body>, Error>>);

impl Future for ResponseFuture {
    type Output = Result<Response<Body>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

impl fmt::Debug for ResponseFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
