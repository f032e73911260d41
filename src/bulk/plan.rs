//! What a job's tasks share.

use super::{Mode, pace::Pace};
use crate::api::{
    Client, Error, Options, Table,
    members::Member,
    metadata::{Columns, Detail, Relationship, if_allowed},
};
use futures_util::future::join;
use parking_lot::Mutex;
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::AtomicU64},
};
use tokio::sync::OnceCell;
use uuid::Uuid;

pub(super) const STATE: &str = "statecode";

pub(super) struct Plan {
    pub(super) client: Client,
    pub(super) table: Arc<Table>,
    pub(super) columns: Arc<Columns>,
    pub(super) mode: Mode,
    /// An upsert is to replace the rows of an elastic table.
    pub(super) replaces: bool,
    pub(super) skips_unchanged: bool,
    /// Of derived ids.
    pub(super) namespace: Option<Uuid>,
    pub(super) options: Options,
    pub(super) pace: Mutex<Pace>,
    pub(super) operations: Arc<AtomicU64>,
    pub(super) ignored_columns: Mutex<BTreeSet<String>>,
    pub(super) schema: OnceCell<Schema>,
}

/// What it takes to compare rows with the table. Most jobs never do, and so never read it.
/// It is read afresh, since a column that is missing from it would make a row seem to differ.
pub(super) struct Schema {
    pub(super) columns: Columns,
    pub(super) lookups: Vec<Relationship>,
}

impl Plan {
    pub(super) fn stopped_by(&self) -> Option<Error> {
        self.pace.lock().stopped_by.clone()
    }

    /// Starts no more writes. The first cause is kept.
    pub(super) fn stop(&self, cause: &Error) {
        self.pace.lock().stopped_by.get_or_insert_with(|| cause.clone());
    }

    pub(super) async fn schema(&self) -> Result<&Schema, Error> {
        let Self { client, table, options, .. } = self;
        let read = async || {
            let columns = table.read_columns(client, Detail::Storage, options);
            let (columns, lookups) = join(columns, table.relationships(client, options)).await;
            let (columns, lookups) = (if_allowed(columns)?, if_allowed(lookups)?);
            Ok(Schema {
                columns: columns.unwrap_or_default(),
                lookups: lookups.unwrap_or_default(),
            })
        };
        self.schema.get_or_try_init(read).await
    }

    /// Whether a create would drop the value, and an update would not. A row starts in state 0.
    pub(super) fn is_late(&self, (name, value): &Member<'_>) -> bool {
        match (&**name, value.get()) {
            _ if !matches!(self.mode, Mode::Create | Mode::Upsert) => false,
            (_, "null") | (STATE, "0") => false,
            (STATE, _) => true,
            (name, _) => (self.columns.get(name))
                .is_some_and(|column| !column.is_valid_for_create && column.is_valid_for_update),
        }
    }

    /// Whether the server drops this column's value from every write that the job can make.
    pub(super) fn is_ignored(&self, column: &str) -> bool {
        self.columns.get(column).is_some_and(|column| {
            !column.is_valid_for_update
                && (self.mode == Mode::Update || !column.is_valid_for_create)
        })
    }

    pub(super) fn note_ignored(&self, values: &[Member<'_>]) {
        for (name, _) in values.iter().filter(|_| self.mode != Mode::Delete) {
            let names_row = *name == self.table.primary_id_attribute || name == Table::PARTITION;
            if !names_row && self.is_ignored(name) {
                let mut ignored = self.ignored_columns.lock();
                if !ignored.contains(&**name) {
                    ignored.insert(name.to_string());
                }
            }
        }
    }
}
