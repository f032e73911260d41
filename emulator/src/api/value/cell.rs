//! The value of one column, and its forms in JSON, URLs and XML.

use super::{Decimal, IdOrder};
use crate::api::{
    Refusal,
    schema::{Behavior, Field, Kind},
    url::unquote,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde_json::value::RawValue;
use std::{cmp::Ordering, collections::BTreeSet, fmt, sync::Arc};
use time::{OffsetDateTime, UtcDateTime, UtcOffset, format_description::well_known::Rfc3339};
use unicode_normalization::UnicodeNormalization;
use uuid::Uuid;

/// What every image reads back as, unless its full size is asked for.
pub(crate) const THUMBNAIL: &[u8] = b"thumbnail";

#[derive(Clone, Debug, Default)]
pub(crate) enum Cell {
    #[default]
    Null,
    Text(Box<str>),
    Integer(i64),
    Decimal(Decimal),
    Boolean(bool),
    Guid(Uuid),
    /// A row's id, and the place of its table among the column's targets.
    Lookup(Uuid, u16),
    Time(UtcDateTime),
    /// The midnight that starts it.
    Date(UtcDateTime),
    /// It reads as its id.
    File(Arc<File>),
    /// It reads as a thumbnail.
    Image(Arc<File>),
}

#[derive(Debug)]
pub(crate) struct File {
    pub(crate) id: Uuid,
    pub(crate) name: String,
    pub(crate) content: Bytes,
}

impl Cell {
    /// Reads the form that [`Display`](fmt::Display) writes.
    pub(crate) fn parse(text: &str, field: &Field) -> Option<Self> {
        match field.kind {
            Kind::String | Kind::Memo | Kind::EntityName => Some(Self::Text(text.into())),
            Kind::Integer | Kind::Picklist | Kind::State | Kind::Status => {
                text.parse::<i32>().ok().map(|number| Self::Integer(number.into()))
            }
            Kind::BigInt => text.parse().ok().map(Self::Integer),
            Kind::Decimal | Kind::Double | Kind::Money => Decimal::parse(text).map(Self::Decimal),
            Kind::Boolean => text.parse().ok().map(Self::Boolean),
            Kind::Uniqueidentifier | Kind::File => text.parse().ok().map(Self::Guid),
            Kind::Lookup | Kind::Customer | Kind::Owner => {
                text.parse().ok().map(|id| Self::Lookup(id, 0))
            }
            Kind::DateTime => parse_time(text, field.behavior),
            Kind::MultiSelectPicklist => {
                let choices = text.split(',').map(|choice| choice.trim().parse::<i32>().ok());
                let choices = choices.collect::<Option<BTreeSet<_>>>()?;
                let choices: Vec<_> = choices.iter().map(i32::to_string).collect();
                Some(Self::Text(choices.join(",").into()))
            }
            Kind::Image => {
                let content = BASE64_STANDARD.decode(text).ok()?.into();
                let file = File { id: Uuid::nil(), name: "Untitled.jpg".into(), content };
                Some(Self::Image(Arc::new(file)))
            }
            Kind::Virtual | Kind::PartyList | Kind::ManagedProperty | Kind::CalendarRules => None,
        }
    }

    /// Dataverse stores empty text as null.
    pub(crate) fn from_json(json: &RawValue, field: &Field) -> Option<Self> {
        match json.get() {
            "null" => Some(Self::Null),
            "\"\"" if field.kind.is_text() => Some(Self::Null),
            json if field.kind.is_number() || field.kind == Kind::Boolean => {
                Self::parse(json, field)
            }
            json => Self::parse(&serde_json::from_str::<String>(json).ok()?, field),
        }
    }

    /// Reads a literal of a key or a filter.
    pub(crate) fn from_url(text: &str, field: &Field) -> Result<Self, Refusal> {
        let cell = match unquote(text) {
            _ if text == "null" => Some(Self::Null),
            Some(_) if field.kind.is_number() || field.kind == Kind::Boolean => None,
            Some(text) => Self::parse(&text, field),
            None if field.kind.is_text() => None,
            None => Self::parse(text, field),
        };
        cell.ok_or_else(Refusal::syntax)
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub(crate) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(crate) fn guid(&self) -> Option<Uuid> {
        match self {
            Self::Guid(id) | Self::Lookup(id, _) => Some(*id),
            Self::File(file) => Some(file.id),
            _ => None,
        }
    }

    /// A number, in the units of [`Decimal::scaled`].
    pub(crate) fn scaled(&self) -> Option<i128> {
        match self {
            Self::Integer(number) => Some(i128::from(*number) * Decimal::ONE),
            Self::Decimal(decimal) => Some(decimal.scaled()),
            _ => None,
        }
    }

    /// The values that a choice, a multi-select or a yes-or-no column holds.
    pub(crate) fn choices(&self) -> Vec<i64> {
        match self {
            Self::Integer(choice) => vec![*choice],
            Self::Boolean(choice) => vec![(*choice).into()],
            Self::Text(list) => list.split(',').filter_map(|choice| choice.parse().ok()).collect(),
            _ => Vec::new(),
        }
    }

    /// Nulls come first.
    pub(crate) fn compare(&self, other: &Self, ids: IdOrder) -> Ordering {
        match (self, other) {
            (Self::Null, _) | (_, Self::Null) => other.is_null().cmp(&self.is_null()),
            (Self::Text(a), Self::Text(b)) => collate(a).cmp(collate(b)),
            (Self::Boolean(a), Self::Boolean(b)) => a.cmp(b),
            (Self::Time(a) | Self::Date(a), Self::Time(b) | Self::Date(b)) => a.cmp(b),
            _ => match self.guid().zip(other.guid()) {
                Some((a, b)) => ids.rank(a).cmp(&ids.rank(b)),
                None => self.scaled().cmp(&other.scaled()),
            },
        }
    }

    /// The same text for cells of one column that [`compare`](Self::compare) equal.
    pub(crate) fn canonical(&self) -> String {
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
            Self::Decimal(decimal) => decimal.fmt(f),
            Self::Boolean(value) => value.fmt(f),
            Self::Guid(id) | Self::Lookup(id, _) => id.fmt(f),
            Self::Time(time) => {
                let (hour, minute, second) = time.as_hms();
                write!(f, "{}T{hour:02}:{minute:02}:{second:02}Z", time.date())
            }
            Self::Date(midnight) => midnight.date().fmt(f),
            Self::File(file) => file.id.fmt(f),
            Self::Image(_) => f.write_str(&BASE64_STANDARD.encode(THUMBNAIL)),
        }
    }
}

/// A time without a zone is taken to be in UTC, and a date to be its midnight.
fn parse_time(text: &str, behavior: Behavior) -> Option<Cell> {
    let parse = |end| OffsetDateTime::parse(&format!("{text}{end}"), &Rfc3339).ok();
    if behavior == Behavior::DateOnly {
        return Some(Cell::Date(parse("T00:00:00Z")?.to_utc()));
    }
    let mut time = ["", "Z", "T00:00:00Z"].into_iter().find_map(parse)?;
    if behavior == Behavior::TimeZoneIndependent {
        time = time.replace_offset(UtcOffset::UTC);
    }
    time.checked_to_utc().map(Cell::Time)
}

/// The collation of an English environment ignores case, accents and trailing spaces.
fn collate(text: &str) -> impl Iterator<Item = char> {
    fold(text.trim_end_matches(' '))
}

/// The text in lower case and without accents.
pub(crate) fn fold(text: &str) -> impl Iterator<Item = char> {
    let accents = '\u{300}'..='\u{36f}';
    text.nfd().filter(move |character| !accents.contains(character)).flat_map(char::to_lowercase)
}
