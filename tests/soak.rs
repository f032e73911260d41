//! The stack over real sockets, under faults, for ten minutes.
#![cfg(target_os = "linux")]

use dataverse_emulator::{Emulator, Fault, Profile};
use dataverse_tower::{BatchLayer, Dataverse, shared::SharedBudget, store::SqliteStore};
use fastrand::Rng;
use serde_json::{Value, json};
use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{sleep, timeout};

static SUCCEEDED: AtomicU64 = AtomicU64::new(0);

/// The most that the process, with its emulator, held during one minute.
#[derive(Clone, Copy, Debug, Default)]
struct Peak {
    kib: usize,
    tasks: usize,
    files: usize,
    succeeded: u64,
}

impl Peak {
    fn sample(&mut self) {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1);
        self.kib = self.kib.max(resident.unwrap().parse().unwrap());
        self.tasks = self.tasks.max(tokio::runtime::Handle::current().metrics().num_alive_tasks());
        self.files = self.files.max(fs::read_dir("/proc/self/fd").unwrap().count());
        self.succeeded += SUCCEEDED.swap(0, Relaxed);
    }
}

async fn call_for_ever(dataverse: Dataverse, mut rng: Rng) {
    let (client, id) = (dataverse.client(), uuid::Uuid::from_u128(rng.u128(..)));
    loop {
        let work = async {
            client.upsert("accounts", id, &json!({ "name": "Contoso" })).await?;
            client.retrieve::<Value>("accounts", id).await
        };
        let patience = if rng.u8(..100) == 0 { rng.u64(..200) } else { 300_000 };
        if let Ok(Ok(_)) = timeout(Duration::from_millis(patience), work).await {
            SUCCEEDED.fetch_add(1, Relaxed);
        }
    }
}

fn fault(rng: &mut Rng) -> Fault {
    match rng.u8(..8) {
        // No code, since one of a limit would teach the workers a budget that is not there.
        0 => Fault::status(429).header("retry-after", "1"),
        1 => Fault::status(401),
        2 => Fault::status(503).after_commit(),
        3 => Fault::status(503).at_token_endpoint(),
        4 => Fault::reset(),
        5 => Fault::reset().after_commit(),
        6 => Fault::cut_off(),
        _ if rng.u8(..20) == 0 => Fault::hang(),
        _ => Fault::slow(Duration::from_secs(5)),
    }
}

#[tokio::test]
#[ignore = "takes ten minutes"]
async fn memory_tasks_and_files_stay_flat() {
    let emulator = Emulator::new(Profile::production());
    emulator.keep_calls(100);
    emulator.set_token_lifetime(Duration::from_secs(60));
    let (server, folder) = (emulator.serve_https().await.unwrap(), tempfile::tempdir().unwrap());
    let store = SqliteStore::new(folder.path().join("budget.db")).unwrap();
    let mut builder = Dataverse::builder()
        .authority_host(server.url())
        .trust(server.certificate_pem())
        .batch(BatchLayer::new())
        .shared_budget(SharedBudget::new(store).concurrency(8));
    for name in ["a", "b"] {
        let connection_string = emulator.add_user(name).connection_string(server.url());
        builder = builder.connection_string(name, &connection_string);
    }
    let (dataverse, mut rng) = (builder.build().unwrap(), Rng::with_seed(1));
    dataverse.warm_up().await.unwrap();
    for _ in 0..64 {
        tokio::spawn(call_for_ever(dataverse.clone(), rng.fork()));
    }

    let mut minutes = [Peak::default(); 10];
    for peak in &mut minutes {
        for _ in 0..120 {
            // Faults that waited for a victim would meet every probe, and a hang that struck every call
            // would keep all the slots for the four minutes of an attempt.
            emulator.inject(fault(&mut rng).lasting(Duration::from_millis(100)).times(2));
            sleep(Duration::from_millis(500)).await;
            peak.sample();
        }
        println!("{peak:?}");
    }
    // The five-minute windows are full by then.
    let (full, last) = (minutes[5], minutes[9]);
    assert!(minutes.iter().all(|minute| minute.succeeded > minutes[0].succeeded / 10));
    assert!(last.kib <= full.kib + full.kib / 10);
    assert!(last.tasks <= full.tasks + 32 && last.files <= full.files + 16);
}
