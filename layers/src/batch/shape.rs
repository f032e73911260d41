//! Which requests suit a batch, which may share one, and which are likely to cost the same.

use super::{Alone, LostBatches};
use crate::{AttemptTimeout, Body, Lease, admission::Replay};
use http::{HeaderName, Method, Request, header};
use smallvec::SmallVec;
use std::hash::{DefaultHasher, Hash, Hasher};

const LARGEST_BODY: usize = 64 * 1024;

/// Past this, the request might be refused alone and accepted in a batch.
const LONGEST_URL: usize = 16 * 1024;

/// Headers about one request alone. They go in its part, and need not agree.
const OWN_HEADERS: [&str; 12] = [
    "accept",
    "accept-encoding",
    "content-length",
    "content-type",
    "if-match",
    "if-none-match",
    "prefer",
    "traceparent",
    "tracestate",
    "x-ms-client-request-id",
    "x-ms-correlation-id",
    "x-ms-correlation-request-id",
];

/// Headers that need a connection, or that a part would read differently.
const UNSUITED_HEADERS: [&str; 11] = [
    "content-encoding",
    "content-id",
    "content-range",
    "content-transfer-encoding",
    "expect",
    "range",
    "transfer-encoding",
    "upgrade",
    "x-http-method",
    "x-ms-file-name",
    "x-ms-transfer-mode",
];

/// Requests of one kind differ only in their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kind(u64);

/// Requests may share a batch if their groups are equal.
#[derive(PartialEq, Eq)]
pub(super) struct Group(Vec<u8>);

/// `None` for a request that must go alone.
pub(super) fn examine(request: &Request<Body>) -> Option<(Kind, Group)> {
    let (uri, extensions) = (request.uri(), request.extensions());
    let replay = extensions.get::<Replay>();
    let LostBatches(lost) = extensions.get().copied().unwrap_or_default();
    let (root, resource) = split_root(uri.path())?;
    let query = uri.query().unwrap_or_default();
    let suits = has_plain_body(request)
        && resource.len() + query.len() <= LONGEST_URL
        && is_of_table(resource)
        && !["fetchXml=", "skiptoken=", "deltatoken="].iter().any(|option| query.contains(option))
        && request.headers().keys().all(|name| !UNSUITED_HEADERS.contains(&name.as_str()))
        && extensions.get::<Alone>().is_none()
        && extensions.get::<Lease>().is_none()
        && extensions.get::<AttemptTimeout>().is_none()
        && lost < LostBatches::MAX.0
        && replay.is_none_or(|replay| replay.avoid.is_none());
    if !suits {
        return None;
    }

    let mut kind = DefaultHasher::new();
    request.method().hash(&mut kind);
    [resource, query].iter().for_each(|text| hash_without_values(text, &mut kind));

    let mut shared: SmallVec<[_; 8]> =
        request.headers().iter().filter(|(name, _)| is_shared(name)).collect();
    shared.sort_by_key(|&(name, _)| name.as_str());
    let origin = [uri.scheme_str(), uri.authority().map(|authority| authority.as_str())];
    let place = origin.into_iter().flatten().chain([root]).map(str::as_bytes);
    let headers = shared.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    let mut group = Vec::with_capacity(256);
    group.extend([lost, u8::from(request.method() == Method::GET)]);
    for field in place.chain(headers) {
        group.extend_from_slice(field);
        group.push(b'\n');
    }
    Some((Kind(kind.finish()), Group(group)))
}

/// Whether a header must agree among the parts. Such a header goes on the batch too.
pub(super) fn is_shared(name: &HeaderName) -> bool {
    !OWN_HEADERS.contains(&name.as_str())
}

/// Splits `/api/data/v9.2/accounts` after the version's slash.
pub(super) fn split_root(path: &str) -> Option<(&str, &str)> {
    let (_version, resource) = path.strip_prefix("/api/data/v9.")?.split_once('/')?;
    Some(path.split_at(path.len() - resource.len()))
}

fn has_plain_body(request: &Request<Body>) -> bool {
    let Some(body) = request.body().as_bytes() else { return false };
    let media_type = request.headers().get(header::CONTENT_TYPE).map(|value| value.as_bytes());
    match *request.method() {
        Method::GET | Method::DELETE => body.is_empty(),
        Method::POST | Method::PATCH | Method::PUT => {
            (1..=LARGEST_BODY).contains(&body.len())
                && media_type.is_some_and(|name| name.starts_with(b"application/json"))
                // No JSON has this, and a lax server could take it for the end of the part.
                && memchr::memmem::find(body, b"\n--").is_none()
        }
        _ => false,
    }
}

/// Tables and columns have names in lower case. Metadata does not, nor do nearly all operations.
fn is_of_table(resource: &str) -> bool {
    let is_plain = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    let mut segments = resource.split('/');
    let table = segments.next().and_then(|first| first.split('(').next());
    table.is_some_and(|table| is_plain(table) && !table.starts_with("search"))
        && (resource.ends_with("/$ref") || segments.all(is_plain))
        && !resource.contains("..")
}

/// Leaves out what is quoted, and every word with a digit in it.
fn hash_without_values(text: &str, hasher: &mut impl Hasher) {
    let unquoted = text.split('\'').step_by(2).flat_map(|text| text.split("%27").step_by(2));
    // An escape is dropped with the separator that it starts with.
    let unescaped = unquoted.flat_map(|text| {
        text.split('%').enumerate().filter_map(|(index, text)| text.get(2.min(2 * index)..))
    });
    let words = unescaped.flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '-'));
    words.filter(|word| !word.bytes().any(|b| b.is_ascii_digit())).for_each(|w| w.hash(hasher));
}
