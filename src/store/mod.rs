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
use std::{path::Path, sync::Arc};

/// The store at `sqlite:PATH`, `redis://…`, `rediss://…`, or either of those with `+cluster` added
/// to its scheme. Nothing is opened until it is used.
pub fn open(url: &str) -> Result<Arc<dyn Store>, ConfigError> {
    match sqlite_path(url) {
        #[cfg(feature = "sqlite")]
        Some(path) => Ok(Arc::new(SqliteStore::new(path)?)),
        #[cfg(feature = "redis")]
        None if url.trim().starts_with("redis") => Ok(Arc::new(RedisStore::new(url.trim())?)),
        // The URL is not echoed, since it can hold a password.
        _ => Err(ConfigError::new(
            "a store must be sqlite:PATH or redis://HOST, and needs the feature of that name",
        )),
    }
}

/// The file that `url` names, if it is that of an SQLite store.
pub fn sqlite_path(url: &str) -> Option<&Path> {
    let path = url.trim().strip_prefix("sqlite:")?;
    Some(Path::new(path.strip_prefix("//").unwrap_or(path)))
}
