use super::{Decimal, Error, url};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use std::{borrow::Cow, fmt};
use uuid::Uuid;

/// A value for a key, a filter or a function's parameter.
///
/// Text, whole numbers, [`Decimal`], `f64`, `bool`, [`Uuid`] and options of them convert into one.
#[derive(Clone)]
pub struct Literal(pub(super) Value);

#[derive(Clone)]
pub(super) enum Value {
    Null,
    Text(String),
    /// Text whose wildcards are meant as such.
    Pattern(String),
    /// Written without quotes, and known to be one token.
    Bare(String),
    Invalid(Error),
}

impl Literal {
    /// A date such as `2024-01-31`, or a time such as `2024-01-31T08:00:00Z`.
    pub fn date_time(text: &str) -> Self {
        let is_date = text.len() >= 10
            && text.starts_with(|first: char| first.is_ascii_digit())
            && text.bytes().all(|b| b.is_ascii_digit() || b"-:.+TZ".contains(&b));
        let mistake = || Error::invalid("a date must look like 2024-01-31 or 2024-01-31T08:00:00Z");
        Self::bare(is_date.then(|| text.to_owned()).ok_or_else(mistake))
    }

    /// A member of one of Dataverse's enumerations, such as `EntityFilters` and `Attributes`.
    pub fn member(enumeration: &str, member: &str) -> Self {
        Self::bare(url::name("an enumeration", enumeration).and_then(|enumeration| {
            Ok(format!("Microsoft.Dynamics.CRM.{enumeration}'{}'", url::name("a member", member)?))
        }))
    }

    /// Text in which `%`, `_` and `[…]` are wildcards, for `contains`, `startswith` and
    /// `endswith`. In any other text they stand for themselves.
    pub fn pattern(text: &str) -> Self {
        Self(Value::Pattern(text.to_owned()))
    }

    /// A collection or a complex value, for a parameter.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Self {
        Self::bare(serde_json::to_string(value).map_err(Error::unwritable))
    }

    fn bare(text: Result<String, Error>) -> Self {
        Self(text.map_or_else(Value::Invalid, Value::Bare))
    }

    /// The pattern that matches only this text, if the text has wildcards in it.
    pub(super) fn without_wildcards(&self) -> Option<Self> {
        let Value::Text(text) = &self.0 else { return None };
        let pattern = text.replace('[', "[[]").replace('%', "[%]").replace('_', "[_]");
        (pattern != *text).then_some(Self(Value::Pattern(pattern)))
    }

    /// As a row's JSON has it.
    pub(super) fn to_json(&self) -> Result<Box<RawValue>, Error> {
        let text = self.to_plain()?;
        // An id or a date is bare in a URL, and a string in JSON.
        let bare =
            matches!(self.0, Value::Bare(_)).then(|| RawValue::from_string(text.into()).ok());
        bare.flatten().map_or_else(|| to_raw_value(text).map_err(Error::unwritable), Ok)
    }

    /// As OData writes it, before percent-encoding.
    pub(super) fn to_odata(&self) -> Result<Cow<'_, str>, Error> {
        match &self.0 {
            Value::Text(text) | Value::Pattern(text) => {
                Ok(format!("'{}'", text.replace('\'', "''")).into())
            }
            _ => self.to_plain().map(Cow::from),
        }
    }

    pub(crate) fn to_plain(&self) -> Result<&str, Error> {
        match &self.0 {
            Value::Null => Ok("null"),
            Value::Text(text) | Value::Pattern(text) | Value::Bare(text) => Ok(text),
            Value::Invalid(error) => Err(error.clone()),
        }
    }
}

impl From<String> for Literal {
    fn from(text: String) -> Self {
        Self(Value::Text(text))
    }
}

impl From<&String> for Literal {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<&str> for Literal {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<f64> for Literal {
    fn from(number: f64) -> Self {
        let finite = number.is_finite().then(|| number.to_string());
        Self::bare(finite.ok_or_else(|| Error::invalid("a number must be finite")))
    }
}

impl<T: Into<Self>> From<Option<T>> for Literal {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self(Value::Null), Into::into)
    }
}

macro_rules! bare_literals {
    ($($type:ty),*) => {$(
        impl From<$type> for Literal {
            fn from(value: $type) -> Self {
                Self(Value::Bare(value.to_string()))
            }
        }
    )*};
}

bare_literals!(bool, i32, i64, u32, u64, usize, Decimal, Uuid);

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Literal").finish_non_exhaustive()
    }
}
