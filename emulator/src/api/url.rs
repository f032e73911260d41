//! The grammar of OData URLs.

use super::Refusal;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use std::{borrow::Cow, fmt::Display};

/// Splits a path into `/api/data/<version>` and the resource after it.
pub(crate) fn split_root(path: &str) -> Option<(&str, &str)> {
    let (version, resource) = path.strip_prefix("/api/data/")?.split_once('/')?;
    let root = &path[..path.len() - resource.len() - 1];
    ["v9.0", "v9.1", "v9.2"].contains(&version).then_some((root, resource))
}

/// The path and query of `url`, if it is an absolute URL at `origin`.
pub(crate) fn strip_origin<'a>(url: &'a str, origin: &str) -> Option<&'a str> {
    let (start, rest) = url.split_at_checked(origin.len())?;
    let rest = rest.strip_prefix(":443").unwrap_or(rest);
    (start.eq_ignore_ascii_case(origin) && rest.starts_with('/')).then_some(rest)
}

/// `name` or `name(arguments)`.
#[derive(Clone, Copy)]
pub(super) struct Segment<'a> {
    pub(super) name: &'a str,
    pub(super) arguments: Option<&'a str>,
}

impl<'a> Segment<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self, Refusal> {
        let Some((name, rest)) = text.split_once('(') else {
            return Ok(Self { name: text, arguments: None });
        };
        let arguments = rest.strip_suffix(')').ok_or_else(Refusal::syntax)?;
        Ok(Self { name, arguments: Some(arguments).filter(|text| !text.is_empty()) })
    }
}

/// The decoded query string.
#[derive(Default)]
pub(super) struct Parameters<'a>(pub(super) Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Parameters<'a> {
    pub(super) fn parse(query: &'a str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(given, _)| given == name).map(|(_, value)| &**value)
    }

    /// A literal, or the one that an `@` alias stands for. An alias without a value is null.
    pub(super) fn resolve<'t>(&'t self, text: &'t str) -> &'t str {
        if text.starts_with('@') { self.get(text).unwrap_or("null") } else { text }
    }

    /// The names and literals of `a=1,b=@b`.
    pub(super) fn arguments<'t>(
        &'t self,
        text: &'t str,
    ) -> impl Iterator<Item = Result<(&'t str, &'t str), Refusal>> {
        split_unquoted(text, ',', '\'').map(|pair| {
            let (name, value) = pair.split_once('=').ok_or_else(Refusal::syntax)?;
            Ok((name, self.resolve(value)))
        })
    }
}

/// Splits at each `separator` that is outside a pair of `quote`s.
pub(super) fn split_unquoted(
    text: &str,
    separator: char,
    quote: char,
) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    text.split(move |character| {
        quoted ^= character == quote;
        !quoted && character == separator
    })
}

/// The text of a literal in single quotes.
pub(super) fn unquote(literal: &str) -> Option<String> {
    let text = literal.strip_prefix('\'')?.strip_suffix('\'')?;
    (!text.replace("''", "").contains('\'')).then(|| text.replace("''", "'"))
}

/// Makes decoded text fit for a URL again.
pub(super) fn escape(text: &str) -> impl Display {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>');
    utf8_percent_encode(text, UNSAFE)
}
