//! Sends one attempt through reqwest, and gives a true account of whether it left.

use super::Outcome;
use crate::{Body, Error};
use bytes::Bytes;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use reqwest::{ResponseBuilderExt, Url};
use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

const REDIRECTED: &str = "reqwest followed a redirect of this write, which then failed; build the \
    client with redirect(Policy::none())";

pub(super) async fn send<F>(
    attempt: Request<Body>,
    run: impl FnOnce(reqwest::Request) -> F,
) -> Outcome
where
    F: Future<Output = reqwest_middleware::Result<reqwest::Response>>,
{
    let (head, body) = attempt.into_parts();
    let is_write = !head.method.is_safe();
    let left = Arc::new(AtomicBool::new(false));
    let body = match body.as_bytes() {
        Some(bytes) if !is_write => reqwest::Body::from(bytes.clone()),
        _ => reqwest::Body::wrap(Watched { body, left: left.clone() }),
    };

    let attempt = reqwest::Request::try_from(Request::from_parts(head, body));
    let attempt = attempt.map_err(|error| Error::connect(error.without_url()))?;
    let url = attempt.url().clone();

    let result = run(attempt).await;
    match result {
        Ok(response) if is_write && *response.url() != url && !response.status().is_success() => {
            Err(Error::transport(REDIRECTED).into())
        }
        Ok(response) => {
            let url = response.url().clone();
            let response = with_url(Response::from(response), url);
            Ok(response.map(|body| Body::new(body.map_err(reqwest::Error::without_url))))
        }
        // reqwest reports a redirect's connect error as the original request's.
        Err(error) if error.is_connect() && left.load(Relaxed) => {
            Err(Error::transport(REDIRECTED).into())
        }
        Err(reqwest_middleware::Error::Reqwest(error)) if error.is_connect() => {
            Err(Error::connect(error.without_url()).into())
        }
        Err(error) if error.is_timeout() => {
            Err(io::Error::new(io::ErrorKind::TimedOut, error.without_url()).into())
        }
        Err(reqwest_middleware::Error::Reqwest(error)) => Err(error.without_url().into()),
        Err(reqwest_middleware::Error::Middleware(error)) => Err(error.into()),
    }
}

/// Keeps `reqwest::Response::url` through the conversions. A URL that is there already wins.
pub(super) fn with_url<B>(mut response: Response<B>, url: Url) -> Response<B> {
    if let Ok(mut carrier) = Response::builder().url(url).body(()) {
        carrier.extensions_mut().extend(std::mem::take(response.extensions_mut()));
        *response.extensions_mut() = carrier.into_parts().0.extensions;
    }
    response
}

/// Notes when a connection takes the request: hyper then asks whether there is a body.
struct Watched {
    body: Body,
    left: Arc<AtomicBool>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.left.store(true, Relaxed);
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.left.store(true, Relaxed);
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
