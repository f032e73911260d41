//! Changes the origin of the links in a message. None of this does I/O.

mod json;
mod multipart;
mod origins;

pub(super) use origins::Origins;

use json::Json;
use multipart::Multipart;
use std::fmt;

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

fn is_json(content_type: &[u8]) -> bool {
    content_type.get(..16).is_some_and(|start| start.eq_ignore_ascii_case(b"application/json"))
}

impl fmt::Debug for LinkRewriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LinkRewriter").finish_non_exhaustive()
    }
}
