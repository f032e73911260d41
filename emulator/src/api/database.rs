//! The tables of an environment, and transactions across them.

use super::{Refusal, Table, operations::Handler, row::Shape, standard, store::Store};
use crate::wire;
use serde_json::Value;
use std::collections::HashMap;
use uuid::Uuid;

pub(crate) struct Database {
    pub(crate) organization: Uuid,
    pub(super) business_unit: Uuid,
    pub(super) stores: Vec<Store>,
    /// Custom actions and functions, by name.
    pub(crate) operations: HashMap<String, Handler>,
    pub(super) rng: fastrand::Rng,
}

impl Database {
    pub(crate) fn new(mut rng: fastrand::Rng) -> Self {
        let (organization, business_unit) = (wire::new_id(&mut rng), wire::new_id(&mut rng));
        let mut database = Self {
            organization,
            business_unit,
            stores: Vec::new(),
            operations: HashMap::new(),
            rng,
        };
        standard::tables().into_iter().for_each(|table| database.add(table));
        database
    }

    pub(crate) fn add(&mut self, table: Table) {
        self.stores.retain(|store| store.table.entity_set != table.entity_set);
        self.stores.push(Store::new(table, self.rng.u64(..)));
    }

    pub(crate) fn rows(&self, entity_set: &str) -> Vec<Value> {
        let Ok(set) = self.set(entity_set) else { return Vec::new() };
        let store = &self.stores[set];
        let rendered = store.rows().map(|row| row.render(&store.table, Shape::default(), &[]));
        rendered.filter_map(|row| serde_json::from_str(&row).ok()).collect()
    }

    /// The place of an entity set in `stores`.
    pub(super) fn set(&self, entity_set: &str) -> Result<usize, Refusal> {
        (self.stores.iter().position(|store| store.table.entity_set == entity_set))
            .ok_or_else(|| Refusal::no_segment(entity_set))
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
