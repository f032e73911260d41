use super::Dataverse;
use crate::{Config, ConfigError};

impl Dataverse {
    /// Makes the identities those of `config`, without a pause in service: adds the new, removes the
    /// missing, and gives the others their credentials anew. Its other settings are ignored.
    ///
    /// If `config` could not start a stack for this environment, nothing changes.
    pub fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        let (pool, identities) = (self.pool(), &config.identities);
        let trial = Self::builder().url(&self.origin().to_string()).transport(self.0.stack.clone());
        trial
            .config(Config { identities: identities.clone(), ..Config::default() })
            .build_pool()?;
        if identities.is_empty() {
            return Err(ConfigError::new("the new settings have no identity"));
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
