use dataverse_tower::{Config, ConfigError, Dataverse};
use std::path::PathBuf;

/// Where the identities come from.
#[derive(Clone, clap::Args)]
pub(crate) struct Source {
    /// Read the identities from this TOML file, and not from the environment
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Source {
    pub(crate) fn connect(&self) -> Result<Dataverse, ConfigError> {
        Dataverse::builder().config(self.read()?).build()
    }

    pub(crate) fn read(&self) -> Result<Config, ConfigError> {
        self.config.as_ref().map_or_else(Config::from_env, Config::from_file)
    }
}
