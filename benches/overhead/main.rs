//! The time that the stack adds to a request, beside the same job done by off-the-shelf layers.
//!
//! `cargo bench --bench overhead -- [--json] [--only CASE]`

mod allocations;
mod stacks;

use bytes::Bytes;
use clap::Parser;
use http::{HeaderName, HeaderValue, Request, Response, Uri, header};
use http_body_util::Full;
use stacks::Server;
use std::{fmt::Debug, hint::black_box};
use tokio::{runtime, task::JoinSet, time::Instant};
use tower::{Service, ServiceExt};

const REQUESTS: usize = 256 * 1024;
const RUNS: usize = 9;

#[derive(Parser)]
struct Options {
    /// Print one JSON object per case.
    #[arg(long)]
    json: bool,
    /// Run only this case.
    #[arg(long)]
    only: Option<String>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    tasks: usize,
    /// For each of four identities.
    limit: usize,
    server: Server,
    with_telemetry: bool,
}

const SINGLE: Case =
    Case { name: "single", tasks: 1, limit: 256, server: Server::Immediate, with_telemetry: false };
const CASES: [Case; 4] = [
    SINGLE,
    Case { name: "many", tasks: 256, ..SINGLE },
    Case { name: "saturated", tasks: 256, limit: 2, server: Server::Yielding, ..SINGLE },
    Case { name: "full", with_telemetry: true, ..SINGLE },
];

#[derive(Clone, Copy)]
enum Side {
    Ours,
    Peer,
    /// No layers: the cost of making a request and dropping its response.
    Bare,
}

fn main() {
    let options = Options::parse();
    let two_workers =
        runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    let this_thread = runtime::Builder::new_current_thread().enable_time().build().unwrap();
    if !options.json {
        println!("case        ours ns  peer ns  ratio  bare ns  ours allocs  peer allocs");
    }
    for case in
        CASES.into_iter().filter(|case| options.only.as_ref().is_none_or(|only| only == case.name))
    {
        let mut times = [Vec::new(), Vec::new(), Vec::new()];
        for _ in 0..RUNS {
            for side in [Side::Ours, Side::Peer, Side::Bare] {
                times[side as usize].push(two_workers.block_on(run(case, side)));
            }
        }
        let [ours_ns, peer_ns, bare_ns] =
            times.map(|mut times| *times.select_nth_unstable_by(RUNS / 2, f64::total_cmp).1);
        let [ours_allocs, peer_allocs] = [Side::Ours, Side::Peer].map(|side| {
            allocations::during(|| this_thread.block_on(run(case, side))) as f64 / REQUESTS as f64
        });

        let name = case.name;
        if options.json {
            let line = serde_json::json!({
                "case": name, "ours_ns": ours_ns, "peer_ns": peer_ns, "bare_ns": bare_ns,
                "ours_allocs": ours_allocs, "peer_allocs": peer_allocs,
            });
            println!("{line}");
        } else {
            let ratio = ours_ns / peer_ns;
            println!(
                "{name:<10} {ours_ns:>8.0} {peer_ns:>8.0} {ratio:>6.2} {bare_ns:>8.0} {ours_allocs:>12.1} {peer_allocs:>12.1}"
            );
        }
    }
}

/// Returns the wall time per request, in nanoseconds.
async fn run(case: Case, side: Side) -> f64 {
    match side {
        Side::Bare => drive(case, case.server).await,
        Side::Peer => drive(case, stacks::peer(case.limit, case.server)).await,
        Side::Ours if case.with_telemetry => {
            let (stack, _provider) = stacks::with_telemetry(stacks::ours(case.limit, case.server));
            drive(case, stack).await
        }
        Side::Ours => drive(case, stacks::ours(case.limit, case.server)).await,
    }
}

async fn drive<S, B>(case: Case, stack: S) -> f64
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Debug, Future: Send>
        + Clone
        + Send
        + 'static,
{
    let started = Instant::now();
    let mut tasks = JoinSet::new();
    for _ in 0..case.tasks {
        let (mut stack, uri) =
            (stack.clone(), Uri::from_static("https://dataverse.test/api/data/v9.2/accounts"));
        tasks.spawn(async move {
            for _ in 0..REQUESTS / case.tasks {
                let ready = stack.ready().await.unwrap();
                assert!(black_box(ready.call(request(&uri)).await.unwrap()).status().is_success());
            }
        });
    }
    tasks.join_all().await;
    started.elapsed().as_nanos() as f64 / REQUESTS as f64
}

fn request(uri: &Uri) -> Request<Full<Bytes>> {
    let mut request = Request::new(Full::default());
    *request.uri_mut() = uri.clone();
    let headers = request.headers_mut();
    headers.insert(header::ACCEPT, const { HeaderValue::from_static("application/json") });
    headers.insert(header::IF_NONE_MATCH, const { HeaderValue::from_static("null") });
    headers.insert(header::USER_AGENT, const { HeaderValue::from_static("benchmark") });
    headers.insert(
        const { HeaderName::from_static("odata-version") },
        const { HeaderValue::from_static("4.0") },
    );
    request
}
