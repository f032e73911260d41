//! Keeps the reply to a write from misleading a client about whether the write has run.

use super::refusal::{DELIVERY, foreign_reply};
use crate::{
    Body,
    classify::{self, Effect, Expected, Reply},
};
use http::{HeaderValue, Response, header};

/// `response` is the reply to a write for `path`, and has been read whole.
pub(super) fn vet(mut response: Response<Body>, path: &str, expected: Expected) -> Response<Body> {
    let body = response.body().as_bytes().map_or(&[][..], |bytes| bytes);
    match classify::effect(&Reply::new(path, &response, body), expected) {
        Effect::Succeeded => response,
        Effect::Refused if !response.status().is_server_error() => response,
        // Passed on, it would look like a success, or lead the client to a page that does.
        Effect::Foreign => {
            foreign_reply(&classify::describe_foreign(response.status(), response.headers()))
        }
        // Even Dataverse's own 500 can leave the row of an elastic table written.
        Effect::Unknown | Effect::Refused => {
            response.headers_mut().insert(&DELIVERY, HeaderValue::from_static("unknown"));
            // Clients take it as leave to send the write again.
            response.headers_mut().remove(header::RETRY_AFTER);
            response
        }
    }
}
