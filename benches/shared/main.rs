//! What each real store adds to a request, and how many admissions it sustains, over a no-op
//! service. All processes share one identity, which is the worst case.
//!
//! `cargo bench --bench shared -- [--json] [--processes N]`

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/redis_server.rs"]
mod redis_server;

use clap::Parser;
use dataverse_tower::{
    balance::LeastLoaded,
    shared::{Scope, SharedBudget},
    *,
};
use futures_util::future::join_all;
use http::{Request, Response};
use std::{
    process::{Command, Stdio},
    time::Duration,
};
use tokio::time::Instant;

const RUNS: usize = 5;
const RUN_TIME: Duration = Duration::from_secs(2);

#[derive(Parser)]
struct Options {
    /// Print one JSON object per store.
    #[arg(long)]
    json: bool,
    /// The processes that compete.
    #[arg(long, default_value_t = 4)]
    processes: usize,
    /// Be one of those processes, on this store.
    #[arg(long, hide = true, requires = "tasks")]
    worker: Option<String>,
    #[arg(long, hide = true)]
    tasks: Option<usize>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    if let Some((url, tasks)) = options.worker.zip(options.tasks) {
        let stack = stack(Some(&url));
        let calls = join_all((0..tasks).map(|_| latencies(&stack))).await;
        return print!("{}", calls.iter().map(Vec::len).sum::<usize>());
    }
    let folder = tempfile::tempdir().unwrap();
    let has_redis = Command::new("redis-server").arg("--version").output().is_ok();
    let redis = has_redis.then(redis_server::RedisServer::start);
    let sqlite = ("sqlite", format!("sqlite:{}", folder.path().join("budget.db").display()));
    if !options.json {
        println!("store   added ms: median     p99   admissions/s: 1 task each  16 tasks each");
    }
    for (name, url) in
        [sqlite].into_iter().chain(redis.as_ref().map(|server| ("redis", server.url())))
    {
        let stacks = [stack(Some(&url)), stack(None)];
        stacks[0].send(request()).await.unwrap();
        let mut runs: [Vec<f64>; 4] = Default::default();
        for _ in 0..RUNS {
            let (with, without) = (latencies(&stacks[0]).await, latencies(&stacks[1]).await);
            let added = |share: usize| {
                with[with.len() * share / 100] - without[without.len() * share / 100]
            };
            let rates = [1, 16].map(|tasks| admissions_per_s(&url, options.processes, tasks));
            runs.iter_mut()
                .zip([added(50), added(99), rates[0], rates[1]])
                .for_each(|(run, figure)| run.push(figure));
        }
        let [median, p99, serial, parallel] =
            runs.map(|mut run| *run.select_nth_unstable_by(RUNS / 2, f64::total_cmp).1);
        match options.json {
            true => println!(
                "{}",
                serde_json::json!({
                    "store": name, "added_median_ms": median, "added_p99_ms": p99,
                    "admissions_per_s_1_task": serial, "admissions_per_s_16_tasks": parallel,
                })
            ),
            false => {
                println!("{name:<7} {median:>16.3} {p99:>7.3} {serial:>27.0} {parallel:>14.0}")
            }
        }
    }
}

fn stack(store_url: Option<&str>) -> Transport {
    let pool = Pool::new(["a"]).unwrap();
    let scope = Scope { organization: uuid::Uuid::nil(), user: uuid::Uuid::nil() };
    let shared = store_url.map(|url| {
        let settings = SharedBudget::new(store::open(url).unwrap()).scope("a", scope);
        SharedBudgetLayer::new(&pool, settings.concurrency(52))
    });
    let layers = tower::ServiceBuilder::new().layer(RequestIdLayer::new());
    let layers = layers.layer(IdentityBalancerLayer::new(&pool, LeastLoaded)).option_layer(shared);
    Transport::new(layers.service_fn(async |_| Ok::<_, Error>(Response::new(Body::empty()))))
}

fn request() -> Request<Body> {
    Request::post("/api/data/v9.2/accounts").body(Body::empty()).unwrap()
}

/// The milliseconds that each of a run of calls took, in ascending order.
async fn latencies(stack: &Transport) -> Vec<f64> {
    let (end, mut times) = (Instant::now() + RUN_TIME, Vec::new());
    while Instant::now() < end {
        let sent = Instant::now();
        stack.send(request()).await.unwrap();
        times.push(sent.elapsed().as_secs_f64() * 1000.0);
    }
    times.sort_by(f64::total_cmp);
    times
}

fn admissions_per_s(url: &str, processes: usize, tasks: usize) -> f64 {
    let start = |_| {
        let mut worker = Command::new(std::env::current_exe().unwrap());
        worker
            .args(["--worker", url, "--tasks", &tasks.to_string()])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let (started, workers) = (Instant::now(), (0..processes).map(start).collect::<Vec<_>>());
    let counts = workers
        .into_iter()
        .map(|worker| String::from_utf8(worker.wait_with_output().unwrap().stdout));
    counts.map(|count| count.unwrap().parse::<f64>().unwrap()).sum::<f64>()
        / started.elapsed().as_secs_f64()
}
