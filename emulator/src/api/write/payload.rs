//! Reads the JSON of a request.

use crate::{
    Call,
    api::{
        Database, Refusal,
        navigation::{Link, Navigation},
        request::Context,
        schema::{Field, Kind},
        store::{RowId, Values},
        value::Cell,
    },
};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// How deeply related rows may nest.
const DEEPEST: usize = 20;

/// Values stay as text until their column's type is known, so that decimals stay exact.
pub(crate) type Object<'a> = BTreeMap<String, &'a RawValue>;

/// What a request gives for one row.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) values: Values,
    pub(super) related: Vec<(Link, Related)>,
}

/// A row that is written along with another.
pub(super) enum Related {
    NewParent(Draft),
    NewChild(Draft),
    Child(RowId),
}

impl Draft {
    pub(super) fn of(column: usize, cell: Cell) -> Self {
        Self { values: Values::from_iter([(column, cell)]), related: Vec::new() }
    }

    /// A polymorphic lookup has several navigation properties, and null in one does not undo another.
    fn set_lookup(&mut self, column: usize, cell: Cell) {
        if !(cell.is_null() && self.values.has(column)) {
            self.values.set(column, cell);
        }
    }
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(call: &'a Call) -> Result<T, Refusal> {
    let content_type = call.header("content-type").unwrap_or_default();
    match content_type.to_ascii_lowercase().starts_with("application/json") {
        true => serde_json::from_slice(&call.body).map_err(Refusal::payload),
        false => Err(Refusal::media_type(content_type)),
    }
}

/// A member that is text, null or absent.
pub(super) fn text(object: &Object<'_>, name: &str) -> Result<Option<String>, Refusal> {
    object.get(name).map_or(Ok(None), |json| read(name, json, "a string"))
}

/// A value that a request gives for a column.
pub(super) fn cell(json: &RawValue, field: &Field) -> Result<Cell, Refusal> {
    let name = &field.property;
    match field.kind {
        Kind::File => Err(Refusal::payload(format_args!("The file '{name}' must be uploaded."))),
        kind if kind.is_lookup() => Err(Refusal::bad_request(format_args!(
            "'{name}' cannot be written. Use its navigation property."
        ))),
        kind => Cell::from_json(json, field).ok_or_else(|| {
            Refusal::payload(format_args!("Cannot convert the value of '{name}' to {kind:?}."))
        }),
    }
}

/// The URL of a nested row that only names one which exists.
fn reference(object: &Object<'_>) -> Result<Option<String>, Refusal> {
    let url = text(object, "@odata.id")?;
    if url.is_some() && object.keys().any(|name| !name.starts_with('@')) {
        return Err(Refusal::not_emulated("changing a related row that exists"));
    }
    Ok(url)
}

fn undeclared(name: &str) -> Refusal {
    Refusal::payload(format_args!(
        "An undeclared property '{name}' which only has property annotations in the payload but no \
         property value was found in the payload."
    ))
}

fn read<'a, T: Deserialize<'a>>(name: &str, json: &'a RawValue, shape: &str) -> Result<T, Refusal> {
    serde_json::from_str(json.get())
        .map_err(|_| Refusal::payload(format_args!("The value of '{name}' must be {shape}.")))
}

impl Database {
    /// What a JSON row sets, with its lookups resolved.
    pub(super) fn decode(
        &self,
        context: &Context<'_>,
        set: usize,
        object: &Object<'_>,
    ) -> Result<Draft, Refusal> {
        self.decode_nested(context, set, object, 0)
    }

    fn decode_nested(
        &self,
        context: &Context<'_>,
        set: usize,
        object: &Object<'_>,
        depth: usize,
    ) -> Result<Draft, Refusal> {
        if depth > DEEPEST {
            return Err(Refusal::payload("The depth limit for nested entries was reached."));
        }
        let (table, mut draft) = (self.table(set), Draft::default());
        let kind = text(object, "@odata.type")?;
        if let Some(kind) = kind.filter(|kind| kind.rsplit('.').next() != Some(&table.logical_name))
        {
            return Err(Refusal::payload(format_args!("'{kind}' is not the type of this table.")));
        }
        for (name, json) in object {
            if let Some(navigation) = name.strip_suffix("@odata.bind") {
                self.decode_binding(context, set, navigation, json, &mut draft)?;
                continue;
            }
            match name.split_once('@') {
                Some((property, _)) if property.is_empty() || object.contains_key(property) => {
                    continue;
                }
                Some((property, _)) => return Err(undeclared(property)),
                None => {}
            }
            let navigation = match table.place(name) {
                None if json.get().starts_with(['{', '[']) => {
                    Some(self.navigation(set, name, || Refusal::no_column(table, name))?)
                }
                None => self.find_navigation(set, name),
                Some(_) => None,
            };
            let nested = |set, object| self.decode_nested(context, set, &object, depth + 1);
            match navigation {
                None => {
                    let column = table.find(name)?;
                    draft.values.set(column, cell(json, &table.fields[column])?);
                }
                Some(Navigation::ToParent(link)) => match read(name, json, "an object")? {
                    None => draft.set_lookup(link.column, Cell::Null),
                    Some(parent) if let Some(url) = reference(&parent)? => {
                        draft.set_lookup(link.column, self.pointer_to(context, link, &url)?);
                    }
                    Some(parent) => {
                        let parent = nested(link.parent_set()?, parent)?;
                        draft.related.push((link, Related::NewParent(parent)));
                    }
                },
                Some(Navigation::ToChildren(link)) => {
                    for child in read::<Vec<_>>(name, json, "a list of objects")? {
                        let child = match reference(&child)? {
                            Some(url) => self.existing_child(context, link, &url)?,
                            None => Related::NewChild(nested(link.child, child)?),
                        };
                        draft.related.push((link, child));
                    }
                }
            }
        }
        Ok(draft)
    }

    fn existing_child(
        &self,
        context: &Context<'_>,
        link: Link,
        url: &str,
    ) -> Result<Related, Refusal> {
        let key = self.key_in(context, url, link.child)?;
        Ok(Related::Child(self.stores[link.child].get(&key)?.id()))
    }

    fn decode_binding(
        &self,
        context: &Context<'_>,
        set: usize,
        name: &str,
        json: &RawValue,
        draft: &mut Draft,
    ) -> Result<(), Refusal> {
        match self.navigation(set, name, || undeclared(name))? {
            Navigation::ToParent(link) => {
                let cell = match read::<Option<String>>(name, json, "a string")? {
                    Some(url) => self.pointer_to(context, link, &url)?,
                    None => Cell::Null,
                };
                draft.set_lookup(link.column, cell);
            }
            Navigation::ToChildren(link) => {
                for url in read::<Vec<String>>(name, json, "a list of strings")? {
                    draft.related.push((link, self.existing_child(context, link, &url)?));
                }
            }
        }
        Ok(())
    }
}
