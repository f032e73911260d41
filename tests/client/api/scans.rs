//! Scans, checkpoints and change tracking.

use crate::support::typed;
use dataverse_emulator::{Column, Emulator, Fault, Limit, Switch, Table};
use dataverse_tower::api::{Change, ChangeToken, Checkpoint, Client, ErrorKind, Query, Uuid};
use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::{Instant, sleep};

#[derive(Deserialize)]
struct Item {
    n: usize,
}

/// Has `count` items, whose ids come from the server, at random, and from a third machine.
fn items(count: usize, switch: Option<Switch>, is_elastic: bool) -> (Emulator, Client) {
    let (emulator, client) = typed(&["a", "b"]);
    let table = Table::new("item", "items").column("n", Column::Integer).with_change_tracking();
    emulator.add_table(if is_elastic { table.elastic() } else { table });
    switch.into_iter().for_each(|switch| emulator.switch_on(switch));
    let mut rng = fastrand::Rng::with_seed(1);
    let row = |n: usize| {
        let id = [None, None, Some(rng.u128(..)), Some((n as u128) << 100 | 7)][n % 4];
        json!({"n": n, "itemid": id.map(Uuid::from_u128)})
    };
    emulator.add_rows("items", (0..count).map(row)).unwrap();
    (emulator, client)
}

fn query(client: &Client) -> Query {
    client.query("items").select(["n"]).page_size(50)
}

fn assert_each_once(mut numbers: Vec<usize>, count: usize) {
    numbers.sort_unstable();
    assert!(numbers.iter().copied().eq(0..count), "{} rows for {count}", numbers.len());
}

#[tokio::test(start_paused = true)]
async fn a_scan_that_is_resumed_again_and_again_gives_each_row_once() {
    for (switch, is_elastic) in [
        (None, false),
        (Some(Switch::TextIdOrder), false),
        (Some(Switch::NoIdRanges), false),
        (None, true),
    ] {
        let (_emulator, client) = items(2000, switch, is_elastic);
        let (mut saved, mut numbers) = (None::<String>, Vec::new());
        for stop_after in [0, 1, 49, 50, 333, 777, usize::MAX, usize::MAX] {
            let checkpoint = saved.map(|text| text.parse::<Checkpoint>().unwrap());
            let mut scan = query(&client).resume(checkpoint).scan::<Item>();
            numbers.extend(
                scan.by_ref().take(stop_after).map(|row| row.unwrap().n).collect::<Vec<_>>().await,
            );
            assert_eq!(scan.checkpoint().is_finished(), stop_after == usize::MAX);
            saved = Some(scan.checkpoint().to_string());
        }
        assert_each_once(numbers, 2000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_scan_is_parallel_filtered_and_slowed_by_its_consumer() {
    let (emulator, client) = items(8000, None, false);
    let (started, filtered) = (Instant::now(), query(&client).filter("n lt @n").param("n", 6000));
    assert_each_once(filtered.scan().map_ok(|row: Item| row.n).try_collect().await.unwrap(), 6000);
    assert!(started.elapsed() < Duration::from_secs(3) && emulator.usage().peak_in_flight >= 8);

    let mut scan = query(&client).scan::<Item>();
    let before = emulator.calls().len();
    for _ in 0..500 {
        scan.next().await.unwrap().unwrap();
        sleep(Duration::from_secs(1)).await;
    }
    let pages = emulator.calls().len() - before;
    assert!(pages < 160 / 2, "{pages} of 160 pages were read for the rows of 10");
}

#[tokio::test(start_paused = true)]
async fn a_scan_outlasts_a_paused_identity_an_outage_and_broken_replies() {
    for switch in [None, Some(Switch::NoIdRanges)] {
        let (emulator, client) = items(1000, switch, false);
        let (mut scan, mut numbers, started) =
            (query(&client).scan::<Item>(), Vec::new(), Instant::now());
        while let Some(row) = scan.try_next().await.unwrap() {
            numbers.push(row.n);
            match numbers.len() {
                10 => {
                    emulator.inject(Fault::throttle(Limit::Requests, 3000).for_user("a").always())
                }
                200 => emulator.inject(Fault::status(503).lasting(Duration::from_secs(90))),
                400 => emulator.inject(Fault::cut_off().times(5)),
                _ => {}
            }
        }
        assert_each_once(numbers, 1000);
        assert!(started.elapsed() < Duration::from_secs(600));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_scan_can_be_resumed_but_not_as_another_query() {
    let (emulator, client) = items(1000, None, false);
    let (mut scan, mut numbers) = (query(&client).scan::<Item>(), Vec::new());
    while let Some(Ok(row)) = scan.next().await {
        numbers.push(row.n);
        if numbers.len() == 100 {
            emulator.inject(Fault::error(403, "0x80040220", "No."));
        }
    }
    assert!(numbers.len() < 1000 && scan.next().await.is_none());
    let others = [query(&client).filter("n gt 1"), query(&client).impersonate(Uuid::max())];
    for wrong in others
        .map(|other| other.resume(scan.checkpoint()))
        .into_iter()
        .chain([query(&client).top(5)])
    {
        assert_eq!(
            wrong.scan::<Item>().next().await.unwrap().err().unwrap().kind(),
            ErrorKind::Invalid
        );
    }
    let rest = query(&client).resume(scan.checkpoint()).scan().map_ok(|row: Item| row.n);
    numbers.extend(rest.try_collect::<Vec<_>>().await.unwrap());
    assert_each_once(numbers, 1000);
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_query_resumes_inside_a_page_that_has_changed() {
    let (_emulator, client) = items(200, None, false);
    let sorted = || query(&client).order_by(["n"]).top(120);
    let mut rows = sorted().rows::<Value>();
    let given: Vec<_> = rows.by_ref().take(70).try_collect().await.unwrap();
    client
        .delete("items", given[60]["itemid"].as_str().unwrap().parse::<Uuid>().unwrap())
        .await
        .unwrap();
    let rest = sorted().resume(rows.checkpoint()).rows().map_ok(|row: Item| row.n);
    assert!(rest.try_collect::<Vec<_>>().await.unwrap().into_iter().eq(70..120));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_repeats_a_page_is_an_error() {
    let (emulator, client) = items(0, None, false);
    let link = "https://dataverse.test/api/data/v9.2/items?$skiptoken=1";
    let page = json!({"value": [{"n": 1, "itemid": Uuid::from_u128(1)}], "@odata.nextLink": link});
    let repeat = Fault::status(200).body("application/json", page.to_string());
    emulator.inject(repeat.when(|call| call.uri.path().ends_with("items")).always());
    for rows in [query(&client).rows::<Item>().boxed(), query(&client).scan().boxed()] {
        let results: Vec<_> = rows.map(|row| row.is_ok()).collect().await;
        assert!(matches!(results[..], [true, false] | [false]), "{results:?}");
    }
}

/// Applies the changes to `copy`.
async fn follow(
    client: &Client,
    copy: &mut BTreeMap<Uuid, usize>,
    token: Option<ChangeToken>,
) -> ChangeToken {
    #[derive(Deserialize)]
    struct Row {
        itemid: Uuid,
        n: usize,
    }
    let mut changes =
        client.changes("items").select(["n"]).page_size(10).since(token).rows::<Row>();
    loop {
        match changes.try_next().await.unwrap().unwrap() {
            Change::Upsert(row) => copy.insert(row.itemid, row.n),
            Change::Deleted(id) => copy.remove(&id),
            Change::Done(token) => return token.to_string().parse().unwrap(),
        };
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_catches_up_with_what_changed_while_it_was_read() {
    for switch in [None, Some(Switch::LateChangeTokens)] {
        let (emulator, client) = items(200, switch, false);
        let id_of = |row: &Value| row["itemid"].as_str().unwrap().parse::<Uuid>().unwrap();
        let (mut copy, mut token, mut rng) = (BTreeMap::new(), None, fastrand::Rng::with_seed(2));
        for _ in 0..3 {
            let write = async {
                for n in 1000..1060 {
                    let id = id_of(rng.choice(&emulator.rows("items")).unwrap());
                    match n % 3 {
                        0 => client.delete("items", id).await.unwrap(),
                        1 => client.update("items", id, &json!({ "n": n })).await.unwrap(),
                        _ => _ = client.create("items", &json!({ "n": n })).await.unwrap(),
                    }
                }
            };
            token = Some(tokio::join!(follow(&client, &mut copy, token), write).0);
        }
        let token = follow(&client, &mut copy, token).await;
        let table = emulator
            .rows("items")
            .into_iter()
            .map(|row| (id_of(&row), row["n"].as_u64().unwrap() as usize));
        assert_eq!(copy, table.collect());

        sleep(Duration::from_hours(8 * 24)).await;
        let read = async |table| {
            client
                .changes(table)
                .since(token.clone())
                .rows::<Value>()
                .next()
                .await
                .unwrap()
                .unwrap_err()
        };
        assert!(read("items").await.is_expired_token());
        assert_eq!(read("accounts").await.kind(), ErrorKind::Invalid);
    }
}
