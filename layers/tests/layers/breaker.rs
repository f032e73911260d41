use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{pool::BreakerState::*, *};
use futures_util::future::join_all;
use tokio::time::timeout;

fn stack(rig: &Rig) -> Transport {
    rig.without_retry(balancer(), &rig.limit(8))
}

async fn trip(rig: &Rig, client: &Transport) {
    rig.emulator.inject(Fault::status(503).for_user("a").times(3));
    for _ in 0..3 {
        assert_eq!(status(client, read().with(Pinned::to("a"))).await, 503);
    }
    assert_eq!(rig.identity("a").breaker, Some(Open));
}

/// A pool of one identity that has worked, and whose breaker is open.
async fn tripped() -> (Rig, Transport) {
    let rig = Rig::new(&["a"]);
    let client = stack(&rig);
    status(&client, read()).await;
    trip(&rig, &client).await;
    (rig, client)
}

#[tokio::test(start_paused = true)]
async fn overlapping_failures_count_once_and_an_answer_resets_the_count() {
    let rig = Rig::new(&["a"]);
    let client = stack(&rig);
    for _ in 0..3 {
        rig.emulator.inject(Fault::status(503).times(16));
        join_all(spawn_all(&client, 8, read)).await;
        join_all(spawn_all(&client, 8, read)).await;
        assert_eq!(rig.identity("a").breaker, Some(Closed));
        assert_eq!(status(&client, read()).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn the_cooldown_doubles_to_30_seconds_with_one_probe_after_each() {
    let (rig, client) = tripped().await;
    rig.emulator.inject(Fault::status(503).times(7));
    join_all(spawn_all(&client, 20, read)).await;
    for (gap, least) in rig.gaps()[3..].iter().zip([1.0, 2.0, 4.0, 8.0, 16.0, 24.0, 24.0, 24.0]) {
        assert_between(*gap, least, least * 1.25 + 0.1);
    }
    assert_eq!(rig.identity("a").breaker, Some(Closed));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_gets_404_closes_the_breaker() {
    let (rig, client) = tripped().await;
    rig.emulator.inject(Fault::error(404, "0x80040217", "Does Not Exist"));
    assert_eq!(status(&client, read()).await, 404);
    assert_eq!(rig.identity("a").breaker, Some(Closed));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_is_throttled_dropped_or_hung_makes_way_for_the_next() {
    for (fault, patience) in
        [(Fault::throttle(Limit::Requests, 5), 1), (Fault::hang(), 3), (Fault::hang(), 300)]
    {
        let (rig, client) = tripped().await;
        pass(2.0).await;
        rig.emulator.inject(fault);
        rig.emulator.inject(Fault::slow(secs(1000)));
        let _probe = tokio::spawn(timeout(secs(patience), client.send(read())));
        let _others = spawn_all(&client, 5, read);
        pass(0.9).await;
        assert_eq!(rig.calls().len(), 4 + 1);
        pass(patience as f64 + 10.0).await;
        assert_eq!(rig.calls().len(), 4 + 2);
        assert_eq!(rig.identity("a").breaker, Some(HalfOpen));
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_success_from_before_the_trip_changes_nothing() {
    let rig = Rig::new(&["a"]);
    let client = stack(&rig);
    rig.emulator.inject(Fault::slow(secs(1)));
    let late = spawn_all(&client, 1, read);
    pass(0.1).await;
    trip(&rig, &client).await;
    assert_all_succeed(late).await;
    assert_eq!(rig.identity("a").breaker, Some(Open));
}

#[tokio::test(start_paused = true)]
async fn an_identity_that_is_scanned_but_not_chosen_keeps_no_probe_claim() {
    let rig = Rig::new(&["a", "b"]);
    let client = stack(&rig);
    trip(&rig, &client).await;
    pass(2.0).await;
    assert_all_succeed(spawn_all(&client, 20, || read().with(Pinned::to("b")))).await;
    let probe = read().with(Pinned::to("a")).with(WaitLimit::Total(secs(0)));
    assert_eq!(status(&client, probe).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_caller_can_report_an_identity_unhealthy_and_restore_it() {
    let rig = Rig::new(&["a", "b"]);
    let client = stack(&rig);
    assert_all_succeed(spawn_all(&client, 2, read)).await;
    rig.pool.report_unhealthy("a").unwrap();
    assert_all_succeed(spawn_all(&client, 4, read)).await;
    rig.pool.restore("a").unwrap();
    status(&client, read()).await;
    assert_eq!(rig.senders().split_off(2), "bbbba");
}

#[tokio::test(start_paused = true)]
async fn quarantine_lasts_ten_minutes_while_another_identity_works() {
    let rig = Rig::new(&["a", "b"]);
    let client = stack(&rig);
    rig.pool.quarantine("a", "by hand").unwrap();
    assert_eq!(rig.identity("a").trouble.as_deref(), Some("by hand"));
    for _ in 0..10 {
        assert_all_succeed(spawn_all(&client, 20, read)).await;
        assert!(rig.identity("a").quarantined);
        pass(60.0).await;
    }
    assert!(!rig.senders().contains('a'));
    assert_all_succeed(spawn_all(&client, 20, read)).await;
    assert!(rig.senders().contains('a'));
}

#[tokio::test(start_paused = true)]
async fn with_all_in_quarantine_one_probe_goes_every_30_seconds() {
    let rig = Rig::new(&["a"]);
    let client = stack(&rig);
    status(&client, read()).await;
    rig.pool.quarantine("a", "by hand").unwrap();
    rig.emulator.inject(Fault::status(503));
    join_all(spawn_all(&client, 4, read)).await;
    let seconds: Vec<_> = rig.calls().iter().map(|call| call.arrived.as_secs()).collect();
    assert_eq!(seconds, [0, 30, 60, 60, 60]);
    assert!(!rig.identity("a").quarantined);
}

#[tokio::test(start_paused = true)]
async fn the_threshold_and_cooldown_can_be_set() {
    let rig = Rig::new(&["a"]);
    let layers = tower::ServiceBuilder::new()
        .layer(CircuitBreakerLayer::new(&rig.pool).failures(1).cooldown(secs(5), secs(5)))
        .layer(BearerAuthLayer::new(&rig.pool));
    let client = Transport::new(layers.service(rig.emulator.clone()));
    rig.emulator.inject(Fault::status(503));
    assert_eq!([status(&client, read()).await, status(&client, read()).await], [503, 200]);
    assert_between(rig.gaps()[0], 5.0, 5.1);
}
