//! Reads the JSON of a request.

use super::{Database, Refusal, cell::Cell, request::Request, row::Values};
use crate::Call;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// Values stay as text until their column's type is known, so that decimals stay exact.
pub(super) type Object<'a> = BTreeMap<String, &'a RawValue>;

pub(super) fn parse<'a, T: Deserialize<'a>>(call: &'a Call) -> Result<T, Refusal> {
    let content_type = call.header("content-type").unwrap_or_default();
    match content_type.to_ascii_lowercase().starts_with("application/json") {
        true => serde_json::from_slice(&call.body).map_err(Refusal::payload),
        false => Err(Refusal::media_type(content_type)),
    }
}

/// A member that is text, null or absent.
pub(super) fn text(object: &Object<'_>, name: &str) -> Result<Option<String>, Refusal> {
    object
        .get(name)
        .map_or(Ok(None), |json| serde_json::from_str(json.get()))
        .map_err(|_| Refusal::payload(format_args!("The value of '{name}' must be a string.")))
}

impl Database {
    /// The columns that a JSON row sets, with its lookups resolved.
    pub(super) fn decode(
        &self,
        request: &Request<'_>,
        set: usize,
        object: &Object<'_>,
    ) -> Result<Values, Refusal> {
        let table = &self.stores[set].table;
        let mut values = Values::default();
        for (name, json) in object.iter().filter(|(name, _)| !name.starts_with("@odata.")) {
            if let Some(navigation) = name.strip_suffix("@odata.bind") {
                let lookup = self.single_valued(set, navigation)?;
                let cell = match text(object, name)? {
                    Some(url) => Cell::Guid(self.locate(request, &url, &lookup.target)?.id),
                    None => Cell::Null,
                };
                values.set(lookup.column, cell);
            } else if self.is_navigation(set, name) {
                if json.get() != "null" {
                    return Err(Refusal::not_emulated("deep insert"));
                }
                values.set(self.single_valued(set, name)?.column, Cell::Null);
            } else if !name.ends_with("@odata.type") {
                let (column, kind) = table.find(name)?;
                if table.lookups.iter().any(|lookup| lookup.column == column) {
                    return Err(Refusal::bad_request(format_args!(
                        "'{name}' cannot be written. Use its navigation property."
                    )));
                }
                let cell = Cell::from_json(json, kind).ok_or_else(|| {
                    Refusal::payload(format_args!(
                        "Cannot convert the value of '{name}' to {kind:?}."
                    ))
                })?;
                values.set(column, cell);
            }
        }
        Ok(values)
    }
}
