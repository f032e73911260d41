//! What a client and its clones remember about tables.

use super::{Columns, Detail, Table, TableMetadata, if_allowed};
use crate::{
    Deadline, Priority, WaitLimit,
    api::{Client, Error, Key, Options, key::logical_name},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, WeakShared},
};
use http::HeaderValue;
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// How long a list of columns is used, since an administrator can change it.
const COLUMNS_LIFETIME: Duration = Duration::from_mins(5);

type Read<T> = BoxFuture<'static, Result<Arc<T>, Error>>;

/// The table, and how the read waits. No caller should wait on a less urgent one's read.
type ReadKey = (String, Option<Priority>, Option<WaitLimit>, Option<Deadline>);

/// A navigation property of a lookup column, and the entity set that it leads to.
type LookupTarget = (String, String);

/// Everything is by entity set.
#[derive(Default)]
pub(in crate::api) struct Tables {
    /// What is kept of a definition never changes while the table exists.
    definitions: Cache<Table>,
    columns: Cache<Columns>,
    /// By the name that the caller gave.
    metadata: Cache<TableMetadata>,
    /// The columns that have been seen to be an alternate key.
    keys: HashSet<(String, Vec<String>)>,
    /// By lookup column too.
    lookup_targets: HashMap<(String, String), Vec<LookupTarget>>,
    /// The latest write's, which lets a read of an elastic table see that write.
    pub(in crate::api) session_tokens: HashMap<String, HeaderValue>,
}

struct Cache<T> {
    /// Each with the time when its read began.
    known: HashMap<String, (Instant, Arc<T>)>,
    /// Weak, since a read holds the client.
    being_read: Vec<(ReadKey, WeakShared<Read<T>>)>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { known: HashMap::new(), being_read: Vec::new() }
    }
}

impl Client {
    /// The definition of a table, with its columns, options, relationships and keys. `table` is its
    /// entity set or its logical name.
    ///
    /// It takes up to 20 requests, so a client and its clones keep the answer for five minutes,
    /// and callers that ask at the same time share one read. It is read as the application, even
    /// by a client that impersonates.
    pub async fn metadata(&self, table: &str) -> Result<Arc<TableMetadata>, Error> {
        let (client, options) = self.unscoped();
        let read = async |client, name: String, options| {
            TableMetadata::read(&client, &name, &options).await
        };
        client.cached(|tables| &mut tables.metadata, COLUMNS_LIFETIME, table, &options, read).await
    }

    pub(crate) async fn table(&self, name: &str, options: &Options) -> Result<Arc<Table>, Error> {
        let read =
            async |client, name: String, options| Table::read(&client, &name, &options).await;
        self.cached(|tables| &mut tables.definitions, Duration::MAX, name, options, read).await
    }

    /// The type of each column, and what it is valid for.
    pub(crate) async fn columns(
        &self,
        table: &Arc<Table>,
        options: &Options,
    ) -> Result<Arc<Columns>, Error> {
        let owned = table.clone();
        let read = move |client, _, options| async move {
            let columns = owned.read_columns(&client, Detail::Validity, &options).await;
            if_allowed(columns).map(Option::unwrap_or_default)
        };
        self.cached(
            |tables| &mut tables.columns,
            COLUMNS_LIFETIME,
            &table.entity_set,
            options,
            read,
        )
        .await
    }

    /// Callers that ask at the same time share one read.
    async fn cached<T, F>(
        &self,
        cache_in: fn(&mut Tables) -> &mut Cache<T>,
        lifetime: Duration,
        name: &str,
        options: &Options,
        read: impl FnOnce(Client, String, Options) -> F,
    ) -> Result<Arc<T>, Error>
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let shared = {
            let mut tables = self.tables().lock();
            let cache = cache_in(&mut tables);
            if let Some((began, known)) = cache.known.get(name)
                && began.elapsed() < lifetime
            {
                return Ok(known.clone());
            }
            let extensions = &options.extensions;
            let key: ReadKey = (
                name.to_owned(),
                extensions.get().copied(),
                extensions.get().copied(),
                extensions.get().copied(),
            );
            let mut others = cache.being_read.iter().filter(|(other, _)| *other == key);
            others.find_map(|(_, read)| read.upgrade()).unwrap_or_else(|| {
                let read = read(self.clone(), name.to_owned(), options.for_own_read());
                let shared = self.clone().keep(cache_in, key.clone(), read).boxed().shared();
                // Reads whose callers have all left never remove themselves.
                cache
                    .being_read
                    .retain(|(other, read)| other.0 != name || read.upgrade().is_some());
                cache.being_read.extend(shared.downgrade().map(|read| (key, read)));
                shared
            })
        };
        shared.await
    }

    async fn keep<T>(
        self,
        cache_in: fn(&mut Tables) -> &mut Cache<T>,
        key: ReadKey,
        read: impl Future<Output = Result<T, Error>>,
    ) -> Result<Arc<T>, Error> {
        let began = Instant::now();
        let value = read.await.map(Arc::new);
        let mut tables = self.tables().lock();
        let cache = cache_in(&mut tables);
        cache.being_read.retain(|(other, _)| *other != key);
        cache.known.extend(value.iter().map(|value| (key.0.clone(), (began, value.clone()))));
        value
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
        for lookup in if_allowed(table.relationships(self, options).await)?.unwrap_or_default() {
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
