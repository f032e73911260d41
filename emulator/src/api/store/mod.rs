//! The rows of one table, in order of id.

mod history;
mod index;
mod key;
mod row;

pub(super) use index::{Ranks, Rows};
pub(super) use key::{Key, RowId};
pub(super) use row::{RowRef, Values};

use super::{Refusal, Table, value::IdOrder, write::SystemColumns};
use crate::switch::Switches;
use history::History;
use index::Indexes;
use row::Row;
use std::{collections::BTreeMap, sync::Arc};
use time::UtcDateTime;

/// Where a row sorts: the rank of its id, and its partition.
pub(super) type Place = (u128, Option<Box<str>>);

pub(crate) struct Store {
    pub(super) table: Arc<Table>,
    pub(super) system: SystemColumns,
    switches: Switches,
    rows: BTreeMap<Place, Row>,
    indexes: Indexes,
    history: History,
    /// During a transaction, what each write replaced.
    undo: Option<Vec<(RowId, Option<Row>)>>,
    /// Of the latest write.
    pub(super) version: u64,
}

impl Store {
    pub(super) fn new(table: Arc<Table>, switches: Switches) -> Self {
        Self {
            system: SystemColumns::of(&table),
            indexes: Indexes::new(&table),
            table,
            switches,
            rows: BTreeMap::new(),
            history: History::default(),
            undo: None,
            version: 1_000_000,
        }
    }

    /// The same rows under other switches, or under a definition with more columns or keys.
    pub(super) fn redefined(&self, table: Arc<Table>, switches: Switches) -> Self {
        let mut store = Self { version: self.version, ..Self::new(table, switches) };
        for row in self.rows() {
            store.replace(&row.id(), Some(row.row.clone()));
        }
        store.history = self.history.reordered(|id| store.place(id));
        store
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn id_order(&self) -> IdOrder {
        IdOrder::of(self.switches)
    }

    pub(super) fn place(&self, id: &RowId) -> Place {
        (self.id_order().rank(id.id), id.partition.clone())
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = RowRef<'_>> {
        self.rows.values().map(|row| RowRef { store: self, row })
    }

    pub(super) fn get(&self, key: &Key) -> Result<RowRef<'_>, Refusal> {
        self.find(key).ok_or_else(|| Refusal::no_row(&self.table, key))
    }

    pub(super) fn find(&self, key: &Key) -> Option<RowRef<'_>> {
        match key {
            Key::Id(id) => self.at(&self.place(id)),
            Key::Alternate(values) => self.find_by_key(values),
        }
    }

    fn at(&self, place: &Place) -> Option<RowRef<'_>> {
        self.rows.get(place).map(|row| RowRef { store: self, row })
    }

    /// Stores these as all of the row's values, unless another row has one of their keys.
    pub(super) fn put(
        &mut self,
        id: &RowId,
        mut values: Values,
        now: UtcDateTime,
    ) -> Result<(), Refusal> {
        self.check_unique(id, &values)?;
        self.version += 1;
        self.system.set_version(&mut values, self.version);
        self.write(id, Some(Row::new(values, self.version, &self.table)), now);
        Ok(())
    }

    pub(super) fn remove(&mut self, id: &RowId, now: UtcDateTime) {
        self.version += 1;
        self.write(id, None, now);
    }

    /// Starts a transaction. Returns its savepoint, which the outermost one does not have.
    pub(super) fn begin(&mut self) -> Option<usize> {
        let savepoint = self.undo.as_ref().map(Vec::len);
        self.undo.get_or_insert_default();
        savepoint
    }

    pub(super) fn end(&mut self, savepoint: Option<usize>, commit: bool) {
        let mut undo = self.undo.take().unwrap_or_default();
        if !commit {
            for (id, row) in undo.drain(savepoint.unwrap_or(0)..).rev() {
                self.replace(&id, row);
            }
        }
        self.undo = savepoint.map(|_| undo);
    }

    fn write(&mut self, id: &RowId, row: Option<Row>, now: UtcDateTime) {
        let is_deletion = row.is_none();
        let old = self.replace(id, row);
        self.remember(id, old.as_ref(), is_deletion, now);
        // Elastic tables take no part in transactions.
        if let Some(undo) = self.undo.as_mut().filter(|_| !self.table.is_elastic()) {
            undo.push((id.clone(), old));
        }
    }

    fn replace(&mut self, id: &RowId, row: Option<Row>) -> Option<Row> {
        let place = self.place(id);
        let old = self.rows.remove(&place);
        self.reindex(&place, old.as_ref(), row.as_ref());
        self.rows.extend(row.map(|row| (place, row)));
        old
    }
}
