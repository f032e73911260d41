//! The client-side cost of the typed client, the batch layer and the bulk writer, on one thread
//! against a server that does nothing.
//!
//! `cargo bench --bench client -- [--json] [--only CASE]`

mod server;

use clap::Parser;
use dataverse_tower::{
    api::{Client, Key},
    balance::LeastLoaded,
    bulk::{Mode, Row},
    *,
};
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use http::Request;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::hint::black_box;
use tokio::time::Instant;

const RUNS: usize = 7;

/// Each run repeats its case until it has handled this many rows.
const ROWS_A_RUN: usize = 50_000;

/// The name of each case and its sizes. The bulk writer is first, so that the peak is its own.
const CASES: [(&str, &[usize]); 10] = [
    ("bulk-create", &[100, 100_000, 1_000_000]),
    ("bulk-upsert", &[100, 100_000]),
    ("bulk-delete", &[100, 100_000, 1_000_000]),
    ("create", &[1]),
    ("query", &[10, 5000]),
    ("query-json", &[10, 5000]),
    ("parse-only", &[10, 5000]),
    ("batch", &[10, 1000]),
    ("layer", &[10, 1000]),
    ("no-layer", &[10, 1000]),
];

#[derive(Parser)]
struct Options {
    /// Print one JSON object per case and size.
    #[arg(long)]
    json: bool,
    /// Run only this case.
    #[arg(long)]
    only: Option<String>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Serialize, Deserialize)]
struct Account {
    name: String,
    accountnumber: String,
    description: String,
    numberofemployees: u32,
    revenue: f64,
    creditonhold: bool,
}

#[derive(Deserialize)]
struct Page {
    value: Vec<Account>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    if !options.json {
        println!("case             rows  ns a row  peak MiB");
    }
    for (case, sizes) in CASES {
        for &rows in sizes.iter().filter(|_| options.only.as_ref().is_none_or(|only| only == case))
        {
            let mut times = Vec::new();
            for _ in 0..RUNS {
                times.push(time(case, rows).await);
            }
            let ns = *times.select_nth_unstable_by(RUNS / 2, f64::total_cmp).1;
            let peak = peak_mib().unwrap_or(f64::NAN);
            match options.json {
                true => println!(
                    "{}",
                    serde_json::json!({ "case": case, "rows": rows, "ns": ns, "peak_mib": peak })
                ),
                false => println!("{case:<12} {rows:>8} {ns:>9.0} {peak:>9.0}"),
            }
        }
    }
}

/// Returns the nanoseconds for each row.
async fn time(case: &str, rows: usize) -> f64 {
    let (pool, page) = (Pool::new(["a"]).unwrap(), server::page(rows.min(5000)));
    let stack = tower::ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new())
        .option_layer((case == "layer").then(BatchLayer::new))
        .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
        .layer(ConcurrencyLimitLayer::new(&pool, if case.starts_with("bulk") { 64 } else { 1 }));
    let stack = Transport::new(stack.service(server::start(page.clone())));
    let client = Client::new(&"https://dataverse.test".parse().unwrap(), stack.clone());
    let account: Account = serde_json::from_value(server::account(1)).unwrap();
    let create =
        Request::post("/api/data/v9.2/accounts").header("content-type", "application/json");
    let create = create.body(bytes::Bytes::from(server::account(1).to_string())).unwrap();

    let (started, repeats) = (Instant::now(), ROWS_A_RUN.div_ceil(rows));
    for _ in 0..repeats {
        let handled = match case {
            "create" => client.create("accounts", &account).await.map(|_| 1).unwrap(),
            "query" => count(client.query("accounts").rows::<Account>()).await,
            "query-json" => count(client.query("accounts").rows::<Value>()).await,
            "parse-only" => black_box(serde_json::from_slice::<Page>(&page).unwrap()).value.len(),
            "batch" => {
                let mut batch = client.batch();
                let ids: Vec<_> =
                    (0..rows).map(|_| batch.add(client.create("accounts", &account))).collect();
                let results = batch.send().await.unwrap();
                ids.into_iter().filter_map(|id| results.get(id).ok()).count()
            }
            "layer" | "no-layer" => {
                let calls =
                    (0..rows).map(|_| tokio::spawn(stack.send(create.clone().map(Body::from))));
                join_all(calls).await.into_iter().flatten().flatten().count()
            }
            "bulk-create" => {
                bulk(&client, Mode::Create, rows, |n| Row::new(&account).source_key(n)).await
            }
            "bulk-delete" => {
                bulk(&client, Mode::Delete, rows, |n| Row::empty().source_key(n)).await
            }
            _ => {
                bulk(&client, Mode::Upsert, rows, |n| {
                    Row::new(&account).key(Key::new("new_key", n))
                })
                .await
            }
        };
        assert_eq!(handled, rows);
    }
    started.elapsed().as_nanos() as f64 / (repeats * rows) as f64
}

async fn count<T>(rows: api::Rows<T>) -> usize {
    rows.try_fold(0, async |count, row| Ok((black_box(row), count + 1).1)).await.unwrap()
}

async fn bulk(client: &Client, mode: Mode, rows: usize, row: impl Fn(usize) -> Row) -> usize {
    let writer = client.bulk("accounts", mode).job_id("benchmark");
    let mut job = writer.write(stream::iter(0..rows).map(row)).await.unwrap();
    job.by_ref().count().await;
    job.progress().written as usize
}

/// The most memory that the process has held, on Linux.
fn peak_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
