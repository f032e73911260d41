//! `CacheLayer` in the recommended stack.

use crate::support::{typed, typed_on};
use dataverse_emulator::{Column, Cost, Emulator, Fault, Table};
use dataverse_tower::{
    CacheLayer, Lease, MaxAge, Pinned, WaitLimit,
    api::{Client, Uuid},
};
use futures_util::{FutureExt, TryStreamExt, future::join_all};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::{sleep, timeout};

const MINUTE: Duration = Duration::from_secs(60);

fn reads(emulator: &Emulator) -> Vec<u16> {
    let calls = emulator.calls().into_iter();
    let calls = calls.filter(|call| call.method == "GET" && call.uri.path().contains("accounts("));
    calls.map(|call| call.status.map_or(0, u16::from)).collect()
}

async fn name(client: &Client, id: Uuid, age: Option<Duration>) -> Value {
    let read = client.retrieve::<Value>("accounts", id).select(["name"]);
    match age {
        Some(age) => read.max_age(age),
        None => read,
    }
    .await
    .unwrap()["name"]
        .take()
}

#[tokio::test(start_paused = true)]
async fn a_reply_is_kept_until_it_is_old_or_its_table_is_written() {
    let (emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &json!({"name": "A"})).await.unwrap();
    join_all((0..50).map(|_| name(&client, id, Some(MINUTE)))).await;
    client.create("tasks", &json!({})).await.unwrap();
    assert_eq!((name(&client, id, Some(MINUTE)).await, reads(&emulator)), (json!("A"), vec![200]));

    sleep(MINUTE).await;
    assert_eq!(
        (name(&client, id, Some(MINUTE)).await, reads(&emulator)),
        (json!("A"), vec![200, 304])
    );
    name(&client, id, None).await;
    client.update("accounts", id, &json!({"name": "B"})).await.unwrap();
    assert_eq!((name(&client, id, Some(MINUTE)).await, reads(&emulator).len()), (json!("B"), 4));
}

#[tokio::test(start_paused = true)]
async fn a_reply_with_related_rows_is_outdated_by_any_write() {
    let (_emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &json!({})).await.unwrap();
    for expected in 0..2 {
        let read = client.retrieve::<Value>("accounts", id).expand("Account_Tasks").max_age(MINUTE);
        assert_eq!(read.await.unwrap()["Account_Tasks"].as_array().unwrap().len(), expected);
        let task = json!({"regardingobjectid_account_task@odata.bind": format!("accounts({id})")});
        client.create("tasks", &task).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn callers_who_differ_never_share_and_errors_are_not_kept() {
    let (emulator, client) = typed(&["a", "b"]);
    let id = client.create("accounts", &json!({})).await.unwrap();
    emulator.inject(Fault::error(403, "0x80040220", "No."));
    assert!(
        client.retrieve::<Value>("accounts", id).select(["name"]).max_age(MINUTE).await.is_err()
    );
    let user = emulator.add_user("visitor").object_id().parse().unwrap();
    let callers = [client.clone(), client.impersonate(user), client.extension(Pinned::to("b"))];
    for _ in 0..2 {
        join_all(callers.iter().map(|caller| name(caller, id, Some(MINUTE)))).await;
    }
    assert_eq!(reads(&emulator), [403, 200, 200, 200]);
}

#[tokio::test(start_paused = true)]
async fn waiting_reads_share_a_request_and_later_ones_do_not() {
    let emulator = Emulator::default();
    let client =
        typed_on(&emulator, &["a"], |builder| builder.concurrency(1).cache(CacheLayer::new()));
    let id = client.create("accounts", &json!({"name": "A"})).await.unwrap();
    emulator.set_cost(|_| Cost::millis(10_000));
    let late = async {
        sleep(Duration::from_secs(1)).await;
        join_all((0..100).map(|_| name(&client, id, None))).await
    };
    tokio::join!(name(&client, id, None), late);
    assert_eq!(reads(&emulator), [200, 200]);
}

#[tokio::test(start_paused = true)]
async fn a_first_caller_that_stops_polling_or_leaves_holds_nobody_up() {
    for leaves in [false, true] {
        let (_emulator, client) = typed(&["a"]);
        let id = client.create("accounts", &json!({"name": "A"})).await.unwrap();
        let mut first = Some(name(&client, id, Some(MINUTE)).boxed());
        assert!(first.as_mut().unwrap().now_or_never().is_none());
        let mut second = name(&client, id, Some(MINUTE)).boxed();
        assert!((&mut second).now_or_never().is_none());
        first.take_if(|_| leaves);
        assert_eq!(timeout(MINUTE, second).await.unwrap(), "A");
    }
}

#[tokio::test(start_paused = true)]
async fn the_least_recently_used_reply_is_dropped_first() {
    let emulator = Emulator::default();
    let client =
        typed_on(&emulator, &["a"], |builder| builder.cache(CacheLayer::new().capacity(6000)));
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(client.create("accounts", &json!({})).await.unwrap());
    }
    for (row, sent) in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)] {
        name(&client, ids[row], Some(MINUTE)).await;
        assert_eq!(reads(&emulator).len(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn leased_reads_changes_and_files_never_come_from_the_cache() {
    let (emulator, client) = typed(&["a"]);
    let table = Table::new("paper", "papers").column("scan", Column::File);
    emulator.add_table(table.with_change_tracking());
    let id = client.create("papers", &json!({})).await.unwrap();
    let client = client.extension(MaxAge(MINUTE));
    for _ in 0..2 {
        let before = emulator.calls().len();
        client.retrieve::<Value>("papers", id).extension(Lease::new()).await.unwrap();
        client.changes("papers").rows::<Value>().try_collect::<Vec<_>>().await.unwrap();
        client.download(("papers", id), "scan").await.unwrap();
        let calls = emulator.calls().into_iter().skip(before);
        assert_eq!(calls.filter(|call| call.uri.path().contains("/papers")).count(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_shares_has_its_own_wait_limit() {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, &["a"], |builder| builder.concurrency(1));
    let id = client.create("accounts", &json!({})).await.unwrap();
    emulator.inject(Fault::slow(Duration::from_secs(12)));
    let read_at = async |second| {
        sleep(Duration::from_secs(second)).await;
        let read = client.retrieve::<Value>("accounts", id).max_age(MINUTE);
        read.extension(WaitLimit::Total(Duration::from_secs(8))).await.is_ok()
    };
    let (_, first, second, third) =
        tokio::join!(name(&client, id, None), read_at(1), read_at(2), read_at(8));
    assert_eq!((first, second, third), (false, false, true));
}
