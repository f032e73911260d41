//! Sends one attempt through reqwest, and gives a true account of whether it left.

use super::{Outcome, redirect::RedirectWatch};
use crate::{Body, Error};
use http::{Request, Response};
use http_body_util::BodyExt;
use reqwest::{ResponseBuilderExt, Url};
use std::{future::poll_fn, io, pin::pin, task::Poll};

const REDIRECTED: &str = "the write was redirected, probably by a proxy's sign-in page, and reqwest \
    followed with a GET; to see such replies, build the client with redirect(Policy::none())";

pub(super) async fn send<F>(
    attempt: Request<Body>,
    run: impl FnOnce(reqwest::Request) -> F,
) -> Outcome
where
    F: Future<Output = reqwest_middleware::Result<reqwest::Response>>,
{
    let (mut head, body) = attempt.into_parts();
    let (watch, body) = match body.as_bytes() {
        Some(bytes) if head.method.is_safe() => (None, reqwest::Body::from(bytes.clone())),
        _ if head.method.is_safe() => (None, reqwest::Body::wrap(body)),
        _ => {
            let (watch, body) = RedirectWatch::start(&mut head.headers, body);
            (Some(watch), body)
        }
    };

    let attempt = reqwest::Request::try_from(Request::from_parts(head, body));
    let attempt = attempt.map_err(|error| Error::connect(error.without_url()))?;
    let url = attempt.url().clone();

    // The reply to that GET says nothing about the write, so it is not waited for.
    let mut call = pin!(run(attempt));
    let result = poll_fn(|cx| match call.as_mut().poll(cx) {
        Poll::Pending if watch.as_ref().is_some_and(|watch| watch.is_following()) => {
            Poll::Ready(None)
        }
        poll => poll.map(Some),
    });
    let has_left = || watch.as_ref().is_some_and(|watch| watch.has_left());
    match result.await.ok_or_else(|| Error::transport(REDIRECTED))? {
        // Other middleware can hide a redirect from the watch, by keeping a copy of the headers. It
        // can also change the URL, so the statuses that answer only a write are believed.
        Ok(response)
            if has_left()
                && *response.url() != url
                && !matches!(response.status().as_u16(), 201 | 204) =>
        {
            Err(Error::transport(REDIRECTED).into())
        }
        Ok(response) => {
            let url = response.url().clone();
            let response = with_url(Response::from(response), url);
            Ok(response.map(|body| Body::new(body.map_err(reqwest::Error::without_url))))
        }
        // reqwest reports a redirect's connect error as the original request's.
        Err(error) if error.is_connect() && has_left() => Err(Error::transport(REDIRECTED).into()),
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
