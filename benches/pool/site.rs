//! An emulator with no limits in the way, on a thread of its own.

use dataverse_emulator::{Cost, Emulator, Profile, Server};
use dataverse_tower::{Builder, Dataverse};
use std::{thread, time::Duration};
use tokio::sync::oneshot;

pub(crate) struct Site {
    pub(crate) emulator: Emulator,
    pub(crate) server: Server,
    _stop: oneshot::Sender<()>,
}

impl Site {
    pub(crate) async fn start(service_ms: u64) -> Self {
        let emulator = Emulator::new(Profile {
            requests: 1 << 30,
            execution_time: Duration::from_secs(999_999),
            concurrent: 1000,
            slots: 1000,
            rtt: Duration::ZERO,
            ..Profile::sandbox()
        });
        emulator.keep_calls(0);
        emulator.set_cost(move |_| Cost::millis(service_ms));
        let ((started, server), (_stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let served = emulator.clone();
        thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                started.send(served.serve_https().await.unwrap()).unwrap();
                stopped.await.ok()
            })
        });
        Self { emulator, server: server.await.unwrap(), _stop }
    }

    pub(crate) fn builder(&self, identities: usize) -> Builder {
        let url = self.server.url();
        let builder = Dataverse::builder().authority_host(url).trust(self.server.certificate_pem());
        (0..identities).map(|number| number.to_string()).fold(builder, |builder, name| {
            builder.connection_string(&name, &self.emulator.add_user(&name).connection_string(url))
        })
    }
}
