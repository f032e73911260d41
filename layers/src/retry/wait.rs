//! The waits between attempts.

use crate::{
    Pool,
    admission::{IdentityId, State},
    credentials::Credentials,
};
use smol_str::SmolStr;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// A probe that ended this recently is not repeated.
const PROBE_VALIDITY: Duration = Duration::from_secs(1);

/// What must happen before the next attempt.
#[derive(Clone, Copy)]
pub(super) enum Plan {
    ReplayAfter(Duration),
    /// The auth layer is checking the identity. The request is replayed if it gets quarantined.
    AwaitCheck,
    /// The request has no attempts left. It is replayed after the delay only if the server is down.
    AwaitProbe(Duration),
}

/// How a wait between attempts ended.
pub(super) enum RetryDecision {
    Replay,
    /// The server is down, so the failures so far were not the request's own.
    ReplayAfterOutage,
    /// The identity is fine, so it was the request that was rejected.
    IdentityCleared,
    GiveUp,
}

/// Carries out `plan`. `sender` is the pool and the identity of the last attempt, if it had any.
pub(super) async fn wait(
    plan: Plan,
    sender: Option<(Pool, SmolStr)>,
    time_left: Duration,
) -> RetryDecision {
    match (plan, sender) {
        (Plan::ReplayAfter(delay), sender) => {
            back_off(delay, sender.as_ref().map(|(pool, _)| pool)).await;
            RetryDecision::Replay
        }
        (Plan::AwaitCheck, Some((pool, identity))) => {
            let checked = pool.shared().until(|state| after_check(state, &identity));
            timeout(time_left, checked).await.unwrap_or(RetryDecision::GiveUp)
        }
        (Plan::AwaitProbe(delay), Some((pool, identity))) => {
            if timeout(time_left, is_down(&pool, &identity)).await != Ok(true) {
                return RetryDecision::GiveUp;
            }
            back_off(delay, Some(&pool)).await;
            RetryDecision::ReplayAfterOutage
        }
        (_, None) => RetryDecision::GiveUp,
    }
}

async fn back_off(delay: Duration, pool: Option<&Pool>) {
    match pool {
        _ if delay.is_zero() => {}
        None => sleep(delay).await,
        // A shutdown cuts the sleep short, and the queue then refuses the replay.
        Some(pool) => {
            let shutdown = pool.shared().until(|state| state.cx.is_shut_down.then_some(()));
            let _ = timeout(delay, shutdown).await;
        }
    }
}

fn after_check(state: &mut State, name: &str) -> Option<RetryDecision> {
    let Ok(id) = state.identities.named(name) else { return Some(RetryDecision::Replay) };
    let (credentials, identities, cx) = Credentials::of(state)?;
    match credentials.tokens.get(id) {
        _ if identities[id].quarantine_cause(cx.now).is_some() => Some(RetryDecision::Replay),
        _ if cx.is_shut_down => Some(RetryDecision::GiveUp),
        Some(tokens) if tokens.awaits_check() => None,
        _ => Some(RetryDecision::IdentityCleared),
    }
}

/// Whether a probe fails too. False for an identity that the pool cannot probe.
async fn is_down(pool: &Pool, name: &str) -> bool {
    let asked = Instant::now();
    let result = |state: &State, id: IdentityId| {
        let (ended, is_answered) = state.identities[id].last_probe?;
        (asked < ended + PROBE_VALIDITY).then_some(!is_answered)
    };
    let id = pool.with(|state| {
        let id =
            state.identities.named(name).ok().filter(|&id| state.identities[id].has_credential)?;
        if result(state, id).is_none() {
            state.cx.probe(id);
        }
        Some(id)
    });
    let Some(id) = id else { return false };
    pool.shared().until(|state| result(state, id)).await
}
