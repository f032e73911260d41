use super::Dataverse;
use crate::{Body, Incidental, Operation, Pinned, ReadBody, Receipt, WaitLimit, api::WhoAmI};
use futures_util::{StreamExt, future::join_all, stream};
use http::Request;
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};
use tower::BoxError;
use uuid::Uuid;

const IDENTITIES_AT_ONCE: usize = 16;
const CONNECTIONS_PER_IDENTITY: usize = 4;
const PATIENCE: Duration = Duration::from_secs(30);

/// Keeps workers that start together from reaching Entra together.
const MOST_JITTER: Duration = Duration::from_millis(20);

/// An identity that has signed in and been answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SignedIn {
    /// Its name in the pool.
    pub identity: Arc<str>,
    /// The id of its application user.
    pub user_id: Uuid,
    /// The id of the organization.
    pub organization_id: Uuid,
    /// How long its `WhoAmI` took, once admitted.
    pub latency: Duration,
}

/// Identities that do not work, or that do not belong together.
#[derive(Clone)]
#[non_exhaustive]
pub struct WarmUpError {
    /// The name of each such identity, and what is wrong with it.
    pub problems: Vec<(Arc<str>, String)>,
    /// The others, which can be used.
    pub signed_in: Vec<SignedIn>,
}

impl Dataverse {
    /// Gets every identity a token and a few open connections, and checks by `WhoAmI` that they
    /// are distinct users of one organization.
    ///
    /// It is optional: without it the first requests pay for the same, and are sent before the
    /// server's parallelism hint is known. It only reads, works on 16
    /// identities at a time, and waits at most 30 seconds for any one to be admitted.
    pub async fn warm_up(&self) -> Result<Vec<SignedIn>, WarmUpError> {
        let names: Vec<_> = self.pool().snapshot().identities.into_iter().map(|i| i.name).collect();
        let warming: Vec<_> = names.iter().map(|name| self.warm_up_one(name)).collect();
        let results: Vec<_> = stream::iter(warming).buffered(IDENTITIES_AT_ONCE).collect().await;

        let (mut signed_in, mut problems) = (Vec::new(), Vec::new());
        for (name, result) in names.iter().zip(results) {
            match result.and_then(|identity| check_against(&signed_in, identity)) {
                Ok(identity) => signed_in.push(identity),
                Err(problem) => problems.push((name.clone(), problem)),
            }
        }
        if problems.is_empty() { Ok(signed_in) } else { Err(WarmUpError { problems, signed_in }) }
    }

    async fn warm_up_one(&self, name: &Arc<str>) -> Result<SignedIn, String> {
        sleep(MOST_JITTER.mul_f64(fastrand::f64())).await;
        let ask = || async { self.who_am_i(name).await.map_err(|error| error.to_string()) };
        // Calls that overlap each open a connection, which then stays in the pool.
        let (first, others) =
            tokio::join!(ask(), join_all((1..CONNECTIONS_PER_IDENTITY).map(|_| ask())));
        others.into_iter().fold(first, Result::or)
    }

    async fn who_am_i(&self, name: &Arc<str>) -> Result<SignedIn, BoxError> {
        let request = Request::get("/api/data/v9.2/WhoAmI")
            .extension(Pinned::to(name.clone()))
            .extension(WaitLimit::Total(PATIENCE))
            .extension(Operation::new("warm_up"))
            .extension(Incidental)
            .extension(ReadBody)
            .body(Body::empty())?;
        let started = Instant::now();
        let (head, body) = self.send(request).await?.into_parts();
        let waited = head.extensions.get().map(Receipt::waited).unwrap_or_default();
        let latency = started.elapsed().saturating_sub(waited);
        if !head.status.is_success() {
            let trouble = self.pool().snapshot().identity(name).and_then(|i| i.trouble.clone());
            let status = || format!("WhoAmI was answered with {}", head.status);
            return Err(trouble.map_or_else(status, |trouble| trouble.to_string()).into());
        }
        let WhoAmI { user_id, organization_id, .. } = serde_json::from_slice(&body.bytes().await?)
            .map_err(|_| "the answer to WhoAmI is not Dataverse's; check the URL")?;
        Ok(SignedIn { identity: name.clone(), user_id, organization_id, latency })
    }
}

fn check_against(others: &[SignedIn], identity: SignedIn) -> Result<SignedIn, String> {
    for other in others {
        let name = &other.identity;
        if other.organization_id != identity.organization_id {
            return Err(format!(
                "it is in another organization than `{name}`; give each organization a pool"
            ));
        }
        if other.user_id == identity.user_id {
            return Err(format!(
                "it is the same user as `{name}`, so they share one set of limits; give each its own \
                 app registration"
            ));
        }
    }
    Ok(identity)
}

impl fmt::Display for WarmUpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("warm-up failed")?;
        self.problems
            .iter()
            .try_for_each(|(name, problem)| write!(f, "; identity `{name}`: {problem}"))
    }
}

/// The bare message, since `main` prints its error with `Debug`.
impl fmt::Debug for WarmUpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for WarmUpError {}
