use crate::support::*;
use dataverse_emulator::{Fault, Limit, Profile};
use std::time::Duration;
use tokio_test::{assert_pending, task};
use tower::{Layer, ServiceExt};

#[tokio::test(start_paused = true)]
async fn the_latest_deadline_wins_and_queued_requests_go_to_the_other_identity() {
    let mut rig = Rig::new(&["a"]);
    let client = rig.stack(30);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 8).for_user("a"));
    rig.emulator.inject(Fault::throttle(Limit::Requests, 2).for_user("a").times(29));
    let calls = spawn_all(&client, 130, create);
    pass(0.01).await;
    assert_eq!((rig.identity("a").in_flight, rig.pool.snapshot().waiting), (30, 100));
    rig.add("b");

    assert_all_succeed(calls).await;
    assert_eq!(rig.senders(), "a".repeat(30) + &"b".repeat(130));
    assert_between(rig.identity("a").paused_for.unwrap(), 7.0, 8.0);
    assert_eq!(rig.emulator.rows("accounts").len(), 130);
}

#[tokio::test(start_paused = true)]
async fn with_every_identity_paused_a_retry_waits_for_the_first_to_return() {
    let rig = Rig::new(&["a", "b"]);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 120).for_user("a"));
    rig.emulator.inject(Fault::throttle(Limit::Requests, 60).for_user("b"));
    assert_eq!(status(&rig.stack(4), create()).await, 204);
    assert_eq!(rig.senders(), "abb");
    assert_between(rig.gaps()[1], 60.0, 60.1);
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_published_without_a_retry_layer_and_holds_in_every_stack() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::throttle(Limit::Concurrency, 400));
    assert_eq!(status(&rig.without_retry(balancer(), &rig.limit(4)), read()).await, 429);
    assert_eq!(status(&rig.stack(4), read()).await, 200);
    assert_between(rig.gaps()[0], 400.0, 400.1);
}

#[tokio::test(start_paused = true)]
async fn a_reported_pause_only_lengthens() {
    let rig = Rig::new(&["a"]);
    rig.pool.report_throttled("a", secs(8)).unwrap();
    rig.pool.report_throttled("a", secs(2)).unwrap();
    assert_eq!(status(&rig.stack(4), read()).await, 200);
    assert_between(rig.calls()[0].arrived, 8.0, 8.1);

    rig.pool.report_throttled("a", Duration::MAX).unwrap();
    assert!(rig.identity("a").paused_for.unwrap() > secs(86_400));
    assert!(rig.pool.report_throttled("z", secs(1)).unwrap_err().to_string().contains("`z`"));
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_was_offered_before_a_pause_is_not_used_during_it() {
    let rig = Rig::new(&["a"]);
    let limit = rig.limit(1);
    let client = rig.stack_with(balancer(), &limit);
    status(&client, read()).await;
    limit.resize(0);
    let mut call = task::spawn(client.send(read()));
    assert_pending!(call.poll());
    limit.resize(1);
    assert!(call.is_woken());
    rig.pool.report_throttled("a", secs(10)).unwrap();

    call.await.unwrap();
    assert_between(rig.gaps()[0], 10.0, 10.1);
}

#[tokio::test(start_paused = true)]
async fn a_capped_pause_is_followed_by_one_probe_at_a_time() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack_with(balancer().pause_cap(secs(80)), &rig.limit(8));
    rig.emulator.inject(Fault::throttle(Limit::Requests, 400).times(2));
    let mut calls = spawn_all(&client, 1, read);
    pass(1.0).await;
    calls.extend(spawn_all(&client, 5, read));

    assert_all_succeed(calls).await;
    let seconds: Vec<_> = rig.calls().iter().map(|call| call.arrived.as_secs()).collect();
    assert_eq!(seconds, [0, 80, 160, 160, 160, 160, 160, 160]);
    assert!(rig.gaps()[2] > Duration::from_millis(45), "the others wait for the probe's answer");
}

#[tokio::test(start_paused = true)]
async fn a_real_request_limit_is_survived_with_every_row_written_once() {
    let rig = Rig::with_profile(Profile { requests: 200, ..Profile::harsh() }, &["a", "b"]);
    assert_all_succeed(spawn_all(&rig.stack(8), 1000, create)).await;
    assert_eq!(rig.emulator.rows("accounts").len(), 1000);
    assert!(rig.emulator.usage().refused > 0);
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_even_if_its_caller_leaves_during_the_body() {
    let rig = Rig::new(&["a"]);
    let client = rig.limit(1).layer(tower::service_fn(async |_| {
        let stalled =
            futures_util::stream::pending::<std::io::Result<http_body::Frame<bytes::Bytes>>>();
        http::Response::builder()
            .status(429)
            .header("retry-after", 300)
            .body(http_body_util::StreamBody::new(stalled))
    }));
    tokio::time::timeout(secs(1), client.oneshot(read())).await.unwrap_err();
    pass(5.0).await;
    assert_eq!((rig.identity("a").paused_for, rig.identity("a").in_flight), (Some(secs(299)), 0));
}
