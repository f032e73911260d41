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

pub use crate::verdict::{Signals, Throttle, ThrottleKind, Verdict};
pub use dataverse::DataverseClassifier;
pub(crate) use parts::{by_parts, part};
pub(crate) use peek::{Classified, by_head, in_full};
pub use retry_after::retry_after;
// For the typed client and the proxy, which are in another crate.
#[doc(hidden)]
pub use {
    effect::{Effect, Expected, describe_foreign, effect},
    server_error::{ServerError, SqlFailure},
};

use http::{HeaderMap, Response, StatusCode};
use std::{error::Error as StdError, sync::Arc};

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

impl<C: Classify + ?Sized> Classify for Box<C> {
    fn response(&self, reply: &Reply<'_>) -> Verdict {
        (**self).response(reply)
    }

    fn was_not_sent(&self, error: &(dyn StdError + 'static)) -> bool {
        (**self).was_not_sent(error)
    }

    fn signals(&self, headers: &HeaderMap) -> Signals {
        (**self).signals(headers)
    }
}

/// A request extension that carries the retry layer's classifier to the layer that reads the reply.
#[derive(Clone)]
pub(crate) struct StackClassifier(pub(crate) Arc<dyn Classify>);

/// The classifier that was set, or else Dataverse's.
pub(crate) fn or_default(classifier: Option<&Arc<dyn Classify>>) -> &dyn Classify {
    classifier.map_or(&DataverseClassifier, |classifier| &**classifier)
}
