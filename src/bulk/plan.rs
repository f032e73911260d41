//! What a job's tasks share, and the calls that they make.

use super::{Mode, entry::Entry, pace::Pace, readback};
use crate::api::{Call, Client, Error, Options, Table};
use bytes::Bytes;
use http::Response;
use parking_lot::Mutex;
use serde::{Serialize, Serializer, ser::SerializeMap};
use uuid::Uuid;

pub(super) struct Plan {
    pub(super) client: Client,
    pub(super) entity_set: String,
    pub(super) table: Table,
    pub(super) mode: Mode,
    /// Of derived ids.
    pub(super) namespace: Option<Uuid>,
    pub(super) options: Options,
    pub(super) pace: Mutex<Pace>,
}

/// A row as it is sent.
struct Payload<'a> {
    plan: &'a Plan,
    entry: &'a Entry,
    mode: Mode,
    /// It is one of the targets of a `*Multiple` message.
    is_target: bool,
}

impl Plan {
    pub(super) fn stopped_by(&self) -> Option<Error> {
        self.pace.lock().stopped_by.clone()
    }

    /// Starts no more writes. The first cause is kept.
    pub(super) fn stop(&self, cause: &Error) {
        self.pace.lock().stopped_by.get_or_insert_with(|| cause.clone());
    }

    /// Whether the row can go in a `*Multiple` message.
    pub(super) fn suits_multiple(&self, entry: &Entry) -> bool {
        match self.mode {
            // Nothing says whether `@odata.id` is percent-decoded, and a bare `#` would end it.
            Mode::Upsert => entry.identity.key.to_text().is_ok_and(|key| !key.contains('#')),
            _ => entry.identity.id.is_some(),
        }
    }

    pub(super) fn write_all<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
    ) -> Call<Response<Bytes>> {
        #[derive(Serialize)]
        #[serde(rename_all = "PascalCase")]
        struct Targets<'a> {
            targets: Vec<Payload<'a>>,
        }
        let message = match self.mode {
            Mode::Create => "CreateMultiple",
            Mode::Update => "UpdateMultiple",
            Mode::Upsert => "UpsertMultiple",
            Mode::Delete => "DeleteMultiple",
        };
        let targets =
            entries.map(|entry| Payload { plan: self, entry, mode: self.mode, is_target: true });
        let call = self.client.multiple(
            &self.entity_set,
            message,
            &Targets { targets: targets.collect() },
        );
        match self.table.is_elastic() {
            true => call.prefer("odata.include-annotations=\"*\"").under(&self.options),
            false => call.under(&self.options),
        }
    }

    pub(super) fn write_one(&self, entry: &Entry, mode: Mode) -> Call<Response<Bytes>> {
        let (client, table, key) = (&self.client, &*self.entity_set, &entry.identity.key);
        let payload = Payload { plan: self, entry, mode, is_target: false };
        match mode {
            Mode::Create => client.create(table, &payload).response(),
            Mode::Update => client.update(table, key, &payload).response(),
            Mode::Upsert => client.upsert(table, key, &payload).response(),
            Mode::Delete => client.delete(table, key).response(),
        }
    }

    pub(super) fn read_one(&self, entry: &Entry) -> Call<Response<Bytes>> {
        let call = self.client.retrieve::<()>(&self.entity_set, &entry.identity.key).response();
        let values = entry.values(self).filter(|_| self.mode != Mode::Delete);
        match readback::columns(values) {
            Some(columns) => call.select(columns.iter().chain([&self.table.primary_id_attribute])),
            None => call,
        }
    }
}

impl Serialize for Payload<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { plan, entry, mode, is_target } = *self;
        let mut map = serializer.serialize_map(None)?;
        if is_target {
            let name = &plan.table.logical_name;
            map.serialize_entry("@odata.type", &format_args!("Microsoft.Dynamics.CRM.{name}"))?;
        }
        if is_target && mode == Mode::Upsert {
            let key = entry.identity.key.to_text().map_err(serde::ser::Error::custom)?;
            map.serialize_entry("@odata.id", &format_args!("{}{key}", plan.entity_set))?;
        } else if is_target || mode == Mode::Create {
            map.serialize_entry(&plan.table.primary_id_attribute, &entry.identity.id)?;
            entry.partition().map_or(Ok(()), |(name, value)| map.serialize_entry(name, value))?;
        }
        if mode != Mode::Delete {
            entry.values(plan).try_for_each(|(name, value)| map.serialize_entry(&name, value))?;
        }
        map.end()
    }
}
