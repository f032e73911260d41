//! Reads the members of a JSON object, and leaves their values as they are.

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;
use std::{borrow::Cow, fmt};

pub(super) type Member<'a> = (Cow<'a, str>, &'a RawValue);

/// The members of a JSON object, in order, with their values as they are written.
pub(super) fn members(json: &str) -> Option<Vec<Member<'_>>> {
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
