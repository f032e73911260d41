//! The value of one column, and its forms in JSON, URLs and XML.

use super::{Column, Refusal, decimal::Decimal, url::unquote};
use serde_json::value::RawValue;
use std::{cmp::Ordering, collections::BTreeSet, fmt};
use time::{OffsetDateTime, UtcOffset, format_description::well_known::Rfc3339};
use uuid::Uuid;

const THUMBNAIL: &str = "dGh1bWJuYWls";

#[derive(Clone, Debug)]
pub(super) enum Cell {
    Null,
    Text(Box<str>),
    Integer(i32),
    Decimal(Decimal),
    Boolean(bool),
    Guid(Uuid),
}

impl Cell {
    /// Reads the form that [`Display`](fmt::Display) writes.
    pub(super) fn parse(text: &str, column: Column) -> Option<Self> {
        match column {
            Column::Text(_) => Some(Self::Text(text.into())),
            Column::Integer => text.parse().ok().map(Self::Integer),
            Column::Decimal => Decimal::parse(text).map(Self::Decimal),
            Column::Boolean => text.parse().ok().map(Self::Boolean),
            Column::Guid => text.parse().ok().map(Self::Guid),
            Column::Money => Decimal::parse(text).map(|money| Self::Decimal(money.as_money())),
            Column::DateTime => in_utc(text).map(|text| Self::Text(text.into())),
            Column::Choices => {
                let choices = text.split(',').map(|choice| choice.trim().parse::<i32>().ok());
                let choices = choices.collect::<Option<BTreeSet<_>>>()?;
                let choices: Vec<_> = choices.iter().map(i32::to_string).collect();
                Some(Self::Text(choices.join(",").into()))
            }
            Column::Image => Some(Self::Text(THUMBNAIL.into())),
        }
    }

    /// Dataverse stores empty text as null.
    pub(super) fn from_json(json: &RawValue, column: Column) -> Option<Self> {
        match (json.get(), column) {
            ("null", _) | ("\"\"", Column::Text(_)) => Some(Self::Null),
            (json, Column::Text(_)) => serde_json::from_str(json).ok().map(Self::Text),
            (json, Column::Guid | Column::DateTime | Column::Choices | Column::Image) => {
                Self::parse(&serde_json::from_str::<String>(json).ok()?, column)
            }
            (json, _) => Self::parse(json, column),
        }
    }

    /// Reads a literal of a key or a filter.
    pub(super) fn from_url(text: &str, column: Column) -> Result<Self, Refusal> {
        let cell = match (unquote(text), column) {
            _ if text == "null" => Some(Self::Null),
            (Some(text), Column::Text(_) | Column::Guid) => Self::parse(&text, column),
            (Some(_), _) | (None, Column::Text(_)) => None,
            (None, _) => Self::parse(text, column),
        };
        cell.ok_or_else(Refusal::syntax)
    }

    pub(super) fn to_json(&self) -> String {
        match self {
            Self::Text(_) | Self::Guid(_) => serde_json::Value::from(self.to_string()).to_string(),
            _ => self.to_string(),
        }
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(super) fn guid(&self) -> Option<Uuid> {
        if let Self::Guid(id) = self { Some(*id) } else { None }
    }

    /// Whether they are the same to the letter.
    pub(super) fn is(&self, other: &Self) -> bool {
        self.compare(other).is_eq() && self.text() == other.text()
    }

    /// Nulls come first.
    pub(super) fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Text(a), Self::Text(b)) => collate(a).cmp(collate(b)),
            (Self::Integer(a), Self::Integer(b)) => a.cmp(b),
            (Self::Decimal(a), Self::Decimal(b)) => a.scaled().cmp(&b.scaled()),
            (Self::Boolean(a), Self::Boolean(b)) => a.cmp(b),
            (Self::Guid(a), Self::Guid(b)) => a.cmp(b),
            _ => other.is_null().cmp(&self.is_null()),
        }
    }

    /// The same text for cells that [`compare`](Self::compare) equal.
    pub(super) fn canonical(&self) -> String {
        match self {
            Self::Text(text) => collate(text).collect(),
            Self::Decimal(decimal) => decimal.scaled().to_string(),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Text(text) => f.write_str(text),
            Self::Integer(number) => number.fmt(f),
            Self::Decimal(decimal) => f.write_str(decimal.digits()),
            Self::Boolean(value) => value.fmt(f),
            Self::Guid(id) => id.fmt(f),
        }
    }
}

/// A time without a zone is taken to be in UTC, and a date to be its midnight.
fn in_utc(text: &str) -> Option<String> {
    let parse = |end| OffsetDateTime::parse(&format!("{text}{end}"), &Rfc3339).ok();
    let time = ["", "Z", "T00:00:00Z"].into_iter().find_map(parse)?;
    time.checked_to_offset(UtcOffset::UTC)?.replace_nanosecond(0).ok()?.format(&Rfc3339).ok()
}

/// SQL Server's collation ignores case and trailing spaces.
fn collate(text: &str) -> impl Iterator<Item = char> {
    text.trim_end_matches(' ').chars().flat_map(char::to_lowercase)
}
