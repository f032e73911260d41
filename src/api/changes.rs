//! Follows the changes to a table.

use super::{
    Client, Error, ErrorKind, Query,
    call::json_row,
    options,
    pages::{Page, Paging, below_root, follow_link, pages},
};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use std::{
    fmt,
    pin::Pin,
    str::FromStr,
    task::{Context, Poll},
};
use uuid::Uuid;

/// A request for the changes to a table. See [`Client::changes`].
#[derive(Clone)]
#[must_use]
pub struct ChangeQuery {
    query: Query,
    since: Option<ChangeToken>,
    options: super::Options,
}

/// What has happened to a row, or the end of the changes.
#[derive(Clone, Debug, PartialEq)]
pub enum Change<T> {
    /// The row is new or has changed. Dataverse does not say which.
    Upsert(T),
    /// The row with this id is gone. It may be one that you never saw.
    Deleted(Uuid),
    /// Always the last. Store it once all before it are safe, and give it to the next read.
    Done(ChangeToken),
}

/// Marks a point in a table's changes. It lasts a week by default, and keeps the columns of the
/// read that it comes from. Store it with serde, or as text with `to_string` and `parse`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeToken(String);

/// The changes to a table. The stream ends after [`Change::Done`], or after an error.
#[must_use = "streams do nothing unless polled"]
pub struct Changes<T>(BoxStream<'static, Result<Change<T>, Error>>);

type RawPage = Page<Box<RawValue>>;

impl Client {
    /// Reads every row of a table that has change tracking, or with a token what has changed since.
    ///
    /// ```
    /// # use dataverse_tower::api::{Change, ChangeToken, Client, Error};
    /// # use futures_util::TryStreamExt;
    /// # async fn sync(client: Client, mut token: Option<ChangeToken>) -> Result<(), Error> {
    /// let query = client.changes("accounts").select(["name"]).since(token.clone());
    /// let mut changes = query.rows::<serde_json::Value>();
    /// while let Some(change) = changes.try_next().await? {
    ///     match change {
    ///         Change::Upsert(row) => println!("{}", row["name"]),
    ///         Change::Deleted(id) => println!("{id} is gone"),
    ///         Change::Done(next) => token = Some(next),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// A change may come again in the next read. After an error that
    /// [`is_expired_token`](Error::is_expired_token), start again without one.
    pub fn changes(&self, table: &str) -> ChangeQuery {
        let query = self.query(table);
        ChangeQuery { options: query.options.clone(), query, since: None }
    }
}

impl ChangeQuery {
    /// Returns only these columns. A token keeps those of its own read.
    pub fn select(self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { query: self.query.select(columns), ..self }
    }

    /// Returns only what has changed since that token, if there is one.
    pub fn since(self, token: impl Into<Option<ChangeToken>>) -> Self {
        Self { since: token.into(), ..self }
    }

    /// Fetches this many rows at a time, up to Dataverse's 5,000, which is the default.
    pub fn page_size(self, rows: usize) -> Self {
        Self { query: self.query.page_size(rows), ..self }
    }

    options!();

    /// Reads the changes, as `Background` unless another priority is given.
    pub fn rows<T: DeserializeOwned + Send + 'static>(mut self) -> Changes<T> {
        self.options.forbid_cache();
        self.options.default_to_long_job();
        self.query.options = self.options.clone();
        Changes(stream::once(self.read()).try_flatten().boxed())
    }

    /// Microsoft does not say whether a token marks the start of its read or the end, which would
    /// lose what changed in between. So a read of several pages is made twice: first for the token,
    /// and then for the rows.
    async fn read<T: DeserializeOwned + Send + 'static>(
        self,
    ) -> Result<BoxStream<'static, Result<Change<T>, Error>>, Error> {
        let (mut first_pass, mut pages_read) = (self.pages()?, 0);
        let (last, token) = loop {
            let no_token =
                || Error::new(ErrorKind::Unreadable, "the changes ended without a token");
            let mut page = first_pass.try_next().await?.ok_or_else(no_token)?;
            pages_read += 1;
            if let Some(link) = page.delta_link.take() {
                break (page, ChangeToken(link));
            }
        };
        let changes = match self.since {
            _ if pages_read == 1 => changes_in(last).boxed(),
            Some(_) => self.pages()?.map_ok(changes_in).try_flatten().boxed(),
            None => self.query.scan().map_ok(Change::Upsert).boxed(),
        };
        let all = changes.chain(stream::once(async { Ok(Change::Done(token)) }));
        // Nothing follows an error, so that no token can skip what was not read.
        let until_error = all.scan(false, |has_failed, change| {
            std::future::ready((!std::mem::replace(has_failed, change.is_err())).then_some(change))
        });
        Ok(until_error.boxed())
    }

    fn pages(&self) -> Result<impl Stream<Item = Result<RawPage, Error>> + Unpin + use<>, Error> {
        let (client, mut target, options) =
            self.query.clone().prefer("odata.track-changes").into_request();
        if let Some(ChangeToken(link)) = &self.since {
            let table_of = |target: &str| target.split('?').next().map(str::to_owned);
            let own = target.finish()?;
            target = below_root(link);
            if table_of(&target.clone().finish()?) != table_of(&own) {
                return Err(Error::invalid("the change token is of another table"));
            }
        }
        Ok(pages(client, options, Paging::Persistent, target, follow_link).map_ok(|(page, _)| page))
    }
}

fn changes_in<T: DeserializeOwned>(page: RawPage) -> impl Stream<Item = Result<Change<T>, Error>> {
    #[derive(Deserialize)]
    struct Deletion {
        #[serde(rename = "@odata.context")]
        context: String,
        id: Uuid,
    }
    stream::iter(page.value).map(|row| match serde_json::from_str(row.get()) {
        Ok(Deletion { context, id }) if context.ends_with("$deletedEntity") => {
            Ok(Change::Deleted(id))
        }
        _ => json_row(row.get()).map(Change::Upsert),
    })
}

impl<T> Stream for Changes<T> {
    type Item = Result<Change<T>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Display for ChangeToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromStr for ChangeToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let not_one = |_| Error::invalid("the text is not a change token");
        below_root(text.trim()).finish().map(|_| Self(text.trim().to_owned())).map_err(not_one)
    }
}

impl fmt::Debug for ChangeToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChangeToken").finish_non_exhaustive()
    }
}

impl fmt::Debug for ChangeQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChangeQuery").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Changes<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes").finish_non_exhaustive()
    }
}
