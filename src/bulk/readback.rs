//! Compares a row with what the table holds.

use super::entry::{Member, members};
use serde_json::value::RawValue;
use std::collections::HashMap;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};
use uuid::Uuid;

/// From the least alike to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    Differs,
    /// Equal as far as can be told. A lookup that is set by an alternate key cannot be.
    Plausible,
    Same,
}

pub(super) fn compare<'a>(values: impl Iterator<Item = Member<'a>>, stored: &[u8]) -> Likeness {
    let Some(stored) = str::from_utf8(stored).ok().and_then(members) else {
        return Likeness::Differs;
    };
    let stored: HashMap<_, _> = stored.iter().map(|(name, value)| (&**name, *value)).collect();
    let likeness =
        |(name, value): Member<'_>| match (name.strip_suffix("@odata.bind"), stored.get(&*name)) {
            (Some(navigation), _) => compare_lookup(navigation, value, &stored),
            (None, Some(stored)) => same_if(Plain::of(value) == Plain::of(stored)),
            (None, None) => Likeness::Plausible,
        };
    values.map(likeness).min().unwrap_or(Likeness::Same)
}

fn same_if(is_same: bool) -> Likeness {
    if is_same { Likeness::Same } else { Likeness::Differs }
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
    let stored = columns.find_map(|column| stored.get(&*format!("_{column}_value")));
    let wanted = match Plain::of(bind) {
        Plain::Text(url) => {
            let key = url.strip_suffix(')').and_then(|url| url.rsplit_once('('));
            key.and_then(|(_, id)| id.parse().ok()).map(Plain::Id)
        }
        other => Some(other),
    };
    stored
        .zip(wanted)
        .map_or(Likeness::Plausible, |(stored, wanted)| same_if(Plain::of(stored) == wanted))
}

/// A value, without what the server may write in another way.
#[derive(PartialEq)]
enum Plain<'a> {
    Null,
    Id(Uuid),
    /// Dataverse keeps whole seconds.
    Time(i64),
    Text(String),
    Other(&'a str),
}

impl<'a> Plain<'a> {
    fn of(value: &'a RawValue) -> Self {
        let json = value.get();
        match serde_json::from_str::<Option<String>>(json) {
            Ok(None) => Self::Null,
            Ok(Some(text)) if text.is_empty() => Self::Null,
            Ok(Some(text)) => (text.parse().ok().filter(|_| text.len() == 36).map(Self::Id))
                .or_else(|| {
                    Some(Self::Time(OffsetDateTime::parse(&text, &Rfc3339).ok()?.unix_timestamp()))
                })
                .unwrap_or(Self::Text(text)),
            Err(_) if json.contains('.') && !json.contains(['e', 'E']) => {
                Self::Other(json.trim_end_matches('0').trim_end_matches('.'))
            }
            Err(_) => Self::Other(json),
        }
    }
}
