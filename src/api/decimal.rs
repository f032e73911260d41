use super::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::value::RawValue;
use std::{fmt, str::FromStr};

/// A decimal or money value that keeps its digits, which `f64` and [`serde_json::Value`] do not.
///
/// It works as a field of a row that goes straight to or from JSON text, so not inside a `Value` or
/// behind `#[serde(flatten)]`.
///
/// ```
/// # use dataverse_tower::api::Decimal;
/// let revenue: Decimal = "99999999999.1234567891".parse()?;
/// assert_eq!(serde_json::to_string(&revenue)?, "99999999999.1234567891");
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Decimal(Box<RawValue>);

impl Decimal {
    /// The digits, as they were given.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    fn new(json: Box<RawValue>) -> Option<Self> {
        let is_number =
            json.get().starts_with(|first: char| first.is_ascii_digit() || first == '-');
        is_number.then_some(Self(json))
    }
}

impl FromStr for Decimal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        (RawValue::from_string(text.to_owned()).ok().and_then(Self::new))
            .ok_or_else(|| Error::invalid("a decimal must look like -1234.50"))
    }
}

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Box::deserialize(deserializer)?).ok_or_else(|| de::Error::custom("not a number"))
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
