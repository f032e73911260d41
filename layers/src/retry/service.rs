use super::{ResponseFuture, layer::Settings};
use crate::{Body, Error};
use bytes::Bytes;
use http::{Request, Response};
use std::{
    mem,
    sync::Arc,
    task::{Context, Poll},
};
use tower::{BoxError, Service};

/// Sends a request again when that is safe and can help. See the [module docs](super).
#[derive(Clone, Debug)]
pub struct ThrottleRetry<S> {
    pub(super) inner: S,
    pub(super) settings: Arc<Settings>,
}

impl<S, B, ResBody> Service<Request<B>> for ThrottleRetry<S>
where
    S: Service<Request<Body>, Response = Response<ResBody>> + Clone,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ResponseFuture<S>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let unready = self.inner.clone();
        let ready = mem::replace(&mut self.inner, unready);
        ResponseFuture::new(ready, request.map(Body::new), self.settings.clone())
    }
}
