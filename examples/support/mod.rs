//! The environment that the examples run against.

use dataverse_emulator::{Emulator, Profile, Server};
use dataverse_tower::{Builder, Dataverse, budget::Budget};
use std::time::Duration;
use tower::BoxError;

pub(crate) const REQUESTS_PER_SECOND: usize = 100;
const WINDOW: Duration = Duration::from_secs(1);

/// An emulated Dataverse and Entra on a loopback port, over HTTPS. Its window is one second, in
/// place of five minutes, so that throttling comes and goes while you watch.
pub(crate) struct Demo {
    pub(crate) emulator: Emulator,
    pub(crate) server: Server,
}

impl Demo {
    pub(crate) async fn start() -> Result<Self, BoxError> {
        let emulator = Emulator::new(Profile {
            requests: REQUESTS_PER_SECOND,
            window: WINDOW,
            ..Profile::sandbox()
        });
        Ok(Self { server: emulator.serve_https().await?, emulator })
    }

    /// Registers an application user for each name. With a real environment, use
    /// `Dataverse::from_env()` or `pool_from_env()` in place of this.
    pub(crate) fn builder(&self, identities: &[&str]) -> Builder {
        let url = self.server.url();
        let builder = Dataverse::builder().authority_host(url).trust(self.server.certificate_pem());
        identities.iter().fold(builder.budget(Budget::learned().window(WINDOW)), |builder, name| {
            builder.connection_string(name, &self.emulator.add_user(name).connection_string(url))
        })
    }

    /// Fails unless the server holds exactly this many accounts.
    pub(crate) fn expect_accounts(&self, expected: usize) -> Result<(), BoxError> {
        let (stored, refused) =
            (self.emulator.rows("accounts").len(), self.emulator.usage().refused);
        println!("The emulator holds {stored} accounts, and throttled {refused} requests.");
        if stored == expected {
            Ok(())
        } else {
            Err(format!("expected {expected} accounts").into())
        }
    }
}
