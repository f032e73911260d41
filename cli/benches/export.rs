//! `dvtower export` of 2,000,000 narrow rows and 200,000 wide ones to each format, over TLS. The
//! emulator has no limits and answers at once.
//!
//! `cargo bench -p dvtower --bench export -- [ROWS] [FORMAT]...`, on Linux.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;

use dataverse_emulator::{Column, Table};
use serde_json::{Value, json};
use std::{process::Stdio, time::Duration};
use support::{Site, peak_mib};

const RUNS: usize = 3;

/// A sheet holds little more.
const XLSX_ROWS: usize = 1_000_000;

/// There is one account, with all its columns, for this many orders.
const WIDE_SHARE: usize = 10;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let rows = arguments.next().map_or(2_000_000, |rows| rows.parse().expect("a number of rows"));
    let mut formats: Vec<_> = arguments.collect();
    if formats.is_empty() {
        formats = ["csv", "jsonl", "parquet", "xlsx"].map(String::from).into();
    }
    let site = Site::without_limits().await;
    add_orders(&site, rows);

    let accounts = (0..rows / WIDE_SHARE).map(|n| json!({"name": format!("Customer {n}")}));
    site.emulator.add_rows("accounts", accounts).unwrap();

    println!("table    format         rows    rows/s  peak MiB  file MiB");
    let cases = ["order", "account"].into_iter();
    for (table, format) in cases.flat_map(|table| formats.iter().map(move |one| (table, one))) {
        let mut command = site.command(&format!("export {table} --json --out out.{format}"));
        if (table, &**format) == ("order", "xlsx") && rows > XLSX_ROWS {
            command.args(["--filter", &format!("number lt {XLSX_ROWS}")]);
        }
        let (mut rates, mut peak, mut written) = (Vec::new(), 0, 0.0);
        for _ in 0..RUNS {
            let process = command.stdout(Stdio::piped()).spawn().unwrap();
            while let Some(so_far) = peak_mib(&process) {
                peak = peak.max(so_far);
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            let output = process.wait_with_output().await.unwrap();
            let summary: Value = serde_json::from_slice(&output.stdout).expect("a summary");
            written = summary["rows"].as_f64().unwrap();
            rates.push(written / summary["seconds"].as_f64().unwrap());
        }
        rates.sort_by(f64::total_cmp);
        let size = site.path(&format!("out.{format}")).metadata().unwrap().len() >> 20;
        let rate = rates[RUNS / 2];
        println!("{table:<8} {format:<8} {written:>10} {rate:>9.0} {peak:>9} {size:>9}");
    }
}

fn add_orders(site: &Site, rows: usize) {
    let table = (Table::new("order", "orders").column("name", Column::Text(100)))
        .column("city", Column::Text(100))
        .column("number", Column::Integer)
        .column("total", Column::Money)
        .column("is_paid", Column::Boolean)
        .column("due", Column::Date)
        .column("placed", Column::DateTime)
        .choice("channel", [(1, "Web"), (2, "Shop")]);
    site.emulator.add_table(table);
    let row = |n: usize| {
        json!({
            "name": format!("Order {n} for \"Contoso\", Ltd."),
            "city": (["Zürich", "Oslo", "São Paulo"][n % 3]),
            "number": n,
            "total": (n % 100_000) as f64 / 4.0,
            "is_paid": n.is_multiple_of(2),
            "due": format!("2026-{:02}-{:02}", n % 12 + 1, n % 28 + 1),
            "placed": format!("2025-03-{:02}T{:02}:{:02}:00Z", n % 28 + 1, n % 24, n % 60),
            "channel": n % 2 + 1,
        })
    };
    site.emulator.add_rows("orders", (0..rows).map(row)).unwrap();
}
