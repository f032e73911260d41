//! The proxy's own errors, in Dataverse's shape.

use crate::{Body, Delivery, Error, ErrorKind};
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use std::time::Duration;

pub(super) static DELIVERY: HeaderName = HeaderName::from_static("x-dvtower-delivery");

/// For when nothing says how long the wait would be.
const SOME_TIME: Duration = Duration::from_secs(5);

/// An error of the proxy's own, for a request that was not sent.
pub fn refusal(status: StatusCode, cause: &str) -> Response<Body> {
    respond(status, Delivery::NotSent, &format!("request not sent: {cause}"), None)
}

pub(super) fn too_late(was_admitted: bool, limit: Duration) -> Response<Body> {
    match was_admitted {
        true => respond(
            StatusCode::GATEWAY_TIMEOUT,
            Delivery::Unknown,
            &format!("outcome unknown: no answer within {limit:?}"),
            None,
        ),
        false => respond(
            StatusCode::TOO_MANY_REQUESTS,
            Delivery::NotSent,
            &format!("request not sent: still waiting after {limit:?}"),
            Some(SOME_TIME),
        ),
    }
}

pub(super) fn foreign_reply(cause: &str) -> Response<Body> {
    respond(StatusCode::BAD_GATEWAY, Delivery::Unknown, &format!("outcome unknown: {cause}"), None)
}

pub(super) fn of_error(error: &Error) -> Response<Body> {
    let status = match (error.delivery(), error.kind()) {
        (Delivery::Unknown, ErrorKind::TimedOut) => StatusCode::GATEWAY_TIMEOUT,
        (Delivery::Unknown, _) => StatusCode::BAD_GATEWAY,
        (Delivery::NotSent, ErrorKind::Busy | ErrorKind::QueueFull) => {
            StatusCode::TOO_MANY_REQUESTS
        }
        (Delivery::NotSent, ErrorKind::Body) => StatusCode::BAD_REQUEST,
        (Delivery::NotSent, _) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let may_pass =
        matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
    let wait = may_pass.then(|| error.retry_after().unwrap_or(SOME_TIME));
    respond(status, error.delivery(), &error.to_string(), wait)
}

fn respond(
    status: StatusCode,
    delivery: Delivery,
    message: &str,
    wait: Option<Duration>,
) -> Response<Body> {
    let delivery = if delivery == Delivery::NotSent { "not-sent" } else { "unknown" };
    // No code of Dataverse's, so that a client takes none of these for its answer.
    let error = serde_json::json!({ "error": { "code": "", "message": message, "@dvtower.delivery": delivery } });
    let mut response = Response::new(Body::from(error.to_string()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(&DELIVERY, HeaderValue::from_static(delivery));
    if let Some(wait) = wait {
        headers.insert(header::RETRY_AFTER, (wait.as_millis().div_ceil(1000).max(1) as u64).into());
    }
    if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}
