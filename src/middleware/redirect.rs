//! Tells whether reqwest has followed a redirect of a write, which it does below all middleware.
//!
//! A redirect to another URL shows in the response. One to the write's own URL does not, so it is
//! seen by what it does to the request: on turning a write into a `GET`, reqwest drops the headers
//! about the body and keeps the rest. Two header values here own memory whose release can be seen.

use crate::{Body, Error};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use http_body::{Frame, SizeHint};
use std::{
    pin::Pin,
    sync::{Arc, OnceLock, Weak},
    task::{Context, Poll},
};

/// A header that no redirect removes, and that no other middleware has reason to keep.
const MARKER: HeaderName = HeaderName::from_static("x-dataverse-tower-write");

pub(super) struct RedirectWatch {
    body_header: Weak<[u8]>,
    marker: Weak<[u8]>,
    /// Set when a connection takes the request: whether it still had our header about the body,
    /// which middleware further down may have replaced.
    left_with_body_header: OnceLock<bool>,
}

impl RedirectWatch {
    /// Watches a write with these headers. It must be sent with the body that is returned.
    pub(super) fn start(headers: &mut HeaderMap, body: Body) -> (Arc<Self>, reqwest::Body) {
        if let Some(length) = http_body::Body::size_hint(&body).exact() {
            headers.insert(header::CONTENT_LENGTH, length.into());
        }
        headers.insert(MARKER, HeaderValue::from_static("1"));
        let has_length = headers.contains_key(header::CONTENT_LENGTH);
        let body_header = if has_length { header::CONTENT_LENGTH } else { header::CONTENT_TYPE };
        let watch = Arc::new(Self {
            body_header: track(headers.get_mut(body_header)),
            marker: track(headers.get_mut(MARKER)),
            left_with_body_header: OnceLock::new(),
        });
        (watch.clone(), reqwest::Body::wrap(Watched { body, watch }))
    }

    pub(super) fn has_left(&self) -> bool {
        self.left_with_body_header.get().is_some()
    }

    /// Whether reqwest is now sending a `GET` in the write's place. Ask between polls of the call.
    pub(super) fn is_following(&self) -> bool {
        self.left_with_body_header.get() == Some(&true)
            && self.body_header.strong_count() == 0
            && self.marker.strong_count() > 0
    }

    fn note_leaving(&self) {
        self.left_with_body_header.get_or_init(|| self.body_header.strong_count() > 0);
    }
}

/// Moves a header's value into memory that is released when the last copy of the value is dropped.
fn track(value: Option<&mut HeaderValue>) -> Weak<[u8]> {
    let bytes: Arc<[u8]> = value.as_ref().map_or(&[][..], |value| value.as_bytes()).into();
    let weak = Arc::downgrade(&bytes);
    if let (Some(value), Ok(tracked)) =
        (value, HeaderValue::from_maybe_shared(Bytes::from_owner(bytes)))
    {
        *value = tracked;
        // HTTP/2 would otherwise keep a copy in its table of headers.
        value.set_sensitive(true);
    }
    weak
}

/// Notes when a connection takes the request: hyper then asks whether there is a body.
struct Watched {
    body: Body,
    watch: Arc<RedirectWatch>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.watch.note_leaving();
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.watch.note_leaving();
        self.body.is_end_stream()
    }

    /// reqwest sends a write again after a redirect only if it can copy the body, and it can copy
    /// one that is known to be empty. The length is in the headers.
    fn size_hint(&self) -> SizeHint {
        SizeHint::new()
    }
}
