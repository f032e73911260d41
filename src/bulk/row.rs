use crate::api::{Decimal, Error, Key};
use serde::Serialize;
use serde_json::value::RawValue;
use std::{borrow::Cow, fmt, rc::Rc, sync::Arc};
use uuid::Uuid;

/// Ids that users have stored derive from this, so it must never change.
const NAMESPACE: Uuid = uuid::uuid!("6f1c0b52-8d0e-4b6b-9a57-3e5f0c7d41a9");

/// One row of a job's input: its values, and what identifies it.
///
/// That is its [`key`](Self::key), or else the table's id column among its values, or else its
/// [`source_key`](Self::source_key). A row that has none, or whose values are not a JSON object, is
/// rejected without being sent.
#[derive(Clone)]
#[must_use]
pub struct Row {
    pub(super) values: Result<Box<RawValue>, Error>,
    pub(super) key: Option<Key>,
    pub(super) source_key: Option<String>,
}

impl Row {
    /// A row with these values. Pass a [`RawValue`] for JSON text, whose numbers keep their digits.
    pub fn new(values: &(impl Serialize + ?Sized)) -> Self {
        let values = serde_json::value::to_raw_value(values).map_err(Error::unwritable);
        Self { values, key: None, source_key: None }
    }

    /// A row with no values, to be deleted.
    pub fn empty() -> Self {
        Self::new(&serde_json::Map::new())
    }

    /// Identifies the row by its id or, except when creating, by an alternate key.
    pub fn key(self, key: impl Into<Key>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Identifies the row by its key in the source system. Its id is then [derived](derive_id).
    pub fn source_key(self, key: impl SourceKey) -> Self {
        Self { source_key: Some(key.to_string()), ..self }
    }

    /// The values as JSON text, unless they could not be serialized.
    pub fn json(&self) -> Option<&str> {
        self.values.as_deref().ok().map(RawValue::get)
    }

    /// The source key, if the row has one.
    pub fn source(&self) -> Option<&str> {
        self.source_key.as_deref()
    }
}

/// A value whose text identifies a row in the source system: a string, a whole number or a UUID.
///
/// A [`serde_json::Value`] is not one. A missing field would give every row the key `null`, and the
/// text of a string would have its quotes.
///
/// ```compile_fail
/// # use dataverse_tower::bulk::Row;
/// let value = serde_json::json!({ "no": "1001" });
/// Row::new(&value).source_key(&value["no"]);
/// ```
///
/// Implement it for a key type of your own, whose `Display` must then never change.
#[diagnostic::on_unimplemented(
    note = "for a JSON value, give its `as_str()` or `as_i64()`, and reject the row if that is `None`"
)]
pub trait SourceKey: fmt::Display {}

macro_rules! source_keys {
    ($($type:ty),*) => {$(impl SourceKey for $type {})*};
}

source_keys!(str, String, char, Cow<'_, str>, fmt::Arguments<'_>, Uuid, Decimal);
source_keys!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

impl<T: SourceKey + ?Sized> SourceKey for &T {}
impl<T: SourceKey + ?Sized> SourceKey for Box<T> {}
impl<T: SourceKey + ?Sized> SourceKey for Rc<T> {}
impl<T: SourceKey + ?Sized> SourceKey for Arc<T> {}

/// The id that a job gives the row with this source key, such as for a lookup to it.
///
/// It is the version 5 UUID of the source key, in the namespace that is the version 5 UUID of the
/// job id in `6f1c0b52-8d0e-4b6b-9a57-3e5f0c7d41a9`. Every release derives the same id.
pub fn derive_id(job_id: &str, source_key: &str) -> Uuid {
    Uuid::new_v5(&namespace_of(job_id), source_key.as_bytes())
}

pub(super) fn namespace_of(name: &str) -> Uuid {
    Uuid::new_v5(&NAMESPACE, name.as_bytes())
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Row").finish_non_exhaustive()
    }
}
