//! Decides what each reply means.
//!
//! A reply is classified once, by the layer that admitted its request, or by the retry layer if
//! none did. [`DataverseClassifier`] is the default. Implement [`Classify`] to use the layers with
//! another API.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::classify::{self, Classify, Reply, Throttle, ThrottleKind, Verdict};
//! use dataverse_tower_layers::ThrottleRetryLayer;
//!
//! /// An API that answers 503 when a key is over its quota.
//! struct Quota;
//!
//! impl Classify for Quota {
//!     fn response(&self, reply: &Reply<'_>) -> Verdict {
//!         match reply.status.as_u16() {
//!             503 => Verdict::Throttled(Throttle::new(
//!                 ThrottleKind::Requests,
//!                 classify::retry_after(reply.headers),
//!             )),
//!             500.. => Verdict::Failed,
//!             _ => Verdict::Answered,
//!         }
//!     }
//! }
//!
//! let retry = ThrottleRetryLayer::new().classifier(Quota);
//! ```

mod dataverse;
mod effect;
mod parts;
mod peek;
mod retry_after;
mod server_error;

pub use dataverse::DataverseClassifier;
pub(crate) use parts::{by_parts, part};
pub(crate) use peek::{Classified, at_a_glance, by_head, in_full};
pub use retry_after::retry_after;
// For the typed client and the proxy, which are in another crate.
#[doc(hidden)]
pub use {
    effect::{Effect, Expected, describe_foreign, effect},
    server_error::{ServerError, SqlFailure},
};

use crate::{Delivery, Error, ErrorKind};
use http::{HeaderMap, Response, StatusCode};
use std::{error::Error as StdError, io, time::Duration};

/// Reads the replies of an API.
pub trait Classify: Send + Sync + 'static {
    /// What a response means.
    fn response(&self, reply: &Reply<'_>) -> Verdict;

    /// Whether an error of the inner service proves that nothing was sent. It is asked only about
    /// errors that are not known to be connect errors.
    fn was_not_sent(&self, error: &(dyn StdError + 'static)) -> bool {
        let _ = error;
        false
    }

    /// What the headers of a response say about the server's capacity.
    fn signals(&self, headers: &HeaderMap) -> Signals {
        let _ = headers;
        Signals::default()
    }
}

/// A response, as a classifier sees it.
#[non_exhaustive]
pub struct Reply<'a> {
    /// The path of the request.
    pub path: &'a str,
    /// The status.
    pub status: StatusCode,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// For a status of 400 or more, the first 64 KiB of the body, decompressed. Otherwise empty.
    pub body: &'a [u8],
}

impl<'a> Reply<'a> {
    /// The reply to a request for `path`, of which `body` has been read.
    #[inline]
    pub fn new<B>(path: &'a str, response: &'a Response<B>, body: &'a [u8]) -> Self {
        Self { path, status: response.status(), headers: response.headers(), body }
    }
}

impl std::fmt::Debug for Reply<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (f.debug_struct("Reply").field("status", &self.status)).finish_non_exhaustive()
    }
}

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
    /// reaches the caller as an [`Error`].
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

    /// `None` for a refusal by one of the layers, which says nothing about the server.
    fn of_error(error: Error, classifier: &dyn Classify) -> (Error, Option<Self>) {
        let not_sent = || error.source().is_some_and(|e| classifier.was_not_sent(e));
        match (error.kind(), error.delivery()) {
            (ErrorKind::Connect, Delivery::NotSent) => (error, Some(Self::Unreachable)),
            (_, Delivery::NotSent) => (error, None),
            (_, Delivery::Unknown) if not_sent() => {
                (Error::connect(error), Some(Self::Unreachable))
            }
            (_, Delivery::Unknown) => (error, Some(Self::Failed)),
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
            _ => crate::clock::Backoff::THROTTLE.delay(repeats),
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

/// Only the error itself counts: one in its chain may be from some other call that a layer made.
/// Other I/O errors, such as "host unreachable", can also end a connection that carried a request.
pub(crate) fn is_connect_error(error: &(dyn StdError + 'static)) -> bool {
    #[cfg(feature = "hyper")]
    if let Some(error) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return error.is_connect();
    }
    (error.downcast_ref::<io::Error>())
        .is_some_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
}
