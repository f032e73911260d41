//! What the environment says about its tables.
//!
//! # Example
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let emulator = dataverse_emulator::Emulator::default();
//! # let client = dataverse_tower::Dataverse::builder()
//! #     .connection_string("a", &emulator.add_user("a").connection_string(&emulator.url()))
//! #     .authority_host(&emulator.url())
//! #     .transport(dataverse_tower::Transport::new(emulator))
//! #     .build()?
//! #     .client();
//! let accounts = client.metadata("account").await?;
//! assert_eq!(accounts.entity_set, "accounts");
//!
//! let industry = accounts.column("industrycode").ok_or("no such column")?;
//! let consulting = industry.options.iter().find(|o| o.label.as_deref() == Some("Consulting"));
//! assert_eq!(consulting.map(|option| option.value), Some(7));
//! # Ok(()) }
//! ```

mod cache;
mod column;
mod columns;
mod definition;
mod table;

pub use column::{Choice, Column, ColumnType, DateTimeBehavior, RequiredLevel};
pub use definition::{AlternateKey, OnDelete, Relationship, TableMetadata, TableType};

pub(super) use cache::Tables;
pub(crate) use columns::{Columns, Detail};
pub(crate) use table::Table;

use super::{Call, Client, Error, ErrorKind, Options, call::json, url::Target};
use http::Method;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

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

/// `None` where the user may not read what was asked for.
pub(crate) fn if_allowed<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind() == ErrorKind::Refused && !error.may_pass() => Ok(None),
        result => result.map(Some),
    }
}

/// A value that comes wrapped, as in `{"Value":"UserLocal"}`.
#[derive(Deserialize)]
struct Named<T> {
    #[serde(rename = "Value")]
    value: T,
}

impl<T: Default> Named<T> {
    fn value<'de, D: Deserializer<'de>>(json: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de>,
    {
        Ok(Option::<Self>::deserialize(json)?.map(|named| named.value).unwrap_or_default())
    }
}

/// The text of a label: in the user's language, or else in the first that it has.
fn label<'de, D: Deserializer<'de>>(json: D) -> Result<Option<String>, D::Error> {
    let label = serde_json::Value::deserialize(json)?;
    let localized = [&label["UserLocalizedLabel"], &label["LocalizedLabels"][0]];
    Ok(localized.into_iter().find_map(|one| one["Label"].as_str()).map(str::to_owned))
}
