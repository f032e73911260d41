//! Compares a row with what the table holds, given what the server makes of each value.

mod value;

use super::{
    Mode,
    plan::{Plan, Schema},
};
use crate::api::{
    Key,
    members::{BIND, Member, members, text_of},
    metadata::{Column, Relationship},
};
use std::collections::{BTreeSet, HashMap};
use uuid::Uuid;
use value::ValueKind;

/// A value for this column is stored in the other one.
const OVERRIDDEN_CREATION: (&str, &str) = ("overriddencreatedon", "createdon");

/// From the least alike to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    Differs,
    /// What the server could have made of the value, or what cannot be read back, such as an image.
    Plausible,
    Same,
}

pub(super) struct Comparison<'a> {
    pub(super) plan: &'a Plan,
    pub(super) schema: &'a Schema,
    /// The row that each `@odata.bind` with an alternate key leads to, where that could be read.
    pub(super) targets: HashMap<String, Option<Uuid>>,
}

/// Where the value of one member of a row ends up.
enum Storage<'a> {
    Column(&'a str, ValueKind),
    Lookup(&'a Relationship),
    /// The server may drop it, so it says nothing about whether the row was written.
    Dropped,
    Unreadable,
}

impl<'a> Comparison<'a> {
    /// The columns to read. `None` is all, for a table whose columns are not known.
    pub(super) fn columns(&self, rows: &[Vec<Member<'_>>]) -> Option<Vec<String>> {
        let names: BTreeSet<&str> = rows.iter().flatten().map(|(name, _)| &**name).collect();
        let column = |name| match self.storage(name) {
            // One column that does not exist would have the query for all rows refused.
            Storage::Column(name, _) => self.schema.columns.contains_key(name).then(|| name.into()),
            Storage::Lookup(lookup) => Some(lookup.property()),
            Storage::Dropped | Storage::Unreadable => None,
        };
        (!self.schema.columns.is_empty()).then(|| names.into_iter().filter_map(column).collect())
    }

    /// How alike they are, and the member of `values` that is least so.
    pub(super) fn compare<'v>(
        &self,
        values: &'v [Member<'_>],
        stored: &str,
    ) -> (Likeness, &'v str) {
        let names = values.iter().map(|(name, _)| &**name);
        let all = self.likenesses(values, stored).into_iter().zip(names);
        all.min_by_key(|(likeness, _)| *likeness).unwrap_or((Likeness::Same, ""))
    }

    /// For each of `values`, whether leaving it out of an update surely changes nothing.
    pub(super) fn unchanged(&self, values: &[Member<'_>], stored: &str) -> Vec<bool> {
        let is_unchanged = |((name, value), likeness): (&Member<'_>, _)| {
            let may_be_hidden = matches!(value.get(), "null" | "\"\"")
                && self.column(name).1.is_some_and(|column| column.is_secured);
            likeness == Likeness::Same && !may_be_hidden
        };
        let own: Vec<_> =
            values.iter().zip(self.likenesses(values, stored)).map(is_unchanged).collect();
        // The annotation of a value's type goes wherever that value does.
        let place_of_value = |name: &str| {
            let name = name.strip_suffix("@odata.type")?;
            values.iter().position(|(other, _)| other == name)
        };
        let places = values.iter().enumerate();
        places.map(|(place, (name, _))| own[place_of_value(name).unwrap_or(place)]).collect()
    }

    fn likenesses(&self, values: &[Member<'_>], stored: &str) -> Vec<Likeness> {
        let stored = members(stored).unwrap_or_default();
        let by_name: HashMap<_, _> = stored.iter().map(|(name, value)| (&**name, *value)).collect();
        let likeness = |(name, value): &Member<'_>| match self.storage(name) {
            // Rows that are created along with this one are in other tables.
            _ if value.get().starts_with(['{', '[']) => Likeness::Plausible,
            Storage::Column(column, kind) => match by_name.get(column) {
                Some(_) if column != name && value.get() == "null" => Likeness::Same,
                Some(stored) => value::compare(kind, value, stored),
                None if self.schema.columns.is_empty() => Likeness::Plausible,
                None => Likeness::Differs,
            },
            Storage::Lookup(lookup) => {
                let stored = text_of(&stored, &lookup.property()).and_then(|id| id.parse().ok());
                self.compare_lookup(serde_json::from_str(value.get()).unwrap_or_default(), stored)
            }
            Storage::Dropped => Likeness::Same,
            Storage::Unreadable => Likeness::Plausible,
        };
        values.iter().map(likeness).collect()
    }

    fn compare_lookup(&self, url: Option<String>, stored: Option<Uuid>) -> Likeness {
        let wanted = url.map(|url| {
            let id = Key::parse_reference(&url).and_then(|(_, key)| key.id());
            id.map(Some).or_else(|| self.targets.get(&url).copied())
        });
        match (wanted, stored) {
            (None, None) => Likeness::Same,
            (Some(None), Some(_)) => Likeness::Plausible,
            (Some(Some(wanted)), Some(_)) if wanted == stored => Likeness::Same,
            _ => Likeness::Differs,
        }
    }

    /// The lookup that a member sets, if it sets one, and the column that it is for.
    fn column(&self, name: &str) -> (Option<&'a Relationship>, Option<&'a Column>) {
        let Schema { columns, lookups } = self.schema;
        let navigation = name.strip_suffix(BIND).unwrap_or(name);
        let lookup = lookups.iter().find(|lookup| lookup.navigation.as_deref() == Some(navigation));
        (lookup, columns.get(lookup.map_or(name, |lookup| &lookup.column)))
    }

    fn storage<'n>(&self, name: &'n str) -> Storage<'n>
    where
        'a: 'n,
    {
        let may_create = self.plan.mode == Mode::Create;
        match self.column(name) {
            (_, Some(c)) if !(c.is_valid_for_update || may_create && c.is_valid_for_create) => {
                Storage::Dropped
            }
            (_, Some(column)) if !column.is_valid_for_read => Storage::Unreadable,
            (Some(lookup), _) => Storage::Lookup(lookup),
            _ if name.ends_with(BIND) => Storage::Unreadable,
            _ if name.contains('@') => Storage::Dropped,
            _ if name == OVERRIDDEN_CREATION.0 => {
                Storage::Column(OVERRIDDEN_CREATION.1, ValueKind::Time { has_zone: true })
            }
            // It is written through its navigation property only, and has another name in a query.
            (_, Some(column)) if column.kind.is_lookup() => Storage::Unreadable,
            (_, column) => Storage::Column(name, column.map_or(ValueKind::Other, ValueKind::of)),
        }
    }
}
