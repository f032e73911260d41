use crate::ConfigError;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    fmt,
    pin::Pin,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::time::Instant;
use tower::BoxError;
use uuid::Uuid;

/// The future of a [`Store`]'s operation.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send + 'a>>;

/// Is given a record, if there is one, and the store's time. Returns the record to replace it with,
/// or `None` to leave it as it is.
pub type Change = Box<dyn FnMut(Option<&[u8]>, SystemTime) -> Option<Vec<u8>> + Send>;

/// Keeps one small record for each [`Scope`], and changes it atomically.
///
/// Every rule is in the layer, so a store needs to know nothing of what a record holds. It must not
/// block the executor, and its errors must hold no secret. An operation that takes over 3 seconds
/// is dropped.
pub trait Store: Send + Sync + 'static {
    /// Applies `change` as if no other ran at the same time. It may be called again after a
    /// conflict or a lost reply, and its last call is the one that counts.
    ///
    /// The time comes from one clock for all workers, read no earlier than the record.
    fn update(&self, scope: Scope, change: Change) -> StoreFuture<'_, ()>;

    /// The scopes that have a record.
    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>>;

    /// Whether records can vanish while workers run. A new one then admits nothing for 3 seconds,
    /// in case it replaces one in which other workers hold slots.
    fn is_volatile(&self) -> bool {
        false
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn update(&self, scope: Scope, change: Change) -> StoreFuture<'_, ()> {
        (**self).update(scope, change)
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        (**self).scopes()
    }

    fn is_volatile(&self) -> bool {
        (**self).is_volatile()
    }
}

/// Whose limits a record is about. As text it is the two ids with a colon between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
pub struct Scope {
    /// The `OrganizationId` of a `WhoAmI` without impersonation.
    #[serde(rename = "OrganizationId")]
    pub organization: Uuid,
    /// Its `UserId`.
    #[serde(rename = "UserId")]
    pub user: Uuid,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.organization, self.user)
    }
}

impl FromStr for Scope {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let parse = |(organization, user): (&str, &str)| {
            Some(Self { organization: organization.parse().ok()?, user: user.parse().ok()? })
        };
        (text.split_once(':').and_then(parse))
            .ok_or_else(|| ConfigError::new("a scope must be <organization id>:<user id>"))
    }
}

/// A store for the workers of one process, on tokio's clock. Clones refer to the same one.
#[derive(Clone, Debug)]
pub struct MemoryStore {
    records: Arc<Mutex<BTreeMap<Scope, Vec<u8>>>>,
    started: (Instant, SystemTime),
    latency: Duration,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        // On a whole second, so that a run in virtual time rounds the same way each time.
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let started = (Instant::now(), SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        Self { records: Arc::default(), started, latency: Duration::ZERO }
    }

    /// Makes each change through this clone take this long, half of it each way, as over a network.
    #[must_use]
    pub fn latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    async fn travel(&self) {
        if !self.latency.is_zero() {
            tokio::time::sleep(self.latency / 2).await;
        }
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl Store for MemoryStore {
    fn update(&self, scope: Scope, mut change: Change) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            self.travel().await;
            {
                let mut records = self.records.lock();
                let now = self.started.1 + self.started.0.elapsed();
                let new = change(records.get(&scope).map(Vec::as_slice), now);
                records.extend(new.map(|record| (scope, record)));
            }
            self.travel().await;
            Ok(())
        })
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        Box::pin(async { Ok(self.records.lock().keys().copied().collect()) })
    }
}
