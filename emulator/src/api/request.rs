//! What a request says besides its path: who sent it, and what it prefers.

use super::{
    Refusal,
    url::{Parameters, split_unquoted},
};
use crate::{
    Call,
    directory::{Author, Directory},
};
use http::Method;
use std::collections::HashMap;

/// The path of the row that each operation of a change set has written, by `Content-ID`.
pub(crate) type References = HashMap<String, String>;

/// Extends the response to a write in a change set with the path of the row.
#[derive(Clone)]
pub(crate) struct Written(pub(crate) String);

pub(crate) struct Caller<'a> {
    pub(crate) directory: &'a Directory,
    pub(crate) app: usize,
    pub(crate) origin: &'a str,
    /// `Some` for an operation of a batch. Empty outside a change set.
    pub(crate) references: Option<&'a References>,
}

pub(super) struct Request<'a> {
    pub(super) call: &'a Call,
    pub(super) caller: &'a Caller<'a>,
    pub(super) author: Author,
    /// The URL up to and including the version.
    pub(super) root: String,
    pub(super) parameters: Parameters<'a>,
}

impl Request<'_> {
    pub(super) fn require(&self, method: Method) -> Result<(), Refusal> {
        if self.call.method == method { Ok(()) } else { Err(Refusal::method(&self.call.method)) }
    }

    /// The `@odata.context` of a response.
    pub(super) fn context(&self, fragment: &str) -> String {
        format!("{}/$metadata#{fragment}", self.root)
    }

    /// The path that `text` stands for if it is a `$n` reference, or else `text`.
    pub(super) fn dereference<'t>(&'t self, text: &'t str) -> Result<&'t str, Refusal> {
        let (Some(id), Some(references)) = (text.strip_prefix('$'), self.caller.references) else {
            return Ok(text);
        };
        references.get(id).map(String::as_str).ok_or_else(|| {
            Refusal::bad_request(format_args!(
                "Content-ID Reference: '{text}' does not exist in the batch context."
            ))
        })
    }

    /// Whether `odata.include-annotations` asks for this one, whose name starts with `@`.
    pub(super) fn wants_annotation(&self, annotation: &str) -> bool {
        let name = annotation.trim_start_matches('@');
        let covers = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        };
        let list = preference(self.call, "odata.include-annotations").unwrap_or_default();
        let mut patterns = list.split(',').map(str::trim);
        patterns.clone().any(covers)
            && !patterns.any(|pattern| pattern.strip_prefix('-').is_some_and(covers))
    }
}

/// The value of a preference in the `Prefer` headers. Empty if it is given without one.
pub(crate) fn preference<'a>(call: &'a Call, name: &str) -> Option<&'a str> {
    let lines = call.headers.get_all("prefer").iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| split_unquoted(line, ',', '"')).find_map(|preference| {
        let (given, value) = preference.split_once('=').unwrap_or((preference, ""));
        given.trim().eq_ignore_ascii_case(name).then(|| value.trim().trim_matches('"'))
    })
}
