//! Reads many rows by their keys.

use super::{Client, Error, Key, Options, call::json_row, find::Finder, options};
use futures_util::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use serde::de::DeserializeOwned;
use std::{fmt, marker::PhantomData};

/// The keys of one query, and the queries that are under way at once.
const KEYS_TOGETHER: usize = 500;
const QUERIES_AT_ONCE: usize = 16;

/// A read of rows by their keys. See [`Client::retrieve_many`].
#[must_use = "it does nothing until it is awaited"]
pub struct RetrieveMany<T> {
    client: Client,
    table: String,
    keys: Vec<Key>,
    select: Option<Vec<String>>,
    options: Options,
    row: PhantomData<fn() -> T>,
}

impl Client {
    /// Reads the row of each id or alternate key, up to 500 in one request. The result has one
    /// entry for each key, in order, which is `None` where there is no such row.
    pub fn retrieve_many<T>(
        &self,
        table: &str,
        keys: impl IntoIterator<Item = impl Into<Key>>,
    ) -> RetrieveMany<T> {
        let ((client, options), keys) =
            (self.unscoped(), keys.into_iter().map(Into::into).collect());
        RetrieveMany {
            client,
            table: table.to_owned(),
            keys,
            select: None,
            options,
            row: PhantomData,
        }
    }
}

impl<T> RetrieveMany<T> {
    /// Returns only these columns, and those of the keys.
    pub fn select(self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let columns = columns.into_iter().map(|column| column.as_ref().to_owned());
        Self { select: Some(columns.collect()), ..self }
    }

    options!();

    async fn read(&self, keys: &[Key]) -> Result<Vec<Option<T>>, Error>
    where
        T: DeserializeOwned,
    {
        let Self { client, options, select, .. } = self;
        let table = &client.table(&self.table, options).await?;
        let finder = Finder { client, table, options, select: select.as_deref() };
        let found = finder.find_all(&keys.iter().collect::<Vec<_>>()).await?.into_iter();
        found.map(|row| row.map(|row| json_row(row.json.get())).transpose()).collect()
    }
}

impl<T: DeserializeOwned + Send + 'static> IntoFuture for RetrieveMany<T> {
    type Output = Result<Vec<Option<T>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let read_all = async move {
            self.options.check()?;
            let reads: Vec<_> =
                self.keys.chunks(KEYS_TOGETHER).map(|keys| self.read(keys)).collect();
            stream::iter(reads).buffered(QUERIES_AT_ONCE).try_concat().await
        };
        read_all.boxed()
    }
}

impl<T> fmt::Debug for RetrieveMany<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetrieveMany").field("keys", &self.keys.len()).finish_non_exhaustive()
    }
}
