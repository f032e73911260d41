//! Writes the multipart body of a batch's response.

use crate::wire;
use bytes::Bytes;
use http::{Response, StatusCode};
use std::io::Write;

/// As the real service spells them, which a client must not rely on being lower case.
const SPELLINGS: [&str; 7] = [
    "Content-Type",
    "ETag",
    "Location",
    "OData-EntityId",
    "Preference-Applied",
    "REQ_ID",
    "Retry-After",
];

pub(super) struct Reply {
    boundary: String,
    body: Vec<u8>,
}

impl Reply {
    pub(super) fn new(kind: &str, rng: &mut fastrand::Rng) -> Self {
        Self { boundary: format!("{kind}response_{}", wire::new_id(rng)), body: Vec::new() }
    }

    pub(super) fn add(&mut self, content_id: Option<&str>, response: &Response<Bytes>) {
        self.open("application/http");
        let body = &mut self.body;
        body.extend(b"Content-Transfer-Encoding: binary\r\n");
        if let Some(id) = content_id {
            _ = write!(body, "Content-ID: {id}\r\n");
        }
        let status = response.status();
        let reason = status.canonical_reason().filter(|_| status != StatusCode::TOO_MANY_REQUESTS);
        let reason = reason.unwrap_or("Unknown Status Code");
        _ = write!(body, "\r\nHTTP/1.1 {} {reason}\r\n", status.as_str());
        for (name, value) in response.headers() {
            let spelling = SPELLINGS.iter().find(|known| known.eq_ignore_ascii_case(name.as_str()));
            let name = spelling.copied().unwrap_or(name.as_str());
            for piece in [name.as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
                body.extend(piece);
            }
        }
        for piece in [b"OData-Version: 4.0\r\n\r\n", &response.body()[..], b"\r\n"] {
            body.extend(piece);
        }
    }

    pub(super) fn nest(&mut self, change_set: Self) {
        self.open(&change_set.content_type());
        self.body.extend(b"\r\n");
        self.body.extend(change_set.close());
    }

    pub(super) fn into_response(self, status: StatusCode) -> Response<Bytes> {
        let mut response = wire::empty(status);
        wire::append(response.headers_mut(), "content-type", self.content_type());
        response.map(|_| self.close().into())
    }

    fn content_type(&self) -> String {
        format!("multipart/mixed; boundary={}", self.boundary)
    }

    fn open(&mut self, content_type: &str) {
        _ = write!(self.body, "--{}\r\nContent-Type: {content_type}\r\n", self.boundary);
    }

    fn close(mut self) -> Vec<u8> {
        _ = write!(self.body, "--{}--\r\n", self.boundary);
        self.body
    }
}
