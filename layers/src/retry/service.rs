use super::{ResponseFuture, layer::Settings};
use crate::{Body, Error, handle::Handle};
use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// Sends a request again when that is safe and can help. See the [module docs](super).
#[derive(Clone, Debug)]
pub struct ThrottleRetry<S> {
    inner: S,
    shared: Handle<Shared<S>>,
}

/// What a replay needs. A request that is answered at once never clones the inner service.
#[derive(Debug)]
pub(super) struct Shared<S> {
    pub(super) settings: Arc<Settings>,
    /// The mutex spares `S` from having to be `Sync`.
    pub(super) prototype: Mutex<S>,
}

impl<S: Clone> ThrottleRetry<S> {
    pub(super) fn new(inner: S, settings: Arc<Settings>) -> Self {
        Self {
            shared: Handle::new(Shared { settings, prototype: Mutex::new(inner.clone()) }),
            inner,
        }
    }
}

impl<S, B, ResBody> Service<Request<B>> for ThrottleRetry<S>
where
    S: Service<Request<Body>, Response = Response<ResBody>> + Clone,
    S::Error: Into<BoxError> + 'static,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture<S>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (head, body) = request.into_parts();
        ResponseFuture::new(&mut self.inner, head, Body::new(body), self.shared.hand_down())
    }
}
