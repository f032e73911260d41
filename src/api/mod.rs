//! A thin typed client for the Web API, over any stack of the layers.
//!
//! Tables are named by their entity sets, and rows are any serde type or [`serde_json::Value`].
//! Each method returns a [`Call`], which does nothing until it is awaited or added to a [`Batch`].
//! Options such as impersonation are set on that one call, or on a [scoped](Client::impersonate)
//! copy of the client.
//!
//! Values that go into a URL are [`Literal`]s, and stay values whatever they hold.
//!
//! # Example
//!
//! ```
//! use dataverse_tower::{Priority, api::Key};
//! use futures_util::TryStreamExt;
//! use serde_json::json;
//!
//! #[derive(serde::Deserialize)]
//! struct Account {
//!     name: String,
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let emulator = dataverse_emulator::Emulator::default();
//! # let dataverse = dataverse_tower::Dataverse::builder()
//! #     .connection_string("a", &emulator.add_user("a").connection_string(&emulator.url()))
//! #     .authority_host(&emulator.url())
//! #     .transport(dataverse_tower::Transport::new(emulator))
//! #     .build()?;
//! let client = dataverse.client();
//!
//! let id = client.create("accounts", &json!({ "name": "Contoso" })).await?;
//! let number = Key::new("accountnumber", "A-1");
//! client.upsert("accounts", number, &json!({ "name": "O'Neil & Sons" })).await?;
//!
//! let account: Account =
//!     client.retrieve("accounts", id).select(["name"]).priority(Priority::Interactive).await?;
//! assert_eq!(account.name, "Contoso");
//!
//! let query = client.query("accounts").filter("name eq @name").param("name", "O'Neil & Sons");
//! let found: Vec<Account> = query.rows().try_collect().await?;
//! assert_eq!(found.len(), 1);
//! # Ok(()) }
//! ```

mod batch;
mod call;
mod changes;
mod checkpoint;
mod client;
mod decimal;
mod diagnose;
mod error;
mod exchange;
mod expansions;
mod fetch_xml;
mod files;
pub(crate) mod find;
mod key;
mod literal;
mod many;
pub(crate) mod members;
pub mod metadata;
mod options;
mod pages;
mod prepared;
mod query;
mod resolve;
mod scan;
mod url;

pub use batch::{Batch, BatchResults, ChangeSet, Pending};
pub use call::Call;
pub use changes::{Change, ChangeQuery, ChangeToken, Changes};
pub use checkpoint::Checkpoint;
pub use client::{Client, WhoAmI};
pub use decimal::Decimal;
pub use error::{Error, ErrorKind};
pub use fetch_xml::FetchXml;
pub use files::Download;
pub use key::Key;
pub use literal::Literal;
pub use many::RetrieveMany;
pub use options::Bypass;
pub use pages::Rows;
pub use query::Query;
pub use scan::Scan;
#[doc(no_inline)]
pub use uuid::Uuid;

pub(crate) use {
    error::codes,
    key::Fingerprint,
    metadata::Table,
    options::{Options, options},
    resolve::key_values,
};
