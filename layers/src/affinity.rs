//! Removes the cookies that pin a client to one web server.
//!
//! Each of an environment's web servers counts the limits separately, so requests that are free to
//! land anywhere get several times the budget. `ARRAffinity` and `ARRAffinitySameSite` are removed
//! from requests and responses; other cookies pass.
//!
//! Leave the layer out of a stack that changes metadata and reads it straight back, since each
//! server has its own cache.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::StripAffinityLayer;
//! use http::{Request, Response};
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let client = ServiceBuilder::new().layer(StripAffinityLayer::new()).service_fn(
//!     async |request: Request<()>| {
//!         assert_eq!(request.headers()["cookie"], "orgId=1");
//!         Response::builder().header("set-cookie", "ARRAffinity=abc; path=/").body(())
//!     },
//! );
//!
//! let request = Request::get("/").header("cookie", "ARRAffinity=abc; orgId=1").body(())?;
//! assert!(client.oneshot(request).await?.headers().is_empty());
//! # Ok(()) }
//! ```

use crate::Error;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response,
    header::{COOKIE, SET_COOKIE},
};
use pin_project_lite::pin_project;
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};
use tower::{BoxError, Layer, Service};

/// Applies [`StripAffinity`]. See the [module docs](self).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct StripAffinityLayer;

impl StripAffinityLayer {
    /// The layer.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for StripAffinityLayer {
    type Service = StripAffinity<S>;

    fn layer(&self, inner: S) -> Self::Service {
        StripAffinity { inner }
    }
}

/// A request extension that says the transport may have a cookie store of its own.
///
/// Such a store fills in a missing `Cookie` header after every layer has run, so the stripper
/// leaves an empty one in its place. The reqwest adapter sets this by itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct CookieStoreBelow;

/// Removes the affinity cookies both ways. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct StripAffinity<S> {
    inner: S,
}

impl<S, B, ResBody> Service<Request<B>> for StripAffinity<S>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
    S::Error: Into<BoxError>,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_unready)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        if request.headers().contains_key(COOKIE) {
            rewrite(request.headers_mut(), COOKIE, without_affinity);
        }
        if request.extensions().get::<CookieStoreBelow>().is_some() {
            request.headers_mut().entry(COOKIE).or_insert(HeaderValue::from_static(""));
        }
        ResponseFuture { response: self.inner.call(request) }
    }
}

pin_project! {
    /// The response future of [`StripAffinity`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        #[pin]
        response: F,
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut response = ready!(self.project().response.poll(cx)).map_err(Error::from_inner)?;
        if response.headers().contains_key(SET_COOKIE) {
            let keep =
                |value: &HeaderValue| (!is_affinity(value.as_bytes())).then(|| value.clone());
            rewrite(response.headers_mut(), SET_COOKIE, keep);
        }
        Poll::Ready(Ok(response))
    }
}

fn rewrite(
    headers: &mut HeaderMap,
    name: HeaderName,
    f: impl Fn(&HeaderValue) -> Option<HeaderValue>,
) {
    let kept: Vec<_> = headers.get_all(&name).iter().filter_map(f).collect();
    headers.remove(&name);
    for value in kept {
        headers.append(&name, value);
    }
}

fn without_affinity(header: &HeaderValue) -> Option<HeaderValue> {
    let cookies = header.as_bytes().split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
    let kept: Vec<_> =
        cookies.filter(|cookie| !cookie.is_empty() && !is_affinity(cookie)).collect();
    let mut value = HeaderValue::from_bytes(&kept.join(&b"; "[..])).ok()?;
    value.set_sensitive(header.is_sensitive());
    (!kept.is_empty()).then_some(value)
}

fn is_affinity(cookie: &[u8]) -> bool {
    let name = cookie.split(|&byte| byte == b'=').next().unwrap_or_default().trim_ascii();
    name.eq_ignore_ascii_case(b"ARRAffinity") || name.eq_ignore_ascii_case(b"ARRAffinitySameSite")
}
