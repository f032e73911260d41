//! The grammar of OData URLs.

use super::Refusal;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use std::{borrow::Cow, fmt::Display};

const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>');

/// Splits a path into `/api/data/<version>` and the resource after it.
pub(crate) fn split_root(path: &str) -> Option<(&str, &str)> {
    const START: &str = "/api/data/";
    let rest = path.strip_prefix(START)?;
    let (version, resource) = rest.split_once('/').unwrap_or((rest, ""));
    let root = &path[..START.len() + version.len()];
    ["v9.0", "v9.1", "v9.2"].contains(&version).then_some((root, resource))
}

/// The path and query of `url`, if it is an absolute URL at `origin`.
pub(crate) fn strip_origin<'a>(url: &'a str, origin: &str) -> Option<&'a str> {
    let (start, rest) = url.split_at_checked(origin.len())?;
    let rest = rest.strip_prefix(":443").unwrap_or(rest);
    (start.eq_ignore_ascii_case(origin) && rest.starts_with('/')).then_some(rest)
}

/// `name` or `name(arguments)`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Segment<'a> {
    pub(crate) name: &'a str,
    pub(crate) arguments: Option<&'a str>,
}

impl<'a> Segment<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self, Refusal> {
        let Some((name, rest)) = text.split_once('(') else {
            return Ok(Self { name: text, arguments: None });
        };
        let arguments = rest.strip_suffix(')').ok_or_else(Refusal::syntax)?;
        Ok(Self { name, arguments: Some(arguments).filter(|text| !text.is_empty()) })
    }
}

/// The decoded query string, or the options of one `$expand`.
#[derive(Default)]
pub(crate) struct Parameters<'a>(pub(crate) Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Parameters<'a> {
    pub(crate) fn parse(query: &'a str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).collect())
    }

    /// Reads `$select=a;$top=1`.
    pub(crate) fn nested(options: &'a str) -> Result<Self, Refusal> {
        let option = |text: &'a str| {
            let (name, value) = text.split_once('=').ok_or_else(Refusal::syntax)?;
            Ok((name.trim().into(), value.trim().into()))
        };
        split_list(options, ';').map(option).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(given, _)| given == name).map(|(_, value)| &**value)
    }

    /// A literal, or the one that an `@` alias stands for. An alias without a value is null.
    pub(crate) fn resolve<'t>(&'t self, text: &'t str) -> &'t str {
        if text.starts_with('@') { self.get(text).unwrap_or("null") } else { text }
    }

    /// The names and literals of `a=1,b=@b`.
    pub(crate) fn arguments<'t>(
        &'t self,
        text: &'t str,
    ) -> impl Iterator<Item = Result<(&'t str, &'t str), Refusal>> {
        split_list(text, ',').map(|pair| {
            let (name, value) = pair.split_once('=').ok_or_else(Refusal::syntax)?;
            Ok((name.trim(), self.resolve(value.trim())))
        })
    }
}

/// Splits at each `separator` that is outside a pair of `quote`s.
pub(crate) fn split_unquoted(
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

/// Tells the structure of an expression from the text inside its quotes and brackets.
#[derive(Default)]
pub(crate) struct Nesting {
    quote: Option<char>,
    is_escaped: bool,
    depth: usize,
}

impl Nesting {
    /// Takes the next character. Returns how many brackets are open after it, unless it is quoted.
    pub(crate) fn step(&mut self, character: char) -> Option<usize> {
        match (self.quote, character) {
            _ if self.is_escaped => self.is_escaped = false,
            // Double quotes are JSON's.
            (Some('"'), '\\') => self.is_escaped = true,
            (Some(open), _) if open == character => self.quote = None,
            (Some(_), _) => {}
            (None, '\'' | '"') => self.quote = Some(character),
            (None, _) => {
                self.depth += usize::from("([{".contains(character));
                self.depth = self.depth.saturating_sub(")]}".contains(character).into());
                return Some(self.depth);
            }
        }
        None
    }
}

/// The trimmed items of a list that are not empty. A separator in quotes or brackets is text.
pub(crate) fn split_list(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut nesting = Nesting::default();
    let items = text.split(move |c| nesting.step(c) == Some(0) && c == separator);
    items.map(str::trim).filter(|item| !item.is_empty())
}

/// The text of a literal in single quotes.
pub(crate) fn unquote(literal: &str) -> Option<String> {
    let text = literal.strip_prefix('\'')?.strip_suffix('\'')?;
    (!text.replace("''", "").contains('\'')).then(|| text.replace("''", "'"))
}

/// Makes decoded text fit for a URL again.
pub(crate) fn escape(text: &str) -> impl Display {
    utf8_percent_encode(text, UNSAFE)
}

/// The same, for the value of a query option.
pub(crate) fn escape_value(text: &str) -> impl Display {
    const UNSAFE_IN_VALUE: &AsciiSet = &UNSAFE.add(b'&').add(b'+');
    utf8_percent_encode(text, UNSAFE_IN_VALUE)
}
