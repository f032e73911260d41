//! What a request says besides its path: who sent it, and what it prefers.

use super::{
    Refusal,
    url::{Parameters, escape, split_unquoted},
};
use crate::{
    Call,
    directory::{Author, Directory},
};
use http::Method;
use std::{collections::HashMap, fmt::Display};
use time::UtcDateTime;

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
    pub(super) purpose: Purpose,
    /// The URL up to and including the version.
    pub(super) root: String,
    pub(super) parameters: Parameters<'a>,
    pub(super) context: Context<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Answer,
    /// Only to learn what a query will cost, so its rows need not be written out.
    Measure,
}

/// What a write needs to know besides its values.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) author: Author,
    pub(super) now: UtcDateTime,
    pub(super) origin: &'a str,
    pub(super) references: Option<&'a References>,
}

impl Context<'_> {
    /// The path that `text` stands for if it is a `$n` reference, or else `text`.
    pub(super) fn dereference<'t>(&'t self, text: &'t str) -> Result<&'t str, Refusal> {
        let (Some(id), Some(references)) = (text.strip_prefix('$'), self.references) else {
            return Ok(text);
        };
        references.get(id).map(String::as_str).ok_or_else(|| {
            Refusal::bad_request(format_args!(
                "Content-ID Reference: '{text}' does not exist in the batch context."
            ))
        })
    }
}

impl Request<'_> {
    pub(super) fn require(&self, method: Method) -> Result<(), Refusal> {
        if self.call.method == method { Ok(()) } else { Err(Refusal::method(&self.call.method)) }
    }

    /// Refuses headers that ask for something that the emulator would otherwise leave undone.
    pub(super) fn check_headers(&self) -> Result<(), Refusal> {
        let suppresses = self.call.header("mscrm.suppressduplicatedetection");
        if suppresses.is_some_and(|value| value.eq_ignore_ascii_case("false")) {
            return Err(Refusal::not_emulated("duplicate detection"));
        }
        match preference(self.call, "respond-async") {
            Some(_) => Err(Refusal::not_emulated("background operations")),
            None => Ok(()),
        }
    }

    pub(super) fn unemulated_path(&self) -> Refusal {
        Refusal::not_emulated(format_args!("{} {}", self.call.method, self.call.uri.path()))
    }

    /// The `@odata.context` of a response.
    pub(super) fn context_url(&self, fragment: impl Display) -> String {
        format!("{}/$metadata#{fragment}", self.root)
    }

    /// The absolute URL of a path below the API's root.
    pub(super) fn url(&self, path: &str) -> String {
        format!("{}/{}", self.root, escape(path))
    }

    /// This request's URL, with other values for some options. `None` takes one out.
    pub(super) fn link(&self, changes: &[(&str, Option<&str>)]) -> String {
        let is_kept = |option: &&str| {
            let parsed = Parameters::parse(option);
            !option.is_empty() && changes.iter().all(|(name, _)| parsed.get(name).is_none())
        };
        let kept = self.call.uri.query().unwrap_or_default().split('&').filter(is_kept);
        let changed =
            changes.iter().filter_map(|(name, value)| Some(format!("{name}={}", (*value)?)));
        let query: Vec<_> = kept.map(str::to_owned).chain(changed).collect();
        format!("{}{}?{}", self.context.origin, self.call.uri.path(), query.join("&"))
    }

    pub(super) fn preferred_page_size(&self) -> Option<usize> {
        let size: usize = preference(self.call, "odata.maxpagesize")?.parse().ok()?;
        Some(size.max(1))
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
