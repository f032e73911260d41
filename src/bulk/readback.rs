//! Compares a row with what the table holds.

use super::members::{Member, members};
use serde_json::value::RawValue;
use std::collections::HashMap;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};
use uuid::Uuid;

const BIND: &str = "@odata.bind";

/// From the least alike to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    Differs,
    /// What the server could have made of the value, or what cannot be compared with it, such as a
    /// lookup that is set by an alternate key.
    Plausible,
    Same,
}

/// The columns to read, unless some cannot be named.
pub(super) fn columns<'a>(values: impl Iterator<Item = Member<'a>>) -> Option<Vec<String>> {
    let plain = |(name, value): Member<'_>| {
        (!name.contains('@') && !value.get().starts_with(['{', '['])).then(|| name.into_owned())
    };
    values.map(plain).collect()
}

pub(super) fn compare<'a>(values: impl Iterator<Item = Member<'a>>, stored: &[u8]) -> Likeness {
    let Some(stored) = str::from_utf8(stored).ok().and_then(members) else {
        return Likeness::Differs;
    };
    let stored: HashMap<_, _> = stored.iter().map(|(name, value)| (&**name, *value)).collect();
    let likeness = |(name, value): Member<'_>| match (name.strip_suffix(BIND), stored.get(&*name)) {
        (Some(navigation), _) => compare_lookup(navigation, value, &stored),
        (None, Some(stored)) => match text(value).zip(text(stored)) {
            Some((value, stored)) => compare_text(&value, &stored),
            None => compare_number(value.get(), stored.get()),
        },
        (None, None) => Likeness::Plausible,
    };
    values.map(likeness).min().unwrap_or(Likeness::Same)
}

/// Dataverse stores empty text as null.
fn text(json: &RawValue) -> Option<String> {
    serde_json::from_str::<Option<String>>(json.get()).ok().map(Option::unwrap_or_default)
}

fn grade(is_same: bool, is_plausible: impl FnOnce() -> bool) -> Likeness {
    match is_same {
        true => Likeness::Same,
        false if is_plausible() => Likeness::Plausible,
        false => Likeness::Differs,
    }
}

fn compare_text(value: &str, stored: &str) -> Likeness {
    // Dataverse keeps whole seconds, and gives every time a zone.
    let time = |text: &str| {
        let parse = |end| OffsetDateTime::parse(&format!("{text}{end}"), &Rfc3339).ok();
        ["", "Z", "T00:00:00Z"].into_iter().find_map(parse).map(OffsetDateTime::unix_timestamp)
    };
    let id = |text: &str| text.parse::<Uuid>().ok();
    grade(value == stored, || {
        time(value).is_some_and(|at| time(stored) == Some(at))
            || id(value).is_some_and(|value| id(stored) == Some(value))
    })
}

/// The server pads a number with zeros, and rounds it to the column's places.
fn compare_number(value: &str, stored: &str) -> Likeness {
    fn unpadded(number: &str) -> &str {
        match number.contains('.') && !number.contains(['e', 'E']) {
            true => number.trim_end_matches('0').trim_end_matches('.'),
            false => number,
        }
    }
    let (value, stored) = (unpadded(value), unpadded(stored));
    grade(value == stored, || {
        let places = stored.split_once('.').map_or(0, |(_, places)| places.len()).clamp(2, 10);
        let numbers = value.parse::<f64>().ok().zip(stored.parse::<f64>().ok());
        numbers.is_some_and(|(value, stored)| {
            (value - stored).abs() <= 0.51 * 0.1f64.powi(places as i32)
        })
    })
}

/// A navigation property is usually its column's name, perhaps with a table's name added.
fn compare_lookup(
    navigation: &str,
    bind: &RawValue,
    stored: &HashMap<&str, &RawValue>,
) -> Likeness {
    let navigation = navigation.to_ascii_lowercase();
    let ends = navigation.rmatch_indices('_').map(|(at, _)| at);
    let mut columns = [navigation.len()].into_iter().chain(ends).map(|end| &navigation[..end]);
    let stored = columns.find_map(|column| text(stored.get(&*format!("_{column}_value"))?));
    let Some((stored, url)) = stored.zip(text(bind)) else { return Likeness::Plausible };
    let key = url.strip_suffix(')').and_then(|url| url.rsplit_once('(')).map_or("", |(_, key)| key);
    grade(stored.eq_ignore_ascii_case(key), || !stored.is_empty() && key.contains('='))
}
