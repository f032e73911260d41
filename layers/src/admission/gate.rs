use super::{Attempt, AttemptOutcome, Closed, GateContext, IdentityId, IdentityView};
use crate::{Operation, Priority, snapshot::IdentitySnapshot};
use http::{Extensions, HeaderMap, Method, Request, Uri};
use std::fmt;
use tokio::time::Instant;

/// A rule for when an identity may send. See the [module docs](crate::gate).
///
/// Every [`on_admit`](Self::on_admit) is followed by one [`on_finish`](Self::on_finish), and then
/// or later by one [`on_release`](Self::on_release).
///
/// The methods run under the pool's lock, so they must be quick and must not call the pool. If
/// `check` panics, the requests that it was asked about fail as not sent.
pub trait Gate: Send + 'static {
    /// Whether the gate has a say on this request. It is asked when the request joins the queue.
    ///
    /// The gate hears nothing of other requests, and those never wait behind one that it holds.
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        let _ = request;
        true
    }

    /// Whether `identity` could send a request of this priority now.
    ///
    /// It is asked often, and also about identities that are then not chosen, so count in
    /// [`on_admit`](Self::on_admit) and not here.
    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed>;

    /// An attempt has passed all gates. Its request may yet give the slot back, and be admitted again
    /// later: see [`AttemptOutcome::was_sent`].
    fn on_admit(&mut self, attempt: &Attempt) {
        let _ = attempt;
    }

    /// The attempt has had its reply, has failed, or was given back unsent.
    fn on_finish(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, cx: &mut GateContext) {
        let _ = (attempt, outcome, cx);
    }

    /// The attempt is no longer running at the server. After a timeout, that is an estimate.
    fn on_release(&mut self, attempt: &Attempt) {
        let _ = attempt;
    }

    /// News of an identity that did not come from an attempt.
    fn on_report(&mut self, identity: IdentityId, report: Report, cx: &mut GateContext) {
        let _ = (identity, report, cx);
    }

    /// The most calls that the gate lets `identity` have in flight, for strategies and snapshots.
    fn limit(&self, identity: IdentityView<'_>, now: Instant) -> Option<usize> {
        let _ = (identity, now);
        None
    }

    /// Adds what the gate knows of `identity` to a snapshot of the pool.
    fn describe(&self, identity: IdentityId, snapshot: &mut IdentitySnapshot, now: Instant) {
        let _ = (identity, snapshot, now);
    }
}

impl<G: Gate + ?Sized> Gate for Box<G> {
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        (**self).applies_to(request)
    }

    fn check(
        &mut self,
        identity: IdentityView<'_>,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        (**self).check(identity, priority, cx)
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        (**self).on_admit(attempt);
    }

    fn on_finish(&mut self, attempt: &Attempt, outcome: &AttemptOutcome, cx: &mut GateContext) {
        (**self).on_finish(attempt, outcome, cx);
    }

    fn on_release(&mut self, attempt: &Attempt) {
        (**self).on_release(attempt);
    }

    fn on_report(&mut self, identity: IdentityId, report: Report, cx: &mut GateContext) {
        (**self).on_report(identity, report, cx);
    }

    fn limit(&self, identity: IdentityView<'_>, now: Instant) -> Option<usize> {
        (**self).limit(identity, now)
    }

    fn describe(&self, identity: IdentityId, snapshot: &mut IdentitySnapshot, now: Instant) {
        (**self).describe(identity, snapshot, now);
    }
}

/// News of an identity, for [`Gate::on_report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report {
    /// The id now stands for a new identity, so what was known of the old one no longer holds.
    Replaced,
    /// The program has [reported it as unhealthy](crate::Pool::report_unhealthy).
    Unhealthy,
    /// The program has restored it, or given it a new credential.
    Recovered,
    /// The server answered a [probe](GateContext::probe).
    ProbeAnswered,
    /// A probe got no answer, or a server error.
    ProbeFailed,
}

/// A request without its body, as a gate sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RequestHead<'a> {
    /// The method.
    pub method: &'a Method,
    /// The URI, which may be only a path.
    pub uri: &'a Uri,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// The extensions, such as a marker type of your own.
    pub extensions: &'a Extensions,
}

impl<'a> RequestHead<'a> {
    /// The head of `request`.
    pub fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }

    /// Its priority.
    pub fn priority(&self) -> Priority {
        self.extensions.get().copied().unwrap_or_default()
    }

    /// The name of its [`Operation`], or else its method.
    pub fn operation(&self) -> &'a str {
        self.extensions.get().map_or(self.method.as_str(), |Operation(name)| name)
    }
}

/// Only the method, since the rest can name a row.
impl fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead").field("method", self.method).finish_non_exhaustive()
    }
}
