//! What a pool knows about each identity, whichever stack learned it.

use super::{Attempt, CallId, Closed, GateContext, Report, Serial, Severity};
use crate::{
    Priority,
    clock::after,
    verdict::{Signals, Throttle, Verdict},
};
use smol_str::SmolStr;
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

const QUARANTINE: Duration = Duration::from_secs(10 * 60);
const QUARANTINE_PROBE: Duration = Duration::from_secs(30);

const PAUSED: &str = "every usable identity is paused by throttling";
pub(super) const QUARANTINED: &str = "every identity is quarantined";

/// Stands for an identity of a pool.
///
/// The id of one that was removed may go to a new one, once it has no call in flight. Gates then
/// get a [`Report::Replaced`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IdentityId(pub(crate) usize);

/// An identity, as a gate sees it.
#[derive(Clone, Copy)]
pub struct IdentityView<'a>(&'a Identity);

impl<'a> IdentityView<'a> {
    /// The id that its [`Attempt`]s have.
    pub fn id(&self) -> IdentityId {
        self.0.id
    }

    /// Its name.
    pub fn name(&self) -> &'a str {
        &self.0.name
    }

    /// Its calls in flight, in all stacks of the pool.
    pub fn in_flight(&self) -> usize {
        self.0.in_flight
    }

    /// What the server last said about its capacity.
    pub fn signals(&self) -> Signals {
        self.0.signals
    }

    /// The end of its latest pause, which may be in the past.
    pub fn pause_end(&self) -> Option<Instant> {
        self.0.pause_end()
    }

    /// Whether it is neither paused nor known to be failing.
    pub(crate) fn is_working(&self, now: Instant) -> bool {
        self.pause_end().is_none_or(|end| end <= now) && self.0.trouble(now).is_none()
    }

    /// Whether the pool can sign in as it.
    pub fn has_credential(&self) -> bool {
        self.0.has_credential
    }
}

impl fmt::Debug for IdentityView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdentityView").field("name", &self.name()).finish_non_exhaustive()
    }
}

/// What every request writes comes first, so that threads pass only one cache line between them.
#[repr(C, align(64))]
pub(crate) struct Identity {
    /// Slots taken in all stacks, abandoned calls included.
    pub(crate) in_flight: usize,
    pub(crate) last_used: Serial,
    pub(crate) last_answer: Option<Instant>,
    pub(crate) last_failure: Option<Arc<str>>,
    pub(crate) signals: Signals,
    pub(crate) id: IdentityId,
    /// Held inline, so that each receipt copies it and threads share no count.
    pub(crate) name: SmolStr,
    pub(crate) has_credential: bool,
    pub(crate) sign_in_failure: Option<Arc<str>>,
    /// When the latest probe ended, and whether it was answered.
    pub(crate) last_probe: Option<(Instant, bool)>,
    /// When the calls that asked for a longer timeout than usual will have ended.
    pub(super) long_call_due: Option<Instant>,
    pub(super) retired: bool,
    /// For the request that its gates were last asked about.
    pub(super) is_last_resort: bool,
    pause: Option<Suspension>,
    /// Pauses since the last answer. Attempts that overlap count once.
    pauses_in_a_row: u32,
    quarantine: Option<(Suspension, Arc<str>)>,
}

/// A time in which an identity is not used, except perhaps for one probe at a time.
struct Suspension {
    until: Instant,
    renewed: Instant,
    /// Attempts from this one on were admitted in the knowledge of the suspension.
    known_from: Serial,
    probe: Option<Serial>,
}

impl Identity {
    pub(super) fn new(id: IdentityId, name: &str) -> Self {
        Self {
            id,
            name: name.into(),
            has_credential: false,
            sign_in_failure: None,
            last_probe: None,
            long_call_due: None,
            in_flight: 0,
            last_used: Serial::default(),
            last_answer: None,
            signals: Signals::default(),
            last_failure: None,
            retired: false,
            is_last_resort: false,
            pause: None,
            pauses_in_a_row: 0,
            quarantine: None,
        }
    }

    pub(crate) fn view(&self) -> IdentityView<'_> {
        IdentityView(self)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired
    }

    /// The end of the latest pause, which may be in the past.
    pub(crate) fn pause_end(&self) -> Option<Instant> {
        self.pause.as_ref().map(|pause| pause.until)
    }

    pub(crate) fn pause_for(&mut self, delay: Duration, cx: &GateContext) {
        let until = after(cx.now, delay).max(self.pause_end().unwrap_or(cx.now));
        self.pause = Some(Suspension::new(until, self.pause.take(), cx));
    }

    #[inline]
    pub(crate) fn check_pause(&self, cap: Option<Duration>, now: Instant) -> Result<(), Closed> {
        let Some(pause) = &self.pause else { return Ok(()) };
        pause.check(Closed::new(Severity::Paused, PAUSED).may_fail_open(), cap, now)
    }

    pub(crate) fn quarantine(&mut self, cause: Arc<str>, cx: &mut GateContext) {
        let earlier = self.quarantine.take().map(|(suspension, _)| suspension);
        if earlier.is_none() {
            tracing::error!(identity = &*self.name, cause = &*cause, "identity quarantined");
        }
        self.quarantine = Some((Suspension::new(cx.now + QUARANTINE, earlier, cx), cause));
        cx.effects.has_changed = true;
    }

    /// Whether it is out of quarantine, or due a probe because no other identity is in use.
    #[inline]
    pub(super) fn check_quarantine(
        &self,
        are_all_quarantined: impl FnOnce() -> bool,
        now: Instant,
    ) -> Result<(), Closed> {
        let Some((suspension, _)) = &self.quarantine else { return Ok(()) };
        let closed = Closed::new(Severity::Quarantined, QUARANTINED);
        suspension.check(closed, are_all_quarantined().then_some(QUARANTINE_PROBE), now)
    }

    pub(crate) fn end_quarantine(&mut self) {
        if self.quarantine.take().is_some() {
            tracing::info!(identity = &*self.name, "identity left quarantine");
        }
    }

    pub(crate) fn quarantine_cause(&self, now: Instant) -> Option<&Arc<str>> {
        let (suspension, cause) = self.quarantine.as_ref()?;
        (now < suspension.until).then_some(cause)
    }

    /// Why the identity is not working, as far as is known.
    pub(crate) fn trouble(&self, now: Instant) -> Option<&Arc<str>> {
        (self.quarantine_cause(now))
            .or(self.sign_in_failure.as_ref())
            .or(self.last_failure.as_ref())
    }

    /// Whether the identity was taken out of use after `attempt` was admitted.
    pub(crate) fn has_closed_since(&self, attempt: &Attempt, now: Instant) -> bool {
        let is_news = |suspension: &Suspension| {
            suspension.known_from > attempt.serial && now < suspension.until
        };
        self.retired
            || self.pause.as_ref().is_some_and(is_news)
            || self.quarantine.as_ref().is_some_and(|(suspension, _)| is_news(suspension))
    }

    pub(super) fn note_report(&mut self, report: Report, now: Instant) {
        match report {
            Report::Recovered => {
                self.end_quarantine();
                self.last_failure = None;
            }
            Report::ProbeAnswered => self.last_probe = Some((now, true)),
            Report::ProbeFailed => self.last_probe = Some((now, false)),
            _ => {}
        }
    }

    /// An attempt of one request, admitted now.
    pub(crate) fn next_attempt(&self, priority: Priority, cx: &mut GateContext) -> Attempt {
        let serial = cx.take_serial();
        Attempt {
            identity: self.id,
            identity_name: self.name.clone(),
            admitted: cx.now,
            priority,
            parts: 1,
            weight: 1,
            serial,
            call: CallId(serial.0),
            in_flight: self.in_flight + 1,
            hint: self.signals.hint,
            is_forced: false,
        }
    }

    pub(crate) fn begin(&mut self, attempt: &Attempt) {
        self.in_flight += 1;
        self.last_used = attempt.serial;
        if let Some(pause) = self.pause.as_mut().filter(|_| !attempt.is_forced) {
            pause.claim_probe(attempt);
        }
        if let Some((quarantine, _)) = &mut self.quarantine {
            quarantine.claim_probe(attempt);
        }
    }

    pub(crate) fn finish(&mut self, attempt: &Attempt, verdict: Option<Verdict>, cx: &GateContext) {
        let answered = verdict == Some(Verdict::Answered);
        if let Some(pause) = &mut self.pause {
            if pause.end_probe(attempt, verdict, cx.now) && answered {
                pause.until = pause.until.min(cx.now);
            }
            if answered && attempt.serial >= pause.known_from {
                self.pauses_in_a_row = 0;
            }
        }
        if let Some((quarantine, _)) = &mut self.quarantine
            && (quarantine.end_probe(attempt, verdict, cx.now) || cx.now >= quarantine.until)
            && answered
        {
            self.end_quarantine();
        }
        match verdict {
            Some(Verdict::Answered) => {
                self.last_answer = Some(cx.now);
                self.last_failure = None;
            }
            Some(Verdict::Throttled(throttle)) => self.throttled(throttle, attempt.serial, cx),
            _ => {}
        }
    }

    pub(crate) fn throttled(&mut self, throttle: Throttle, attempt: Serial, cx: &GateContext) {
        if !throttle.pauses_identity() {
            return;
        }
        if self.pause.as_ref().is_none_or(|pause| attempt >= pause.known_from) {
            self.pauses_in_a_row = self.pauses_in_a_row.saturating_add(1);
        }
        let delay = throttle.delay(self.pauses_in_a_row.saturating_sub(1));
        tracing::debug!(identity = &*self.name, kind = throttle.kind.as_str(), ?delay, "paused");
        self.pause_for(delay, cx);
    }

    pub(crate) fn observe(&mut self, signals: Signals) {
        if signals == Signals::default() {
            return;
        }
        self.signals.hint = signals.hint.or(self.signals.hint);
        self.signals.requests_left = signals.requests_left.or(self.signals.requests_left);
        self.signals.time_left = signals.time_left.or(self.signals.time_left);
    }
}

impl Suspension {
    fn new(until: Instant, earlier: Option<Self>, cx: &GateContext) -> Self {
        let probe = earlier.and_then(|suspension| suspension.probe);
        Self { until, renewed: cx.now, known_from: cx.next_serial(), probe }
    }

    fn check(
        &self,
        closed: Closed,
        probe_after: Option<Duration>,
        now: Instant,
    ) -> Result<(), Closed> {
        let opens = probe_after.map_or(self.until, |d| self.until.min(after(self.renewed, d)));
        if now >= self.until {
            Ok(())
        } else if now < opens {
            Err(closed.until(opens))
        } else if self.probe.is_some() {
            Err(closed.recheck_at(self.until))
        } else {
            Ok(())
        }
    }

    fn claim_probe(&mut self, attempt: &Attempt) {
        if attempt.admitted < self.until {
            self.probe.get_or_insert(attempt.serial);
        }
    }

    /// Whether `attempt` was the probe, and nothing has renewed the suspension since it was admitted.
    fn end_probe(&mut self, attempt: &Attempt, verdict: Option<Verdict>, now: Instant) -> bool {
        let was_probe = self.probe.take_if(|probe| *probe == attempt.serial).is_some();
        if was_probe && verdict.is_some() {
            self.renewed = now;
        }
        was_probe && attempt.serial >= self.known_from
    }
}
