use tokio::time::Instant;

/// Why an identity cannot take a request, and when to look again.
///
/// Waiting requests are looked at again whenever an attempt ends. A gate that opens for any other
/// cause must give a time here, or use [`GateContext::waker`](super::GateContext::waker).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Closed {
    pub(super) severity: Severity,
    pub(super) reason: &'static str,
    /// The identity is certain to stay closed until then.
    pub(super) not_before: Option<Instant>,
    pub(super) recheck: Option<Instant>,
    pub(super) may_fail_open: bool,
    pub(super) is_soft: bool,
}

/// What a closed gate means for the requests that wait, from the most hopeful to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// The gate will know in a moment, as when a token is on its way. Every request waits, even
    /// under [`FailFast`](super::WhenUnavailable::FailFast).
    Pending,
    /// The gate opens when some attempt ends.
    Full,
    /// A budget is spent. Waiting for it to refill is no lack of progress.
    OverBudget,
    /// The server has asked for a pause.
    Paused,
    /// Requests are held on purpose. Waiting for a known end is no lack of progress.
    Held,
    /// Something is failing. Interactive requests fail at once, and the others wait.
    Broken,
    /// As `Broken`, and it takes a person to mend it.
    Quarantined,
    /// No request waits: each fails at once as not sent, unless another identity can take it.
    Refused,
}

impl Closed {
    /// Closed until something happens. `reason` goes in errors and logs.
    pub fn new(severity: Severity, reason: &'static str) -> Self {
        Self {
            severity,
            reason,
            not_before: None,
            recheck: None,
            may_fail_open: false,
            is_soft: false,
        }
    }

    /// It is certain to stay closed until `opens`, and is checked again then. A request that cannot
    /// wait so long fails at once.
    pub fn until(self, opens: Instant) -> Self {
        Self { not_before: Some(opens), recheck: Some(opens), ..self }
    }

    /// It is checked again at this time, and may open sooner.
    pub fn recheck_at(self, at: Instant) -> Self {
        Self { recheck: Some(at), ..self }
    }

    /// Lets [`FailOpen`](super::WhenUnavailable::FailOpen) send requests past it.
    pub fn may_fail_open(self) -> Self {
        Self { may_fail_open: true, ..self }
    }

    /// No obstacle, but the identity is used only when no other is open.
    pub(crate) fn last_resort() -> Self {
        Self { is_soft: true, ..Self::new(Severity::Full, "another identity would be better") }
    }

    /// How bad it is.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// The cause, in the gate's own words.
    pub fn reason(&self) -> &'static str {
        self.reason
    }

    /// When the gate has asked to be checked again.
    pub fn recheck(&self) -> Option<Instant> {
        self.recheck
    }

    /// Combines two obstacles of one identity, which must both go.
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            not_before: self.not_before.max(other.not_before),
            recheck: self.recheck.max(other.recheck),
            may_fail_open: self.may_fail_open && other.may_fail_open,
            ..if other.severity > self.severity { other } else { self }
        }
    }

    /// Combines the obstacles of two identities, either of which would do.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            not_before: self.not_before.min(other.not_before),
            may_fail_open: self.may_fail_open || other.may_fail_open,
            ..if other.severity < self.severity { other } else { self }
        }
    }
}
