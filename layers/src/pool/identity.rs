//! What a pool knows about each identity, whichever stack learned it.

use crate::{
    ConfigError,
    admission::{Attempt, Closed, Cx, Reason, Serial},
    auth::Tokens,
    classify::{Signals, Throttle, Verdict},
    clock::after,
};
use smol_str::SmolStr;
use std::{
    ops::{Index, IndexMut},
    sync::Arc,
    time::Duration,
};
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
    retired: bool,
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
    fn new(id: IdentityId, name: &str) -> Self {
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

    pub(crate) fn retire(&mut self, cx: &mut Cx) {
        self.retired = true;
        cx.effects.discard(self.tokens.take());
        cx.effects.changed = true;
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

#[derive(Default)]
pub(crate) struct Identities(Vec<Identity>);

impl Identities {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Identity> + Clone {
        self.0.iter().filter(|identity| !identity.retired)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Identity> {
        self.0.iter_mut().filter(|identity| !identity.retired)
    }

    pub(crate) fn named(&self, name: &str) -> Result<IdentityId, ConfigError> {
        let identity = self.iter().find(|identity| &*identity.name == name);
        (identity.map(|identity| identity.id))
            .ok_or_else(|| ConfigError::new(format!("the pool has no identity named `{name}`")))
    }

    /// Includes identities that were removed.
    pub(crate) fn ids(&self) -> impl Iterator<Item = IdentityId> + use<> {
        (0..self.0.len()).map(IdentityId)
    }

    /// Whether the identity is neither removed nor in quarantine, or is due a probe.
    #[inline]
    pub(crate) fn poll_in_service(&self, id: IdentityId, now: Instant) -> Result<(), Closed> {
        if self[id].retired {
            return Err(Closed::because(Reason::Quarantined));
        }
        let Some((rest, _)) = &self[id].quarantine else { return Ok(()) };
        let all_quarantined = self.iter().all(|identity| identity.quarantine_cause(now).is_some());
        rest.poll(Reason::Quarantined, all_quarantined.then_some(QUARANTINE_PROBE), now)
    }

    pub(crate) fn check_distinct(&self, name: &str, tokens: &Tokens) -> Result<(), ConfigError> {
        let is_twin = |other: &&Identity| {
            &*other.name != name
                && other.tokens.as_ref().is_some_and(|t| t.same_application(tokens))
        };
        match self.iter().find(is_twin) {
            None => Ok(()),
            Some(twin) => Err(ConfigError::new(format!(
                "identities `{}` and `{name}` are the same application, so they share one set of \
                 limits; give each its own app registration",
                twin.name
            ))),
        }
    }

    /// Returns the identity's id, and whether what the gates know under that id is another's.
    ///
    /// A name that comes back keeps its pause and its calls in flight, as it does at the server.
    pub(crate) fn add(
        &mut self,
        name: &str,
        tokens: Option<&Tokens>,
        now: Instant,
    ) -> Result<(IdentityId, bool), ConfigError> {
        if name.is_empty() {
            return Err(ConfigError::new("an identity needs a name"));
        }
        if self.named(name).is_ok() {
            return Err(ConfigError::new(format!("two identities are named `{name}`")));
        }
        if let Some(tokens) = tokens {
            self.check_distinct(name, tokens)?;
        }
        let is_spent = |old: &Identity| {
            old.retired && old.in_flight == 0 && old.pause_end().is_none_or(|end| end <= now)
        };
        let returning = self.0.iter().position(|old| &*old.name == name);
        let index = returning.or_else(|| self.0.iter().position(is_spent)).unwrap_or(self.0.len());
        let id = IdentityId(index);
        if index == self.0.len() {
            self.0.push(Identity::new(id, name));
        } else if returning.is_none() {
            self[id] = Identity::new(id, name);
        }
        self[id].retired = false;

        Ok((id, returning.is_none()))
    }
}

impl Index<IdentityId> for Identities {
    type Output = Identity;

    fn index(&self, id: IdentityId) -> &Identity {
        &self.0[id.0]
    }
}

impl IndexMut<IdentityId> for Identities {
    fn index_mut(&mut self, id: IdentityId) -> &mut Identity {
        &mut self.0[id.0]
    }
}

/// A gate's state for each identity, made on first use.
#[derive(Clone, Debug)]
pub(crate) struct PerIdentity<T>(Vec<Option<T>>);

impl<T> PerIdentity<T> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    #[inline]
    pub(crate) fn get(&self, id: IdentityId) -> Option<&T> {
        self.0.get(id.0)?.as_ref()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (IdentityId, &T)> {
        self.0
            .iter()
            .enumerate()
            .filter_map(|(index, value)| Some((IdentityId(index), value.as_ref()?)))
    }

    pub(crate) fn forget(&mut self, id: IdentityId) {
        self.0.get_mut(id.0).map(Option::take);
    }

    pub(crate) fn get_or_insert_with(
        &mut self,
        id: IdentityId,
        make: impl FnOnce() -> T,
    ) -> &mut T {
        if self.0.len() <= id.0 {
            self.0.resize_with(id.0 + 1, || None);
        }
        self.0[id.0].get_or_insert_with(make)
    }
}
