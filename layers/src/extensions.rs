//! What a caller can say about one request, by putting a value in its extensions.

use crate::clock::after;
use smol_str::SmolStr;
use std::{borrow::Cow, fmt, hash::Hash, sync::Arc, time::Duration};
use tokio::time::Instant;

/// How urgent a request is. A request without one is `Normal`.
///
/// The next free slot goes to the most urgent request, except that a class which has been passed
/// over 16 times in a row gets one, so that none starves.
///
/// ```
/// # use dataverse_tower_layers::Priority;
/// let request = http::Request::get("/api/data/v9.2/accounts")
///     .extension(Priority::Interactive)
///     .body(());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Somebody is waiting for the answer. It fails at once if every identity is broken.
    Interactive,
    /// Ordinary work.
    #[default]
    Normal,
    /// Work that can wait, such as an import.
    Background,
}

impl Priority {
    pub(crate) const ALL: [Self; 3] = [Self::Interactive, Self::Normal, Self::Background];
}

/// Says that no more requests like this one are to be expected, as for a warm-up or a query that
/// prepares an import.
///
/// Any other request has less urgent work leave room for its [`Priority`] for three hours.
#[derive(Clone, Copy, Debug, Default)]
pub struct Incidental;

/// How much work a request is, beside the others of its job. A request without one weighs 1.
///
/// [`Auto`](crate::limit::Auto) compares latencies for each unit of weight. Set it on calls whose size
/// changes over time, so that larger ones are not taken for a queue at the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight(pub u16);

/// Names the tenant or job that a request belongs to. Within one [`Priority`], keys take turns,
/// however many requests each has waiting. Requests without a key count as one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FairnessKey(u64);

impl FairnessKey {
    /// The key for `value`. Only a hash of it is kept.
    pub fn new(value: impl Hash) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
    }
}

/// How long a request may wait to be admitted, over all of its attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitLimit {
    /// This long in all. A wait that is known to be longer fails at once.
    ///
    /// [`Priority::Interactive`] defaults to 30 seconds.
    Total(Duration),
    /// Until the pool has gone this long without an answer, so a long queue that moves is no
    /// failure.
    ///
    /// The other priorities default to 20 minutes, since `Retry-After` can reach 17.
    WithoutProgress(Duration),
}

impl WaitLimit {
    pub(crate) fn default_for(priority: Priority) -> Self {
        match priority {
            Priority::Interactive => Self::Total(Duration::from_secs(30)),
            _ => Self::WithoutProgress(Duration::from_secs(20 * 60)),
        }
    }

    pub(crate) fn duration(self) -> Duration {
        let (Self::Total(limit) | Self::WithoutProgress(limit)) = self;
        limit
    }

    /// The limit that holds for a request with these extensions, when its stack sets none.
    #[doc(hidden)]
    pub fn of(extensions: &http::Extensions) -> Self {
        let priority = extensions.get().copied().unwrap_or_default();
        (extensions.get().copied()).unwrap_or_else(|| Self::default_for(priority))
    }
}

/// When the whole call must have ended: its waits, its attempts and the reading of its response.
///
/// A call that is past it fails with [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut), or with
/// `Busy` if it is still in the queue. An attempt that was sent runs on, and keeps its slot.
///
/// Without one, an [`Interactive`](Priority::Interactive) call has its [`WaitLimit`] plus 30 seconds
/// to get a response, which makes a minute. Other calls have no deadline.
///
/// ```
/// # use {dataverse_tower_layers::Deadline, std::time::Duration};
/// let request = http::Request::get("/api/data/v9.2/accounts")
///     .extension(Deadline::after(Duration::from_secs(5)))
///     .body(());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Deadline(Instant);

impl Deadline {
    /// This long from now.
    pub fn after(time: Duration) -> Self {
        Self(after(Instant::now(), time))
    }

    /// At this time, on tokio's clock.
    pub fn at(instant: Instant) -> Self {
        Self(instant)
    }

    /// The time.
    pub fn instant(&self) -> Instant {
        self.0
    }
}

/// How long each attempt of this request may take to get a response, in place of the balancer's
/// [setting](crate::balance::IdentityBalancerBuilder::attempt_timeout). A solution import needs a
/// long one. It also replaces the 30 seconds in an interactive call's default [`Deadline`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttemptTimeout(pub Duration);

/// Marks a write as safe to repeat, so that it is replayed after a failure whose outcome is
/// unknown, as `GET` and `HEAD` are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Idempotent;

/// Keeps the request's slot until its response body ends, is dropped, or has not been read for as
/// long as the attempt timeout. For an interactive call that is 30 seconds by default.
///
/// Only for callers that always read the body straight away: unread responses that hold every
/// slot would block the requests behind them. [`ReadBody`] has no such risk.
#[derive(Clone, Copy, Debug, Default)]
pub struct HoldSlot;

/// Has the response body read into memory as part of the attempt, so that the slot is kept for
/// exactly as long as the server is sending. Past 256 MiB it acts as [`HoldSlot`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadBody;

/// Says that the transport makes progress only while the caller polls, as under reqwest's
/// middleware, so that the attempt cannot be moved to a task.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct CallerDriven;

/// Lets a [`CacheLayer`](crate::CacheLayer) answer a `GET` with the reply to one that was sent less
/// than this long ago.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaxAge(pub Duration);

/// Calls a function each time the request is admitted, in the task that is about to send it.
///
/// A producer can use it to keep a few requests waiting, whatever the concurrency limit is.
#[derive(Clone)]
pub struct OnAdmit(Arc<dyn Fn() + Send + Sync>);

impl OnAdmit {
    /// A hook that calls `f`.
    pub fn new(f: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(f))
    }

    pub(crate) fn call(&self) {
        (self.0)();
    }
}

impl fmt::Debug for OnAdmit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnAdmit").finish_non_exhaustive()
    }
}

/// Names a request in metrics and spans. Use a small, fixed set of names. The default is the HTTP
/// method.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation(pub(crate) Cow<'static, str>);

impl Operation {
    /// An operation of this name.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        Self(name.into())
    }
}

/// Sends a request as one identity, and waits for that one if it is paused or full.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pinned(pub(crate) SmolStr);

impl Pinned {
    /// Pins to the identity of this name.
    pub fn to(identity: impl AsRef<str>) -> Self {
        Self(SmolStr::new(identity))
    }
}
