//! The task that fetches a token, and checks a doubted identity with it.

use super::{Token, TokenError, TokenSource, tokens, who_am_i::ask};
use crate::{
    Environment,
    admission::{IdentityId, Shared},
    verdict::Verdict,
};
use http::HeaderValue;
use std::{
    sync::{Arc, Weak},
    time::Duration,
};
use tokio::time::{sleep, timeout};

const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Signer {
    pub(super) source: Box<dyn TokenSource>,
    pub(super) environment: Environment,
}

pub(super) enum Renewed {
    Fetched(Token),
    /// `WhoAmI` did not reject the identity. The token is there if it is a new one.
    Checked(Option<Token>, Option<Verdict>),
    Rejected(TokenError),
    Failed(TokenError),
}

/// Reports to the pool when dropped, so that not even a panic leaves the identity waiting.
pub(super) struct Renewal {
    signer: Arc<Signer>,
    pool: Weak<Shared>,
    identity: IdentityId,
    check: bool,
    result: Option<Renewed>,
}

impl Renewal {
    pub(super) fn new(
        signer: Arc<Signer>,
        pool: Weak<Shared>,
        identity: IdentityId,
        check: bool,
    ) -> Self {
        Self { signer, pool, identity, check, result: None }
    }

    /// A check tries the `held` token first, and fetches another only if that one is refused.
    pub(super) async fn run(mut self, held: Option<HeaderValue>) {
        let Signer { source, environment, .. } = &*self.signer;
        if let Some(held) = held {
            let verdict = ask(held, environment).await.1;
            if verdict != Some(Verdict::Unauthorized) {
                self.result = Some(conclude_check(None, verdict));
                return;
            }
        }
        let fetched = loop {
            let fetched = timeout(FETCH_TIMEOUT, source.fetch(environment)).await;
            // A pause may have begun meanwhile, and the token may not outlast it.
            match self.pause_before_check().filter(|_| matches!(fetched, Ok(Ok(_)))) {
                Some(left) => sleep(left).await,
                None => break fetched,
            }
        };
        self.result = Some(match fetched {
            Ok(Ok(token)) if self.check => {
                let verdict = ask(token.header.clone(), environment).await.1;
                conclude_check(Some(token), verdict)
            }
            Ok(Ok(token)) => Renewed::Fetched(token),
            Ok(Err(error)) => Renewed::Failed(error),
            Err(_) => Renewed::Failed(TokenError::transient("no token came within 30 s")),
        });
    }

    fn pause_before_check(&self) -> Option<Duration> {
        self.pool.upgrade().filter(|_| self.check)?.with(|state| {
            let name = &state.identities[self.identity].name;
            state.snapshot().identity(name)?.paused_for
        })
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let result = self.result.take().unwrap_or_else(|| {
            Renewed::Failed(TokenError::transient("the token fetch panicked or lost its runtime"))
        });
        pool.with(|state| tokens::renewed(state, self.identity, &self.signer, result));
    }
}

fn conclude_check(token: Option<Token>, verdict: Option<Verdict>) -> Renewed {
    match verdict {
        Some(Verdict::Unauthorized) => Renewed::Rejected(TokenError::permanent(
            "Dataverse refuses its fresh tokens (401); check that the credential is for this \
             environment's tenant and URL",
        )),
        Some(Verdict::Disowned) => Renewed::Rejected(TokenError::permanent(
            "the application is not an enabled user of this environment (403); add it as an \
             application user with a security role in the Power Platform admin center",
        )),
        verdict => Renewed::Checked(token, verdict),
    }
}
