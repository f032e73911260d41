use super::Dataverse;
use crate::{Config, ConfigError, ConnectionString, auth::TokenSource};
use futures_util::future::try_join_all;
use std::time::Duration;
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(30);

impl Dataverse {
    /// Makes the identities those of `config`, without a pause in service: adds the new, removes the
    /// missing, and gives the others their credentials anew. Its other settings are ignored.
    ///
    /// If `config` could not start a stack for this environment, or one of its identities gets no
    /// token, nothing changes.
    pub async fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        let (pool, identities) = (self.pool(), &config.identities);
        let trial = Self::builder().url(&self.origin().to_string()).transport(self.0.stack.clone());
        trial
            .config(Config { identities: identities.clone(), ..Config::default() })
            .build_pool()?;
        if identities.is_empty() {
            return Err(ConfigError::new("the new settings have no identity"));
        }

        if let Some(environment) = pool.environment() {
            let sign_in = async |(name, identity): (&String, &ConnectionString)| {
                let cause = match timeout(PATIENCE, identity.credential().fetch(environment)).await
                {
                    Ok(Ok(_)) => return Ok(()),
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => "no token came in time".to_owned(),
                };
                Err(ConfigError::new(format!("identity `{name}` cannot sign in: {cause}")))
            };
            let attempts: Vec<_> = identities.iter().map(sign_in).collect();
            try_join_all(attempts).await?;
        }

        // One that must wait is an application that has moved here from another name.
        let known: Vec<_> =
            pool.snapshot().identities.into_iter().map(|identity| identity.name).collect();
        let apply = |name: &str| {
            let credential = || identities[name].credential();
            pool.set_credential(name, credential())
                .or_else(|_| pool.add_with_credential(name, credential()))
        };
        let waiting: Vec<_> = identities.keys().filter(|name| apply(name).is_err()).collect();
        for name in known.iter().filter(|name| {
            !identities.contains_key(&***name) || waiting.iter().any(|w| ***w == ***name)
        }) {
            pool.remove(name)?;
        }
        waiting.into_iter().try_for_each(|name| apply(name))
    }
}
