//! MIME framing. Lines end in CRLF or in LF.

use crate::api::Refusal;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use memchr::{memchr, memchr_iter, memmem};

const MOST_HEADERS: usize = 64;

pub(super) fn unreadable() -> Refusal {
    Refusal::payload("System.ArgumentException: Stream was not readable.")
}

pub(super) fn has_type(headers: &HeaderMap, media_type: &str) -> bool {
    content_type(headers).next().is_some_and(|given| given.eq_ignore_ascii_case(media_type))
}

fn content_type(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let value = headers.get("content-type").and_then(|value| value.to_str().ok());
    value.unwrap_or_default().split(';').map(str::trim)
}

/// The parts of a `multipart/mixed` body, each with the line end that ends it.
pub(super) fn split(headers: &HeaderMap, body: &Bytes) -> Result<Vec<Bytes>, Refusal> {
    let boundary = content_type(headers)
        .filter_map(|parameter| parameter.split_once('='))
        .find(|(name, _)| name.eq_ignore_ascii_case("boundary"))
        .map(|(_, value)| value.trim_matches('"'))
        .filter(|boundary| !boundary.is_empty() && has_type(headers, "multipart/mixed"))
        .ok_or_else(|| Refusal::payload("The type must be 'multipart/mixed', with a boundary."))?;
    let delimiter = format!("--{boundary}");
    let (mut parts, mut start) = (Vec::new(), None);
    for at in memmem::find_iter(body, &delimiter) {
        let (before, after) = (&body[..at], &body[at + delimiter.len()..]);
        let (closes, after) = after.strip_prefix(b"--").map_or((false, after), |rest| (true, rest));
        let after = &after[after.iter().take_while(|byte| b" \t".contains(byte)).count()..];
        let is_line =
            matches!(before, [] | [.., b'\n']) && matches!(after, [] | [b'\r' | b'\n', ..]);
        if !is_line {
            continue;
        }
        parts.extend(start.map(|start| body.slice(start..at)));
        if closes {
            return Ok(parts);
        }
        start = Some(body.len() - after.len() + memchr(b'\n', after).ok_or_else(unreadable)? + 1);
    }
    // With another boundary than the header's, all of the body is preamble.
    if start.is_none() { Ok(parts) } else { Err(unreadable()) }
}

/// Takes one line off the front of `text`.
pub(super) fn take_line(text: &mut Bytes) -> Result<Bytes, Refusal> {
    let line = text.split_to(memchr(b'\n', text).ok_or_else(unreadable)? + 1);
    Ok(line.slice_ref(without_line_end(&line)))
}

/// Takes headers, and the empty line after them, off the front of `text`.
pub(super) fn take_headers(text: &mut Bytes) -> Result<HeaderMap, Refusal> {
    let mut slots = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let Ok(httparse::Status::Complete((length, parsed))) =
        httparse::parse_headers(text, &mut slots)
    else {
        return Err(unreadable());
    };
    let headers = parsed.iter().map(|header| {
        let value = HeaderValue::from_maybe_shared(text.slice_ref(header.value)).ok()?;
        Some((HeaderName::try_from(header.name).ok()?, value))
    });
    let headers = headers.collect::<Option<_>>().ok_or_else(unreadable)?;
    *text = text.slice(length..);
    Ok(headers)
}

/// The body that `rest` starts with. Parts under a foreign boundary may follow, and are skipped.
pub(super) fn body(rest: &Bytes) -> Bytes {
    let end = match rest.starts_with(b"--") {
        true => 0,
        false => memmem::find(rest, b"\n--").map_or(rest.len(), |at| at + 1),
    };
    rest.slice_ref(without_line_end(&rest[..end]))
}

/// Whether a line of `body` ends in LF alone.
pub(super) fn has_bare_line_feed(body: &[u8]) -> bool {
    memchr_iter(b'\n', body).any(|at| !body[..at].ends_with(b"\r"))
}

fn without_line_end(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line)
}
