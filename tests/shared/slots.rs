//! Slots whose calls are slow, abandoned, or held by workers that have died.

use crate::site::*;
use dataverse_emulator::Fault;
use dataverse_tower::{AttemptTimeout, Operation, shared::SharedBudget};
use std::time::Duration;

crate::on_every_store![
    a_live_slow_call_keeps_its_slot,
    a_call_that_timed_out_keeps_its_slot_for_a_while_and_is_listed,
    a_caller_that_leaves_before_sending_keeps_nothing,
    a_dead_workers_slot_returns_and_its_late_release_frees_no_other,
    a_strict_budget_takes_no_slot_back_by_itself,
    the_inventory_is_bounded,
    a_held_slot_lasts_as_long_as_its_body,
    a_shutdown_leaves_nothing_in_the_store,
    the_last_response_comes_only_once_its_slot_is_free,
];

fn slow(seconds: u64, tag: &'static str) -> Fault {
    Fault::slow(Duration::from_secs(seconds)).when(tagged(tag))
}

async fn a_live_slow_call_keeps_its_slot(site: Site) {
    let [holder, waiter] = site.workers(1).await;
    let start = site.now();
    site.emulator.inject(slow(40, "slow"));
    let held = spawn(&holder, 1, "slow");
    pass(0.1).await;
    // Its heartbeat goes on while it drains.
    drop(holder.shutdown());
    all_succeed([spawn(&waiter, 1, ""), held]).await;
    assert_arrives(&site.writes()[1], start + 40.0, start + 40.4);
}

async fn a_call_that_timed_out_keeps_its_slot_for_a_while_and_is_listed(site: Site) {
    let [leaver, waiter] = site.workers(1).await;
    site.emulator.inject(Fault::hang());
    let mut request = create("");
    request.extensions_mut().insert(Operation::new("import"));
    request.extensions_mut().insert(AttemptTimeout(Duration::from_secs(2)));
    leaver.send(request).await.unwrap_err();
    let left = site.now();
    drop(leaver);

    all_succeed([spawn(&waiter, 1, "")]).await;
    assert_arrives(&site.writes()[1], left + 1.0, left + 1.2);
    let (status, operator) = (site.status().await, site.operator());
    let [write] = &status.unconfirmed[..] else { panic!("{status:?}") };
    assert_eq!(write.request_id.as_deref(), site.writes()[0].header("x-ms-client-request-id"));
    let sent = write.sent.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs_f64() - 1.8e9;
    assert!(write.operation == "import" && (sent - (left - 2.0)).abs() < 0.1);

    assert!(operator.resolve(status.scope, &write.id).await.unwrap());
    assert!(site.status().await.unconfirmed.is_empty());
}

async fn a_caller_that_leaves_before_sending_keeps_nothing(site: Site) {
    let [worker] = site.workers(1).await;
    site.store.set(|state| state.latency = Duration::from_millis(100));
    tokio::time::timeout(Duration::from_millis(50), worker.send(create(""))).await.unwrap_err();
    pass(0.3).await;
    let status = site.status().await;
    assert_eq!((status.in_use, status.unconfirmed.len(), site.writes().len()), (0, 0, 0));
    assert_eq!(worker.pool().snapshot().identities[0].in_flight, 0);
}

async fn a_dead_workers_slot_returns_and_its_late_release_frees_no_other(site: Site) {
    let line = site.store.own_line();
    let silent = site.worker(SharedBudget::new(line.clone()).concurrency(1)).await;
    let [heir, third] = site.workers(1).await;
    site.emulator.inject(slow(25, "silent"));
    site.emulator.inject(slow(30, "heir"));
    let (start, late) = (site.now(), spawn(&silent, 1, "silent"));
    pass(0.1).await;
    *line.is_cut_off.lock().unwrap() = true;
    let inherited = spawn(&heir, 1, "heir");

    all_succeed([late]).await;
    assert_arrives(&site.writes()[1], start + 15.0, start + 16.3);
    let status = site.status().await;
    assert_eq!(status.unconfirmed.len(), 1);
    assert!(!site.operator().resolve(status.scope, "no such id").await.unwrap());

    *line.is_cut_off.lock().unwrap() = false;
    all_succeed([spawn(&third, 1, ""), inherited]).await;
    assert_arrives(&site.writes()[2], start + 45.0, start + 47.0);
    assert!(site.status().await.unconfirmed.is_empty(), "its worker has confirmed it");
}

async fn a_strict_budget_takes_no_slot_back_by_itself(site: Site) {
    let line = site.store.own_line();
    let dying = site.worker(SharedBudget::new(line.clone()).concurrency(1).strict()).await;
    let [waiter] = site.workers(1).await;
    site.emulator.inject(Fault::hang());
    let _lost = spawn(&dying, 1, "");
    pass(0.1).await;
    *line.is_cut_off.lock().unwrap() = true;

    let waiting = spawn(&waiter, 1, "");
    pass(30.0).await;
    let status = site.status().await;
    assert_eq!((site.writes().len(), status.abandoned[0].free_in), (1, None));
    assert!(site.operator().resolve(status.scope, &status.abandoned[0].id).await.unwrap());
    all_succeed([waiting]).await;
}

async fn a_held_slot_lasts_as_long_as_its_body(site: Site) {
    let [reader, waiter] = site.workers(1).await;
    let request =
        http::Request::get("/api/data/v9.2/accounts").extension(dataverse_tower::HoldSlot);
    let unread = reader.send(request.body(dataverse_tower::Body::empty()).unwrap()).await.unwrap();
    let waiting = spawn(&waiter, 1, "");
    pass(5.0).await;
    assert!(site.writes().is_empty());
    drop(unread);
    all_succeed([waiting]).await;
    assert_eq!(site.status().await.requests, 4);
}

async fn a_shutdown_leaves_nothing_in_the_store(site: Site) {
    let line = site.store.own_line();
    let worker = site.worker(SharedBudget::new(line.clone())).await;
    site.store.set(|state| state.latency = Duration::from_millis(100));
    let _asking = spawn(&worker, 1, "");
    pass(0.05).await;
    worker.shutdown().await;
    *line.is_cut_off.lock().unwrap() = true;
    assert_eq!((site.status().await.in_use, site.writes().len()), (0, 0));
}

async fn the_inventory_is_bounded(site: Site) {
    let [worker] = site.workers(300).await;
    site.emulator.inject(Fault::status(502).always());
    futures_util::future::join_all(spawn(&worker, 230, "")).await;
    let status = site.status().await;
    assert_eq!((status.unconfirmed.len(), status.unconfirmed_dropped, status.in_use), (200, 30, 0));
}

async fn the_last_response_comes_only_once_its_slot_is_free(site: Site) {
    let line = site.store.own_line();
    let script = site.worker(SharedBudget::new(line.clone())).await;
    site.store.set(|state| state.latency = Duration::from_millis(10));
    script.send(create("")).await.unwrap();
    *line.is_cut_off.lock().unwrap() = true;
    assert_eq!(site.status().await.in_use, 0);
}
