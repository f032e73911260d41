//! The wire format of `$batch`.
//!
//! # Example
//!
//! ```
//! use bytes::Bytes;
//! use dataverse_tower_layers::batch::multipart::{self, Part, Writer};
//! use tower::ServiceExt;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let client = dataverse_emulator::Emulator::default();
//! # let token = format!("Bearer {}", client.add_user("a").token());
//! let mut batch = Writer::new();
//! batch.request(&http::Request::get("/api/data/v9.2/WhoAmI").body(Bytes::new())?);
//! let mut request = batch.finish("/api/data/v9.2/$batch".parse()?);
//! # request.headers_mut().insert("authorization", token.parse()?);
//!
//! let response = client.oneshot(request).await?.map(dataverse_tower_layers::Body::new);
//! let parts = multipart::read(response, 1).await;
//! assert!(matches!(&parts[0], Part::Response(response) if response.status() == 200));
//! # Ok(()) }
//! ```

mod parse;

pub(crate) use parse::parse_failures;
pub use parse::{boundary_of, is_multipart};

use crate::Body;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header,
};
use parse::{Parsed, parse};
use std::io::Write;
use uuid::Uuid;

/// The most operations that Dataverse takes in one `$batch`.
pub const MOST_OPERATIONS: usize = 1000;

/// A reply is read up to this size. The parts after it count as [`Part::Unknown`].
pub(crate) const LARGEST_REPLY: usize = 256 * 1024 * 1024;

/// These are about the connection or its owner, and mean nothing inside a part.
const OUTER_ONLY: [HeaderName; 6] = [
    header::ACCEPT_ENCODING,
    header::AUTHORIZATION,
    header::CONTENT_LENGTH,
    header::COOKIE,
    header::HOST,
    header::USER_AGENT,
];

/// Builds a `$batch` request.
///
/// Nothing in a request can break out of its part: the boundaries are random, and neither a URI
/// nor a header can hold a line break.
pub struct Writer {
    boundary: String,
    body: Vec<u8>,
}

/// What became of one request or change set of a batch.
pub enum Part {
    /// Its response. For a change set, that of the operation that failed.
    Response(Response<Bytes>),
    /// The responses of a change set. Each has its `Content-ID` as a header.
    ChangeSet(Vec<Response<Bytes>>),
    /// The batch stopped at a failure before it.
    NotRun,
    /// The reply does not say. It may have run.
    Unknown,
}

/// A request extension that has the admitting layer read a multipart reply to its end, so that a
/// throttled part pauses the identity before the slot is freed. [`Writer::finish`] sets it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadParts;

impl Writer {
    /// An empty batch.
    pub fn new() -> Self {
        Self { boundary: boundary("batch"), body: Vec::new() }
    }

    /// Adds a request that stands alone.
    pub fn request(&mut self, request: &Request<Bytes>) {
        write_part(&mut self.body, &self.boundary, None, request);
    }

    /// Adds writes that succeed or fail together, each with its `Content-ID`.
    pub fn change_set<'a>(
        &mut self,
        writes: impl IntoIterator<Item = (usize, &'a Request<Bytes>)>,
    ) {
        let (outer, inner) = (&self.boundary, boundary("changeset"));
        let head = format!("--{outer}\r\nContent-Type: multipart/mixed; boundary={inner}\r\n\r\n");
        self.body.extend(head.bytes());
        for (id, request) in writes {
            write_part(&mut self.body, &inner, Some(id), request);
        }
        self.body.extend(format!("--{inner}--\r\n").bytes());
    }

    /// The request, to be sent to `uri`. A throttled part of its reply pauses the identity.
    pub fn finish(mut self, uri: Uri) -> Request<Body> {
        self.body.extend(format!("--{}--\r\n", self.boundary).bytes());
        let mut request = Request::new(self.body.into());
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, uri);
        let media_type = format!("multipart/mixed; boundary={}", self.boundary);
        let media_type = HeaderValue::try_from(media_type).expect("a boundary is visible ASCII");
        request.headers_mut().insert(header::CONTENT_TYPE, media_type);
        request.extensions_mut().insert(ReadParts);
        request
    }
}

impl Default for Writer {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Writer").finish_non_exhaustive()
    }
}

fn boundary(kind: &str) -> String {
    format!("{kind}_{}", Uuid::new_v4().simple())
}

fn write_part(out: &mut Vec<u8>, boundary: &str, id: Option<usize>, request: &Request<Bytes>) {
    const MIME: &str =
        "\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\r\n";
    let put = |out: &mut Vec<u8>, pieces: &[&[u8]]| {
        pieces.iter().for_each(|piece| out.extend_from_slice(piece));
    };
    put(out, &[b"--", boundary.as_bytes(), MIME.as_bytes()]);
    if let Some(id) = id {
        let _ = write!(out, "Content-ID: {id}\r\n");
    }
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let method = request.method().as_str();
    put(out, &[b"\r\n", method.as_bytes(), b" ", target.as_bytes(), b" HTTP/1.1\r\n"]);
    // Dataverse refuses a whole batch if one part has two lines with the same name.
    for name in request.headers().keys().filter(|name| !OUTER_ONLY.contains(name)) {
        out.extend_from_slice(name.as_ref());
        for (index, value) in request.headers().get_all(name).iter().enumerate() {
            put(out, &[if index == 0 { b": " } else { b", " }, value.as_bytes()]);
        }
        out.extend_from_slice(b"\r\n");
    }
    put(out, &[b"\r\n", request.body(), b"\r\n"]);
}

/// Reads the reply to a batch of `sent` requests and change sets, and gives an account of each.
///
/// Each response also gets the outer headers that it would have had alone, such as
/// `x-ms-service-request-id`. If the reply is cut off, the parts before the cut still count. One
/// that is not multipart, or has too many parts, leaves all unknown.
pub async fn read(response: Response<Body>, sent: usize) -> Vec<Part> {
    let (head, mut body) = response.into_parts();
    let Parsed { mut parts, is_complete } = parse(&head.headers, &body.buffer(LARGEST_REPLY).await);
    if parts.len() > sent {
        parts.clear();
    }
    let common: Vec<_> = head.headers.keys().filter(|name| is_common(name)).collect();
    for response in parts.iter_mut().flat_map(Part::responses_mut) {
        inherit(response.headers_mut(), &head.headers, &common);
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            inherit(response.headers_mut(), &head.headers, &[&header::RETRY_AFTER]);
        }
        *response.version_mut() = head.version;
    }
    let has_failed = |response: &Response<Bytes>| response.status().as_u16() >= 400;
    let has_stopped = is_complete
        && !head.status.is_success()
        && parts.last().is_some_and(|last| last.responses().iter().any(has_failed));
    parts.resize_with(sent, || if has_stopped { Part::NotRun } else { Part::Unknown });
    parts
}

fn is_common(name: &HeaderName) -> bool {
    name.as_str().starts_with("x-ms-") || name == header::DATE || name == "req_id"
}

fn inherit(headers: &mut HeaderMap, outer: &HeaderMap, names: &[&HeaderName]) {
    for &name in names {
        if !headers.contains_key(name) {
            // A reply can hold more headers than a map can; those are dropped.
            outer
                .get_all(name)
                .iter()
                .for_each(|value| _ = headers.try_append(name, value.clone()));
        }
    }
}

/// Only the statuses, since bodies and headers name rows.
impl std::fmt::Debug for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotRun => f.write_str("NotRun"),
            Self::Unknown => f.write_str("Unknown"),
            _ => f.debug_list().entries(self.responses().iter().map(Response::status)).finish(),
        }
    }
}

impl Part {
    /// The responses in the part.
    pub(crate) fn responses(&self) -> &[Response<Bytes>] {
        match self {
            Self::Response(response) => std::slice::from_ref(response),
            Self::ChangeSet(responses) => responses,
            Self::NotRun | Self::Unknown => &[],
        }
    }

    /// The same, owned.
    pub fn into_responses(self) -> Vec<Response<Bytes>> {
        match self {
            Self::Response(response) => vec![response],
            Self::ChangeSet(responses) => responses,
            Self::NotRun | Self::Unknown => Vec::new(),
        }
    }

    fn responses_mut(&mut self) -> &mut [Response<Bytes>] {
        match self {
            Self::Response(response) => std::slice::from_mut(response),
            Self::ChangeSet(responses) => responses,
            Self::NotRun | Self::Unknown => &mut [],
        }
    }
}
