//! Finds out by `WhoAmI` whose limits an identity spends.

use super::{Handle, Worker};
use crate::{
    Backoff,
    admission::{Closed, GateContext, Identity, IdentityId, Report, Severity, Shared, State},
    classify::{Classify, DataverseClassifier, Signals, Verdict},
    credentials::{Credentials, ask_as},
    shared::Scope,
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

const NO_CREDENTIAL: &str = "a shared budget must know the identity's user; give the identity a \
    credential, or give its scope with SharedBudget::scope";

type Found = Result<(Scope, Signals), (Option<Verdict>, String)>;

#[derive(Default)]
pub(super) struct Discovery {
    pub(super) scope: Option<Scope>,
    /// Shared with the task that asks, so that a task for an earlier credential can be told apart.
    asking: Option<Arc<()>>,
    /// The failures in a row, and when to try again.
    failures: Option<(u32, Instant)>,
}

impl Worker {
    /// The identity's scope, once it is known.
    pub(super) fn poll_scope(
        &mut self,
        handle: &Handle,
        identity: &mut Identity,
        cx: &mut GateContext,
    ) -> Result<Scope, Closed> {
        let discovery = self.identities.get_or_insert_with(identity.id, Discovery::default);
        if discovery.scope.is_none() {
            discovery.scope = self.settings.scopes.get(&*identity.name).copied();
        }
        if let Some(scope) = discovery.scope {
            return Ok(scope);
        }
        if !identity.has_credential {
            identity.last_failure = Some(NO_CREDENTIAL.into());
            return Err(Closed::new(Severity::Quarantined, "no identity can sign in"));
        }
        let failing = Closed::new(Severity::Broken, "every identity is failing");
        let waiting = match discovery.failures {
            Some((_, at)) if cx.now < at => return Err(failing.until(at)),
            Some(_) => failing,
            None => Closed::new(Severity::Pending, "signing in is still under way"),
        };
        if discovery.asking.is_none()
            && let Some(pool) = cx.shared.upgrade()
        {
            let task = Task {
                worker: handle.clone(),
                pool,
                identity: identity.id,
                mark: discovery.asking.insert(Arc::default()).clone(),
                answer: None,
            };
            cx.effects.tasks.push(Box::pin(task.run()));
        }
        Err(waiting)
    }
}

/// Reports when it is dropped, so that nothing can leave the identity waiting.
struct Task {
    worker: Handle,
    pool: Arc<Shared>,
    identity: IdentityId,
    mark: Arc<()>,
    answer: Option<Found>,
}

impl Task {
    async fn run(mut self) {
        self.answer = Some(ask(&self.pool, self.identity).await);
    }

    fn report(&mut self, state: &mut State) {
        let mut worker = self.worker.lock();
        let discovery = worker.identities.get_or_insert_with(self.identity, Discovery::default);
        if discovery.asking.take_if(|mark| Arc::ptr_eq(mark, &self.mark)).is_none() {
            return;
        }
        let Some((credentials, identities, cx)) = Credentials::of(state) else { return };
        let identity = &mut identities[self.identity];
        match self.answer.take().unwrap_or_else(|| Err((None, "no answer came".into()))) {
            Ok((scope, signals)) => {
                (discovery.scope, identity.last_failure) = (Some(scope), None);
                identity.observe(signals);
            }
            Err((Some(Verdict::Throttled(throttle)), _)) if throttle.pauses_identity() => {
                identity.throttled(throttle, cx.next_serial(), cx);
            }
            Err((verdict, cause)) => {
                let repeats =
                    discovery.failures.map_or(0, |(repeats, _)| repeats.saturating_add(1));
                let delay = match (verdict, credentials.tokens.get_mut(self.identity)) {
                    // The next try waits for a new token, and those are spaced out.
                    (Some(Verdict::Unauthorized | Verdict::Disowned), Some(tokens)) => {
                        tokens.doubt();
                        Duration::ZERO
                    }
                    _ => Backoff::COOLDOWN.delay(repeats),
                };
                discovery.failures = Some((repeats, cx.now + delay));
                identity.last_failure = Some(format!("WhoAmI failed: {cause}").into());
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.pool.clone().with(|state| {
            self.report(state);
            state.reconsider();
        });
    }
}

async fn ask(pool: &Shared, identity: IdentityId) -> Found {
    let (result, verdict) = ask_as(pool, identity).await;
    let (head, mut body) =
        result.map_err(|error| (verdict, error.message().to_owned()))?.into_parts();
    let scope = serde_json::from_slice(&body.buffer(64 * 1024).await)
        .ok()
        .filter(|_| head.status.is_success());
    let unusable = || (verdict, format!("it was answered with {}, and no user", head.status));
    Ok((scope.ok_or_else(unusable)?, DataverseClassifier.signals(&head.headers)))
}

/// A new credential may be another user's.
pub(super) fn is_outdated_by(report: Report) -> bool {
    matches!(report, Report::Replaced | Report::Recovered)
}
