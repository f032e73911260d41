use super::Key;
use crate::{Delivery, Receipt};
use bytes::Bytes;
use http::{Response, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::{borrow::Cow, error::Error as StdError, fmt, sync::Arc, time::Duration};
use tower::BoxError;

/// Dataverse's error codes, as [`Error::code`] gives them.
pub(crate) mod codes {
    pub(crate) const DUPLICATE_ID: &str = "0x80040237";
    pub(crate) const NO_SUCH_ID: &str = "0x80040217";
    pub(crate) const NO_SUCH_KEY: &str = "0x80060891";
    pub(crate) const ENVIRONMENT_DISABLED: &str = "0x8004a104";
    pub(crate) const ADMINISTRATION_MODE: &str = "0x8004a113";
    pub(crate) const SQL: &str = "0x80044150";
    pub(crate) const SQL_TIMEOUT: &str = "0x80044151";
    pub(crate) const ROLLED_BACK: &str = "0x80040255";
    pub(crate) const NOT_SUPPORTED: &str = "0x80040800";
}

/// An operation that did not give its result. [`kind`](Self::kind) says whether it took effect.
///
/// `Display` quotes the server's message, which can name a row. `Debug` does not.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

struct Inner {
    kind: ErrorKind,
    /// Our own account, which holds nothing of any row.
    summary: Cow<'static, str>,
    answer: Option<Answer>,
    request_id: Option<String>,
    source: Option<BoxError>,
}

struct Answer {
    status: StatusCode,
    retry_after: Option<Duration>,
    fault: Option<Fault>,
}

#[derive(Deserialize)]
struct Fault {
    #[serde(alias = "ErrorCode")]
    code: String,
    #[serde(default, alias = "Message")]
    message: String,
    #[serde(flatten)]
    details: Map<String, Value>,
}

/// How far an operation got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, key or row cannot be sent as it is. Nothing was sent.
    Invalid,
    /// It did not run, or was rolled back with its change set. Trying again is safe.
    NotRun,
    /// The server refused it.
    Refused,
    /// It may have taken effect, or may still be running.
    Unknown,
    /// It succeeded, but the answer is not of the type that was asked for, or was cut off.
    Unreadable,
}

impl Error {
    /// How far the operation got.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The HTTP status, if the server answered with an error.
    pub fn status(&self) -> Option<StatusCode> {
        self.0.answer.as_ref().map(|answer| answer.status)
    }

    /// Dataverse's error code in lower case, such as `0x80040217`.
    pub fn code(&self) -> Option<&str> {
        self.fault().map(|fault| fault.code.as_str())
    }

    /// Dataverse's message.
    pub fn message(&self) -> Option<&str> {
        self.fault().map(|fault| fault.message.as_str())
    }

    /// The id that Microsoft support asks for: the server's, or else the one that was sent.
    pub fn request_id(&self) -> Option<&str> {
        self.0.request_id.as_deref()
    }

    /// How long to wait before trying again, where that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        let of_answer = self.0.answer.as_ref().and_then(|answer| answer.retry_after);
        of_answer.or_else(|| self.of_stack()?.retry_after())
    }

    /// Whether it did not run for want of capacity: it was throttled, or could not be admitted in
    /// time. [`retry_after`](Self::retry_after) may say how long to wait.
    pub fn is_busy(&self) -> bool {
        let is_throttled = self.status() == Some(StatusCode::TOO_MANY_REQUESTS);
        let stack = self.of_stack().map(crate::Error::kind);
        self.kind() != ErrorKind::Unknown
            && (is_throttled
                || matches!(stack, Some(crate::ErrorKind::Busy | crate::ErrorKind::QueueFull)))
    }

    /// Whether some row does not exist: the one that was asked for, or another, such as the target
    /// of a lookup. [`Call::optional`](super::Call::optional) tells them apart.
    pub fn is_not_found(&self) -> bool {
        matches!(self.code(), Some(codes::NO_SUCH_ID | codes::NO_SUCH_KEY))
    }

    /// Whether it is the row with this key that does not exist.
    pub(crate) fn says_missing(&self, key: &Key) -> bool {
        let words =
            self.message().unwrap_or_default().split(|c: char| !c.is_ascii_hexdigit() && c != '-');
        let mut named = words.filter_map(|word| word.parse().ok()).peekable();
        match self.code() {
            Some(codes::NO_SUCH_ID) => named.peek().is_none() || named.any(|id| key.has(id)),
            code => code == Some(codes::NO_SUCH_KEY) && key.id().is_none(),
        }
    }

    /// The error of the layers, if the call ended without a response.
    pub fn of_stack(&self) -> Option<&crate::Error> {
        self.0.source.as_ref()?.downcast_ref()
    }

    /// Our own account, which holds nothing of any row.
    pub(crate) fn summary(&self) -> &str {
        &self.0.summary
    }

    /// The annotation of the error whose name ends in `suffix`.
    pub(crate) fn detail(&self, suffix: &str) -> Option<&Value> {
        let mut details = self.fault()?.details.iter();
        details.find(|(name, _)| name.ends_with(suffix)).map(|(_, value)| value)
    }

    fn fault(&self) -> Option<&Fault> {
        self.0.answer.as_ref()?.fault.as_ref()
    }

    pub(crate) fn new(kind: ErrorKind, summary: impl Into<Cow<'static, str>>) -> Self {
        Inner::new(kind, summary).into()
    }

    pub(crate) fn invalid(summary: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::Invalid, summary)
    }

    pub(crate) fn unwritable(error: serde_json::Error) -> Self {
        let inner = Inner::new(ErrorKind::Invalid, "the value cannot be written as JSON");
        Inner { source: Some(error.into()), ..inner }.into()
    }

    pub(super) fn unreadable(
        summary: impl Into<Cow<'static, str>>,
        response: &Response<Bytes>,
        source: Option<BoxError>,
    ) -> Self {
        let inner = Inner::new(ErrorKind::Unreadable, summary);
        Inner { source, request_id: request_id(response), ..inner }.into()
    }

    /// For a response that is not a success.
    pub(super) fn of_response(response: &Response<Bytes>) -> Self {
        Self::of_reply(response, false)
    }

    pub(super) fn of_reply(response: &Response<Bytes>, may_have_run: bool) -> Self {
        #[derive(Deserialize)]
        struct Envelope {
            error: Fault,
        }
        let nested = serde_json::from_slice(response.body()).map(|Envelope { error }| error);
        let mut fault = nested.or_else(|_| serde_json::from_slice(response.body())).ok();
        fault.iter_mut().for_each(|fault: &mut Fault| fault.code.make_ascii_lowercase());

        let status = response.status();
        let is_dataverses = fault.as_ref().is_some_and(|fault| fault.code.starts_with("0x"));
        let (kind, summary) = match status.as_u16() {
            _ if may_have_run => (ErrorKind::Unknown, "outcome unknown"),
            502..=504 => (ErrorKind::Unknown, "outcome unknown"),
            500.. if !is_dataverses => (ErrorKind::Unknown, "outcome unknown"),
            _ => (ErrorKind::Refused, "refused"),
        };
        let retry_after = crate::classify::retry_after(response.headers());
        let answer = Some(Answer { status, retry_after, fault });
        Inner { answer, request_id: request_id(response), ..Inner::new(kind, summary) }.into()
    }
}

fn request_id(response: &Response<Bytes>) -> Option<String> {
    let header = |name| response.headers().get_all(name).iter().next_back()?.to_str().ok();
    let sent = || response.extensions().get().and_then(Receipt::request_id);
    header("req_id").or_else(|| header("x-ms-service-request-id")).or_else(sent).map(str::to_owned)
}

impl Inner {
    fn new(kind: ErrorKind, summary: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, summary: summary.into(), answer: None, request_id: None, source: None }
    }
}

impl From<Inner> for Error {
    fn from(inner: Inner) -> Self {
        Self(Arc::new(inner))
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        let kind = match error.delivery() {
            Delivery::NotSent => ErrorKind::NotRun,
            Delivery::Unknown => ErrorKind::Unknown,
        };
        let request_id = error.receipt().and_then(Receipt::request_id).map(str::to_owned);
        let inner = Inner::new(kind, error.to_string());
        Inner { request_id, source: Some(error.into()), ..inner }.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.summary)?;
        self.status().map_or(Ok(()), |status| write!(f, ": {status}"))?;
        self.fault().map_or(Ok(()), |fault| write!(f, ", {}: {}", fault.code, fault.message))?;
        self.request_id().map_or(Ok(()), |id| write!(f, " (request {id})"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("summary", &self.0.summary)
            .field("status", &self.status())
            .field("code", &self.code())
            .field("message", &self.fault().map(|_| "shown by Display, since it can name a row"))
            .field("request_id", &self.request_id())
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
