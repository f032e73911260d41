//! When an identity's token is used, renewed and doubted.

use super::{
    Credentials, Token, TokenError, TokenSource,
    renewal::{Renewal, Renewed, Signer},
};
use crate::{
    Backoff, Environment,
    admission::{Attempt, Closed, GateContext, Identity, IdentityId, Serial, Severity, State},
    clock::after,
    verdict::Verdict,
};
use http::HeaderValue;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// Just inside the five minutes in which Azure's credentials stop serving their cached token.
const REFRESH_MARGIN: Duration = Duration::from_secs(290);

/// A token is retired this long before it expires, so that it does not expire on the way.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);

/// The least time between checks, and before the refresh of a very short-lived token.
const RENEWAL_SPACING: Duration = Duration::from_secs(1);

/// For this long after an identity has passed a check, a 403 is taken to be about another user: one
/// that the caller impersonates, or that a plug-in runs as.
const CHECK_VALIDITY: Duration = Duration::from_secs(10);

pub(crate) struct Tokens {
    signer: Arc<Signer>,
    current: Option<Current>,
    renewing: bool,
    /// No renewal starts before this.
    hold_off: Option<Instant>,
    /// The renewals that have failed in a row.
    failures: u32,
    trust: Trust,
    last_cleared: Option<Instant>,
}

struct Current {
    header: HeaderValue,
    /// Earlier attempts carried an older token.
    used_from: Serial,
    refresh_at: Instant,
    expires: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    Trusted,
    /// A token was refused, and nothing has been answered since.
    RefusedOnce,
    /// The next renewal checks the identity with `WhoAmI`.
    Doubted,
}

impl Tokens {
    pub(crate) fn new(source: impl TokenSource, environment: Environment) -> Self {
        Self {
            signer: Arc::new(Signer { source: Box::new(source), environment }),
            current: None,
            renewing: false,
            hold_off: None,
            failures: 0,
            trust: Trust::Trusted,
            last_cleared: None,
        }
    }

    pub(super) fn environment(&self) -> &Environment {
        &self.signer.environment
    }

    pub(super) fn is_same_application(&self, other: &Self) -> bool {
        (self.signer.source.application_id().zip(other.signer.source.application_id()))
            .is_some_and(|(one, other)| one.eq_ignore_ascii_case(other))
    }

    /// Keeps the token of the credential that this one replaces, if it is a good one of the same
    /// application. A new secret then interrupts nothing, even if Entra is down.
    pub(super) fn inherit(&mut self, old: &mut Self, identity: &Identity, cx: &mut GateContext) {
        if self.is_same_application(old) && old.trust == Trust::Trusted {
            self.current = old.current.take();
            self.on_alarm(identity, cx);
        }
    }

    /// Whether a check is due or under way, and can be expected to decide.
    pub(crate) fn awaits_check(&self) -> bool {
        self.trust == Trust::Doubted && self.failures == 0
    }

    /// Has the next renewal check the identity.
    pub(crate) fn doubt(&mut self) {
        (self.current, self.trust) = (None, Trust::Doubted);
    }

    /// Lets the next request sign in at once.
    pub(super) fn forget_failures(&mut self, identity: &mut Identity) {
        (self.failures, self.hold_off, identity.sign_in_failure) = (0, None, None);
    }

    /// Whether there is a token to use. It starts a renewal if one is due.
    pub(super) fn check(
        &mut self,
        identity: &Identity,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        let is_in_use = !self.awaits_check();
        if is_in_use && self.current.as_ref().is_some_and(|current| cx.now < current.refresh_at) {
            return Ok(());
        }
        self.maintain(identity, cx);
        let failing = Closed::new(Severity::Broken, "no identity can sign in");
        match (self.failures, self.hold_off) {
            _ if is_in_use && self.valid(cx.now).is_some() => Ok(()),
            (0, _) => Err(Closed::new(Severity::Pending, "signing in is still under way")),
            (_, Some(at)) if cx.now < at => Err(failing.until(at)),
            _ => Err(failing),
        }
    }

    pub(super) fn on_verdict(
        &mut self,
        verdict: Verdict,
        attempt: &Attempt,
        identity: &Identity,
        cx: &mut GateContext,
    ) {
        if self.current.as_ref().is_none_or(|current| attempt.serial < current.used_from) {
            return;
        }
        match (verdict, self.trust) {
            (Verdict::Answered, Trust::RefusedOnce) => self.trust = Trust::Trusted,
            (Verdict::Unauthorized, Trust::Trusted) => {
                (self.current, self.trust) = (None, Trust::RefusedOnce);
            }
            (Verdict::Unauthorized, _) => self.doubt(),
            // The token was accepted, so a new one would change nothing.
            (Verdict::Disowned, _)
                if self.last_cleared.is_none_or(|at| at + CHECK_VALIDITY <= cx.now) =>
            {
                self.trust = Trust::Doubted;
            }
            _ => return,
        }
        self.maintain(identity, cx);
    }

    /// An identity without a token gets one when a request wants it, and not before.
    pub(super) fn on_alarm(&mut self, identity: &Identity, cx: &mut GateContext) {
        if self.valid(cx.now).is_some() || self.awaits_check() {
            self.maintain(identity, cx);
        }
    }

    #[inline]
    pub(crate) fn header(&self) -> Option<HeaderValue> {
        Some(self.current.as_ref()?.header.clone())
    }

    /// Whether the token that `attempt` was admitted on is still the one to send.
    #[inline]
    pub(crate) fn serves(&self, attempt: &Attempt, now: Instant) -> bool {
        self.valid(now).is_some_and(|current| current.used_from <= attempt.serial)
    }

    fn valid(&self, now: Instant) -> Option<&Current> {
        self.current.as_ref().filter(|current| now < current.expires)
    }

    /// Starts a renewal if one is due, or sets the alarm for it.
    #[inline]
    fn maintain(&mut self, identity: &Identity, cx: &mut GateContext) {
        if self.renewing {
            return;
        }
        let check = self.trust == Trust::Doubted;
        let refresh_at = self.current.as_ref().filter(|_| !check).map(|current| current.refresh_at);
        // The check is a request to Dataverse, so it keeps to the pause.
        match refresh_at.max(self.hold_off).max(identity.pause_end().filter(|_| check)) {
            Some(due) if cx.now < due => cx.wake_at(due),
            _ => {
                self.renewing = true;
                let held = self.current.as_ref().filter(|token| check && cx.now < token.refresh_at);
                let held = held.map(|token| token.header.clone());
                let renewal =
                    Renewal::new(self.signer.clone(), cx.shared.clone(), identity.id, check);
                cx.effects.tasks.push(Box::pin(renewal.run(held)));
            }
        }
    }

    fn install(&mut self, token: Token, identity: &mut Identity, cx: &GateContext) {
        let lifetime = token.lifetime;
        // Spread out, so that identities that signed in together do not refresh together.
        let margin = REFRESH_MARGIN.min(lifetime / 2).mul_f64(1.0 - fastrand::f64() / 10.0);
        self.current = Some(Current {
            header: token.header,
            used_from: cx.next_serial(),
            refresh_at: after(cx.now, (lifetime - margin).max(RENEWAL_SPACING)),
            expires: after(
                cx.now,
                (lifetime - EXPIRY_MARGIN.min(lifetime / 10)).max(RENEWAL_SPACING),
            ),
        });
        (self.failures, identity.sign_in_failure) = (0, None);
    }

    fn record_failure(&mut self, error: &TokenError, identity: &mut Identity, now: Instant) {
        self.hold_off = Some(now + Backoff::COOLDOWN.delay(self.failures));
        self.failures = self.failures.saturating_add(1);
        identity.sign_in_failure = Some(error.message.clone());
    }
}

/// Takes in the result of a renewal by `signer`, unless the credential has been replaced since.
pub(super) fn renewed(state: &mut State, id: IdentityId, signer: &Arc<Signer>, result: Renewed) {
    let Some((credentials, identities, cx)) = Credentials::of(state) else { return };
    let tokens = credentials.tokens.get_mut(id);
    let Some(tokens) = tokens.filter(|tokens| Arc::ptr_eq(&tokens.signer, signer)) else { return };
    let identity = &mut identities[id];
    tokens.renewing = false;
    cx.effects.has_changed = true;
    match result {
        Renewed::Fetched(token) => {
            tokens.install(token, identity, cx);
            tokens.maintain(identity, cx);
        }
        Renewed::Checked(token, verdict) => {
            if let Some(token) = token {
                tokens.install(token, identity, cx);
            }
            tokens.trust = Trust::Trusted;
            tokens.last_cleared = (verdict == Some(Verdict::Answered)).then_some(cx.now);
            tokens.hold_off = Some(cx.now + RENEWAL_SPACING);
            tokens.maintain(identity, cx);
            match verdict {
                Some(Verdict::Answered) => identity.end_quarantine(),
                Some(Verdict::Throttled(throttle)) => {
                    identity.throttled(throttle, cx.next_serial(), cx)
                }
                _ => {}
            }
        }
        Renewed::Rejected(cause) => {
            tokens.current = None;
            tokens.record_failure(&cause, identity, cx.now);
            identity.quarantine(cause.message, cx);
        }
        Renewed::Failed(error) => {
            let is_in_use = tokens.valid(cx.now).is_some();
            if tokens.failures == 0 && (is_in_use || !error.permanent) {
                tracing::warn!(identity = &*identity.name, %error, "could not get a token");
            }
            tokens.record_failure(&error, identity, cx.now);
            if is_in_use {
                tokens.maintain(identity, cx);
            } else if error.permanent {
                identity.quarantine(error.message, cx);
            }
        }
    }
    state.reconsider();
}
