//! Compares one value with what its column holds.

use super::Likeness::{self, Differs, Plausible, Same};
use crate::api::metadata::{Column, ColumnType, DateTimeBehavior};
use serde_json::value::RawValue;
use std::collections::BTreeSet;
use time::{OffsetDateTime, UtcOffset, format_description::well_known::Rfc3339};
use uuid::Uuid;

/// Numbers are compared in units of this many places, two more than any column keeps.
const PLACES: u32 = 12;

/// What the server makes of a column's values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ValueKind {
    /// It is rounded to `places`, where that is known.
    Number {
        places: Option<u32>,
    },
    /// It is converted to UTC if it `has_zone`, and is otherwise stored as the clock reads.
    Time {
        has_zone: bool,
    },
    Id,
    /// A multi-select choice.
    Choices,
    Image,
    /// It takes a default in place of null.
    Defaulted,
    Other,
}

impl ValueKind {
    pub(super) fn of(column: &Column) -> Self {
        use ColumnType::*;
        match column.kind {
            Decimal | Double | Money => {
                // With another source, the places are the currency's or the organization's.
                let is_own = column.precision_source.is_none_or(|source| source == 0);
                Self::Number { places: column.precision.filter(|_| is_own) }
            }
            Integer | BigInt | Picklist => Self::Number { places: Some(0) },
            DateTime => {
                let behavior = column.date_time_behavior.unwrap_or(DateTimeBehavior::UserLocal);
                Self::Time { has_zone: behavior == DateTimeBehavior::UserLocal }
            }
            Uniqueidentifier => Self::Id,
            MultiSelectPicklist => Self::Choices,
            Image => Self::Image,
            Boolean | State | Status => Self::Defaulted,
            _ => Self::Other,
        }
    }
}

pub(super) fn compare(kind: ValueKind, value: &RawValue, stored: &RawValue) -> Likeness {
    let (value, stored) = (text(value), text(stored));
    let (value, stored) = match (value.as_deref(), stored.as_deref()) {
        (value, stored) if value == stored && kind != ValueKind::Image => return Same,
        (None, None) => return Same,
        (Some(value), Some(stored)) => (value, stored),
        (None, Some(_)) if kind == ValueKind::Defaulted => return Plausible,
        (Some(value), None) if value.trim().is_empty() => return Plausible,
        _ => return Differs,
    };
    let likeness = match kind {
        ValueKind::Number { places } => compare_numbers(value, stored, places),
        ValueKind::Time { has_zone } => compare_times(value, stored, has_zone),
        ValueKind::Id => Uuid::try_parse(value).ok().map(|id| same_if(stored.parse() == Ok(id))),
        ValueKind::Choices => Some(same_if(choices(value) == choices(stored))),
        // It reads back as a thumbnail.
        ValueKind::Image => Some(Plausible),
        _ => (value.trim() == stored.trim()).then_some(Plausible),
    };
    likeness.unwrap_or(Differs)
}

/// A string without its quotes, or else the value as it is written. Empty text is stored as null.
fn text(json: &RawValue) -> Option<String> {
    let text = serde_json::from_str(json.get()).unwrap_or_else(|_| Some(json.get().to_owned()));
    text.filter(|text: &String| !text.is_empty())
}

fn same_if(is_same: bool) -> Likeness {
    if is_same { Same } else { Differs }
}

fn choices(list: &str) -> BTreeSet<&str> {
    list.split(',').map(str::trim).collect()
}

fn compare_numbers(value: &str, stored: &str, places: Option<u32>) -> Option<Likeness> {
    let (value, stored) = (scaled(value)?, scaled(stored)?);
    let rounds_to_stored = |places: u32| {
        let unit = 10_i128.pow(PLACES.saturating_sub(places));
        stored % unit == 0 && value.abs_diff(stored) <= unit.unsigned_abs() / 2
    };
    Some(match places {
        _ if value == stored => Same,
        Some(places) => same_if(rounds_to_stored(places)),
        // Nearly every currency has at least two places.
        None if (2..=10).any(rounds_to_stored) => Plausible,
        None => Differs,
    })
}

fn scaled(number: &str) -> Option<i128> {
    if number.contains(['e', 'E']) {
        return scaled(&format!("{:.*}", PLACES as usize, number.parse::<f64>().ok()?));
    }
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    format!("{whole}{fraction:0<0$.0$}", PLACES as usize).parse().ok()
}

/// Dataverse keeps whole seconds.
fn compare_times(value: &str, stored: &str, has_zone: bool) -> Option<Likeness> {
    const QUARTER_HOUR: i64 = 15 * 60;
    const FURTHEST_ZONE: i64 = 14 * 60 * 60;
    let parse = |text: &str| {
        let with = |end| OffsetDateTime::parse(&format!("{text}{end}"), &Rfc3339).ok();
        let time = ["", "Z", "T00:00:00Z"].into_iter().find_map(with)?;
        let time = if has_zone { time } else { time.replace_offset(UtcOffset::UTC) };
        Some((time.unix_timestamp(), with("").is_some()))
    };
    let ((value, names_zone), (stored, _)) = (parse(value)?, parse(stored)?);
    Some(match (value - stored).abs() {
        0 => Same,
        // The server may have read it in the user's zone.
        gap if has_zone && !names_zone && gap <= FURTHEST_ZONE && gap % QUARTER_HOUR == 0 => {
            Plausible
        }
        _ => Differs,
    })
}
