//! Imports 50,000 customers under ERP numbers such as `C/24/00017`, some of them invalid or repeated,
//! while interactive reads go on and the server has its troubles. Then compares the job's account of
//! every row with the emulator's table.

#[expect(dead_code, reason = "this example has its own check of the table")]
mod support;

use dataverse_emulator::{Cost, Fault};
use dataverse_tower::{
    Priority,
    api::{Client, Decimal, Key, Uuid},
    bulk::{Mode, Row, Status},
};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};
use support::Demo;
use tokio::time::{Instant, interval};
use tower::BoxError;

const CUSTOMERS: u64 = 50_000;

/// The emulator works this many times faster than its model, so that the import takes seconds.
const SPEED_UP: u32 = 10;

#[derive(Serialize)]
struct Customer {
    name: String,
    revenue: Decimal,
}

/// No URL can hold the slashes. The ERP system also lists a few customers twice.
fn account_number(line: u64) -> String {
    format!("C/24/{:05}", if line % 10_000 == 9999 { line - 9000 } else { line })
}

fn customer(number: u64) -> Row {
    let customer = Customer {
        name: match number % 2500 {
            1234 => "A name that is longer than the column. ".repeat(5),
            _ => format!("Customer {number}"),
        },
        revenue: format!("{}.{:02}", number * 1013, number % 100).parse().expect("a decimal"),
    };
    Row::new(&customer).key(Key::new("accountnumber", account_number(number)))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let demo = Demo::start().await?;
    demo.emulator.keep_calls(0);
    demo.emulator
        .set_cost(|call| Cost { service: Cost::of(call).service / SPEED_UP, charged: 1.0 });
    let is_bulk = |call: &dataverse_emulator::Call| call.uri.path().ends_with("CreateMultiple");
    demo.emulator.inject(Fault::deadlock().when(is_bulk));
    demo.emulator.inject(Fault::sql_error(40613).when(is_bulk).times(3));
    demo.emulator.inject(Fault::status(502).after_commit().when(is_bulk));
    let client = demo.builder(&["import-1", "import-2"]).build()?.client();

    let contact = client.create("contacts", &serde_json::json!({ "lastname": "Live" })).await?;
    let (started, mut latencies) = (Instant::now(), Vec::new());
    let written = tokio::select! {
        written = import(&client) => written?,
        failure = read_live(&client, contact, &mut latencies) => return failure,
    };

    latencies.sort();
    let (reads, seconds) = (latencies.len(), started.elapsed().as_secs_f64());
    let (median, slowest) = (latencies[reads / 2], latencies[reads - 1]);
    println!(
        "It took {seconds:.1} s. {reads} live reads: median {median:.0?}, slowest {slowest:.0?}."
    );
    reconcile(&demo, &written)
}

/// Returns the last line of the input that was written for each account number.
async fn import(client: &Client) -> Result<HashMap<String, u64>, BoxError> {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed} {msg}")?;
    let bar = ProgressBar::new(CUSTOMERS).with_style(style);
    let writer = client.bulk("accounts", Mode::Upsert).call_time(Duration::from_secs(5) / SPEED_UP);
    let mut job = writer.write(stream::iter(0..CUSTOMERS).map(customer)).await?;

    let (mut written, mut rejections) = (HashMap::new(), BTreeMap::<_, u32>::new());
    while let Some(outcome) = job.next().await {
        match &outcome.status {
            Status::Written { .. } => {
                let last = written.entry(account_number(outcome.index)).or_insert(outcome.index);
                *last = outcome.index.max(*last);
            }
            Status::Rejected(error) => {
                *rejections.entry(error.message().unwrap_or_default().to_owned()).or_default() += 1;
                bar.set_message(format!("{} rejected", job.progress().rejected));
            }
            Status::Unknown(error) | Status::NotAttempted(error) => {
                bar.println(format!("row {}: {error}", outcome.index));
            }
        }
        bar.inc(1);
        // A bar is drawn only on a terminal.
        if bar.is_hidden() && bar.position().is_multiple_of(10_000) {
            println!("  {}/{CUSTOMERS}", bar.position());
        }
    }
    bar.finish();

    let total = job.progress();
    println!(
        "{} read = {} written + {} rejected + {} unknown + {} not attempted, in {} operations.",
        total.read,
        total.written,
        total.rejected,
        total.unknown,
        total.not_attempted,
        total.operations
    );
    println!(
        "Of the written, at least {} were new and {} were updates.",
        total.created, total.updated
    );
    rejections.iter().for_each(|(message, rows)| println!("{rows:>5} × {message}"));
    match total.written + total.rejected {
        CUSTOMERS => Ok(written),
        _ => Err("some rows were neither written nor rejected".into()),
    }
}

/// Runs until a read fails.
async fn read_live(
    client: &Client,
    id: Uuid,
    latencies: &mut Vec<Duration>,
) -> Result<(), BoxError> {
    let mut ticks = interval(Duration::from_millis(100));
    loop {
        ticks.tick().await;
        let sent = Instant::now();
        client
            .retrieve::<serde_json::Value>("contacts", id)
            .priority(Priority::Interactive)
            .await?;
        latencies.push(sent.elapsed());
    }
}

fn reconcile(demo: &Demo, written: &HashMap<String, u64>) -> Result<(), BoxError> {
    let stored = demo.emulator.rows("accounts");
    let is_as_reported = |row: &&serde_json::Value| {
        let number = row["accountnumber"].as_str().and_then(|number| written.get(number));
        number.is_some_and(|number| row["name"] == format!("Customer {number}"))
    };
    let matching = stored.iter().filter(is_as_reported).count();
    println!("The emulator holds {} accounts, and {matching} are as reported.", stored.len());
    match (stored.len(), matching) == (written.len(), written.len()) {
        true => Ok(()),
        false => Err("the table does not match the job's outcomes".into()),
    }
}
