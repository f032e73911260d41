//! What a client and its clones remember about tables.

use super::Table;
use crate::{
    Deadline, Priority, WaitLimit,
    api::{Client, Error, Key, Options, key::logical_name},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use http::HeaderValue;
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

type Read = BoxFuture<'static, Result<Arc<Table>, Error>>;

/// The entity set, and how the read waits. No caller should wait on a less urgent one's read.
type ReadKey = (String, Option<Priority>, Option<WaitLimit>, Option<Deadline>);

/// A navigation property of a lookup column, and the entity set that it leads to.
type LookupTarget = (String, String);

/// Everything is by entity set.
#[derive(Default)]
pub(in crate::api) struct Tables {
    /// What is kept of a definition never changes while the table exists.
    known: HashMap<String, Arc<Table>>,
    /// Weak, since a read holds the client.
    being_read: Vec<(ReadKey, WeakShared<Read>)>,
    /// The columns that have been seen to be an alternate key.
    keys: HashSet<(String, Vec<String>)>,
    /// By lookup column too.
    lookup_targets: HashMap<(String, String), Vec<LookupTarget>>,
    /// The latest write's, which lets a read of an elastic table see that write.
    pub(in crate::api) session_tokens: HashMap<String, HeaderValue>,
}

impl Client {
    /// A table's definition. Callers that ask at the same time share one read.
    pub(crate) async fn table(&self, name: &str, options: &Options) -> Result<Arc<Table>, Error> {
        let read = {
            let mut tables = self.tables().lock();
            if let Some(table) = tables.known.get(name) {
                return Ok(table.clone());
            }
            self.join_or_start_read(&mut tables, name, options)
        };
        read.await
    }

    fn join_or_start_read(
        &self,
        tables: &mut Tables,
        name: &str,
        options: &Options,
    ) -> Shared<Read> {
        let extensions = &options.extensions;
        let key: ReadKey = (
            name.to_owned(),
            extensions.get().copied(),
            extensions.get().copied(),
            extensions.get().copied(),
        );
        let mut others = tables.being_read.iter().filter(|(other, _)| *other == key);
        if let Some(read) = others.find_map(|(_, read)| read.upgrade()) {
            return read;
        }
        let (client, options, own_key) = (self.clone(), options.for_own_read(), key.clone());
        let read = async move {
            let table = Table::read(&client, &own_key.0, &options).await.map(Arc::new);
            let mut tables = client.tables().lock();
            tables.being_read.retain(|(key, _)| *key != own_key);
            tables.known.extend(table.iter().map(|table| (own_key.0.clone(), table.clone())));
            table
        };
        let read = read.boxed().shared();
        // Reads whose callers have all left never remove themselves.
        tables.being_read.retain(|(other, read)| other.0 != name || read.upgrade().is_some());
        tables.being_read.extend(read.downgrade().map(|read| (key, read)));
        read
    }

    /// Fails unless the key's columns are an alternate key of the table. Dataverse checks that for a
    /// key in a URL, but a query would take any columns.
    pub(crate) async fn check_alternate_key(
        &self,
        table: &Table,
        key: &Key,
        options: &Options,
    ) -> Result<(), Error> {
        let columns = key.columns().iter().map(|(column, _)| logical_name(column).to_owned());
        let mut columns: Vec<_> = columns.collect();
        columns.sort();
        let key = (table.entity_set.clone(), columns);
        if self.tables().lock().keys.contains(&key) {
            return Ok(());
        }
        if !table.has_key(self, &key.1, options).await? {
            let (table, columns) = (key.0, key.1.join(", "));
            return Err(Error::invalid(format!(
                "`{table}` has no active alternate key of the columns {columns}"
            )));
        }
        self.tables().lock().keys.insert(key);
        Ok(())
    }

    pub(in crate::api) async fn lookup_targets(
        &self,
        table: &Table,
        column: &str,
        options: &Options,
    ) -> Result<Vec<LookupTarget>, Error> {
        let key = (table.entity_set.clone(), column.to_owned());
        if let Some(targets) = self.tables().lock().lookup_targets.get(&key) {
            return Ok(targets.clone());
        }
        let mut targets = Vec::new();
        for lookup in table.lookups(self, options).await? {
            if let Some(navigation) = lookup.navigation.clone().filter(|_| lookup.column == column)
            {
                targets.push((navigation, lookup.target_set(self, options).await?));
            }
        }
        self.tables().lock().lookup_targets.insert(key, targets.clone());
        Ok(targets)
    }

    pub(in crate::api) fn tables(&self) -> &Mutex<Tables> {
        &self.shared.tables
    }
}
