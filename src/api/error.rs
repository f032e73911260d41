use crate::{
    Delivery, Receipt,
    classify::{self, Effect, ServerError, SqlFailure},
};
use bytes::Bytes;
use http::{Response, StatusCode};
use std::{borrow::Cow, error::Error as StdError, fmt, sync::Arc, time::Duration};
use tower::BoxError;

/// Dataverse's error codes, as [`Error::code`] gives them.
pub(crate) mod codes {
    pub(crate) const DUPLICATE_ID: &str = "0x80040237";
    pub(crate) const DUPLICATE_KEY: &str = "0x80060892";
    pub(crate) const NO_SUCH_ID: &str = "0x80040217";
    pub(crate) const NO_SUCH_KEY: &str = "0x80060891";
    /// For a URL that names no table, property or route.
    pub(crate) const NO_SUCH_RESOURCE: [&str; 3] = ["0x8006088a", "0x80060888", ""];
    pub(crate) const VERSION_CONFLICT: &str = "0x80060882";
    /// For the table, for the row, for a check that failed, and for impersonating.
    pub(crate) const NO_PRIVILEGE: [&str; 4] =
        ["0x80040220", "0x80048306", "0x80040299", "0x8004a110"];
    /// A plug-in refused, or failed.
    pub(crate) const PLUG_IN: [&str; 2] = ["0x80040265", "0x80040224"];
    pub(crate) const ENVIRONMENT_DISABLED: &str = "0x8004a104";
    pub(crate) const ADMINISTRATION_MODE: &str = "0x8004a113";
    pub(crate) const EXPIRED_TOKEN: &str = "0x80044352";
    pub(crate) const SQL_TIMEOUT: &str = "0x80044151";
    pub(crate) const NOT_SUPPORTED: &str = "0x80040800";
}

/// An operation that did not give its result. [`kind`](Self::kind) says whether it took effect.
///
/// `Display` quotes the server's message, which can name a row. `Debug` does not.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    /// Our own account, which holds nothing of any row.
    summary: Cow<'static, str>,
    answer: Option<Answer>,
    missing: Option<Missing>,
    /// The database failed for the moment, and a transaction has undone the write.
    is_rolled_back: bool,
    request_id: Option<String>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

#[derive(Clone)]
struct Answer {
    status: StatusCode,
    retry_after: Option<Duration>,
    fault: Option<Fault>,
}

#[derive(Clone, Default)]
struct Fault {
    code: String,
    message: String,
    sql_failure: Option<SqlFailure>,
    row_details: Option<String>,
}

/// The row that an error says does not exist.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Missing {
    /// The one to retrieve, update or delete.
    OwnRow,
    /// The target of the lookup with this navigation property.
    Lookup(String),
    Unplaced,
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
    /// of a [lookup](Self::lookup). [`Call::optional`](super::Call::optional) tells them apart.
    pub fn is_not_found(&self) -> bool {
        self.0.missing.is_some()
    }

    /// The navigation property of the lookup whose target does not exist, if that is the error.
    pub fn lookup(&self) -> Option<&str> {
        match &self.0.missing {
            Some(Missing::Lookup(name)) => Some(name),
            _ => None,
        }
    }

    /// Whether the row has changed since the ETag given to [`if_match`](super::Call::if_match).
    pub fn is_version_conflict(&self) -> bool {
        self.refusal_code() == Some(codes::VERSION_CONFLICT)
    }

    /// Whether another row has the same id or alternate key.
    pub fn is_duplicate_key(&self) -> bool {
        self.is_duplicate_id() || self.refusal_code() == Some(codes::DUPLICATE_KEY)
    }

    /// Whether the user lacks a privilege for the table, access to the row, or the right to
    /// impersonate.
    pub fn is_missing_privilege(&self) -> bool {
        self.refusal_code().is_some_and(|code| codes::NO_PRIVILEGE.contains(&code))
    }

    /// Whether a [change token](super::ChangeToken) is too old, so that all rows must be read again.
    pub fn is_expired_token(&self) -> bool {
        self.code().is_some_and(|code| code.eq_ignore_ascii_case(codes::EXPIRED_TOKEN))
    }

    /// Whether a read that failed in this way may succeed later.
    pub(super) fn is_passing_for_read(&self) -> bool {
        use crate::ErrorKind::{ForeignOrigin, Misconfigured, NoIdentity, ShutDown};
        match (self.of_stack(), self.status().map(|status| status.as_u16())) {
            (Some(error), _) => {
                !matches!(error.kind(), ForeignOrigin | Misconfigured | NoIdentity | ShutDown)
            }
            (None, Some(400..=499 | 501)) => self.may_pass(),
            (None, status) => status.is_some(),
        }
    }

    /// An elastic table's back end says so with a bare 409.
    pub(crate) fn is_duplicate_id(&self) -> bool {
        self.refusal_code().is_some_and(|code| {
            let is_conflict = self.status() == Some(StatusCode::CONFLICT);
            matches!(code, codes::DUPLICATE_ID | "409")
                || is_conflict && !codes::PLUG_IN.contains(&code)
        })
    }

    pub(crate) fn is_own_row_missing(&self) -> bool {
        self.0.missing == Some(Missing::OwnRow)
    }

    pub(crate) fn sql_failure(&self) -> Option<SqlFailure> {
        self.fault()?.sql_failure
    }

    /// A plug-in or the database can fail after a row is written, and only a transaction undoes that.
    pub(crate) fn may_follow_write(&self) -> bool {
        self.sql_failure().is_some()
            || self.code().is_some_and(|code| codes::PLUG_IN.contains(&code))
    }

    pub(super) fn is_rolled_back(&self) -> bool {
        self.0.is_rolled_back
    }

    /// Whether it is a refusal that says nothing about the request, so that another may succeed.
    pub(super) fn may_pass(&self) -> bool {
        self.sql_failure().is_some() || self.status().is_some_and(|s| s == 429 || s == 401)
    }

    fn refusal_code(&self) -> Option<&str> {
        self.code().filter(|_| self.kind() == ErrorKind::Refused)
    }

    /// The error of the layers, if the call ended without a response.
    pub fn of_stack(&self) -> Option<&crate::Error> {
        self.0.source.as_ref()?.downcast_ref()
    }

    /// Our own account, which holds nothing of any row.
    pub(crate) fn summary(&self) -> &str {
        &self.0.summary
    }

    /// The status of each row that an elastic table reports on, as JSON text.
    pub(crate) fn row_details(&self) -> Option<&str> {
        self.fault()?.row_details.as_deref()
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
        Inner { source: Some(Arc::new(error)), ..inner }.into()
    }

    pub(super) fn unreadable(
        summary: impl Into<Cow<'static, str>>,
        response: &Response<Bytes>,
        source: Option<BoxError>,
    ) -> Self {
        let inner = Inner::new(ErrorKind::Unreadable, summary);
        Inner { source: source.map(Arc::from), request_id: request_id(response), ..inner }.into()
    }

    /// For a reply that is not the success of its request.
    pub(super) fn of_reply(response: &Response<Bytes>, effect: Effect, is_write: bool) -> Self {
        let receipt = response.extensions().get::<Receipt>();
        let (kind, mut summary) = match effect {
            Effect::Refused if is_write && receipt.is_some_and(Receipt::is_repeat) => {
                (ErrorKind::Unknown, "outcome unknown: an earlier attempt may have run".to_owned())
            }
            Effect::Refused => (ErrorKind::Refused, "refused".to_owned()),
            Effect::Foreign => {
                let cause = classify::describe_foreign(response.status(), response.headers());
                (ErrorKind::Unknown, format!("outcome unknown: {cause}"))
            }
            Effect::Unknown | Effect::Succeeded => {
                (ErrorKind::Unknown, "outcome unknown".to_owned())
            }
        };
        if let Some(cause) = receipt.and_then(Receipt::not_replayed_because) {
            summary += &format!(", and not tried again ({cause})");
        }
        let fault = ServerError::find(response.body()).map(|error| Fault {
            code: error.code_text(),
            message: error.message(),
            sql_failure: error.sql_failure(),
            row_details: error.row_details(),
        });
        let says_missing =
            (fault.as_ref().filter(|_| kind == ErrorKind::Refused)).is_some_and(|fault| {
                matches!(&*fault.code, codes::NO_SUCH_ID | codes::NO_SUCH_KEY | "404")
            });
        let (status, retry_after) = (response.status(), classify::retry_after(response.headers()));
        let inner = Inner {
            // A page's status of success is no status of an error.
            answer: (!status.is_success()).then_some(Answer { status, retry_after, fault }),
            missing: says_missing.then_some(Missing::Unplaced),
            request_id: request_id(response),
            ..Inner::new(kind, summary)
        };
        inner.into()
    }

    /// The refusal that the server gives a create whose id is taken, for a row that has been read.
    pub(crate) fn duplicate_id() -> Self {
        let message = "A record with matching key values already exists.";
        Self::foreseen(StatusCode::PRECONDITION_FAILED, codes::DUPLICATE_ID, message, None)
    }

    /// The refusal that the server gives an update whose key no row has, for one that a query missed.
    pub(crate) fn no_such_key() -> Self {
        let message = "A record with the specified key values does not exist.";
        Self::foreseen(StatusCode::NOT_FOUND, codes::NO_SUCH_KEY, message, Some(Missing::OwnRow))
    }

    fn foreseen(status: StatusCode, code: &str, message: &str, missing: Option<Missing>) -> Self {
        let fault = Some(Fault { code: code.into(), message: message.into(), ..Fault::default() });
        let answer = Some(Answer { status, retry_after: None, fault });
        Inner { answer, missing, ..Inner::new(ErrorKind::Refused, "refused") }.into()
    }

    /// Says why it was refused, in words that hold nothing of any row.
    pub(crate) fn explain(&mut self, cause: &str) {
        Arc::make_mut(&mut self.0).summary = format!("refused, since {cause}").into();
    }

    pub(super) fn set_missing(&mut self, missing: Option<Missing>) {
        if let Some(Missing::Lookup(name)) = &missing {
            self.explain(&format!("the lookup `{name}` points to a row that does not exist"));
        }
        Arc::make_mut(&mut self.0).missing = missing;
    }

    pub(super) fn set_unknown(&mut self, cause: &str) {
        let inner = Arc::make_mut(&mut self.0);
        (inner.kind, inner.summary) =
            (ErrorKind::Unknown, format!("outcome unknown: {cause}").into());
    }

    /// Its table has transactions.
    pub(super) fn confirm_rollback(&mut self) {
        Arc::make_mut(&mut self.0).is_rolled_back = self.sql_failure().is_some();
    }

    /// For a failure that may have written its row, once a read has shown that it did not.
    pub(crate) fn into_refusal(mut self) -> Self {
        if self.kind() == ErrorKind::Unknown {
            let inner = Arc::make_mut(&mut self.0);
            (inner.kind, inner.summary) = (ErrorKind::Refused, "refused".into());
        }
        self
    }

    /// For an operation that was not sent, because a read that it needed failed with this error.
    pub(super) fn before_sending(mut self) -> Self {
        if matches!(self.kind(), ErrorKind::Unknown | ErrorKind::Unreadable | ErrorKind::Refused) {
            let inner = Arc::make_mut(&mut self.0);
            inner.summary =
                format!("not run, since a read before it failed ({})", inner.summary).into();
            (inner.kind, inner.missing) = (ErrorKind::NotRun, None);
        }
        self
    }
}

fn request_id(response: &Response<Bytes>) -> Option<String> {
    let header = |name| response.headers().get_all(name).iter().next_back()?.to_str().ok();
    let sent = || response.extensions().get().and_then(Receipt::request_id);
    header("req_id").or_else(|| header("x-ms-service-request-id")).or_else(sent).map(str::to_owned)
}

impl Inner {
    fn new(kind: ErrorKind, summary: impl Into<Cow<'static, str>>) -> Self {
        let (answer, missing, is_rolled_back, request_id, source) = Default::default();
        Self { kind, summary: summary.into(), answer, missing, is_rolled_back, request_id, source }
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
        Inner { request_id, source: Some(Arc::new(error)), ..inner }.into()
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
