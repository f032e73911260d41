//! What is particular to SQLite and to Redis, in real time.

use crate::redis_server::{RedisServer, free_port};
use dataverse_tower::{
    Config, Dataverse,
    shared::{Change, Operator, Scope, Store, StoreFuture},
    store::{self, RedisStore, SqliteStore},
};
use futures_util::future::join_all;
use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};
use tower::BoxError;

fn scope(number: u128) -> Scope {
    Scope { organization: uuid::Uuid::nil(), user: uuid::Uuid::from_u128(number) }
}

/// Adds one to the number in a record, and returns the sum.
async fn increment(store: &dyn Store, scope: Scope) -> Result<u32, BoxError> {
    let sum = Arc::new(Mutex::new(0));
    let output = sum.clone();
    let change = move |old: Option<&[u8]>, _| {
        let new = old.map_or(0, |text| str::from_utf8(text).unwrap().parse().unwrap()) + 1;
        *output.lock().unwrap() = new;
        Some(u32::to_string(&new).into_bytes())
    };
    store.update(scope, Box::new(change)).await?;
    Ok(*sum.lock().unwrap())
}

async fn assert_atomic(url: &str) {
    let stores = [(); 8].map(|()| store::open(url).unwrap());
    let count = async |store: &Arc<dyn Store>| {
        for number in 0..60 {
            increment(store, scope(number % 6)).await.unwrap();
        }
    };
    join_all(stores.iter().map(count)).await;
    assert_eq!(stores[0].scopes().await.unwrap().len(), 6);
    for number in 0..6 {
        assert_eq!(increment(&stores[0], scope(number)).await.unwrap(), 81);
    }
}

fn sqlite() -> (tempfile::TempDir, std::path::PathBuf, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("shared budget?.db");
    let url = format!("sqlite:{}", path.display());
    (folder, path, url)
}

#[tokio::test]
async fn sqlite_changes_are_atomic() {
    let (_folder, _, url) = sqlite();
    assert_atomic(&url).await;
}

#[tokio::test]
async fn a_locked_file_gives_an_error_and_blocks_no_task() {
    let (_folder, path, url) = sqlite();
    let store = store::open(&url).unwrap();
    increment(&store, scope(1)).await.unwrap();
    let other = rusqlite::Connection::open(path).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();

    let mut blocked = Box::pin(increment(&store, scope(1)));
    assert!(futures_util::FutureExt::now_or_never(&mut blocked).is_none());
    assert!(blocked.await.unwrap_err().to_string().contains("database is locked"));
    drop(other);
    assert_eq!(increment(&store, scope(1)).await.unwrap(), 2);
}

#[tokio::test]
async fn a_file_that_is_not_a_budget_of_this_release_is_refused_untouched() {
    for (setup, cause) in [
        ("PRAGMA application_id = 0x44565442; PRAGMA user_version = 2", "schema is version 2"),
        ("CREATE TABLE customers (name)", "another program's database"),
    ] {
        let (_folder, path, url) = sqlite();
        rusqlite::Connection::open(&path).unwrap().execute_batch(setup).unwrap();
        let before = std::fs::read(&path).unwrap();
        let error = increment(&store::open(&url).unwrap(), scope(1)).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}

#[test]
fn a_wrong_store_is_refused_at_once_without_its_password() {
    let identity = "Url=https://contoso.crm.dynamics.com;ClientId=1;ClientSecret=x";
    for url in [
        "sqlite:",
        "sqlite::memory:",
        "budget.db",
        "mysql://:hunter2@host",
        "redis://:hunter2@host:x",
    ] {
        let vars = [("APP_CONNECTION_STRING", identity), ("APP_SHARED_BUDGET", url)];
        let config = Config::from_vars("APP", vars).unwrap();
        let shown = format!(
            "{config:?} {}",
            Dataverse::builder().config(config.clone()).build().unwrap_err()
        );
        assert!(shown.contains("the shared budget: ") && !shown.contains("hunter2"), "{shown}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_changes_are_atomic() {
    let server = RedisServer::start();
    assert_atomic(&server.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_is_reached_again_after_a_restart() {
    let mut server = RedisServer::start();
    let store = store::open(&server.url()).unwrap();
    increment(&store, scope(1)).await.unwrap();
    server.restart();
    assert_eq!(increment(&store, scope(1)).await.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_takes_tls_and_a_password() {
    let folder = tempfile::tempdir().unwrap();
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (certificate, key) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
    std::fs::write(&certificate, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let files =
        format!("--tls-cert-file {} --tls-key-file {}", certificate.display(), key.display());
    let server = RedisServer::with(|port| {
        format!("--port 0 --tls-port {port} {files} --tls-auth-clients no --requirepass p@ss/word")
    });
    let url = |password| format!("rediss://:{password}@localhost:{}", server.port);
    let trusting = |password| RedisStore::trusting(&url(password), identity.cert.pem()).unwrap();

    assert_eq!(increment(&trusting("p%40ss%2Fword"), scope(1)).await.unwrap(), 1);
    let wrong = increment(&trusting("hunter2"), scope(1)).await.unwrap_err().to_string();
    assert!(wrong.contains("WRONGPASS") && !wrong.contains("hunter2"), "{wrong}");
    let untrusted = RedisStore::new(&url("p%40ss%2Fword")).unwrap();
    assert!(increment(&untrusted, scope(1)).await.unwrap_err().to_string().contains("certificate"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_cluster_spreads_the_scopes_over_its_nodes() {
    let buses = [free_port(), free_port()];
    let nodes = buses.map(|bus| {
        RedisServer::with(|port| {
            format!("--port {port} --cluster-enabled yes --cluster-port {bus}")
        })
    });
    let ask = |node: &RedisServer, command: &str| -> String {
        let mut connection = redis::Client::open(node.url()).unwrap().get_connection().unwrap();
        let words: Vec<_> = command.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
    };
    ask(&nodes[0], "CLUSTER ADDSLOTSRANGE 0 8191");
    ask(&nodes[1], "CLUSTER ADDSLOTSRANGE 8192 16383");
    ask(&nodes[0], &format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[1].port, buses[1]));
    while !nodes.iter().all(|node| ask(node, "CLUSTER INFO").contains("cluster_state:ok")) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert_atomic(&nodes[0].url().replace("redis:", "redis+cluster:")).await;
    assert!(nodes.iter().all(|node| ask(node, "DBSIZE") != "0"));
}

#[test]
fn a_runtime_that_stands_idle_stops_no_other() {
    use crate::site::{Site, create, spawn};
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (idle, busy, site) = (runtime(), runtime(), Site::on_memory());
    let settings =
        dataverse_tower::shared::SharedBudget::new(dataverse_tower::shared::MemoryStore::new());
    let worker = busy.block_on(site.worker(settings));
    site.emulator.inject(dataverse_emulator::Fault::hang());
    let _running = busy.block_on(async { (spawn(&worker, 1, ""), crate::site::pass(0.1).await) });
    idle.block_on(worker.send(create(""))).unwrap();
    assert_eq!(busy.block_on(worker.send(create(""))).unwrap().status(), 204);
}

/// A store whose clock stands still.
struct Frozen(SqliteStore, SystemTime);

impl Store for Frozen {
    fn update(&self, scope: Scope, mut change: Change) -> StoreFuture<'_, ()> {
        let time = self.1;
        self.0.update(scope, Box::new(move |record, _| change(record, time)))
    }

    fn scopes(&self) -> StoreFuture<'_, Vec<Scope>> {
        self.0.scopes()
    }
}

/// The figures are what the release that wrote the file reported of it.
#[tokio::test]
async fn a_file_with_a_record_of_format_1_opens_whole_and_stays_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("budget.db");
    std::fs::write(&path, include_bytes!("budget-1.db")).unwrap();
    let written = SystemTime::UNIX_EPOCH + Duration::from_millis(1_799_077_528_833);
    let operator = Operator::new(Frozen(SqliteStore::new(path).unwrap(), written));

    for is_held in [false, true] {
        let status = operator.status().await.unwrap().remove(0);
        assert_eq!((status.in_use, status.limit, status.is_held), (2, 5, is_held));
        assert_eq!((status.requests, status.execution_time.as_millis()), (698, 4456));
        assert_eq!(status.paused_for, Some(Duration::from_millis(296_499)));
        assert_eq!((&*status.workers[0].name, status.workers[0].in_flight), ("importer", 2));
        let request_id = status.unconfirmed[0].request_id.as_deref();
        assert_eq!(request_id, Some("f8f11884-03a5-461c-8080-c9154c78a98b"));
        // This writes the record back, in the current format.
        operator.hold(status.scope).await.unwrap();
    }
}
