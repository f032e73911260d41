//! Row keys and the literals that they, and filters, are made of.

use super::{Column, Refusal, Table};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::{Map, Value};
use std::fmt::Display;
use uuid::Uuid;

/// Dataverse cannot address a row whose key holds one of these.
const UNSUPPORTED: [char; 10] = ['/', '<', '>', '*', '%', '&', ':', '\\', '?', '+'];

pub(super) enum Key {
    Id(Uuid),
    Alternate(Map<String, Value>),
}

impl Key {
    /// Parses what stands between the parentheses of `accounts(...)`.
    pub(super) fn parse(text: &str, table: &Table) -> Result<Self, Refusal> {
        if let Ok(id) = Uuid::try_parse(text) {
            return Ok(Self::Id(id));
        }
        if text.contains(UNSUPPORTED) {
            return Err(Refusal::syntax());
        }
        let mut values = Map::new();
        for pair in split_unquoted(text, ",") {
            let (name, value) = pair.split_once('=').ok_or_else(Refusal::syntax)?;
            values.insert(name.to_owned(), literal(value, table.type_of(name)?)?);
        }
        let is_named = |key: &Vec<String>| {
            key.len() == values.len() && key.iter().all(|column| values.contains_key(column))
        };
        match table.keys.iter().any(is_named) {
            true => Ok(Self::Alternate(values)),
            false => Err(Refusal::bad_request(
                "The key in the request URI is not valid for this resource.",
            )),
        }
    }
}

/// Parses a value of a column of type `column`.
pub(super) fn literal(text: &str, column: Column) -> Result<Value, Refusal> {
    let quoted = text.strip_prefix('\'').and_then(|text| text.strip_suffix('\''));
    let value = match (quoted, Uuid::try_parse(text)) {
        (Some(text), _) if !text.replace("''", "").contains('\'') => {
            Some(text.replace("''", "'").into())
        }
        (None, Ok(id)) if column == Column::Guid => Some(id.to_string().into()),
        _ => serde_json::from_str(text).ok().filter(|value: &Value| !value.is_string()),
    };
    value.filter(|value| column.accepts(value)).ok_or_else(Refusal::syntax)
}

/// Splits at each `separator` that is outside single quotes.
pub(super) fn split_unquoted<'a>(text: &'a str, separator: &str) -> Vec<&'a str> {
    let (mut parts, mut start, mut quoted) = (Vec::new(), 0, false);
    for (at, character) in text.char_indices() {
        quoted ^= character == '\'';
        if !quoted && at >= start && text[at..].starts_with(separator) {
            parts.push(&text[start..at]);
            start = at + separator.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

/// Makes decoded text fit for a URL again.
pub(super) fn escape(text: &str) -> impl Display {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>');
    utf8_percent_encode(text, UNSAFE)
}
