use crate::verdict::Verdict;
use http::{HeaderName, HeaderValue};
use smol_str::SmolStr;
use std::{any::Any, fmt, sync::Arc, time::Duration};

pub(crate) static REQUEST_ID: HeaderName = HeaderName::from_static("x-ms-client-request-id");

/// How a call was served. It is in the extensions of every response, and in
/// [`Error::receipt`](crate::Error::receipt).
///
/// ```
/// # use dataverse_tower_layers::Receipt;
/// # let response = http::Response::new(());
/// if let Some(receipt) = response.extensions().get::<Receipt>() {
///     println!("{:?} answered attempt {}", receipt.identity(), receipt.attempts());
/// }
/// ```
#[derive(Clone)]
pub struct Receipt {
    pub(crate) identity: Option<SmolStr>,
    pub(crate) attempts: u32,
    pub(crate) waited: Duration,
    pub(crate) ids: Option<Box<Ids>>,
    /// Set by whoever classified the reply, so that nobody does it twice.
    pub(crate) verdict: Option<Verdict>,
    /// The `RetryContext` of an attempt that a pool admitted, and that was not answered.
    pub(crate) retry_context: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) not_replayed_because: Option<Arc<str>>,
    /// An earlier attempt may have run.
    pub(crate) is_repeat: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Ids {
    pub(crate) request: HeaderValue,
    pub(crate) session: HeaderValue,
}

impl Receipt {
    /// The name of the identity that made the attempt whose result the caller got.
    pub fn identity(&self) -> Option<&str> {
        self.identity.as_deref()
    }

    /// How many attempts were made.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The time spent waiting for admission and backing off, over all attempts.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Whether an earlier attempt may have taken effect, so that a refusal of the last one does not
    /// show that nothing happened. Only reads and [`Idempotent`](crate::Idempotent) writes repeat.
    pub fn is_repeat(&self) -> bool {
        self.is_repeat
    }

    /// For a refusal that would have been replayed, why that could not be done: for example, that
    /// the secret has expired and no new token can be had.
    pub fn not_replayed_because(&self) -> Option<&str> {
        self.not_replayed_because.as_deref()
    }

    /// Whether the reply, or a part of it, made the pool pause the identity.
    #[doc(hidden)]
    pub fn has_paused(&self) -> bool {
        let pauses = matches!(self.verdict, Some(Verdict::Throttled(t)) if t.pauses_identity());
        pauses && self.retry_context.is_some()
    }

    /// The `x-ms-client-request-id` of every attempt, which Microsoft support asks for.
    pub fn request_id(&self) -> Option<&str> {
        self.ids.as_ref()?.request.to_str().ok()
    }

    /// The `x-ms-client-session-id` of every attempt.
    pub fn session_id(&self) -> Option<&str> {
        self.ids.as_ref()?.session.to_str().ok()
    }

    pub(crate) fn new() -> Self {
        Self {
            identity: None,
            attempts: 0,
            waited: Duration::ZERO,
            ids: None,
            verdict: None,
            retry_context: None,
            not_replayed_because: None,
            is_repeat: false,
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("identity", &self.identity)
            .field("attempts", &self.attempts)
            .field("waited", &self.waited)
            .field("request_id", &self.request_id())
            .field("session_id", &self.session_id())
            .finish()
    }
}
