//! What a pool knows about each identity, whichever stack learned it.

use crate::{
    admission::{Attempt, Closed, Cx, Reason, Serial},
    auth::Tokens,
    classify::{Signals, Throttle, Verdict},
    clock::after,
};
use smol_str::SmolStr;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

const QUARANTINE: Duration = Duration::from_secs(10 * 60);
const QUARANTINE_PROBE: Duration = Duration::from_secs(30);

/// The position of an identity in its pool. It is reused only once nothing refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IdentityId(pub(crate) usize);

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
    pub(crate) tokens: Option<Tokens>,
    pub(super) retired: bool,
    pause: Option<Rest>,
    /// Pauses since the last answer. Attempts that overlap count once.
    pauses_in_a_row: u32,
    quarantine: Option<(Rest, Arc<str>)>,
}

/// A time in which an identity is not used, except perhaps for one probe at a time.
struct Rest {
    until: Instant,
    renewed: Instant,
    /// Attempts from this one on were admitted in the knowledge of the rest.
    known_from: Serial,
    probe: Option<Serial>,
}

impl Identity {
    pub(super) fn new(id: IdentityId, name: &str) -> Self {
        Self {
            id,
            name: name.into(),
            tokens: None,
            in_flight: 0,
            last_used: Serial::default(),
            last_answer: None,
            signals: Signals::default(),
            last_failure: None,
            retired: false,
            pause: None,
            pauses_in_a_row: 0,
            quarantine: None,
        }
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired
    }

    /// The end of the latest pause, which may be in the past.
    pub(crate) fn pause_end(&self) -> Option<Instant> {
        self.pause.as_ref().map(|pause| pause.until)
    }

    pub(crate) fn pause_for(&mut self, delay: Duration, cx: &Cx) {
        let until = after(cx.now, delay).max(self.pause_end().unwrap_or(cx.now));
        self.pause = Some(Rest::new(until, self.pause.take(), cx));
    }

    #[inline]
    pub(crate) fn poll_pause(&self, cap: Option<Duration>, now: Instant) -> Result<(), Closed> {
        (self.pause.as_ref()).map_or(Ok(()), |pause| pause.poll(Reason::Paused, cap, now))
    }

    pub(crate) fn quarantine(&mut self, cause: Arc<str>, cx: &mut Cx) {
        let earlier = self.quarantine.take().map(|(rest, _)| rest);
        if earlier.is_none() {
            tracing::error!(identity = &*self.name, cause = &*cause, "identity quarantined");
        }
        self.quarantine = Some((Rest::new(cx.now + QUARANTINE, earlier, cx), cause));
        cx.effects.changed = true;
    }

    /// Whether it is out of quarantine, or due a probe. `is_last_hope` says that no other is in use.
    #[inline]
    pub(super) fn poll_quarantine(
        &self,
        is_last_hope: impl FnOnce() -> bool,
        now: Instant,
    ) -> Result<(), Closed> {
        let Some((rest, _)) = &self.quarantine else { return Ok(()) };
        rest.poll(Reason::Quarantined, is_last_hope().then_some(QUARANTINE_PROBE), now)
    }

    pub(crate) fn end_quarantine(&mut self) {
        if self.quarantine.take().is_some() {
            tracing::info!(identity = &*self.name, "identity left quarantine");
        }
    }

    pub(crate) fn quarantine_cause(&self, now: Instant) -> Option<&Arc<str>> {
        let (rest, cause) = self.quarantine.as_ref()?;
        (now < rest.until).then_some(cause)
    }

    /// Why the identity is not working, as far as is known.
    pub(crate) fn trouble(&self, now: Instant) -> Option<&Arc<str>> {
        (self.quarantine_cause(now))
            .or_else(|| self.tokens.as_ref()?.failure())
            .or(self.last_failure.as_ref())
    }

    /// Whether the identity or its token was taken out of use after `attempt` was admitted.
    pub(crate) fn has_closed_since(&self, attempt: &Attempt, now: Instant) -> bool {
        let is_news = |rest: &Rest| rest.known_from > attempt.serial && now < rest.until;
        self.retired
            || (attempt.is_signed && !self.tokens.as_ref().is_some_and(|t| t.serves(attempt, now)))
            || self.pause.as_ref().is_some_and(is_news)
            || self.quarantine.as_ref().is_some_and(|(rest, _)| is_news(rest))
    }

    pub(crate) fn begin(&mut self, attempt: &Attempt) {
        self.in_flight += 1;
        self.last_used = attempt.serial;
        if let Some(pause) = self.pause.as_mut().filter(|_| !attempt.forced) {
            pause.claim_probe(attempt);
        }
        if let Some((quarantine, _)) = &mut self.quarantine {
            quarantine.claim_probe(attempt);
        }
    }

    pub(crate) fn settle(&mut self, attempt: &Attempt, verdict: Option<Verdict>, cx: &Cx) {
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

    pub(crate) fn throttled(&mut self, throttle: Throttle, attempt: Serial, cx: &Cx) {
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

impl Rest {
    fn new(until: Instant, earlier: Option<Self>, cx: &Cx) -> Self {
        let probe = earlier.and_then(|rest| rest.probe);
        Self { until, renewed: cx.now, known_from: cx.next_serial(), probe }
    }

    fn poll(
        &self,
        reason: Reason,
        probe_after: Option<Duration>,
        now: Instant,
    ) -> Result<(), Closed> {
        let opens = probe_after.map_or(self.until, |d| self.until.min(after(self.renewed, d)));
        if now >= self.until {
            Ok(())
        } else if now < opens {
            Err(Closed::until(reason, opens))
        } else if self.probe.is_some() {
            Err(Closed::until(reason, self.until).or_sooner())
        } else {
            Ok(())
        }
    }

    fn claim_probe(&mut self, attempt: &Attempt) {
        if attempt.admitted < self.until {
            self.probe.get_or_insert(attempt.serial);
        }
    }

    /// Whether `attempt` was the probe, and nothing has renewed the rest since it was admitted.
    fn end_probe(&mut self, attempt: &Attempt, verdict: Option<Verdict>, now: Instant) -> bool {
        let was_probe = self.probe.take_if(|probe| *probe == attempt.serial).is_some();
        if was_probe && verdict.is_some() {
            self.renewed = now;
        }
        was_probe && attempt.serial >= self.known_from
    }
}
