use crate::{
    ConfigError,
    shared::{Change, Scope, Store, StoreFuture},
};
use rusqlite::{
    Connection, ErrorCode, OpenFlags, OptionalExtension, TransactionBehavior::Immediate,
};
use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};
use tokio::sync::Mutex;
use tower::BoxError;

/// `DVTB`, which tells the file from another program's.
const APPLICATION: i32 = 0x4456_5442;
const SCHEMA: i32 = 1;

/// A store in one SQLite file, for the processes of one host. Clones share a connection.
///
/// The file is created if it is missing. It must be on a local disk, since SQLite's write-ahead log
/// does not work over a network. If it is deleted, running workers restore it within a second.
#[derive(Clone)]
pub struct SqliteStore {
    path: Arc<Path>,
    open: Arc<Mutex<Option<Open>>>,
}

struct Open {
    connection: Connection,
    file: FileId,
}

impl SqliteStore {
    /// The store at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Result<Self, ConfigError> {
        let path = Some(path.into()).filter(|path| path != Path::new(":memory:"));
        let path = path.and_then(|path| std::path::absolute(path).ok());
        let path =
            path.ok_or_else(|| ConfigError::new("an SQLite store needs the path of a file"))?;
        Ok(Self { path: path.into(), open: Arc::default() })
    }

    /// Waits its turn here, so that a locked file ties up one thread at most.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, BoxError> {
        let (mut open, path) = (self.open.clone().lock_owned().await, self.path.clone());
        let work = move || {
            // Workers that kept to a file that was deleted would share nothing with new ones.
            let current =
                open.take().filter(|open| file_id(&path).is_ok_and(|file| file == open.file));
            let current = current.map_or_else(|| connect(&path), Ok)?;
            work(&mut open.insert(current).connection)
        };
        let result = tokio::task::spawn_blocking(work).await?;
        result.map_err(|error| format!("{}: {error}", self.path.display()).into())
    }
}

impl Store for SqliteStore {
    fn update(&self, scope: Scope, mut change: Change) -> StoreFuture<'_, ()> {
        Box::pin(self.with(move |connection| {
            let (scope, transaction) =
                (scope.to_string(), connection.transaction_with_behavior(Immediate)?);
            let old: Option<String> = transaction
                .prepare_cached("SELECT record FROM budgets WHERE scope = ?1")?
                .query_row([&scope], |row| row.get(0))
                .optional()?;
            if let Some(new) = change(old.as_deref().map(str::as_bytes), SystemTime::now()) {
                transaction
                    .prepare_cached(
                        "INSERT INTO budgets VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2",
                    )?
                    .execute([scope, String::from_utf8(new)?])?;
            }
            Ok(transaction.commit()?)
        }))
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        Box::pin(self.with(|connection| {
            let mut select = connection.prepare("SELECT scope FROM budgets")?;
            select
                .query_map([], |row| row.get::<_, String>(0))?
                .map(|scope| Ok(scope?.parse()?))
                .collect()
        }))
    }
}

fn connect(path: &Path) -> Result<Open, BoxError> {
    let mut connection =
        Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_URI)?;
    connection.busy_handler(Some(wait_for_lock))?;
    let transaction = connection.transaction_with_behavior(Immediate)?;
    let pragma = |name| transaction.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    match (pragma("application_id")?, pragma("user_version")?) {
        (APPLICATION, SCHEMA) => {}
        (APPLICATION, schema) => {
            let message = format!(
                "its schema is version {schema}, and this release reads {SCHEMA}; upgrade this worker"
            );
            return Err(message.into());
        }
        (0, 0) if pragma("schema_version")? == 0 => transaction.execute_batch(&format!(
            "CREATE TABLE budgets (scope TEXT PRIMARY KEY, record TEXT NOT NULL);
             PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {SCHEMA};"
        ))?,
        _ => {
            return Err(
                "it is another program's database; give the budget a file of its own".into()
            );
        }
    }
    transaction.commit()?;

    // SQLite does not call the busy handler for this, when workers start together.
    let mut tries = 0;
    while let Err(error) =
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
    {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_for_lock(tries) {
            return Err(error.into());
        }
        tries += 1;
    }
    Ok(Open { connection, file: file_id(path)? })
}

/// SQLite's own handler sleeps for milliseconds, and the lock is held for microseconds. This gives
/// up after about a second.
fn wait_for_lock(tries: i32) -> bool {
    match tries {
        ..200 => thread::sleep(Duration::from_micros(20)),
        200..1200 => thread::sleep(Duration::from_millis(1)),
        _ => return false,
    }
    true
}

type FileId = Option<(u64, u64)>;

/// By the path alone: closing a second descriptor would drop SQLite's locks on the file.
#[cfg(unix)]
fn file_id(path: &Path) -> std::io::Result<FileId> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().map(|file| Some((file.dev(), file.ino())))
}

/// Elsewhere an open file cannot be deleted.
#[cfg(not(unix))]
fn file_id(_: &Path) -> std::io::Result<FileId> {
    Ok(None)
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqliteStore").field(&self.path).finish()
    }
}
