//! Decides whether a reply is a request's success, and if it is not, whether the request may have
//! run. The layers, the typed client, the bulk writer and the proxy all ask here.

use super::{
    Reply, ThrottleKind,
    dataverse::throttle_kind,
    server_error::{ServerError, SqlFailure},
};
use crate::multipart::is_multipart;
use http::{HeaderMap, Method, StatusCode, header};
use memchr::memmem;
use serde::{Deserialize, de::IgnoredAny};

/// What a reply shows about its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It ran, and this is its answer.
    Succeeded,
    /// It did not run, or was rolled back.
    Refused,
    /// It may have run, in whole or in part.
    Unknown,
    /// Something else answered in the Web API's place, so it may have run or not.
    Foreign,
}

/// What the reply to a request looks like when the request has succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// Anything that the Web API might give. The layers ask no more than this, so that they can be
    /// tested over a stub whose replies have no `Content-Type`.
    AnyAnswer,
    /// 204, as for an update or a delete.
    NoContent,
    /// 204 with the URL of the new row.
    NewRow,
    /// The ids of this many new rows, as for `CreateMultiple`. It needs the whole body.
    NewRows(usize),
    /// A body of OData's JSON.
    Json,
    /// Either that or 204, as for an action or a write that returns its row.
    JsonOrNoContent,
    /// The next step of a chunked upload, or its end.
    Chunk,
    /// The parts of a `$batch`.
    Parts,
}

impl Expected {
    /// For a request with this head.
    pub fn of(method: &Method, path: &str, headers: &HeaderMap) -> Self {
        if method.is_safe() || !is_web_api(path) {
            return Self::AnyAnswer;
        }
        let prefers = |preference: &str| {
            let mut lines = headers.get_all("prefer").iter();
            lines.any(|line| contains_ignoring_case(line.as_bytes(), preference))
        };
        let has = |name| headers.contains_key(name);
        let last = path.rsplit(['/', '.']).next().unwrap_or_default();
        match (method, last) {
            _ if is_batch(path) => Self::Parts,
            (&Method::POST, "CreateMultiple") => Self::Json,
            (&Method::POST, "UpdateMultiple" | "DeleteMultiple" | "$ref") => Self::NoContent,
            (&Method::POST, _) => Self::JsonOrNoContent,
            _ if has("x-ms-transfer-mode") || has("content-range") => Self::Chunk,
            (&Method::PATCH | &Method::PUT, _) if prefers("representation") => {
                Self::JsonOrNoContent
            }
            _ => Self::NoContent,
        }
    }

    fn is_met_by(self, reply: &Reply<'_>) -> bool {
        let has_no_content = reply.status == StatusCode::NO_CONTENT;
        match self {
            Self::AnyAnswer => has_no_foreign_type(reply),
            Self::NoContent => has_no_content,
            Self::NewRow => {
                has_no_content && reply.headers.contains_key("odata-entityid")
                    || reply.status == StatusCode::CREATED && is_odata_json(reply)
            }
            Self::NewRows(count) => is_odata_json(reply) && count_ids(reply.body) == Some(count),
            Self::Json => !has_no_content && is_odata_json(reply),
            Self::JsonOrNoContent => has_no_content || is_odata_json(reply),
            Self::Chunk => {
                has_no_content
                    || reply.status == StatusCode::PARTIAL_CONTENT
                    || reply.headers.contains_key("x-ms-chunk-size")
            }
            Self::Parts => is_multipart(reply.headers),
        }
    }
}

/// What `reply` shows about a request whose success looks like `expected`.
#[inline]
pub fn effect(reply: &Reply<'_>, expected: Expected) -> Effect {
    match reply.status.as_u16() {
        200..300 if expected.is_met_by(reply) => Effect::Succeeded,
        304 => Effect::Refused,
        // The Web API does not redirect, and a redirect can follow a write that has run.
        ..400 => Effect::Foreign,
        _ if may_have_run(reply) => Effect::Unknown,
        _ => Effect::Refused,
    }
}

/// Says what is wrong with a reply whose effect is [`Effect::Foreign`].
pub fn describe_foreign(status: StatusCode, headers: &HeaderMap) -> String {
    let media_type = str::from_utf8(media_type(headers)).unwrap_or_default();
    let media_type = media_type.split(';').next().filter(|name| !name.is_empty());
    format!(
        "the reply ({status}, {}) is not the Web API's answer to this request; a sign-in or \
         maintenance page of a proxy or gateway has probably taken its place, or the URL is wrong",
        media_type.unwrap_or("no Content-Type")
    )
}

/// For a status of 400 or more.
fn may_have_run(reply: &Reply<'_>) -> bool {
    let error = ServerError::find(reply.body);
    match reply.status.as_u16() {
        // A `$batch` takes the status of the part that stopped it; the parts before it ran.
        _ if is_multipart(reply.headers) => true,
        // A server that runs a batch as it reads it could answer 400 or 500 halfway.
        status if is_batch(reply.path) => {
            !matches!(status, 401 | 403..=405 | 411 | 413..=415 | 429 | 431)
        }
        // An elastic table's back end throttles a bulk message row by row, with the code `429`.
        429 if reply.path.ends_with("Multiple") => {
            throttle_kind(reply) == ThrottleKind::Operation
                || error.is_some_and(|e| e.row_details().is_some() || e.code_text() == "429")
        }
        500.. => {
            is_gateway_failure(reply)
                || error.and_then(ServerError::sql_failure) == Some(SqlFailure::Other)
        }
        _ => false,
    }
}

/// Whether a 5xx comes from something in front of Dataverse, which may have passed the request on.
pub(super) fn is_gateway_failure(reply: &Reply<'_>) -> bool {
    match reply.status.as_u16() {
        502..=504 => true,
        500.. if is_multipart(reply.headers) => false,
        500.. => ServerError::find(reply.body).and_then(ServerError::code).is_none(),
        _ => false,
    }
}

#[inline]
fn has_no_foreign_type(reply: &Reply<'_>) -> bool {
    let is = |prefix| has_media_type(reply.headers, prefix);
    if media_type(reply.headers).is_empty() || !is_web_api(reply.path) {
        true
    } else if is_batch(reply.path) {
        is("multipart/")
    } else if ["value", "count", "metadata"].iter().any(|name| ends_in(reply.path, name)) {
        // These answer in other formats than JSON, and a stored file can itself be a web page.
        !is("text/html") || reply.headers.contains_key("x-ms-file-name")
    } else {
        is("application/json") || is("application/octet-stream")
    }
}

fn is_odata_json(reply: &Reply<'_>) -> bool {
    let is_odata = reply.headers.contains_key("odata-version")
        || contains_ignoring_case(media_type(reply.headers), "odata")
        // The answer to `Prefer: respond-async` is plain JSON.
        || reply.status == StatusCode::ACCEPTED;
    is_odata && has_media_type(reply.headers, "application/json")
}

fn count_ids(body: &[u8]) -> Option<usize> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Created {
        ids: Vec<IgnoredAny>,
    }
    serde_json::from_slice(body).ok().map(|created: Created| created.ids.len())
}

fn is_web_api(path: &str) -> bool {
    path.starts_with("/api/data/")
}

fn is_batch(path: &str) -> bool {
    ends_in(path, "batch")
}

/// Whether the path's last segment is `$name`.
fn ends_in(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.ends_with("/$") || rest.ends_with("/%24"))
}

#[inline]
fn media_type(headers: &HeaderMap) -> &[u8] {
    headers.get(header::CONTENT_TYPE).map_or(&[], |value| value.as_bytes())
}

fn has_media_type(headers: &HeaderMap, prefix: &str) -> bool {
    let start = media_type(headers).get(..prefix.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

fn contains_ignoring_case(text: &[u8], word: &str) -> bool {
    memmem::find(&text.to_ascii_lowercase(), word.as_bytes()).is_some()
}
