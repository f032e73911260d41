use super::{CallId, Intent};
use crate::{
    Priority,
    classify::Verdict,
    clock::bring_forward,
    pool::{Effects, Identity, IdentityId, IdentitySnapshot},
};
use std::{
    any::Any,
    task::{Poll, Waker},
    time::Duration,
};
use tokio::{sync::oneshot, time::Instant};

/// A per-identity condition for sending, as a synchronous state machine.
///
/// Every `take` is followed by one `settle`, and then or later by one `release`.
pub(crate) trait Gate: Any + Send {
    /// Whether a request of this priority could pass now. Claims nothing.
    fn poll(
        &mut self,
        identity: &mut Identity,
        priority: Priority,
        cx: &mut Cx,
    ) -> Result<(), Closed>;

    /// An attempt passes.
    fn take(&mut self, identity: &Identity, attempt: &mut Attempt);

    /// Whether an attempt that `take` made provisional may be sent. If not, it is queued again.
    fn confirm(&mut self, _: &Attempt, _: &Intent<'_>, _: &Waker, _: &mut Cx) -> Poll<bool> {
        Poll::Ready(true)
    }

    /// The attempt has ended for its caller.
    fn settle(&mut self, _: &mut Identity, _: &Attempt, _: Fate, _: &mut Cx) {}

    /// The attempt is no longer running at the server.
    fn release(&mut self, _: &Attempt, _: &mut Cx) {}

    /// News that did not come from an attempt through this gate.
    fn report(&mut self, _: IdentityId, _: Report, _: &mut Cx) {}

    /// An alarm went off. A gate that still needs one sets it again.
    fn tick(&mut self, _: &mut Identity, _: &mut Cx) {}

    /// The same, once for all identities, and also after a shutdown.
    fn keep_alive(&mut self, _: &mut Cx) {}

    /// Whether the process can exit without the gate losing anything.
    fn is_flushed(&self) -> bool {
        true
    }

    /// How many calls the gate lets the identity have in flight, if it limits that.
    fn limit(&self, _: &Identity, _now: Instant) -> Option<usize> {
        None
    }

    fn describe(&self, _: &Identity, _: &mut IdentitySnapshot, _now: Instant) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    /// The id now belongs to another identity.
    Replaced,
    /// One failure, such as a token fetch that did not work.
    Failure,
    Unhealthy,
    Recovered,
}

/// How an attempt ended.
#[derive(Clone, Copy)]
pub(crate) struct Fate {
    /// `None` if it was given back or abandoned.
    pub(crate) verdict: Option<Verdict>,
    pub(crate) may_have_run: bool,
    /// The server may still be working on it.
    pub(crate) runs_on: bool,
    /// Its slot is kept for the response body.
    pub(crate) drains: bool,
    pub(crate) latency: Duration,
}

impl Fate {
    pub(super) const UNUSED: Self = Self {
        verdict: None,
        may_have_run: false,
        runs_on: false,
        drains: false,
        latency: Duration::ZERO,
    };
}

/// Orders attempts by when they were admitted, which a clock cannot do within one tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(pub(crate) u64);

/// One admission of one request.
pub(crate) struct Attempt {
    pub(crate) identity: IdentityId,
    pub(crate) serial: Serial,
    pub(crate) admitted: Instant,
    /// The same for all attempts of one call.
    pub(crate) call: CallId,
    pub(crate) priority: Priority,
    /// The identity's calls in flight in all stacks, this one included.
    pub(crate) in_flight: usize,
    /// The requests that it carries: more than one for a batch.
    pub(crate) parts: u16,
    /// Admitted by failing open, past gates that were closed.
    pub(crate) forced: bool,
    /// It is yet to be [confirmed](Gate::confirm).
    pub(crate) is_provisional: bool,
    /// It is to carry the identity's token.
    pub(crate) is_signed: bool,
}

/// Why an identity cannot take a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Closed {
    pub(crate) reason: Reason,
    /// It is certain to stay closed until then.
    pub(crate) not_before: Option<Instant>,
    /// When to look again, if nothing happens first.
    pub(crate) recheck: Option<Instant>,
    /// Failing open cannot get past it.
    pub(crate) binding: bool,
}

/// From the most hopeful to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    SigningIn,
    Full,
    OverBudget,
    Paused,
    Held,
    Broken,
    Quarantined,
}

impl Closed {
    /// Closed until some event, such as a reply.
    pub(crate) fn because(reason: Reason) -> Self {
        Self { reason, not_before: None, recheck: None, binding: reason == Reason::Quarantined }
    }

    pub(crate) fn until(reason: Reason, opens: Instant) -> Self {
        Self { not_before: Some(opens), recheck: Some(opens), ..Self::because(reason) }
    }

    pub(crate) fn or_sooner(self) -> Self {
        Self { not_before: None, ..self }
    }

    pub(crate) fn binding(self) -> Self {
        Self { binding: true, ..self }
    }

    /// For two conditions of one identity, which must both open.
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            reason: self.reason.max(other.reason),
            not_before: self.not_before.max(other.not_before),
            recheck: self.recheck.max(other.recheck),
            binding: self.binding || other.binding,
        }
    }
}

/// The present, and the means to ask for anything that needs a runtime.
#[repr(C)]
pub(crate) struct Cx {
    pub(crate) now: Instant,
    next_serial: Serial,
    pub(crate) effects: Effects,
    alarm: Option<Instant>,
    /// Set by a gate as it settles an attempt, to hold the reply back for a moment.
    pub(crate) hold_reply_for: Option<oneshot::Receiver<()>>,
}

impl Cx {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            now,
            effects: Effects::default(),
            next_serial: Serial(1),
            alarm: None,
            hold_reply_for: None,
        }
    }

    /// Every attempt admitted so far is before this one.
    pub(crate) fn next_serial(&self) -> Serial {
        self.next_serial
    }

    pub(super) fn take_serial(&mut self) -> Serial {
        let serial = self.next_serial;
        self.next_serial.0 += 1;
        serial
    }

    pub(crate) fn wake_at(&mut self, at: Instant) {
        if bring_forward(&mut self.alarm, at) {
            self.effects.alarm_moved = true;
        }
    }

    pub(crate) fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    pub(super) fn take_due_alarm(&mut self) -> bool {
        self.alarm.take_if(|alarm| *alarm <= self.now).is_some()
    }
}
