//! Changes the origin of the links in a message. None of this does I/O.

mod json;
mod multipart;

use json::Json;
use multipart::Multipart;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_encode};
use std::{borrow::Cow, fmt, sync::Arc};

/// The origin to replace and its replacement, each with a slash at its end.
#[derive(Clone)]
pub(super) struct Origins {
    pub(super) from: Arc<str>,
    pub(super) to: Arc<str>,
}

/// Changes the origin of the links in a body, piece by piece and in bounded memory.
///
/// Links are the values of OData's annotations, such as `@odata.nextLink` and `@odata.bind`, and in
/// a batch also the parts' URLs and their `Location` and `OData-EntityId`. All else is kept byte for
/// byte, except the parts' `Content-Length`.
///
/// ```
/// # use dataverse_tower::proxy::LinkRewriter;
/// let mut links = LinkRewriter::new("application/json", "https://a.test", "http://b").unwrap();
/// let mut out = Vec::new();
/// links.push(br#"{"url":"https://a.test/x","@odata.nextLink":"https://a.te"#, &mut out);
/// links.push(br#"st/x?$skiptoken=%253c"}"#, &mut out);
/// links.finish(&mut out);
/// assert_eq!(out, br#"{"url":"https://a.test/x","@odata.nextLink":"http://b/x?$skiptoken=%253c"}"#);
/// ```
pub struct LinkRewriter {
    origins: Origins,
    format: Format,
}

enum Format {
    Json(Json),
    Multipart(Multipart),
}

impl LinkRewriter {
    /// `None` if a body of this `Content-Type` has no links.
    pub fn new(content_type: &str, from: &str, to: &str) -> Option<Self> {
        let [from, to] =
            [from, to].map(|origin| format!("{}/", origin.trim_end_matches('/')).into());
        Self::of(content_type.as_bytes(), &Origins { from, to })
    }

    pub(super) fn of(content_type: &[u8], origins: &Origins) -> Option<Self> {
        let format = match is_json(content_type) {
            true => Format::Json(Json::default()),
            false => Format::Multipart(Multipart::new(crate::batch::multipart::boundary_of(
                content_type,
            )?)),
        };
        Some(Self { origins: origins.clone(), format })
    }

    /// Adds the rewritten `input` to `out`, but for a few bytes that may be the start of a link.
    pub fn push(&mut self, input: &[u8], out: &mut Vec<u8>) {
        out.reserve(input.len() + 64);
        match &mut self.format {
            Format::Json(json) => json.push(input, &self.origins, out),
            Format::Multipart(multipart) => multipart.push(input, &self.origins, out),
        }
    }

    /// Adds what was held back.
    pub fn finish(mut self, out: &mut Vec<u8>) {
        match &mut self.format {
            Format::Json(json) => json.finish(out),
            Format::Multipart(multipart) => multipart.finish(&self.origins, out),
        }
    }
}

impl Origins {
    pub(super) fn reversed(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone() }
    }

    /// Rewrites the start of a URL, and the `$id` in its query that names a row to disassociate.
    pub(super) fn in_url<'a>(&self, url: &'a [u8]) -> Cow<'a, [u8]> {
        let url = replace_start(url, self.from.as_bytes(), self.to.as_bytes());
        let options = [&b"$ref?$id="[..], b"ref?%24id="].into_iter();
        let Some(at) = options
            .filter_map(|option| Some(memchr::memmem::find(&url, option)? + option.len()))
            .next()
        else {
            return url;
        };
        let (start, id) = url.split_at(at);
        // The shortest start that decodes to the origin, however much of it is encoded.
        let is_origin = |&length: &usize| {
            let decoded = percent_decode(&id[..length]).map(|byte| byte.to_ascii_lowercase());
            decoded.eq(self.from.bytes().map(|byte| byte.to_ascii_lowercase()))
        };
        match (self.from.len()..=id.len().min(3 * self.from.len())).find(is_origin) {
            Some(length) => {
                let origin = percent_encode(self.to.as_bytes(), NON_ALPHANUMERIC).to_string();
                [start, origin.as_bytes(), &id[length..]].concat().into()
            }
            None => url,
        }
    }

    fn in_host<'a>(&self, host: &'a [u8]) -> Cow<'a, [u8]> {
        let [from, to] =
            [&self.from, &self.to].map(|origin| origin.split('/').nth(2).unwrap_or_default());
        match host.trim_ascii_end().len() == from.len() {
            true => replace_start(host, from.as_bytes(), to.as_bytes()),
            false => host.into(),
        }
    }
}

fn replace_start<'a>(text: &'a [u8], from: &[u8], to: &[u8]) -> Cow<'a, [u8]> {
    match text.split_at_checked(from.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(from) => [to, rest].concat().into(),
        _ => text.into(),
    }
}

fn is_json(content_type: &[u8]) -> bool {
    content_type.get(..16).is_some_and(|start| start.eq_ignore_ascii_case(b"application/json"))
}

impl fmt::Debug for LinkRewriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LinkRewriter").finish_non_exhaustive()
    }
}
