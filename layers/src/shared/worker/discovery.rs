//! Finds out by `WhoAmI` whose limits an identity spends.

use super::{Handle, Worker};
use crate::{
    Environment, Pool,
    admission::{Closed, Cx, Reason, Report, State},
    auth::poll_token,
    classify::{self, Classify, DataverseClassifier, Signals, Verdict},
    clock::Backoff,
    pool::{Identity, IdentityId},
    shared::Scope,
};
use http::{HeaderValue, header};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, timeout};

const PATIENCE: Duration = Duration::from_secs(30);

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
        cx: &mut Cx,
    ) -> Result<Scope, Closed> {
        let discovery = self.identities.get_or_insert_with(identity.id, Discovery::default);
        if discovery.scope.is_none() {
            discovery.scope = self.settings.scopes.get(&*identity.name).copied();
        }
        if let Some(scope) = discovery.scope {
            return Ok(scope);
        }
        let waiting = if discovery.failures.is_some() { Reason::Broken } else { Reason::SigningIn };
        if let Some((_, at)) = discovery.failures.filter(|&(_, at)| cx.now < at) {
            return Err(Closed::until(Reason::Broken, at).binding());
        }
        if discovery.asking.is_none() && identity.pause_end().is_none_or(|end| end <= cx.now) {
            let Some((token, pool)) = poll_token(identity, cx)?.zip(self.pool.upgrade()) else {
                identity.last_failure = Some(NO_CREDENTIAL.into());
                return Err(Closed::because(Reason::Quarantined));
            };
            let task = Task {
                worker: handle.clone(),
                pool: Pool(pool),
                identity: identity.id,
                mark: discovery.asking.insert(Arc::default()).clone(),
                answer: None,
            };
            cx.effects.jobs.push(Box::pin(task.run(token)));
        }
        Err(Closed::because(waiting).binding())
    }
}

/// Reports when it is dropped, so that nothing can leave the identity waiting.
struct Task {
    worker: Handle,
    pool: Pool,
    identity: IdentityId,
    mark: Arc<()>,
    answer: Option<Found>,
}

impl Task {
    async fn run(mut self, token: HeaderValue) {
        if let Some(environment) = self.pool.environment() {
            self.answer = timeout(PATIENCE, ask(environment, token)).await.ok();
        }
    }

    fn report(&mut self, state: &mut State) {
        let mut worker = self.worker.lock();
        let discovery = worker.identities.get_or_insert_with(self.identity, Discovery::default);
        if discovery.asking.take_if(|mark| Arc::ptr_eq(mark, &self.mark)).is_none() {
            return;
        }
        let (identity, cx) = (&mut state.identities[self.identity], &mut state.cx);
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
                let delay = match (verdict, &mut identity.tokens) {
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
        self.pool.clone().0.with(|state| {
            self.report(state);
            state.reconsider();
        });
    }
}

async fn ask(environment: &Environment, token: HeaderValue) -> Found {
    let mut request = environment.who_am_i();
    request.headers_mut().insert(header::AUTHORIZATION, token);
    let classifier: Arc<dyn Classify> = Arc::new(DataverseClassifier);
    let result = environment.transport().send(request).await;
    let (result, verdict) = classify::in_full(result, "", &classifier).await;
    let (head, mut body) =
        result.map_err(|error| (verdict, error.message().to_owned()))?.into_parts();
    let scope = serde_json::from_slice(&body.buffer(64 * 1024).await)
        .ok()
        .filter(|_| head.status.is_success());
    let unusable = || (verdict, format!("it was answered with {}, and no user", head.status));
    Ok((scope.ok_or_else(unusable)?, classifier.signals(&head.headers)))
}

/// A new credential may be another user's.
pub(super) fn is_outdated_by(report: Report) -> bool {
    matches!(report, Report::Replaced | Report::Recovered)
}
