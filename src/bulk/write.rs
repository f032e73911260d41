//! How each row is to be written, and the calls that write it.

use super::{
    Mode,
    entry::Entry,
    plan::{Plan, STATE},
};
use crate::api::{Call, Key, Table, members::Member};
use bytes::Bytes;
use http::Response;
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::value::RawValue;
use std::borrow::Cow;
use uuid::Uuid;

/// The operation for one row. It differs from the job's mode where an upsert has had to look for
/// its row, and has become an update or a create.
pub(super) struct Write {
    pub(super) mode: Mode,
    pub(super) address: Address,
}

pub(super) enum Address {
    /// The row's own key.
    Own,
    /// The id, and any partition, under which a query found it.
    Found(Key),
    /// The id under which a comparison found it. Only the values that differed are sent.
    Compared(Key),
    /// A row to create, with the values that give it its alternate key. The server chooses its id,
    /// unless a second operation has to name it.
    New { id: Option<Uuid>, key_values: Vec<(String, Box<RawValue>)> },
}

/// A row as it is sent.
#[derive(Clone, Copy)]
struct Payload<'a> {
    plan: &'a Plan,
    entry: &'a Entry,
    write: &'a Write,
    form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// One of the targets of a `*Multiple` message.
    Target,
    /// The body of a request of its own.
    Whole,
    /// The same, without the values that a create drops.
    Early,
    /// Only those.
    Late,
}

impl Write {
    /// `None` if a query must first find the row: no URL can hold its key, or the table is elastic,
    /// where an id alone misses a row in a partition and an upsert erases what it does not give.
    pub(super) fn direct(entry: &Entry, plan: &Plan) -> Option<Self> {
        // An upsert of only some values would create half a row, if this one has been deleted since.
        if let Some(stored) = &entry.stored {
            return Some(Self { mode: Mode::Update, address: Address::Compared(stored.id.into()) });
        }
        let key = &entry.identity.key;
        let must_find = match plan.mode {
            _ if !plan.table.is_elastic() => !key.fits_url(),
            Mode::Create => false,
            Mode::Upsert if !plan.replaces => true,
            _ => key.id().is_some() || !key.fits_url(),
        };
        (!must_find).then_some(Self { mode: plan.mode, address: Address::Own })
    }

    /// Whether the row can go in a `*Multiple` message.
    pub(super) fn suits_multiple(&self, entry: &Entry, plan: &Plan) -> bool {
        match (self.mode, self.key(entry)) {
            _ if self.operations(entry) > 1 => false,
            (Mode::Create, _) => true,
            // Nothing says whether `@odata.id` is percent-decoded, and a bare `#` would end it.
            (Mode::Upsert, Some(key)) if plan.table.split_address(&key).is_none() => {
                key.to_text().is_ok_and(|key| !key.contains('#'))
            }
            (_, key) => key.is_some_and(|key| plan.table.split_address(&key).is_some()),
        }
    }

    /// How many operations the row takes in a `$batch`.
    pub(super) fn operations(&self, entry: &Entry) -> usize {
        1 + usize::from(entry.has_late_values && self.mode != Mode::Update)
    }

    fn key<'a>(&'a self, entry: &'a Entry) -> Option<Cow<'a, Key>> {
        match &self.address {
            Address::Own => Some(Cow::Borrowed(&entry.identity.key)),
            Address::Found(key) | Address::Compared(key) => Some(Cow::Borrowed(key)),
            Address::New { id, .. } => id.map(|id| Cow::Owned(id.into())),
        }
    }
}

impl Plan {
    /// One `*Multiple` message, for rows whose writes all have this mode.
    pub(super) fn write_all<'a>(
        &self,
        mode: Mode,
        rows: impl Iterator<Item = (&'a Entry, &'a Write)>,
    ) -> Call<Response<Bytes>> {
        let message = match mode {
            Mode::Create => "CreateMultiple",
            Mode::Update => "UpdateMultiple",
            Mode::Upsert => "UpsertMultiple",
            Mode::Delete => "DeleteMultiple",
        };
        let targets: Vec<_> = rows
            .map(|(entry, write)| Payload { plan: self, entry, write, form: Form::Target })
            .collect();
        let mut call = self.client.multiple(&self.table.entity_set, message, &targets);
        if self.table.is_elastic() {
            call = call.prefer("odata.include-annotations=\"*\"");
        }
        call.under(&self.options)
    }

    /// The row's operation, and any update that must follow it in the same change set.
    pub(super) fn write_one(
        &self,
        entry: &Entry,
        write: &Write,
    ) -> (Call<Response<Bytes>>, Option<Call<Response<Bytes>>>) {
        let (client, table) = (&self.client, &*self.table.entity_set);
        let is_split = write.operations(entry) > 1;
        let form = if is_split { Form::Early } else { Form::Whole };
        let payload = Payload { plan: self, entry, write, form };
        let key = write.key(entry);
        let first = match (write.mode, key.as_deref()) {
            (Mode::Create, _) | (_, None) => client.create(table, &payload).response(),
            (Mode::Update, Some(key)) => client.update(table, key, &payload).response(),
            // The status then says whether the row was created.
            (Mode::Upsert, Some(key)) => (client.upsert(table, key, &payload).unchecked())
                .prefer("return=representation")
                .select([&self.table.primary_id_attribute])
                .response(),
            (Mode::Delete, Some(key)) => client.delete(table, key).response(),
        };
        let late = Payload { form: Form::Late, ..payload };
        (first, key.filter(|_| is_split).map(|key| client.update(table, &*key, &late).response()))
    }
}

impl Payload<'_> {
    fn values(&self) -> Vec<Member<'_>> {
        let Self { plan, entry, write, form } = *self;
        let mut values = if write.mode == Mode::Delete { Vec::new() } else { entry.values(plan) };
        if let (Address::Compared(_), Some(stored)) = (&write.address, &entry.stored) {
            let mut is_unchanged = stored.is_unchanged.iter();
            values.retain(|_| is_unchanged.next() != Some(&true));
        }
        // The address has the partition, and a null among the values must not override it.
        if plan.table.is_elastic() && matches!(write.address, Address::Found(_)) {
            values.retain(|(name, _)| name != Table::PARTITION);
        }
        if matches!(form, Form::Early | Form::Late) {
            // A status belongs to its state, so it must wait for it.
            let has_late_state = values.iter().any(|value| value.0 == STATE && plan.is_late(value));
            let is_late = |value: &Member<'_>| {
                plan.is_late(value) || has_late_state && value.0 == "statuscode"
            };
            values.retain(|value| is_late(value) == (form == Form::Late));
        }
        values
    }
}

impl Serialize for Payload<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { plan: Plan { table, .. }, entry, write, form } = *self;
        let mut map = serializer.serialize_map(None)?;
        if form == Form::Target {
            let name = &table.logical_name;
            map.serialize_entry("@odata.type", &format_args!("Microsoft.Dynamics.CRM.{name}"))?;
        }
        let names_row = form == Form::Target || write.mode == Mode::Create && form != Form::Late;
        if let Some(key) = write.key(entry).filter(|_| names_row) {
            if let Some((id, partition)) = table.split_address(&key) {
                map.serialize_entry(&table.primary_id_attribute, &id)?;
                partition.map_or(Ok(()), |name| map.serialize_entry(Table::PARTITION, name))?;
            } else {
                let key = key.to_text().map_err(serde::ser::Error::custom)?;
                map.serialize_entry("@odata.id", &format_args!("{}{key}", table.entity_set))?;
            }
        }
        if let (Address::New { key_values, .. }, true) = (&write.address, names_row) {
            key_values.iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        }
        self.values().iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}
