//! The workload in which a table already holds a feed's rows, and few of them differ.

use crate::{baselines::Baseline, cell::Cell, reads::get};
use dataverse_emulator::Emulator;
use dataverse_tower::{
    api::Uuid,
    bulk::{Row, derive_id},
};
use http::Request;
use serde_json::json;

pub(crate) const CHANGED_SHARE: f64 = 0.05;
pub(crate) const JOB: &str = "feed";

/// How many rows Rnwood.Dataverse.Data.PowerShell reads at once, and how many it writes.
const RNWOOD_READS: usize = 500;
const RNWOOD_WRITES: usize = 100;

fn id(number: usize) -> Uuid {
    derive_id(JOB, &number.to_string())
}

/// Whether each row of the feed differs from the table.
fn changes(cell: &Cell) -> impl Iterator<Item = bool> + use<> {
    let mut rng = fastrand::Rng::with_seed(cell.seed);
    (0..cell.calls).map(move |_| rng.f64() < CHANGED_SHARE)
}

fn name(number: usize, is_changed: bool) -> String {
    format!("Customer {number}{}", if is_changed { " Ltd" } else { "" })
}

pub(crate) fn fill(cell: &Cell, emulator: &Emulator) {
    let rows = (0..cell.calls).map(|n| json!({"accountid": id(n), "name": name(n, false)}));
    emulator.add_rows("accounts", rows).unwrap();
}

pub(crate) fn feed(cell: &Cell) -> impl Iterator<Item = Row> + use<> {
    let row = |(n, is_changed)| Row::new(&json!({ "name": name(n, is_changed) })).source_key(n);
    changes(cell).enumerate().map(row)
}

/// One call at a time, it reads rows by key, and writes those that differ in batches.
pub(crate) async fn rnwood(cell: &Cell, baseline: &Baseline) {
    let (changes, mut changed) = (changes(cell).enumerate().collect::<Vec<_>>(), Vec::new());
    for rows in changes.chunks(RNWOOD_READS) {
        let ids: Vec<_> = rows.iter().map(|(n, _)| format!("%22{}%22", id(*n))).collect();
        let filter = "Microsoft.Dynamics.CRM.In(PropertyName='accountid',PropertyValues=@v)";
        let query = format!("$select=name&$filter={filter}&@v=[{}]", ids.join(","));
        assert!(baseline.call(get(&format!("/api/data/v9.2/accounts?{query}")), false).await);
        changed.extend(rows.iter().filter(|(_, is_changed)| *is_changed).map(|(n, _)| *n));
        while changed.len() >= RNWOOD_WRITES {
            assert!(baseline.call(batch(changed.drain(..RNWOOD_WRITES)), false).await);
        }
    }
    assert!(changed.is_empty() || baseline.call(batch(changed.into_iter()), false).await);
}

fn batch(numbers: impl Iterator<Item = usize>) -> Request<String> {
    let part = |n| {
        let (id, values) = (id(n), json!({ "name": name(n, true) }));
        format!(
            "--b\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\r\n\r\n\
             PATCH /api/data/v9.2/accounts({id}) HTTP/1.1\r\n\
             Content-Type: application/json\r\n\r\n{values}\r\n"
        )
    };
    Request::post("/api/data/v9.2/$batch")
        .header("content-type", "multipart/mixed; boundary=b")
        .body(numbers.map(part).collect::<String>() + "--b--\r\n")
        .unwrap()
}
