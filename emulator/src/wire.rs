//! The shapes of Dataverse's responses.

use crate::{Call, Limit, Profile, limits::Left};
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};
use std::{fmt::Display, io::Write};
use uuid::Uuid;

pub(crate) fn empty(status: StatusCode) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status;
    response
}

pub(crate) fn json(status: StatusCode, body: &Value) -> Response<Bytes> {
    json_text(status, body.to_string())
}

pub(crate) fn json_text(status: StatusCode, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = content("application/json; odata.metadata=minimal", body);
    *response.status_mut() = status;
    response
}

pub(crate) fn content(media_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

pub(crate) fn error(status: StatusCode, code: &str, message: &str) -> Response<Bytes> {
    json(status, &error_body(code, message))
}

pub(crate) fn error_body(code: &str, message: &str) -> Value {
    json!({ "error": { "code": code, "message": message } })
}

pub(crate) fn throttle(limit: Limit, retry_after: u64, profile: &Profile) -> Response<Bytes> {
    let window = format!("over time window of {} seconds.", profile.window.as_secs());
    let (code, message) = match limit {
        Limit::Requests => (
            "0x80072322",
            format!("Number of requests exceeded the limit of {} {window}", profile.requests),
        ),
        Limit::ExecutionTime => (
            "0x80072321",
            format!(
                "Combined execution time of incoming requests exceeded limit of {} milliseconds \
                 {window} Decrease number of concurrent requests or reduce the duration of \
                 requests and try again later.",
                profile.execution_time.as_millis()
            ),
        ),
        Limit::Concurrency => (
            "0x80072326",
            format!("Number of concurrent requests exceeded the limit of {}.", profile.concurrent),
        ),
    };
    let mut response = error(StatusCode::TOO_MANY_REQUESTS, code, &message);
    response.headers_mut().insert(header::RETRY_AFTER, retry_after.into());
    response
}

/// `name` must be in lower case.
pub(crate) fn append(headers: &mut HeaderMap, name: &'static str, value: impl Display) {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        headers.append(HeaderName::from_static(name), value);
    }
}

/// Adds to `Preference-Applied`, which is one line.
pub(crate) fn add_preference(headers: &mut HeaderMap, applied: impl Display) {
    const NAME: &str = "preference-applied";
    match headers.remove(NAME).as_ref().and_then(|earlier| earlier.to_str().ok()) {
        Some(earlier) => append(headers, NAME, format_args!("{earlier},{applied}")),
        None => append(headers, NAME, applied),
    }
}

pub(crate) fn budget_headers(headers: &mut HeaderMap, left: Left) {
    let hundredths = left.time.as_millis() / 10;
    let time = match (hundredths / 100, hundredths % 100) {
        (whole @ 1000.., part) => format!("{},{:03}.{part:02}", whole / 1000, whole % 1000),
        (whole, part) => format!("{whole}.{part:02}"),
    };
    append(headers, "x-ms-ratelimit-burst-remaining-xrm-requests", left.requests);
    append(headers, "x-ms-ratelimit-time-remaining-xrm-requests", time);
}

fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    let mut cookies = lines.flat_map(|line| line.split(';'));
    cookies.find_map(|cookie| cookie.trim().strip_prefix(name)?.strip_prefix('='))
}

/// The server that the request's affinity cookie names.
pub(crate) fn pinned_server(headers: &HeaderMap) -> Option<usize> {
    usize::from_str_radix(cookie(headers, "ARRAffinity")?, 16).ok()
}

/// Adds what a web server adds to every response.
pub(crate) fn dress(
    response: &mut Response<Bytes>,
    call: &Call,
    hint: usize,
    organization: Uuid,
    rng: &mut fastrand::Rng,
) {
    let headers = response.headers_mut();
    headers.reserve(12);
    let request_id = new_id(rng);
    append(headers, "x-ms-service-request-id", new_id(rng));
    append(headers, "x-ms-service-request-id", request_id);
    append(headers, "req_id", request_id);
    headers.entry("x-ms-dop-hint").or_insert(hint.into());
    headers.insert("odata-version", HeaderValue::from_static("4.0"));
    headers.insert(header::VARY, HeaderValue::from_static("Accept-Encoding"));

    const FLAGS: &str = "path=/; secure; HttpOnly";
    const EXPIRY: &str = "expires=Sat, 01-Jan-2078 00:00:00 GMT";
    if pinned_server(&call.headers) != Some(call.server) {
        let affinity = format!("ARRAffinity={:064x}; {FLAGS}", call.server);
        append(headers, "set-cookie", &affinity);
        append(headers, "set-cookie", &affinity);
    }
    for (name, id) in [("ReqClientId", request_id), ("orgId", organization)] {
        if cookie(&call.headers, name).is_none() {
            append(headers, "set-cookie", format_args!("{name}={id}; {EXPIRY}; {FLAGS}"));
        }
    }
}

/// Compresses the body if the client accepts that.
pub(crate) fn compress(response: &mut Response<Bytes>, call: &Call) {
    let accepted = call.header("accept-encoding").is_some_and(|list| list.contains("gzip"));
    if !accepted
        || response.body().is_empty()
        || response.headers().contains_key(header::CONTENT_ENCODING)
    {
        return;
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    if let Ok(compressed) = encoder.write_all(response.body()).and_then(|()| encoder.finish()) {
        *response.body_mut() = compressed.into();
        response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
}

pub(crate) fn new_id(rng: &mut fastrand::Rng) -> Uuid {
    uuid::Builder::from_random_bytes(rng.u128(..).to_le_bytes()).into_uuid()
}
