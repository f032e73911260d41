//! What the environment says about its tables.

mod cache;
mod columns;
mod table;

pub(super) use cache::Tables;
pub(crate) use columns::{ColumnType, Columns};
pub(crate) use table::{Lookup, Table};

use super::{Call, Client, Error, ErrorKind, Options, call::json, url::Target};
use http::Method;
use serde::{Deserialize, de::DeserializeOwned};

/// Reads a list of metadata. Dataverse does not page these.
async fn list<T: DeserializeOwned>(
    client: &Client,
    target: Target,
    options: &Options,
) -> Result<Vec<T>, Error> {
    #[derive(Deserialize)]
    struct List<T> {
        value: Vec<T>,
    }
    let options = Options { reads: None, ..options.for_own_read() };
    let response = Call::new(client, "metadata", Method::GET, target).under(&options).await?;
    json(&response).map(|list: List<T>| list.value)
}

/// The same, or `None` for a user who may not read that list.
async fn list_if_allowed<T: DeserializeOwned>(
    client: &Client,
    target: Target,
    options: &Options,
) -> Result<Option<Vec<T>>, Error> {
    match list(client, target, options).await {
        Err(error) if error.kind() == ErrorKind::Refused && !error.may_pass() => Ok(None),
        result => result.map(Some),
    }
}
