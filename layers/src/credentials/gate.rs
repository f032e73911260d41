use super::{Tokens, who_am_i::Probe};
use crate::{
    ConfigError, Priority,
    admission::{
        Attempt, AttemptOutcome, Closed, Confirmation, GateContext, GateKey, Identities, Identity,
        IdentityId, PerIdentity, PoolGate, Report, RequestHead, State,
    },
};
use std::{mem, task::Waker};

/// Open while the identity has a valid token, and is not being checked. An identity without a
/// credential passes, to be refused with an explanation when its token is to be attached.
pub(crate) struct Credentials {
    pub(crate) tokens: PerIdentity<Tokens>,
    /// The identities that have a probe under way.
    pub(super) probing: Vec<IdentityId>,
}

impl Credentials {
    /// It is the first gate of its pool, and is never removed.
    pub(crate) const KEY: GateKey = GateKey::FIRST;

    pub(crate) fn new() -> Self {
        Self { tokens: PerIdentity::new(), probing: Vec::new() }
    }

    pub(crate) fn of(state: &mut State) -> Option<(&mut Self, &mut Identities, &mut GateContext)> {
        state.gate(Self::KEY)
    }

    /// Fails if an identity of another name is the same application as `tokens`.
    pub(crate) fn check_distinct(
        state: &mut State,
        name: &str,
        tokens: &Tokens,
    ) -> Result<(), ConfigError> {
        let Some((credentials, identities, _)) = Self::of(state) else { return Ok(()) };
        let same = credentials.tokens.iter().filter(|(_, other)| other.is_same_application(tokens));
        match same.map(|(id, _)| &identities[id].name).find(|other| *other != name) {
            None => Ok(()),
            Some(other) => Err(ConfigError::new(format!(
                "identities `{other}` and `{name}` are the same application, so they share one set \
                 of limits; give each its own app registration"
            ))),
        }
    }

    /// Gives an identity other tokens, or none.
    pub(crate) fn replace(state: &mut State, id: IdentityId, tokens: Option<Tokens>) {
        let Some((credentials, identities, cx)) = Self::of(state) else { return };
        let mut old = credentials.tokens.remove(id);
        (identities[id].has_credential, identities[id].sign_in_failure) = (tokens.is_some(), None);
        if let Some(mut tokens) = tokens {
            if let Some(old) = &mut old {
                tokens.inherit(old, &identities[id], cx);
            }
            credentials.tokens.get_or_insert_with(id, || tokens);
        }
        cx.effects.discard(old);
        cx.effects.has_changed = true;
    }
}

impl PoolGate for Credentials {
    fn check(
        &mut self,
        identity: &mut Identity,
        _: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        self.tokens.get_mut(identity.id).map_or(Ok(()), |tokens| tokens.check(identity, cx))
    }

    fn confirm(
        &mut self,
        attempt: &Attempt,
        _: &RequestHead<'_>,
        _: &Waker,
        cx: &mut GateContext,
    ) -> Confirmation {
        match self.tokens.get(attempt.identity) {
            Some(tokens) if !tokens.serves(attempt, cx.now) => Confirmation::Denied,
            tokens => Confirmation::Granted(tokens.and_then(Tokens::header)),
        }
    }

    fn on_finish(
        &mut self,
        identity: &mut Identity,
        attempt: &Attempt,
        outcome: &AttemptOutcome,
        cx: &mut GateContext,
    ) {
        if let Some((tokens, verdict)) = self.tokens.get_mut(identity.id).zip(outcome.verdict) {
            tokens.on_verdict(verdict, attempt, identity, cx);
        }
    }

    fn on_report(&mut self, identity: &mut Identity, report: Report, _: &mut GateContext) {
        if let (Some(tokens), Report::Recovered) = (self.tokens.get_mut(identity.id), report) {
            tokens.forget_failures(identity);
        }
    }

    fn on_alarm(&mut self, identities: &mut Identities, cx: &mut GateContext) {
        for identity in mem::take(&mut cx.probes) {
            if !self.probing.contains(&identity) {
                self.probing.push(identity);
                let probe = Probe { shared: cx.shared.clone(), identity, verdict: None };
                cx.effects.tasks.push(Box::pin(probe.run()));
            }
        }
        if cx.is_shut_down {
            return;
        }
        for identity in identities.iter() {
            if let Some(tokens) = self.tokens.get_mut(identity.id) {
                tokens.on_alarm(identity, cx);
            }
        }
    }
}
