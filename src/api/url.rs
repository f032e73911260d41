//! Puts names and text into URLs.

use super::{Error, Literal};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::{collections::HashSet, fmt::Display, ops::Range};

/// All but the unreserved characters, and the punctuation of OData that is safe anywhere.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')')
    .remove(b',')
    .remove(b'@')
    .remove(b'$');

pub(super) fn escape(text: &str) -> impl Display {
    utf8_percent_encode(text, ESCAPED)
}

/// Checks the name of a table, a column, a parameter or an operation.
pub(super) fn name<'a>(what: &str, name: &'a str) -> Result<&'a str, Error> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
            && word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
    };
    match name.split('.').all(is_word) {
        true => Ok(name),
        false => Err(Error::invalid(format!(
            "the name of {what} must be letters, digits and `_`, and start with a letter"
        ))),
    }
}

/// A URL below the API's root, or the first mistake made in building it.
#[derive(Clone)]
pub(super) struct Target(Result<String, Error>);

impl Target {
    pub(super) fn new(text: Result<String, Error>) -> Self {
        Self(text)
    }

    pub(super) fn table(table: &str) -> Self {
        Self(name("a table", table).map(str::to_owned))
    }

    pub(super) fn then(self, more: Result<impl Display, Error>) -> Self {
        Self(self.0.and_then(|text| Ok(format!("{text}{}", more?))))
    }

    /// Sets a query option, in place of any earlier value.
    pub(super) fn option(self, option: &str, value: &str) -> Self {
        Self(self.0.map(|text| {
            let (path, query) = text.split_once('?').unwrap_or((&text, ""));
            let is_other =
                |pair: &&str| pair.split_once('=').is_some_and(|(name, _)| name != option);
            let others: String =
                query.split('&').filter(is_other).flat_map(|pair| [pair, "&"]).collect();
            format!("{path}?{others}{option}={}", escape(value))
        }))
    }

    /// Gives a parameter alias its value.
    pub(super) fn alias(self, alias: &str, value: &Literal) -> Self {
        match (name("a parameter", alias.trim_start_matches('@')), value.to_odata()) {
            (Ok(alias), Ok(value)) => self.option(&format!("@{alias}"), &value),
            (Err(error), _) | (_, Err(error)) => Self(self.0.and(Err(error))),
        }
    }

    /// Fails if an option names a parameter alias that has no value.
    pub(super) fn with_every_alias(self) -> Self {
        Self(self.0.and_then(|text| {
            let query = text.split_once('?').map_or("", |(_, query)| query);
            let options = || query.split('&').filter_map(|pair| pair.split_once('='));
            let given: HashSet<_> = options().map(|(name, _)| name).collect();
            for (_, value) in options().filter(|(name, _)| name.starts_with('$')) {
                let value = percent_decode_str(value).decode_utf8_lossy();
                let mut aliases = aliases(&value).map(|at| &value[at]);
                if let Some(alias) = aliases.find(|alias| !given.contains(alias)) {
                    return Err(Error::invalid(format!("{alias} has been given no value")));
                }
            }
            Ok(text)
        }))
    }

    pub(super) fn has_option(&self, option: &str) -> bool {
        self.0.as_ref().is_ok_and(|text| text.contains(option))
    }

    pub(super) fn finish(self) -> Result<String, Error> {
        self.0
    }
}

/// The place of each `@name` of an OData expression that is outside its strings.
pub(super) fn aliases(expression: &str) -> impl Iterator<Item = Range<usize>> {
    let (mut chars, mut quote) = (expression.char_indices(), None);
    std::iter::from_fn(move || {
        loop {
            match (quote, chars.next()?) {
                (None, (at, '@')) => {
                    let is_of_name = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
                    let rest = expression[at + 1..].trim_start_matches(is_of_name);
                    return Some(at..expression.len() - rest.len());
                }
                (None, (_, sign @ ('\'' | '"'))) => quote = Some(sign),
                // A list of values is JSON.
                (Some('"'), (_, '\\')) => _ = chars.next(),
                (Some(open), (_, sign)) if sign == open => quote = None,
                _ => {}
            }
        }
    })
}

pub(super) fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(",")
}
