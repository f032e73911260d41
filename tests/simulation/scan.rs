//! A scan that outlives its workers' errors, of a table that an editor changes meanwhile.

use crate::world::World;
use dataverse_emulator::{Column, Switch, Table};
use dataverse_tower::{
    Body,
    api::{Checkpoint, Uuid},
};
use fastrand::Rng;
use futures_util::StreamExt;
use http::Request;
use serde::Deserialize;
use serde_json::json;
use std::{collections::BTreeSet, time::Duration};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

/// Each is followed by a new scan from the checkpoint, in any worker.
const MOST_ERRORS: usize = 200;

#[derive(Deserialize)]
struct Part {
    partid: Uuid,
}

/// Adds the table, and returns the ids of its rows.
pub(crate) fn fill(world: &World, rng: &mut Rng) -> Vec<Uuid> {
    world.emulator.add_table(Table::new("part", "parts").column("n", Column::Integer));
    match rng.u8(..8) {
        0 => world.emulator.switch_on(Switch::NoIdRanges),
        1 | 2 => world.emulator.switch_on(Switch::TextIdOrder),
        _ => {}
    }
    let (count, random_share) = (rng.choice([0, 1, 90, 400]).unwrap(), rng.f64());
    let row = |n| {
        let id = (rng.f64() < random_share).then(|| Uuid::from_u128(rng.u128(..)));
        json!({"partid": id, "n": n})
    };
    world.emulator.add_rows("parts", (0..count).map(row)).unwrap();
    ids(world).into_iter().collect()
}

fn ids(world: &World) -> BTreeSet<Uuid> {
    let rows = world.emulator.rows("parts").into_iter();
    rows.map(|row| serde_json::from_value::<Part>(row).unwrap().partid).collect()
}

/// Changes, adds and deletes rows. No id comes back once it is gone.
pub(crate) async fn edit(world: &World, mut ids: Vec<Uuid>, mut rng: Rng) {
    rng.shuffle(&mut ids);
    for id in ids.into_iter().take(60) {
        let (method, id) = match rng.u8(..3) {
            0 => ("DELETE", id),
            1 => ("PATCH", id),
            _ => ("PATCH", Uuid::from_u128(rng.u128(..))),
        };
        let request = Request::builder()
            .method(method)
            .uri(format!("/api/data/v9.2/parts({id})"))
            .header("authorization", format!("Bearer {}", world.editor.token()))
            .header("content-type", "application/json")
            .body(Body::from(r#"{"n":-1}"#));
        // A fault can strike this too, so the table is what says whether it worked.
        let edit = world.emulator.clone().oneshot(request.unwrap());
        let _ = timeout(Duration::from_millis(200), edit).await;
    }
}

/// The ids that were given, and whether the scan reached its end.
pub(crate) async fn run(world: &World, mut rng: Rng) -> (Vec<Uuid>, bool) {
    let (mut given, mut saved, mut errors) = (Vec::new(), None::<String>, 0);
    let page_size = rng.usize(3..30);
    while errors < MOST_ERRORS {
        let client = rng.choice(&world.workers).unwrap().client();
        let checkpoint = saved.map(|text| text.parse::<Checkpoint>().unwrap());
        let query = client.query("parts").select(["n"]).page_size(page_size);
        let mut scan = query.resume(checkpoint).scan::<Part>().take(rng.usize(1..300));
        while let Some(row) = scan.next().await {
            errors += usize::from(row.is_err());
            given.extend(row.map(|row| row.partid));
            sleep(Duration::from_millis(rng.u64(..40))).await;
        }
        let checkpoint = scan.get_ref().checkpoint();
        if checkpoint.is_finished() {
            return (given, true);
        }
        saved = Some(checkpoint.to_string());
        sleep(Duration::from_millis(rng.u64(..2000))).await;
    }
    (given, false)
}

pub(crate) fn check_every_row_came_once(world: &World, before: &[Uuid], given: &[Uuid], all: bool) {
    let (distinct, after) = (BTreeSet::from_iter(given), ids(world));
    assert_eq!(distinct.len(), given.len(), "a row came twice");
    let missed = before.iter().find(|id| after.contains(id) && !distinct.contains(id));
    assert!(!all || missed.is_none(), "{missed:?} existed throughout, and did not come");
}
