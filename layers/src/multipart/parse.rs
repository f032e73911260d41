//! Splits a multipart reply into responses, without copying their bodies.

use super::{MOST_OPERATIONS, Part};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use httparse::{EMPTY_HEADER, Header, ParserConfig, Status};
use memchr::memmem;
use std::mem::MaybeUninit;

const MAX_HEADERS: usize = 64;

/// Room for the headers that a part inherits from the batch.
const SPARE_HEADERS: usize = 6;

static CONTENT_ID: HeaderName = HeaderName::from_static("content-id");

#[derive(Default)]
pub(crate) struct Parsed {
    /// Up to the first that is cut off or malformed.
    pub(crate) parts: Vec<Part>,
    pub(crate) is_complete: bool,
}

/// Whether a message has a multipart body. A batch that is refused as a whole does not.
#[doc(hidden)]
pub fn is_multipart(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|value| names_multipart(value.as_bytes()))
}

pub(super) fn parse(headers: &HeaderMap, body: &Bytes) -> Parsed {
    parse_with(headers, body, |entity| response(body, entity))
}

/// The same, with a blank response for each success, which spares reading its headers.
pub(crate) fn parse_failures(headers: &HeaderMap, body: &Bytes) -> Parsed {
    parse_with(headers, body, |entity| {
        if entity.content.starts_with(b"HTTP/1.1 2") {
            Some(Response::default())
        } else {
            response(body, entity)
        }
    })
}

fn parse_with<'a>(
    headers: &HeaderMap,
    body: &'a [u8],
    response: impl Fn(Entity<'a>) -> Option<Response<Bytes>>,
) -> Parsed {
    let boundary =
        headers.get(header::CONTENT_TYPE).and_then(|value| boundary_of(value.as_bytes()));
    let Some(boundary) = boundary else { return Parsed::default() };
    let (parts, is_complete) = split(body, boundary, |entity| match entity.boundary {
        None => response(entity).map(Part::Response),
        Some(boundary) => {
            let (responses, is_complete) = split(entity.content, boundary, &response);
            is_complete.then_some(Part::ChangeSet(responses))
        }
    });
    Parsed { parts, is_complete }
}

/// What stands between two boundaries.
struct Entity<'a> {
    /// Its own, if it is a change set.
    boundary: Option<&'a [u8]>,
    id: Option<&'a [u8]>,
    content: &'a [u8],
}

/// Returns what `read` makes of each entity, and whether that reached the closing boundary.
fn split<'a, T>(
    body: &'a [u8],
    boundary: &[u8],
    read: impl Fn(Entity<'a>) -> Option<T>,
) -> (Vec<T>, bool) {
    let delimiter = [b"--", boundary].concat();
    let (mut items, mut start) = (Vec::new(), None);
    for at in memmem::find_iter(body, &delimiter) {
        let (before, after) = (&body[..at], &body[at + delimiter.len()..]);
        let is_last = after.starts_with(b"--");
        let is_delimiter = (at == 0 || before.ends_with(b"\r\n"))
            && (is_last || after.is_empty() || after.starts_with(b"\r\n"));
        if !is_delimiter {
            continue;
        }
        if let Some(start) = start {
            let item = before.get(start..).and_then(entity).and_then(&read);
            match item.filter(|_| items.len() <= MOST_OPERATIONS) {
                Some(item) => items.push(item),
                None => break,
            }
        }
        if is_last {
            return (items, true);
        }
        start = Some(at + delimiter.len() + 2);
    }
    (items, false)
}

fn entity(text: &[u8]) -> Option<Entity<'_>> {
    let mut headers = [EMPTY_HEADER; 8];
    let Ok(Status::Complete((length, headers))) = httparse::parse_headers(text, &mut headers)
    else {
        return None;
    };
    let value = |name: &str| {
        let is_named = |header: &&Header<'_>| header.name.eq_ignore_ascii_case(name);
        headers.iter().find(is_named).map(|header| header.value)
    };
    let boundary = value("content-type").and_then(boundary_of);
    Some(Entity { boundary, id: value("content-id"), content: &text[length..] })
}

fn response(whole: &Bytes, entity: Entity<'_>) -> Option<Response<Bytes>> {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut head = httparse::Response::new(&mut []);
    let parsed = ParserConfig::default().parse_response_with_uninit_headers(
        &mut head,
        entity.content,
        &mut headers,
    );
    // The line break before a boundary belongs to the boundary, but may also end the head.
    let Ok(Status::Complete(length)) = parsed else { return None };
    let body = &entity.content[length..];
    let mut response = Response::new(whole.slice_ref(body.strip_suffix(b"\r\n").unwrap_or(body)));
    *response.status_mut() = StatusCode::from_u16(head.code?).ok()?;

    let map = response.headers_mut();
    map.reserve(head.headers.len() + SPARE_HEADERS);
    for Header { name, value } in head.headers {
        map.append(
            HeaderName::try_from(*name).ok()?,
            HeaderValue::from_maybe_shared(whole.slice_ref(value)).ok()?,
        );
    }
    if let Some(id) = entity.id {
        map.insert(&CONTENT_ID, HeaderValue::from_bytes(id).ok()?);
    }
    Some(response)
}

fn names_multipart(media_type: &[u8]) -> bool {
    media_type.get(..10).is_some_and(|start| start.eq_ignore_ascii_case(b"multipart/"))
}

/// The boundary that a multipart `Content-Type` names.
#[doc(hidden)]
pub fn boundary_of(media_type: &[u8]) -> Option<&[u8]> {
    let mut parameters = names_multipart(media_type).then(|| media_type.split(|&b| b == b';'))?;
    parameters.find_map(|parameter| {
        let (name, value) = parameter.trim_ascii().split_at_checked("boundary=".len())?;
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        name.eq_ignore_ascii_case(b"boundary=").then_some(unquoted.unwrap_or(value))
    })
}
