//! Turns a row from the server into the file's cells.

use super::columns::{Columns, DELETED, Field};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;
use std::{borrow::Cow, collections::HashMap, fmt};

#[derive(Clone)]
pub(super) enum Cell<'a> {
    Null,
    Boolean(bool),
    /// The digits as the server wrote them.
    Number(&'a str),
    Text(Cow<'a, str>),
}

impl Cell<'_> {
    /// Null is empty. Dataverse stores no empty text, so nothing else is.
    pub(super) fn as_str(&self) -> &str {
        match self {
            Self::Null => "",
            Self::Boolean(true) => "true",
            Self::Boolean(false) => "false",
            Self::Number(digits) => digits,
            Self::Text(text) => text,
        }
    }
}

/// One cell for each field, in their order.
pub(super) fn cells<'a>(columns: &Columns, row: &'a RawValue) -> serde_json::Result<Vec<Cell<'a>>> {
    row.deserialize_map(Cells(columns))
}

struct Cells<'c>(&'c Columns);

impl<'de> Visitor<'de> for Cells<'_> {
    type Value = Vec<Cell<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a row")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Columns { fields, places, .. } = self.0;
        let absent =
            |field: &Field| if field.name == DELETED { Cell::Boolean(false) } else { Cell::Null };
        let mut cells: Vec<_> = fields.iter().map(absent).collect();
        while let Some((name, value)) = map.next_entry::<&str, &RawValue>()? {
            if let Some(&place) = places.get(name) {
                let cell = cell(value.get()).map_err(serde::de::Error::custom)?;
                cells[place] = match (&fields[place].labels, cell) {
                    (None, cell) | (_, cell @ Cell::Null) => cell,
                    (Some(labels), cell) => Cell::Text(labelled(cell.as_str(), labels).into()),
                };
            }
        }
        Ok(cells)
    }
}

fn cell(json: &str) -> serde_json::Result<Cell<'_>> {
    // Read as bytes, text may hold half of a surrogate pair, as when an emoji was cut in two.
    #[derive(Deserialize)]
    struct Bytes<'a>(#[serde(borrow)] Cow<'a, [u8]>);

    Ok(match json.as_bytes().first() {
        Some(b'n') => Cell::Null,
        Some(b't') => Cell::Boolean(true),
        Some(b'f') => Cell::Boolean(false),
        Some(b'-' | b'0'..=b'9') => Cell::Number(json),
        Some(b'"') => Cell::Text(match serde_json::from_str(json)? {
            Bytes(Cow::Borrowed(bytes)) => String::from_utf8_lossy(bytes),
            Bytes(Cow::Owned(bytes)) => String::from_utf8_lossy(&bytes).into_owned().into(),
        }),
        _ => Cell::Text(json.into()),
    })
}

/// A choice that has no label, because it was deleted, keeps its number.
fn labelled(values: &str, labels: &HashMap<String, String>) -> String {
    let labelled = values.split(',').map(|value| labels.get(value).map_or(value, String::as_str));
    labelled.collect::<Vec<_>>().join("; ")
}
