//! When an identity's token is used, renewed and doubted.

use super::{
    Token, TokenError, TokenSource,
    renewal::{Renewal, Renewed, Signer},
};
use crate::{
    Environment, Priority,
    admission::{Attempt, Closed, Cx, Fate, Gate, Reason, Report, Serial, State},
    classify::Verdict,
    clock::{Backoff, after},
    pool::{Identity, IdentityId, Shared},
};
use http::HeaderValue;
use std::{
    sync::{Arc, Weak},
    time::Duration,
};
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
    failure: Option<(Arc<str>, u32)>,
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
    pub(crate) fn new(
        source: impl TokenSource,
        environment: Environment,
        pool: Weak<Shared>,
    ) -> Self {
        Self {
            signer: Arc::new(Signer { source: Box::new(source), environment, pool }),
            current: None,
            renewing: false,
            hold_off: None,
            failure: None,
            trust: Trust::Trusted,
            last_cleared: None,
        }
    }

    pub(crate) fn same_application(&self, other: &Self) -> bool {
        (self.signer.source.application_id().zip(other.signer.source.application_id()))
            .is_some_and(|(one, other)| one.eq_ignore_ascii_case(other))
    }

    pub(crate) fn failure(&self) -> Option<&Arc<str>> {
        self.failure.as_ref().map(|(cause, _)| cause)
    }

    /// Whether a check is due or under way, and can be expected to decide.
    pub(crate) fn awaits_check(&self) -> bool {
        self.trust == Trust::Doubted && self.failure.is_none()
    }

    /// Has the next renewal check the identity.
    pub(crate) fn doubt(&mut self) {
        (self.current, self.trust) = (None, Trust::Doubted);
    }

    /// Lets the next request sign in at once.
    pub(crate) fn forgive(&mut self) {
        (self.failure, self.hold_off) = (None, None);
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
    fn maintain(&mut self, id: IdentityId, pause_end: Option<Instant>, cx: &mut Cx) {
        if self.renewing {
            return;
        }
        let check = self.trust == Trust::Doubted;
        let refresh_at = self.current.as_ref().filter(|_| !check).map(|current| current.refresh_at);
        // The check is a request to Dataverse, so it keeps to the pause.
        match refresh_at.max(self.hold_off).max(pause_end.filter(|_| check)) {
            Some(due) if cx.now < due => cx.wake_at(due),
            _ => {
                self.renewing = true;
                let held = self.current.as_ref().filter(|token| check && cx.now < token.refresh_at);
                let held = held.map(|token| token.header.clone());
                let renewal = Renewal::new(self.signer.clone(), id, check);
                cx.effects.jobs.push(Box::pin(renewal.run(held)));
            }
        }
    }

    fn install(&mut self, token: Token, cx: &Cx) {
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
        self.failure = None;
    }

    fn record_failure(&mut self, error: &TokenError, now: Instant) {
        let repeats = self.failure.as_ref().map_or(0, |(_, repeats)| repeats.saturating_add(1));
        self.failure = Some((error.message.clone(), repeats));
        self.hold_off = Some(now + Backoff::COOLDOWN.delay(repeats));
    }
}

/// Takes in the result of a renewal by `signer`, unless the credential has been replaced since.
pub(super) fn renewed(state: &mut State, id: IdentityId, signer: &Arc<Signer>, result: Renewed) {
    let (identity, cx) = (&mut state.identities[id], &mut state.cx);
    let pause_end = identity.pause_end();
    let Some(tokens) = identity.tokens.as_mut().filter(|t| Arc::ptr_eq(&t.signer, signer)) else {
        return;
    };
    tokens.renewing = false;
    cx.effects.changed = true;
    let mut report = None;
    match result {
        Renewed::Fetched(token) => {
            tokens.install(token, cx);
            tokens.maintain(id, pause_end, cx);
        }
        Renewed::Checked(token, verdict) => {
            if let Some(token) = token {
                tokens.install(token, cx);
            }
            tokens.trust = Trust::Trusted;
            tokens.last_cleared = (verdict == Some(Verdict::Answered)).then_some(cx.now);
            tokens.hold_off = Some(cx.now + RENEWAL_SPACING);
            tokens.maintain(id, pause_end, cx);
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
            tokens.record_failure(&cause, cx.now);
            identity.quarantine(cause.message, cx);
        }
        Renewed::Failed(error) => {
            let is_news = tokens.failure.is_none();
            tokens.record_failure(&error, cx.now);
            let in_use = tokens.valid(cx.now).is_some();
            if is_news && (in_use || !error.permanent) {
                tracing::warn!(identity = &*identity.name, %error, "could not get a token");
            }
            if in_use {
                tokens.maintain(id, pause_end, cx);
            } else if error.permanent {
                identity.quarantine(error.message, cx);
            } else {
                report = Some(Report::Failure);
            }
        }
    }
    match report {
        Some(report) => state.report(id, report),
        None => state.reconsider(),
    }
}

/// The identity's token, for a call on the pool's own behalf. `None` if it has no credential.
pub(crate) fn poll_token(
    identity: &mut Identity,
    cx: &mut Cx,
) -> Result<Option<HeaderValue>, Closed> {
    TokenGate.poll(identity, Priority::Normal, cx).map(|()| identity.tokens.as_ref()?.header())
}

/// Open while the identity has a valid token, and is not being checked. One without a credential passes, to be refused with
/// an explanation when the token is attached.
pub(super) struct TokenGate;

impl Gate for TokenGate {
    fn poll(&mut self, identity: &mut Identity, _: Priority, cx: &mut Cx) -> Result<(), Closed> {
        let pause_end = identity.pause_end();
        let Some(tokens) = &mut identity.tokens else { return Ok(()) };
        let is_in_use = !tokens.awaits_check();
        if is_in_use && tokens.current.as_ref().is_some_and(|current| cx.now < current.refresh_at) {
            return Ok(());
        }
        tokens.maintain(identity.id, pause_end, cx);
        let closed = match (&tokens.failure, tokens.hold_off) {
            _ if is_in_use && tokens.valid(cx.now).is_some() => return Ok(()),
            (None, _) => Closed::because(Reason::SigningIn),
            (Some(_), Some(at)) if cx.now < at => Closed::until(Reason::Broken, at),
            (Some(_), _) => Closed::because(Reason::Broken),
        };
        Err(closed.binding())
    }

    fn take(&mut self, identity: &Identity, attempt: &mut Attempt) {
        attempt.is_signed = identity.tokens.is_some();
    }

    fn settle(
        &mut self,
        identity: &mut Identity,
        attempt: &Attempt,
        Fate { verdict, .. }: Fate,
        cx: &mut Cx,
    ) {
        let pause_end = identity.pause_end();
        let Some(tokens) = &mut identity.tokens else { return };
        if tokens.current.as_ref().is_none_or(|current| attempt.serial < current.used_from) {
            return;
        }
        match (verdict, tokens.trust) {
            (Some(Verdict::Answered), Trust::RefusedOnce) => return tokens.trust = Trust::Trusted,
            (Some(Verdict::Unauthorized), trust) => {
                tokens.current = None;
                tokens.trust =
                    if trust == Trust::Trusted { Trust::RefusedOnce } else { Trust::Doubted };
            }
            // The token was accepted, so a new one would change nothing.
            (Some(Verdict::Disowned), _)
                if tokens.last_cleared.is_none_or(|at| at + CHECK_VALIDITY <= cx.now) =>
            {
                tokens.trust = Trust::Doubted;
            }
            _ => return,
        }
        tokens.maintain(identity.id, pause_end, cx);
    }

    fn tick(&mut self, identity: &mut Identity, cx: &mut Cx) {
        let pause_end = identity.pause_end();
        // An identity without a token gets one when a request wants it, not before.
        if let Some(tokens) = &mut identity.tokens
            && (tokens.valid(cx.now).is_some() || tokens.awaits_check())
        {
            tokens.maintain(identity.id, pause_end, cx);
        }
    }
}
