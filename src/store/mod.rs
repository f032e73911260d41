//! Stores for a [shared budget](crate::shared): SQLite for one host, and Redis for many.
//!
//! ```no_run
//! # #[cfg(feature = "client")]
//! # fn build() -> Result<(), tower::BoxError> {
//! use dataverse_tower::{Config, Dataverse, shared::SharedBudget, store};
//!
//! // The same as setting DATAVERSE_SHARED_BUDGET, with one more option.
//! let budget = SharedBudget::new(store::open("sqlite:/var/lib/import/budget.db")?).strict();
//! let dataverse = Dataverse::builder().config(Config::from_env()?).shared_budget(budget).build()?;
//! # Ok(()) }
//! ```

#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sqlite")]
mod sqlite;

#[cfg(feature = "redis")]
pub use redis::RedisStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;

use crate::{ConfigError, shared::Store};
use std::sync::Arc;

/// The store at `sqlite:PATH`, `redis://…`, `rediss://…`, or either of those with `+cluster` added
/// to its scheme. Nothing is opened until it is used.
pub fn open(url: &str) -> Result<Arc<dyn Store>, ConfigError> {
    let url = url.trim();
    match url.split_once(':') {
        #[cfg(feature = "sqlite")]
        Some(("sqlite", path)) => {
            Ok(Arc::new(SqliteStore::new(path.strip_prefix("//").unwrap_or(path))?))
        }
        #[cfg(feature = "redis")]
        Some((scheme, _)) if scheme.starts_with("redis") => Ok(Arc::new(RedisStore::new(url)?)),
        // The URL is not echoed, since it can hold a password.
        _ => Err(ConfigError::new(
            "a store must be sqlite:PATH or redis://HOST, and needs the feature of that name",
        )),
    }
}
