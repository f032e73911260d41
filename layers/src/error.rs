use crate::{Receipt, snapshot::PoolSnapshot};
use http::Response;
use std::{borrow::Cow, error::Error as StdError, fmt, io, sync::Arc, time::Duration};
use tokio::time::Instant;
use tower::BoxError;

/// A call that ended without a response.
///
/// The first thing to ask is [`delivery`](Self::delivery): a request that was not sent can be sent
/// again, and one whose outcome is unknown may have taken effect.
pub struct Error(Box<Inner>);

#[derive(Debug)]
struct Inner {
    kind: ErrorKind,
    delivery: Delivery,
    message: Cow<'static, str>,
    source: Option<BoxError>,
    retry_at: Option<Instant>,
    pool: Option<Arc<PoolSnapshot>>,
    receipt: Option<Receipt>,
}

/// Whether a failed request can have taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It did not run, and never will. Sending it again is safe.
    NotSent,
    /// It may have run, or may still be running.
    Unknown,
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No identity could take the request within its [`WaitLimit`](crate::WaitLimit), or a gate or a
    /// load-shedding layer refused it.
    Busy,
    /// Too many requests were waiting already.
    QueueFull,
    /// Every identity that could serve the request is failing or quarantined.
    Broken,
    /// The pool is empty, or lacks the identity that the request is pinned to.
    NoIdentity,
    /// The pool was shut down.
    ShutDown,
    /// The URI is not of the pool's environment, so it gets no token.
    ForeignOrigin,
    /// The stack is put together wrongly. The message names the fix.
    Misconfigured,
    /// No connection could be made.
    Connect,
    /// The inner service failed.
    Transport,
    /// The attempt outlasted its timeout, the call its [`Deadline`](crate::Deadline), or a response
    /// body stood still for too long.
    TimedOut,
    /// A body could not be read.
    Body,
    /// The reply had a status of success, but was not the API's: a sign-in page, for example.
    ForeignReply,
}

impl Error {
    /// Why the call failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the request can have taken effect, over all of its attempts.
    pub fn delivery(&self) -> Delivery {
        self.0.delivery
    }

    /// The cause in words. It holds no secret and nothing of any row.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// How long from now until trying again can succeed, where that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        (self.0.retry_at).map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// The pool as it was when the call failed.
    pub fn pool(&self) -> Option<&PoolSnapshot> {
        self.0.pool.as_deref()
    }

    /// The identity, attempts and ids of the call.
    pub fn receipt(&self) -> Option<&Receipt> {
        self.0.receipt.as_ref()
    }

    /// Wraps the error of a transport that knows it sent nothing, so that the request is replayed
    /// whatever its method. The connect errors of hyper's client need no wrapping.
    pub fn connect(source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let message = format!("could not connect: {}", root_cause(&*source));
        Self::not_sent(ErrorKind::Connect, message).caused_by(source)
    }

    /// A failure of a transport, in its own words, after which the outcome is unknown.
    pub fn transport(cause: &'static str) -> Self {
        Self::unknown(ErrorKind::Transport, cause)
    }

    pub(crate) fn not_sent(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(kind, Delivery::NotSent, message.into())
    }

    pub(crate) fn unknown(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(kind, Delivery::Unknown, message.into())
    }

    pub(crate) fn misconfigured(fix: &'static str) -> Self {
        Self::not_sent(ErrorKind::Misconfigured, fix)
    }

    pub(crate) fn shut_down() -> Self {
        Self::not_sent(ErrorKind::ShutDown, "the pool is shut down")
    }

    pub(crate) fn past_deadline(delivery: Delivery) -> Self {
        Self::new(ErrorKind::TimedOut, delivery, "the call's deadline has passed".into())
    }

    pub(crate) fn from_inner(error: impl Into<BoxError>) -> Self {
        Self::from(error.into())
    }

    /// For an error of `poll_ready`, which comes before there is a request to send.
    pub(crate) fn from_unready(error: impl Into<BoxError>) -> Self {
        Self::from_inner(error).with_delivery(Delivery::NotSent)
    }

    pub(crate) fn from_body(error: BoxError) -> Self {
        Self::unknown(ErrorKind::Body, "the body could not be read").caused_by(error)
    }

    /// One more account of the same failure, for another of the requests that it struck.
    pub(crate) fn copy_of(error: &Arc<Self>) -> Self {
        let mut copy = Self::new(error.0.kind, error.0.delivery, error.0.message.clone());
        copy.0.retry_at = error.0.retry_at;
        copy.caused_by(error.clone().into())
    }

    fn new(kind: ErrorKind, delivery: Delivery, message: Cow<'static, str>) -> Self {
        Self(Box::new(Inner {
            kind,
            delivery,
            message,
            source: None,
            retry_at: None,
            pool: None,
            receipt: None,
        }))
    }

    pub(crate) fn caused_by(mut self, source: BoxError) -> Self {
        self.0.source = Some(source);
        self
    }

    pub(crate) fn with_delivery(mut self, delivery: Delivery) -> Self {
        self.0.delivery = delivery;
        self
    }

    pub(crate) fn with_message(mut self, message: &'static str) -> Self {
        self.0.message = message.into();
        self
    }

    pub(crate) fn with_pool(mut self, pool: Arc<PoolSnapshot>, retry_at: Option<Instant>) -> Self {
        self.0.pool = Some(pool);
        self.0.retry_at = retry_at.or(self.0.retry_at);
        self
    }

    pub(crate) fn with_retry_after(mut self, wait: Option<Duration>) -> Self {
        self.0.retry_at = wait.map(|wait| Instant::now() + wait);
        self
    }

    pub(crate) fn receipt_mut(&mut self) -> &mut Receipt {
        self.0.receipt.get_or_insert_with(Receipt::new)
    }
}

impl Receipt {
    /// The receipt of `result`, which gets one if it has none.
    pub(crate) fn of<B>(result: &mut Result<Response<B>, Error>) -> &mut Self {
        match result {
            Ok(response) => {
                response.extensions_mut().get_or_insert_with(|| Self { attempts: 1, ..Self::new() })
            }
            Err(error) => error.receipt_mut(),
        }
    }
}

/// An `Error` in the box comes out as it went in. Any other error leaves the outcome unknown,
/// unless it shows that no connection was made, or is that of tower's `LoadShed`.
impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => *ours,
            Err(other) if is_connect_error(&*other) => Self::connect(other),
            Err(other) if other.is::<tower::load_shed::error::Overloaded>() => {
                Self::not_sent(ErrorKind::Busy, "a layer shed it under load").caused_by(other)
            }
            Err(other) if chain(&*other).any(is_timeout) => {
                Self::unknown(ErrorKind::TimedOut, "the transport timed out").caused_by(other)
            }
            Err(other) => {
                let cause = plain_cause(&*other).map(|cause| format!(": {cause}"));
                let message = format!("the transport failed{}", cause.unwrap_or_default());
                Self::unknown(ErrorKind::Transport, message).caused_by(other)
            }
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let delivery = match self.0.delivery {
            Delivery::NotSent => "request not sent",
            Delivery::Unknown => "outcome unknown",
        };
        write!(f, "{delivery}: {}", self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("delivery", &self.0.delivery)
            .field("message", &self.0.message)
            .field("retry_after", &self.retry_after())
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl ErrorKind {
    /// A stable name in snake case, as used for the `error.type` attribute of metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Busy => "busy",
            Self::QueueFull => "queue_full",
            Self::Broken => "broken",
            Self::NoIdentity => "no_identity",
            Self::ShutDown => "shut_down",
            Self::ForeignOrigin => "foreign_origin",
            Self::Misconfigured => "misconfigured",
            Self::Connect => "connect",
            Self::Transport => "transport",
            Self::TimedOut => "timed_out",
            Self::Body => "body",
            Self::ForeignReply => "foreign_reply",
        }
    }
}

/// Only the error itself counts: one in its chain may be from some other call that a layer made.
/// Other I/O errors, such as "host unreachable", can also end a connection that carried a request.
fn is_connect_error(error: &(dyn StdError + 'static)) -> bool {
    #[cfg(feature = "hyper")]
    if let Some(error) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return error.is_connect();
    }
    (error.downcast_ref::<io::Error>())
        .is_some_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
}

fn is_timeout(error: &(dyn StdError + 'static)) -> bool {
    error.is::<tower::timeout::error::Elapsed>()
        || error.is::<tokio::time::error::Elapsed>()
        || error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::TimedOut)
}

/// Only fixed words of hyper's or the system's, since any other error may quote the request.
fn plain_cause(error: &(dyn StdError + 'static)) -> Option<String> {
    let io = chain(error).filter_map(|error| error.downcast_ref::<io::Error>()).last();
    let cause = io.map(|error| error.kind().to_string());
    #[cfg(feature = "hyper")]
    let cause = cause.or_else(|| {
        let client = chain(error).find(|error| error.is::<hyper_util::client::legacy::Error>())?;
        client.source().map(ToString::to_string)
    });
    cause
}

/// The outer errors of a chain can hold the URL, and with it a row id.
fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).last().unwrap_or(error).to_string();
    if cause.contains("UnknownIssuer") {
        cause + "; name the certificate of its authority in SSL_CERT_FILE"
    } else {
        cause
    }
}

fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Settings that cannot work. The message names the cause and never holds a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError(String);

impl ConfigError {
    /// An error with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The bare message, since `main` prints its error with `Debug`.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl StdError for ConfigError {}
