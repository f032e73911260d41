//! Reads the operations of a batch. A malformed one is refused before any of them runs.

use super::{
    Batch, Envelope, Group,
    multipart::{self, has_type, take_headers, take_line, unreadable},
};
use crate::{
    Call, Switch,
    api::{Refusal, split_root, strip_origin},
    switch::Switches,
};
use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use std::collections::HashSet;

const MOST_OPERATIONS: usize = 1000;
const LONGEST_URL: usize = 65_536;
const SWITCHED_HEADERS: [&str; 5] =
    ["prefer", "if-match", "if-none-match", "callerobjectid", "mscrmcallerid"];
/// A batch may hold these as they are, and a `Uri` may not.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

impl Batch {
    /// Fills in the `parts` of `call`. `None` if it is not a batch.
    pub(crate) fn parse(
        call: &mut Call,
        origin: &str,
        switches: Switches,
    ) -> Option<Result<Self, Refusal>> {
        let root = batch_root(&call.uri).filter(|_| call.method == Method::POST)?;
        let mut reader = Reader {
            outer: call,
            origin,
            root,
            switches,
            batch: Self::default(),
            parts: Vec::new(),
        };
        let read = reader.read();
        let Reader { batch, parts, .. } = reader;
        Some(read.map(|()| {
            call.parts = parts;
            batch
        }))
    }
}

/// The API's root, if `uri` is that of `$batch`.
fn batch_root(uri: &Uri) -> Option<&str> {
    let (root, resource) = split_root(uri.path())?;
    percent_decode_str(resource).eq(*b"$batch").then_some(root)
}

struct Reader<'a> {
    outer: &'a Call,
    origin: &'a str,
    root: &'a str,
    switches: Switches,
    batch: Batch,
    parts: Vec<Call>,
}

impl Reader<'_> {
    fn read(&mut self) -> Result<(), Refusal> {
        if self.switches.has(Switch::StrictBatches)
            && multipart::has_bare_line_feed(&self.outer.body)
        {
            return Err(unreadable());
        }
        for mut part in multipart::split(&self.outer.headers, &self.outer.body)? {
            let (mime, start) = (take_headers(&mut part)?, self.parts.len());
            let is_change_set = has_type(&mime, "multipart/mixed");
            match is_change_set {
                true => self.change_set(&mime, &part)?,
                false => _ = self.operation(&mime, part)?,
            }
            if self.parts.len() > start {
                self.batch.groups.push(Group { parts: start..self.parts.len(), is_change_set });
            }
        }
        Ok(())
    }

    fn change_set(&mut self, mime: &HeaderMap, body: &Bytes) -> Result<(), Refusal> {
        let mut content_ids = HashSet::new();
        for mut part in multipart::split(mime, body)? {
            let (method, content_id) = self.operation(&take_headers(&mut part)?, part)?;
            if method == Method::GET {
                return Err(Refusal::payload("A change set cannot hold a 'GET' request."));
            }
            if !content_id.is_some_and(|id| content_ids.insert(id)) {
                return Err(Refusal::payload(
                    "Each request in a change set needs a 'Content-ID' of its own.",
                ));
            }
        }
        Ok(())
    }

    /// Adds a part, and returns its method and `Content-ID`.
    fn operation(
        &mut self,
        mime: &HeaderMap,
        mut text: Bytes,
    ) -> Result<(Method, Option<String>), Refusal> {
        if self.parts.len() == MOST_OPERATIONS {
            return Err(Refusal::payload(format_args!(
                "The current change set contains too many operations. A maximum number of \
                 '{MOST_OPERATIONS}' operations are allowed in a change set."
            )));
        }
        let encoding = mime.get("content-transfer-encoding");
        let binary = encoding.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"binary"));
        if !binary || !has_type(mime, "application/http") {
            return Err(Refusal::payload(
                "An operation needs 'Content-Type: application/http' and \
                 'Content-Transfer-Encoding: binary'.",
            ));
        }
        let line = take_line(&mut text)?;
        let (method, url) = request_line(&line).ok_or_else(unreadable)?;
        let target = self.target(url)?;
        let url_too_long = self.origin.len() + target.len() > LONGEST_URL;
        let uri = match url_too_long {
            true => Uri::try_from(self.root),
            false => Uri::try_from(target),
        };
        let uri = uri.map_err(Refusal::payload)?;
        if batch_root(&uri).is_some() {
            return Err(Refusal::payload("A batch cannot hold another batch."));
        }
        let mut headers = take_headers(&mut text)?;
        if let Some(name) = headers.keys().find(|name| headers.get_all(*name).iter().count() > 1) {
            return Err(Refusal::payload(format_args!("The header '{name}' is repeated.")));
        }
        let content_id = mime.get("content-id").or(headers.get("content-id"));
        let content_id = content_id.and_then(|id| id.to_str().ok()).map(str::to_owned);
        self.batch.envelopes.push(Envelope { content_id: content_id.clone(), url_too_long });
        for name in SWITCHED_HEADERS {
            if self.switches.has(Switch::IgnoredPartHeaders) {
                headers.remove(name);
            }
            if let Some(value) = self.outer.headers.get(name)
                && self.switches.has(Switch::InheritedPartHeaders)
            {
                headers.entry(name).or_insert(value.clone());
            }
        }
        let Call { user, arrived, server, .. } = self.outer;
        let part = Call::new(method.clone(), uri, headers, multipart::body(&text));
        self.parts.push(Call { user: user.clone(), arrived: *arrived, server: *server, ..part });
        Ok((method, content_id))
    }

    /// Any of the three forms of URL, as an absolute path.
    fn target(&self, url: &str) -> Result<String, Refusal> {
        let url = strip_origin(url, self.origin).unwrap_or(url);
        let escaped = utf8_percent_encode(url, UNSAFE);
        match url.split_once("://") {
            Some((scheme, _)) if scheme.chars().all(char::is_alphabetic) => Err(Refusal::payload(
                format_args!("The URI '{url}' is not based on '{}{}/'.", self.origin, self.root),
            )),
            _ if url.starts_with('/') => Ok(escaped.to_string()),
            _ => Ok(format!("{}/{escaped}", self.root)),
        }
    }
}

/// The URL is all that stands between the first space and the last.
fn request_line(line: &[u8]) -> Option<(Method, &str)> {
    let (method, url) = str::from_utf8(line).ok()?.strip_suffix(" HTTP/1.1")?.split_once(' ')?;
    let known = [Method::GET, Method::POST, Method::PATCH, Method::PUT, Method::DELETE];
    Some((known.into_iter().find(|known| known == method)?, url))
}
