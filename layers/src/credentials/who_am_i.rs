//! Asks `WhoAmI` outside every stack.

use super::Credentials;
use crate::{
    Environment, Error, ErrorKind,
    admission::{IdentityId, Report, Severity, Shared, State},
    classify::{self, Classified, DataverseClassifier},
    verdict::Verdict,
};
use http::{HeaderValue, header};
use std::{sync::Weak, time::Duration};
use tokio::time::{sleep, sleep_until, timeout};

const TIMEOUT: Duration = Duration::from_secs(30);

/// How often to ask again for a token that is due, since nothing else may be asking for it.
const TOKEN_POLL_PERIOD: Duration = Duration::from_secs(1);

pub(super) async fn ask(token: HeaderValue, environment: &Environment) -> Classified {
    let mut request = environment.who_am_i();
    request.headers_mut().insert(header::AUTHORIZATION, token);
    let uri = request.uri().clone();
    let result = timeout(TIMEOUT, environment.transport().send(request)).await;
    let mut result = result.unwrap_or(Err(Error::unknown(ErrorKind::TimedOut, "no answer came")));
    if let Ok(response) = &mut result {
        response.body_mut().set_timeouts(TIMEOUT, None);
    }
    classify::in_full(result, uri.path(), &DataverseClassifier).await
}

/// Asks as an identity of the pool, once it has a token and is not paused.
pub(crate) async fn ask_as(shared: &Shared, id: IdentityId) -> Classified {
    loop {
        let signed_in = tokio::select! {
            biased;
            signed_in = shared.until(|state| token_of(state, id)) => signed_in,
            () = sleep(TOKEN_POLL_PERIOD) => continue,
        };
        let pause_end =
            shared.with(|state| state.identities[id].pause_end().filter(|&end| state.cx.now < end));
        match (signed_in, pause_end) {
            (Err(error), _) => return (Err(error), None),
            (Ok(_), Some(end)) => sleep_until(end).await,
            (Ok((token, environment)), None) => return ask(token, &environment).await,
        }
    }
}

/// `None` while the token is on its way.
fn token_of(
    state: &mut State,
    id: IdentityId,
) -> Option<Result<(HeaderValue, Environment), Error>> {
    let no_token = || Error::not_sent(ErrorKind::Broken, "the identity has no token");
    let (credentials, identities, cx) = Credentials::of(state)?;
    let Some(tokens) = credentials.tokens.get_mut(id).filter(|_| !cx.is_shut_down) else {
        return Some(Err(no_token()));
    };
    match tokens.check(&identities[id], cx) {
        Ok(()) => Some(Ok((tokens.header()?, tokens.environment().clone()))),
        Err(closed) if closed.severity() == Severity::Pending => None,
        Err(_) => Some(Err(no_token())),
    }
}

/// Finds out whether the server answers an identity at all. It reports when it is dropped, so that
/// no gate is left waiting.
pub(super) struct Probe {
    pub(super) shared: Weak<Shared>,
    pub(super) identity: IdentityId,
    pub(super) verdict: Option<Verdict>,
}

impl Probe {
    pub(super) async fn run(mut self) {
        if let Some(shared) = self.shared.upgrade() {
            self.verdict = ask_as(&shared, self.identity).await.1;
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let Some(shared) = self.shared.upgrade() else { return };
        shared.with(|state| {
            if let Some((credentials, ..)) = Credentials::of(state) {
                credentials.probing.retain(|&other| other != self.identity);
            }
            let report = match self.verdict {
                None | Some(Verdict::Unreachable | Verdict::Failed | Verdict::Interrupted) => {
                    Report::ProbeFailed
                }
                Some(Verdict::Throttled(throttle)) => {
                    let cx = &state.cx;
                    state.identities[self.identity].throttled(throttle, cx.next_serial(), cx);
                    Report::ProbeAnswered
                }
                Some(_) => Report::ProbeAnswered,
            };
            state.report(self.identity, report);
        });
    }
}
