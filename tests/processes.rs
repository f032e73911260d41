//! Real processes that share a budget, against the emulator on loopback. Each worker is this
//! program again.

#[path = "support/redis_server.rs"]
mod redis_server;

use dataverse_emulator::{Call, Cost, Emulator, Fault, Limit, Profile, Server};
use dataverse_tower::{Body, Config, Dataverse, shared::Operator, store};
use libtest_mimic::{Arguments, Trial};
use redis_server::RedisServer;
use std::{env, process::Stdio, time::Duration};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    runtime::Runtime,
    time::{sleep, timeout},
};

const LIMIT: usize = 2;
const NAMES: [&str; 4] = ["killed", "stopped", "third", "fourth"];

fn main() {
    if let Ok(name) = env::var("WORKER") {
        return Runtime::new().unwrap().block_on(work(name));
    }
    fn trial<F: Future<Output = ()>>(
        name: &str,
        test: impl FnOnce() -> F + Send + 'static,
    ) -> Trial {
        Trial::test(name, || {
            Runtime::new()?.block_on(test());
            Ok(())
        })
    }
    let trials = vec![
        trial("independent_workers_add_up_their_limits", independent),
        trial("workers_share_through_sqlite", || sharing(Backing::Sqlite(TempDir::new().unwrap()))),
        trial("workers_share_through_redis", || sharing(Backing::Redis(RedisServer::start())))
            .with_kind("needs redis-server")
            .with_ignored_flag(true),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

/// Signs in, says so, waits for a byte, and then writes until its input is closed.
async fn work(name: String) {
    let dataverse = Dataverse::builder()
        .config(Config::from_env().unwrap())
        .concurrency(LIMIT)
        .build()
        .unwrap();
    dataverse.warm_up().await.unwrap();
    println!();
    tokio::io::stdin().read_u8().await.unwrap();
    for _ in 0..4 {
        let (dataverse, name) = (dataverse.clone(), name.clone());
        tokio::spawn(async move {
            loop {
                let request =
                    http::Request::post("/api/data/v9.2/accounts").header("x-worker", &name);
                let request =
                    request.header("content-type", "application/json").body(Body::from("{}"));
                assert_eq!(dataverse.send(request.unwrap()).await.unwrap().status(), 204);
            }
        });
    }
    tokio::io::stdin().read_u8().await.unwrap_err();
}

enum Backing {
    Sqlite(TempDir),
    Redis(RedisServer),
}

impl Backing {
    fn url(&self) -> String {
        match self {
            Self::Sqlite(folder) => {
                format!("sqlite:{}", folder.path().join("store/budget.db").display())
            }
            Self::Redis(server) => server.url(),
        }
    }

    fn empty(&mut self) {
        match self {
            Self::Sqlite(folder) => {
                let _ = std::fs::rename(folder.path().join("store"), folder.path().join("old"));
                std::fs::create_dir(folder.path().join("store")).unwrap();
            }
            Self::Redis(server) => server.restart(),
        }
    }
}

struct Site {
    emulator: Emulator,
    workers: Vec<Child>,
    _server: (Server, TempDir),
}

impl Site {
    async fn start(store: &str) -> Self {
        let emulator = Emulator::new(Profile { rtt: Duration::ZERO, ..Profile::sandbox() });
        emulator.set_cost(|call| Cost::millis(if call.method == "POST" { 100 } else { 1 }));
        let (server, folder) = (emulator.serve_https().await.unwrap(), TempDir::new().unwrap());
        let certificate = folder.path().join("emulator.pem");
        std::fs::write(&certificate, server.certificate_pem()).unwrap();
        let identity = emulator.add_user("a").connection_string(server.url());

        // One at a time, since the `WhoAmI` that finds a worker's budget cannot count against it.
        let mut workers = Vec::new();
        for name in NAMES {
            let mut command = Command::new(env::current_exe().unwrap());
            command.env_clear().env("WORKER", name).env("DATAVERSE_SHARED_BUDGET", store);
            command
                .env("DATAVERSE_CONNECTION_STRING", &identity)
                .env("AZURE_AUTHORITY_HOST", server.url());
            command.env("SSL_CERT_FILE", &certificate).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut worker = command.kill_on_drop(true).spawn().unwrap();
            worker.stdout.as_mut().unwrap().read_u8().await.unwrap();
            workers.push(worker);
        }
        for worker in &mut workers {
            worker.stdin.as_mut().unwrap().write_u8(0).await.unwrap();
        }
        Self { emulator, workers, _server: (server, folder) }
    }

    /// Waits until each of these workers has sent `count` more calls, and returns all that came.
    async fn hear_from(&self, names: &[&str], count: usize) -> Vec<Call> {
        let known = self.emulator.calls().len();
        let waiting = async {
            loop {
                let calls = self.emulator.calls().split_off(known);
                if names
                    .iter()
                    .all(|name| calls.iter().filter(|call| is_from(call, name)).count() >= count)
                {
                    return calls;
                }
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(Duration::from_secs(60), waiting).await.expect("the workers to go on")
    }

    async fn signal(&self, worker: usize, signal: &str) {
        let command = format!("kill -{signal} {}", self.workers[worker].id().unwrap());
        assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
    }
}

fn is_from(call: &Call, name: &str) -> bool {
    call.header("x-worker") == Some(name)
}

fn longest_gap(calls: &[Call]) -> Duration {
    calls.windows(2).map(|pair| pair[1].arrived.saturating_sub(pair[0].arrived)).max().unwrap()
}

async fn independent() {
    let site = Site::start("").await;
    site.hear_from(&NAMES, 10).await;
    assert_eq!(site.emulator.usage().peak_in_flight, NAMES.len() * LIMIT);
}

async fn sharing(mut backing: Backing) {
    backing.empty();
    let site = Site::start(&backing.url()).await;
    site.hear_from(&NAMES, 3).await;

    // One worker is throttled. At most the call in the other slot is still on its way.
    site.emulator.inject(Fault::throttle(Limit::Requests, 2));
    let calls = site.hear_from(&NAMES, 3).await;
    let throttled =
        site.emulator.calls().into_iter().find(|call| call.status.is_some_and(|s| s == 429));
    let since = throttled.unwrap().arrived;
    let in_pause =
        |call: &&Call| call.arrived > since && call.arrived < since + Duration::from_secs(2);
    assert!(calls.iter().filter(in_pause).count() < LIMIT);

    backing.empty();
    site.hear_from(&NAMES, 5).await;

    // Two workers hold both slots when one is killed and the other is stopped.
    for name in &NAMES[..2] {
        site.emulator.inject(Fault::hang().when(|call| is_from(call, name)));
        site.hear_from(&[name], 1).await;
    }
    sleep(Duration::from_millis(500)).await;
    site.signal(0, "KILL").await;
    site.signal(1, "STOP").await;
    site.hear_from(&NAMES[2..], 3).await;
    assert!(longest_gap(&site.emulator.calls()) >= Duration::from_secs(14));

    let budget =
        Operator::new(store::open(&backing.url()).unwrap()).status().await.unwrap().remove(0);
    assert_eq!(budget.unconfirmed.len(), 2, "{budget:?}");
    site.signal(1, "CONT").await;
    site.hear_from(&NAMES[1..], 3).await;
    assert_eq!(site.emulator.usage().peak_in_flight, LIMIT);
}
