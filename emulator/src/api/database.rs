//! The tables of an environment, its clock, and transactions across tables.

use super::{
    Refusal, Table,
    operations::Handler,
    schema::{self, standard},
    seed::Seeds,
    store::Store,
    value::IdSequence,
    write::Upload,
};
use crate::{InvalidInput, Switch, switch::Switches};
use std::{collections::HashMap, sync::Arc, time::Duration};
use time::{UtcDateTime, macros::utc_datetime};
use uuid::Uuid;

pub(crate) struct Database {
    pub(crate) seeds: Seeds,
    /// A table's place here is called its `set`.
    pub(super) stores: Vec<Store>,
    /// Custom actions and functions, by name.
    pub(crate) operations: HashMap<String, Handler>,
    pub(crate) switches: Switches,
    pub(super) ids: IdSequence,
    /// The files that are being sent in chunks, by session token.
    pub(super) uploads: HashMap<Uuid, Upload>,
    /// What the clock read when the emulator was made.
    epoch: UtcDateTime,
}

impl Database {
    pub(crate) fn new(mut rng: fastrand::Rng) -> Self {
        let switches = Switches::default();
        let stores = standard::tables().iter().map(|table| Store::new(table.clone(), switches));
        let mut ids = IdSequence::new(&mut rng);
        let mut database = Self {
            seeds: Seeds::new(&mut ids),
            stores: stores.collect(),
            operations: HashMap::new(),
            switches,
            ids,
            uploads: HashMap::new(),
            epoch: utc_datetime!(2027-01-01 0:00),
        };
        database.seed();
        database
    }

    /// The time by the clock, this long after the emulator was made.
    pub(super) fn time_at(&self, elapsed: Duration) -> UtcDateTime {
        self.epoch.saturating_add(elapsed.try_into().unwrap_or(time::Duration::MAX))
    }

    pub(crate) fn set_time(&mut self, since_1970: Duration, elapsed: Duration) {
        let signed = |duration: Duration| duration.try_into().unwrap_or(time::Duration::MAX);
        let now = UtcDateTime::UNIX_EPOCH.saturating_add(signed(since_1970));
        self.epoch = now.saturating_sub(signed(elapsed));
    }

    /// Replaces any table with the same logical name or entity set.
    pub(crate) fn add(&mut self, table: Table) {
        self.stores.retain(|Store { table: old, .. }| {
            old.entity_set != table.entity_set && old.logical_name != table.logical_name
        });
        self.stores.push(Store::new(Arc::new(table), self.switches));
        self.seed();
    }

    pub(crate) fn add_schema(&mut self, json: &str) -> Result<(), InvalidInput> {
        for table in schema::read_file(json)? {
            self.add(table);
        }
        Ok(())
    }

    pub(crate) fn switch_on(&mut self, switch: Switch) {
        self.switches = self.switches.with(switch);
        for store in &mut self.stores {
            *store = store.redefined(store.table.clone(), self.switches);
        }
    }

    /// The table that a URL names by its entity set.
    pub(super) fn set(&self, entity_set: &str) -> Result<usize, Refusal> {
        let set = self.stores.iter().position(|store| store.table.entity_set == entity_set);
        // The names of Microsoft's actions and functions start with a capital.
        let is_operation = || {
            entity_set.starts_with(|first: char| first.is_ascii_uppercase())
                && self.named(&entity_set.to_lowercase()).is_none()
        };
        set.ok_or_else(|| match is_operation() || standard::is_absent_set(entity_set) {
            true => Refusal::not_emulated(format_args!("'{entity_set}'")),
            false => Refusal::no_segment(entity_set),
        })
    }

    /// The table that a request names by its logical name.
    pub(super) fn entity(&self, logical_name: &str) -> Result<usize, Refusal> {
        let set = self.stores.iter().position(|store| store.table.logical_name == logical_name);
        set.ok_or_else(|| match standard::is_absent_table(logical_name) {
            true => Refusal::not_emulated(format_args!("the table '{logical_name}'")),
            false => Refusal::no_entity(logical_name),
        })
    }

    /// The table that a definition names, by its logical name or its entity set.
    pub(super) fn named(&self, name: &str) -> Option<usize> {
        self.stores.iter().position(|store| store.table.is_named(name))
    }

    pub(super) fn table(&self, set: usize) -> &Table {
        &self.stores[set].table
    }

    /// Undoes what `work` did to standard tables if it fails. Transactions nest.
    pub(crate) fn atomically<T, E>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let savepoints: Vec<_> = self.stores.iter_mut().map(Store::begin).collect();
        let result = work(self);
        for (store, savepoint) in self.stores.iter_mut().zip(savepoints) {
            store.end(savepoint, result.is_ok());
        }
        result
    }
}
