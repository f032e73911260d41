//! What a reply means.

use crate::Backoff;
use std::time::Duration;

/// What one attempt showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The server gave its answer, good or bad. The caller gets it untouched.
    Answered,
    /// The server refused the request for now.
    Throttled(Throttle),
    /// The token was not accepted.
    Unauthorized,
    /// The server says that a user is unknown or disabled, which may be the identity.
    Disowned,
    /// Nothing was sent.
    Unreachable,
    /// The attempt failed, and may have taken effect. A response with a status of success then
    /// reaches the caller as an [`Error`](crate::Error).
    Failed,
    /// The server is up, but its database failed for the moment. It may have taken effect.
    Interrupted,
}

/// A refusal that waiting cures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Throttle {
    /// The limit that was hit.
    pub kind: ThrottleKind,
    /// How long the server said to wait. Without it, the layers back off by themselves.
    pub retry_after: Option<Duration>,
    /// Part of the request may have taken effect, so it must not be replayed whole.
    pub partial: bool,
}

/// The limit behind a [`Throttle`]. All but [`Operation`](Self::Operation) pause the identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ThrottleKind {
    /// The identity's requests per window.
    Requests,
    /// The identity's execution time per window.
    ExecutionTime,
    /// The identity's concurrent requests.
    Concurrency,
    /// A limit of the identity that the server did not name.
    Unspecified,
    /// Something about this request or the whole environment, such as a customization lock.
    Operation,
}

/// What a server volunteers about its capacity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signals {
    /// The recommended number of parallel requests: `x-ms-dop-hint`.
    pub hint: Option<usize>,
    /// Requests left in the window on the server that answered.
    pub requests_left: Option<u64>,
    /// Execution time left in the window on the server that answered.
    pub time_left: Option<Duration>,
}

impl Verdict {
    /// A stable name in snake case, as used for the `outcome` attribute of metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Throttled(_) => "throttled",
            Self::Unauthorized => "unauthorized",
            Self::Disowned => "disowned",
            Self::Unreachable => "unreachable",
            Self::Failed => "failed",
            Self::Interrupted => "interrupted",
        }
    }

    pub(crate) fn may_have_run(self) -> bool {
        match self {
            Self::Answered | Self::Failed | Self::Interrupted => true,
            Self::Throttled(throttle) => throttle.partial,
            Self::Unauthorized | Self::Disowned | Self::Unreachable => false,
        }
    }
}

impl Throttle {
    /// A refusal of the whole request.
    pub fn new(kind: ThrottleKind, retry_after: Option<Duration>) -> Self {
        Self { kind, retry_after, partial: false }
    }

    pub(crate) fn pauses_identity(self) -> bool {
        self.kind != ThrottleKind::Operation
    }

    /// How long to wait, after `repeats` throttles in a row before this one.
    pub(crate) fn delay(self, repeats: u32) -> Duration {
        /// Keeps a tiny `Retry-After` from becoming a hot loop.
        const SHORTEST: Duration = Duration::from_millis(40);
        match self.retry_after {
            Some(delay) if !delay.is_zero() => delay.max(SHORTEST),
            _ => Backoff::THROTTLE.delay(repeats),
        }
    }
}

impl ThrottleKind {
    /// A stable name in snake case, as used for the `kind` attribute of metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::ExecutionTime => "execution_time",
            Self::Concurrency => "concurrency",
            Self::Unspecified => "unspecified",
            Self::Operation => "operation",
        }
    }
}
