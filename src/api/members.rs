//! Reads the members of a JSON object, and leaves their values as they are.

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;
use std::{borrow::Cow, fmt};

pub(crate) const BIND: &str = "@odata.bind";

pub(crate) type Member<'a> = (Cow<'a, str>, &'a RawValue);

/// The members of a JSON object, in order, with their values as they are written.
pub(crate) fn members(json: &str) -> Option<Vec<Member<'_>>> {
    #[derive(Deserialize)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
    struct Members;

    impl<'de> Visitor<'de> for Members {
        type Value = Vec<Member<'de>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let entries = std::iter::from_fn(|| map.next_entry().transpose());
            entries.map(|entry| entry.map(|(Name(name), value)| (name, value))).collect()
        }
    }
    serde_json::Deserializer::from_str(json).deserialize_map(Members).ok()
}

/// The last value of `name` that is not null: a string without its quotes, or else as it is written.
pub(crate) fn text_of(members: &[Member<'_>], name: &str) -> Option<String> {
    let (_, value) = members.iter().rfind(|(key, value)| key == name && value.get() != "null")?;
    Some(serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned()))
}

/// The navigation property and the URL of a member that sets a lookup to a row.
pub(crate) fn binding<'a>((name, value): &'a Member<'_>) -> Option<(&'a str, String)> {
    Some((name.strip_suffix(BIND)?, serde_json::from_str(value.get()).ok()?))
}
