//! The workloads that read: whole tables, and a few rows over and over.

use crate::{baselines::Baseline, cell::Cell};
use dataverse_emulator::{Column, Emulator, Table};
use dataverse_tower::api::{Client, Uuid};
use futures_util::{StreamExt, future::join_all};
use http::Request;
use http_body_util::BodyExt;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use std::time::Duration;

const NARROW_COLUMNS: [&str; 3] = ["name", "number", "amount"];
const HOT_ROWS: usize = 5;
const HOT_CALLERS: usize = 200;

/// The ranges that Power Platform Developer Suite cuts the ids into.
const PPDS_RANGES: usize = 16;

/// The entity set, and the name of its id.
fn table_of(cell: &Cell) -> (&'static str, &'static str) {
    if cell.workload == "scan-narrow" { ("items", "itemid") } else { ("accounts", "accountid") }
}

fn hot_row(number: usize) -> Uuid {
    Uuid::from_u128((100 + number % HOT_ROWS) as u128)
}

pub(crate) fn fill(cell: &Cell, emulator: &Emulator) {
    let items = (Table::new("item", "items").column("name", Column::Text(100)))
        .column("number", Column::Integer)
        .column("amount", Column::Money);
    emulator.add_table(items);
    let ((set, id_column), mut rng) = (table_of(cell), fastrand::Rng::with_seed(cell.seed));
    // The environment comes with one account.
    let count = if cell.scans() { cell.calls - usize::from(set == "accounts") } else { HOT_ROWS };
    let rows = (0..count).map(|n| {
        let mut row = json!({ "name": format!("Customer {n}") });
        if set == "items" {
            (row["number"], row["amount"]) = (n.into(), n.into());
        }
        if !cell.scans() {
            row[id_column] = json!(hot_row(n));
        } else if cell.has_random_ids {
            row[id_column] = json!(Uuid::from_u128(rng.u128(..)));
        }
        row
    });
    emulator.add_rows(set, rows).unwrap();
}

/// Returns how many rows it read.
pub(crate) async fn ours(cell: &Cell, client: &Client) -> usize {
    if !cell.scans() {
        return hot_reads(cell, async |id| {
            let read = client.retrieve::<IgnoredAny>("accounts", id).select(["name"]);
            read.max_age(Duration::from_secs(1)).await.is_ok()
        })
        .await;
    }
    let mut query = client.query(table_of(cell).0);
    if cell.workload == "scan-narrow" {
        query = query.select(NARROW_COLUMNS);
    }
    // Compression takes no virtual time, only ours.
    let scan = query.header("accept-encoding", "identity").scan::<IgnoredAny>();
    scan.filter(|row| std::future::ready(row.is_ok())).count().await
}

/// The same for a peer, which cuts the table into ranges if it `is_parallel`.
pub(crate) async fn peer(cell: &Cell, baseline: &Baseline, is_parallel: bool) -> usize {
    let (set, id) = table_of(cell);
    if !cell.scans() {
        let read = async |id| {
            baseline.call(get(&format!("/api/data/v9.2/{set}({id})?$select=name")), false).await
        };
        return hot_reads(cell, read).await;
    }
    let select = if set == "items" {
        format!("$select={}", NARROW_COLUMNS.join(","))
    } else {
        String::new()
    };
    let ranges = if is_parallel { PPDS_RANGES } else { 1 };
    let bound =
        |range: usize| format!("00000000-0000-0000-0000-{:02x}0000000000", range * 256 / ranges);
    let reads = (0..ranges).map(async |range| {
        let mut filter = format!("{id}%20ge%20{}", bound(range));
        if range + 1 < ranges {
            filter += &format!("%20and%20{id}%20lt%20{}", bound(range + 1));
        }
        page_through(baseline, format!("/api/data/v9.2/{set}?$filter={filter}&{select}")).await
    });
    join_all(reads).await.into_iter().sum()
}

async fn page_through(baseline: &Baseline, first: String) -> usize {
    #[derive(Deserialize)]
    struct Page {
        value: Vec<IgnoredAny>,
        #[serde(rename = "@odata.nextLink")]
        next: Option<String>,
    }
    let (mut next, mut rows) = (Some(first), 0);
    while let Some(url) = next {
        let body = baseline.send(get(&url), false).await.into_body().collect().await.unwrap();
        let page: Page = serde_json::from_slice(&body.to_bytes()).unwrap();
        (next, rows) = (page.next, rows + page.value.len());
    }
    rows
}

async fn hot_reads(cell: &Cell, read: impl AsyncFn(Uuid) -> bool) -> usize {
    let callers = (0..HOT_CALLERS).map(async |caller| {
        let mut succeeded = 0;
        for number in (caller..cell.calls).step_by(HOT_CALLERS) {
            succeeded += usize::from(read(hot_row(caller + number / HOT_CALLERS)).await);
            // Each caller does something with its value, so that the run outlasts the cache's.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        succeeded
    });
    join_all(callers).await.into_iter().sum()
}

pub(crate) fn get(url: &str) -> Request<String> {
    Request::get(url).body(String::new()).unwrap()
}
