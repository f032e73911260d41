//! The identities that traffic is spread over.
//!
//! A [`Pool`] holds identities and their pauses, and no policy. Layers built on one pool share
//! that state: a pause that one stack sees stops the identity in all of them.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::Pool;
//! use std::time::Duration;
//!
//! // Bare names, for a stack that authenticates in its own way.
//! let pool = Pool::new(["import-1", "import-2"])?;
//! pool.add("import-3")?;
//!
//! // Another library saw a 429 for this identity.
//! pool.report_throttled("import-1", Duration::from_secs(30))?;
//!
//! let snapshot = pool.snapshot();
//! assert!(snapshot.identities[0].paused_for.is_some());
//! assert!(snapshot.identities[1].paused_for.is_none());
//! # Ok::<(), tower::BoxError>(())
//! ```

pub use crate::snapshot::{BreakerState, IdentitySnapshot, PoolSnapshot};

use crate::{
    ConfigError, Environment,
    admission::{IdentityId, Report, Shared, State},
    credentials::{Credentials, TokenSource, Tokens},
    retry_budget::RetryBudget,
};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

/// A set of identities of one environment. Clones refer to the same pool.
#[derive(Clone)]
pub struct Pool(Arc<Parts>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PoolId(usize);

struct Parts {
    id: PoolId,
    shared: Arc<Shared>,
    environment: Option<Environment>,
    retry_budget: RetryBudget,
}

impl Pool {
    /// A pool of identities that have names and no credentials.
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let pool = Self::empty(None);
        names.into_iter().try_for_each(|name| pool.add(name.as_ref()))?;
        Ok(pool)
    }

    /// An empty pool for identities that sign in to `environment`.
    pub fn for_environment(environment: Environment) -> Self {
        Self::empty(Some(environment))
    }

    /// Names the pool in metrics and logs. The default is `default`.
    pub fn named(self, name: &str) -> Self {
        self.with(|state| state.name = name.into());
        self
    }

    /// The environment, unless the pool was made of bare names.
    pub fn environment(&self) -> Option<&Environment> {
        self.0.environment.as_ref()
    }

    /// Adds an identity that has no credential. Waiting requests can use it at once.
    pub fn add(&self, name: &str) -> Result<(), ConfigError> {
        self.add_identity(name, None)
    }

    /// Adds an identity that signs in with `credential`.
    ///
    /// Fails if the name is taken, or if another identity is the same application: the two would
    /// share one set of limits.
    pub fn add_with_credential(
        &self,
        name: &str,
        credential: impl TokenSource,
    ) -> Result<(), ConfigError> {
        self.add_identity(name, Some(self.tokens_from(credential)?))
    }

    /// Gives an identity a new credential, which also ends its quarantine. Its pause stays, and so
    /// does a valid token if the credential is of the same application.
    pub fn set_credential(
        &self,
        name: &str,
        credential: impl TokenSource,
    ) -> Result<(), ConfigError> {
        // Borrowed, so that a credential that is refused is dropped outside the lock.
        let mut tokens = Some(self.tokens_from(credential)?);
        self.with(|state| {
            let id = state.identities.named(name)?;
            tokens.iter().try_for_each(|new| Credentials::check_distinct(state, name, new))?;
            Credentials::replace(state, id, tokens.take());
            state.report(id, Report::Recovered);
            Ok(())
        })
    }

    /// Takes an identity out of use. Its calls in flight finish, and requests that are pinned to
    /// it fail as not sent.
    pub fn remove(&self, name: &str) -> Result<(), ConfigError> {
        self.update(name, |state, id| {
            state.identities.retire(id);
            Credentials::replace(state, id, None);
            state.reconsider();
        })
    }

    /// Pauses an identity because of a throttle that these layers did not see. A pause only ever
    /// lengthens.
    pub fn report_throttled(&self, name: &str, retry_after: Duration) -> Result<(), ConfigError> {
        self.update(name, |state, id| {
            state.identities[id].pause_for(retry_after, &state.cx);
            // So that a shared budget passes it on.
            state.cx.wake_at(state.cx.now);
            state.reconsider();
        })
    }

    /// Opens the identity's breaker in every stack that has one.
    pub fn report_unhealthy(&self, name: &str) -> Result<(), ConfigError> {
        self.update(name, |state, id| {
            state.identities[id].last_failure = Some("reported as unhealthy".into());
            state.report(id, Report::Unhealthy);
        })
    }

    /// Keeps an identity out of use for 10 minutes, or until it is [restored](Self::restore) or
    /// given a new credential. While every identity is quarantined, each is probed every 30
    /// seconds.
    pub fn quarantine(&self, name: &str, cause: &str) -> Result<(), ConfigError> {
        self.update(name, |state, id| {
            state.identities[id].quarantine(cause.into(), &mut state.cx);
            state.reconsider();
        })
    }

    /// Ends an identity's quarantine and closes its breakers. Its pause stays.
    pub fn restore(&self, name: &str) -> Result<(), ConfigError> {
        self.update(name, |state, id| state.report(id, Report::Recovered))
    }

    /// The state of every identity, and of the queue.
    pub fn snapshot(&self) -> PoolSnapshot {
        self.with(|state| state.snapshot())
    }

    /// Stops admitting requests at once, and returns a future that resolves when the calls in
    /// flight have ended. Waiting requests fail as not sent.
    pub fn shutdown(&self) -> impl Future<Output = ()> + Send + use<> {
        self.with(State::shut_down);
        let shared = self.0.shared.clone();
        async move { shared.until(|state| state.is_drained().then_some(())).await }
    }

    #[inline]
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut State) -> R) -> R {
        self.0.shared.with(f)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// Tells pools apart without keeping one alive.
    pub(crate) fn id(&self) -> PoolId {
        self.0.id
    }

    pub(crate) fn retry_budget(&self) -> &RetryBudget {
        &self.0.retry_budget
    }

    fn empty(environment: Option<Environment>) -> Self {
        static POOLS: AtomicUsize = AtomicUsize::new(0);
        let (id, shared) = (PoolId(POOLS.fetch_add(1, Relaxed)), Shared::new());
        shared.with(|state| state.add_gate(Box::new(Credentials::new())));
        Self(Arc::new(Parts { id, shared, environment, retry_budget: RetryBudget::new() }))
    }

    fn add_identity(&self, name: &str, mut tokens: Option<Tokens>) -> Result<(), ConfigError> {
        self.with(|state| {
            tokens.iter().try_for_each(|new| Credentials::check_distinct(state, name, new))?;
            let (id, is_new) = state.identities.add(name, state.cx.now)?;
            Credentials::replace(state, id, tokens.take());
            state.report(id, if is_new { Report::Replaced } else { Report::Recovered });
            Ok(())
        })
    }

    fn tokens_from(&self, credential: impl TokenSource) -> Result<Tokens, ConfigError> {
        let environment = self.environment().ok_or_else(|| {
            ConfigError::new("a credential needs an environment: use Pool::for_environment")
        })?;
        Ok(Tokens::new(credential, environment.clone()))
    }

    fn update(
        &self,
        name: &str,
        f: impl FnOnce(&mut State, IdentityId),
    ) -> Result<(), ConfigError> {
        self.with(|state| state.identities.named(name).map(|id| f(state, id)))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Pool").field("environment", &self.environment())).finish_non_exhaustive()
    }
}
