//! Stamps requests with the ids that Microsoft support asks for.
//!
//! Each call gets a new `x-ms-client-request-id`, and all calls through one layer get the same
//! `x-ms-client-session-id`. An id that the caller has set is kept. Both are in the call's
//! [`Receipt`], whether it ends in a response or an error.
//!
//! Put the layer outside the retry layer, so that all attempts of a call carry the same id.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::{Receipt, RequestIdLayer};
//! use http::{Request, Response};
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let client = ServiceBuilder::new().layer(RequestIdLayer::new()).service_fn(
//!     async |request: Request<()>| {
//!         let seen = request.headers()["x-ms-client-request-id"].to_str()?.to_owned();
//!         Ok::<_, BoxError>(Response::new(seen))
//!     },
//! );
//!
//! let response = client.oneshot(Request::new(())).await?;
//! let id = response.extensions().get().and_then(Receipt::request_id);
//! assert_eq!(id, Some(response.body().as_str()));
//! # Ok(()) }
//! ```

use crate::{
    Error, Receipt,
    receipt::{Ids, REQUEST_ID},
    send_watch::InnerErrors,
};
use http::{HeaderName, HeaderValue, Request, Response};
use pin_project_lite::pin_project;
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};
use tower::{BoxError, Layer, Service};
use uuid::Uuid;

static SESSION_ID: HeaderName = HeaderName::from_static("x-ms-client-session-id");

/// Applies [`RequestId`]. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct RequestIdLayer {
    session: HeaderValue,
}

impl RequestIdLayer {
    /// A layer with a new session id.
    pub fn new() -> Self {
        Self { session: new_id() }
    }
}

impl Default for RequestIdLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for RequestIdLayer {
    type Service = RequestId<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RequestId { inner, session: self.session.clone() }
    }
}

/// Stamps requests with a request id and a session id. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct RequestId<S> {
    inner: S,
    session: HeaderValue,
}

impl<S, B, ResBody> Service<Request<B>> for RequestId<S>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
    S::Error: Into<BoxError> + 'static,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let headers = request.headers_mut();
        let ids = Ids {
            request: headers.entry(&REQUEST_ID).or_insert_with(new_id).clone(),
            session: headers.entry(&SESSION_ID).or_insert_with(|| self.session.clone()).clone(),
        };
        let errors = InnerErrors::watch::<S::Error>(request.extensions_mut());
        ResponseFuture { response: self.inner.call(request), ids: Some(Box::new(ids)), errors }
    }
}

pin_project! {
    /// The response future of [`RequestId`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        #[pin]
        response: F,
        ids: Option<Box<Ids>>,
        errors: InnerErrors,
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut result = ready!(this.response.poll(cx)).map_err(|error| this.errors.convert(error));
        Receipt::of(&mut result).ids = this.ids.take();
        Poll::Ready(result)
    }
}

fn new_id() -> HeaderValue {
    let mut text = [0; uuid::fmt::Hyphenated::LENGTH];
    let id = Uuid::new_v4().hyphenated().encode_lower(&mut text);
    HeaderValue::from_str(id).expect("a UUID is visible ASCII")
}
