#[cfg(feature = "config-file")]
mod file;

use crate::{Builder, ConfigError, ConnectionString, Pool};
use serde::Deserialize;
use std::{collections::BTreeMap, env, ffi::OsString, fmt, path::PathBuf};

/// The settings of one pool, from environment variables or through serde.
///
/// | Variable | Field |
/// |---|---|
/// | `DATAVERSE_CONNECTION_STRING` | the identity `default` |
/// | `DATAVERSE_CONNECTION_STRING_<NAME>` | the identity `<name>` |
/// | `DATAVERSE_SHARED_BUDGET` | `shared_budget` |
/// | `AZURE_AUTHORITY_HOST` | `authority_host` |
/// | `SSL_CERT_FILE` | `ssl_cert_file` |
///
/// ```
/// # use dataverse_tower::{Config, Dataverse};
/// let config: Config = serde_json::from_str(r#"{
///     "identities": { "a": "Url=https://contoso.crm.dynamics.com;ClientId=1;ClientSecret=x" }
/// }"#)?;
/// let dataverse = Dataverse::builder().config(config).build()?;
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The name of the pool in metrics and logs.
    pub name: Option<String>,
    /// The identities, by name. All must be of one environment.
    pub identities: BTreeMap<String, ConnectionString>,
    /// The [store](crate::store::open) through which processes share their limits.
    pub shared_budget: Option<String>,
    /// Where to sign in, if not at the Entra authority of the environment's cloud.
    pub authority_host: Option<String>,
    /// A PEM file of root certificates to trust, for Entra and Dataverse alike.
    pub ssl_cert_file: Option<PathBuf>,
}

impl Config {
    /// Reads the variables that start with `DATAVERSE`.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::from_vars("DATAVERSE", env::vars_os())
    }

    /// The settings in the variables, other than identities.
    #[cfg(feature = "config-file")]
    fn of_process() -> Result<Self, ConfigError> {
        let is_identity = |name: &OsString| name.to_string_lossy().contains("_CONNECTION_STRING");
        Self::read_vars("DATAVERSE", env::vars_os().filter(|(name, _)| !is_identity(name)))
    }

    /// Reads `vars`, such as [`std::env::vars_os`], with `prefix` in place of `DATAVERSE`. The
    /// pool is named after the prefix. An empty variable counts as unset.
    pub fn from_vars<K, V>(
        prefix: &str,
        vars: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, ConfigError>
    where
        K: Into<OsString>,
        V: Into<OsString>,
    {
        let vars = vars.into_iter().map(|(variable, value)| (variable.into(), value.into()));
        let config = Self::read_vars(prefix, vars)?;
        match config.identities.is_empty() {
            false => Ok(config),
            true => Err(ConfigError::new(format!(
                "set {prefix}_CONNECTION_STRING, or {prefix}_CONNECTION_STRING_<NAME> for each identity, to \
                 AuthType=ClientSecret;Url=https://<org>.crm.dynamics.com;ClientId=<id>;ClientSecret=<secret>"
            ))),
        }
    }

    fn read_vars(
        prefix: &str,
        vars: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ConfigError> {
        let stem = format!("{prefix}_CONNECTION_STRING");
        let mut config = Self { name: Some(prefix.to_lowercase()), ..Self::default() };
        for (variable, value) in vars {
            let Some(variable) = variable.to_str().filter(|_| !value.is_empty()) else { continue };
            let invalid =
                |cause: &dyn fmt::Display| ConfigError::new(format!("{variable}: {cause}"));
            let text = || value.to_str().ok_or_else(|| invalid(&"the value is not UTF-8"));
            let identity = match variable.strip_prefix(&stem) {
                Some("") => Some("default"),
                suffix => suffix.and_then(|suffix| suffix.strip_prefix('_')),
            };
            if let Some(name) = identity {
                let identity = text()?.parse().map_err(|error| invalid(&error))?;
                if config.identities.insert(name.to_lowercase(), identity).is_some() {
                    return Err(invalid(&"another variable gives an identity of the same name"));
                }
            } else if variable.strip_prefix(prefix) == Some("_SHARED_BUDGET") {
                config.shared_budget = Some(text()?.to_owned());
            } else if variable == "AZURE_AUTHORITY_HOST" {
                config.authority_host = Some(text()?.to_owned());
            } else if variable == "SSL_CERT_FILE" {
                config.ssl_cert_file = Some(value.into());
            }
        }
        Ok(config)
    }
}

/// Without the store's URL, which can hold a password.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("name", &self.name)
            .field("identities", &self.identities)
            .field("authority_host", &self.authority_host)
            .finish_non_exhaustive()
    }
}

/// The pool that [`Config::from_env`] describes, for a stack of your own.
pub fn pool_from_env() -> Result<Pool, ConfigError> {
    Builder::default().config(Config::from_env()?).build_pool()
}
