//! No slot depends on its caller polling, or staying.

use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{budget::Budget, classify::*, *};
use futures_util::{StreamExt, future::join_all, poll, stream};
use tokio::time::{Instant, timeout};
use tower::ServiceBuilder;

#[tokio::test(start_paused = true)]
async fn a_loop_that_calls_over_buffered_calls_runs_at_the_speed_of_its_body() {
    for limit in [1, 8, 32] {
        let rig = Rig::new(&["a"]);
        let (client, started) = (rig.stack(limit), Instant::now());
        let mut creates = stream::iter(0..200).map(|_| client.send(create())).buffer_unordered(50);
        while let Some(created) = creates.next().await {
            assert_eq!(created.unwrap().status(), 204);
            assert_eq!(status(&client, create()).await, 204);
        }
        let one_at_a_time =
            rig.calls().iter().map(|call| call.took.as_secs_f64() + 0.04).sum::<f64>();
        assert_between(started.elapsed(), 0.0, 1.4 * one_at_a_time);
        assert_eq!(rig.emulator.rows("accounts").len(), 400);
    }
}

#[tokio::test(start_paused = true)]
async fn futures_that_are_not_polled_delay_nobody_and_keep_their_places() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(2);
    status(&client, read()).await;
    let mut parked: Vec<_> = (0..5000).map(|_| client.send(create())).collect();
    for call in &mut parked {
        assert!(tokio::task::unconstrained(async { poll!(call) }).await.is_pending());
    }

    let started = Instant::now();
    assert_eq!(status(&client, read()).await, 200);
    assert_between(started.elapsed(), 0.0, 0.5);
    pass(3600.0).await;
    assert_eq!((rig.identity("a").in_flight, rig.emulator.rows("accounts").len()), (0, 2));

    parked.truncate(100);
    assert!(join_all(parked).await.into_iter().all(|outcome| outcome.unwrap().status() == 204));
    assert_eq!(rig.emulator.rows("accounts").len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_future_that_is_dropped_before_it_is_sent_sends_nothing() {
    let rig = Rig::new(&["a"]);
    let limit = rig.limit(0);
    let client = rig.stack_with(balancer(), &limit);
    for _ in 0..3 {
        timeout(secs(1), client.send(create())).await.unwrap_err();
    }
    limit.resize(8);
    pass(60.0).await;
    assert_eq!((rig.calls().len(), rig.pool.snapshot().waiting), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn callers_that_leave_slow_queries_never_pass_the_limit() {
    for is_caller_driven in [false, true] {
        let rig = Rig::new(&["a"]);
        let client = rig.stack(8);
        assert_all_succeed(spawn_all(&client, 300, who_am_i)).await;
        rig.slow_down(60);
        let request = || if is_caller_driven { read().with(CallerDriven) } else { read() };
        let keep_asking = async |_| {
            for _ in 0..60 {
                let _ = timeout(secs(10), client.send(request())).await;
            }
        };
        join_all((0..20).map(keep_asking)).await;
        assert_eq!(rig.emulator.usage().peak_in_flight, 8);
        assert!(rig.calls().len() >= 300 + 40, "the slots do come back");
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttle_is_heard_after_its_caller_has_left() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 100).delayed(secs(5)));
    timeout(secs(1), client.send(create())).await.unwrap_err();
    pass(5.0).await;
    assert!(rig.identity("a").paused_for.is_some());
    assert_eq!((rig.identity("a").in_flight, rig.calls().len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_only_its_caller_can_drive_gives_up_its_slot_and_keeps_its_reply() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    status(&client, read()).await;
    let mut parked = client.send(create().with(CallerDriven));
    assert!(poll!(&mut parked).is_pending());

    let started = Instant::now();
    assert_eq!(status(&client, read()).await, 200);
    assert_between(started.elapsed(), 1.0, 15.0);
    pass(600.0).await;
    assert_eq!(parked.await.unwrap().status(), 204);
    assert_eq!(rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_ends_by_the_idle_timeout() {
    for (priority, idle) in [(Priority::Normal, 240.0), (Priority::Interactive, 30.0)] {
        let rig = Rig::new(&["a"]);
        let client = rig.stack(1);
        let response = client.send(tagged("stall").with(HoldSlot).with(priority)).await.unwrap();
        let started = Instant::now();
        let (body, ()) = tokio::join!(response.into_body().bytes(), rig.pool.shutdown());
        assert_eq!(body.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_between(started.elapsed(), idle, idle + 0.1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_not_read_keeps_its_slot_only_for_a_while() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let read_for_us = client.send(read().with(ReadBody)).await.unwrap();
    let held = client.send(read().with(HoldSlot)).await.unwrap();
    status(&client, read()).await;
    assert_between(rig.gaps()[0], 0.0, 0.1);
    assert_between(rig.gaps()[1], 240.0, 240.1);
    assert_eq!(held.into_body().bytes().await.unwrap(), read_for_us.body().as_bytes().unwrap());
    assert_eq!(rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn twenty_thousand_calls_may_wait_at_once() {
    let pool = Pool::new(["a"]).unwrap();
    let layers = ServiceBuilder::new().layer(ConcurrencyLimitLayer::new(&pool, 32));
    // Every third reply fails, and none of those may take time in proportion to the queue.
    let client = Transport::new(layers.service_fn(async |request: http::Request<Body>| {
        pass(0.2).await;
        let status = if request.headers()["x-tag"] == "0" { 502 } else { 204 };
        http::Response::builder().status(status).body(Body::empty())
    }));
    let outcomes = join_all((0..20_000).map(|n| client.send(tagged(&(n % 3).to_string())))).await;
    assert_eq!(outcomes.iter().flatten().count(), 20_000);
}

#[tokio::test(start_paused = true)]
async fn a_read_waits_out_an_outage_but_not_a_route_that_fails() {
    let rig = Rig::new(&["a", "b"]);
    let client = rig.stack(4);
    assert_all_succeed(spawn_all(&client, 2, read)).await;
    rig.emulator.inject(Fault::status(503).lasting(secs(20)));
    assert_eq!(status(&client, read().with(Pinned::to("a"))).await, 200);

    rig.emulator.inject(Fault::status(503).when(|call| tag(call) == "bad").always());
    let started = Instant::now();
    assert_eq!(status(&client, tagged("bad")).await, 503);
    assert_between(started.elapsed(), 0.0, 2.0);
}

#[tokio::test(start_paused = true)]
async fn a_daily_budget_does_not_stretch_the_documented_limits_over_the_day() {
    let rig = Rig::new(&["a"]);
    rig.emulator.set_cost(|_| dataverse_emulator::Cost {
        charged: 0.0,
        ..dataverse_emulator::Cost::millis(1000)
    });
    let budget = Budget::learned().requests(40_000).window(secs(24 * 3600));
    let layers = ServiceBuilder::new()
        .layer(BudgetLayer::new(&rig.pool, budget))
        .layer(rig.limit(2))
        .layer(BearerAuthLayer::new(&rig.pool));
    let client = Transport::new(layers.service(rig.emulator.clone()));
    status(&client, who_am_i().with(Priority::Interactive)).await;

    let started = Instant::now();
    assert_all_succeed(spawn_all(&client, 2000, who_am_i)).await;
    assert_between(started.elapsed(), 900.0, 1200.0);
}

#[tokio::test(start_paused = true)]
async fn the_retry_layers_classifier_is_used_over_a_gate() {
    struct Quota;
    impl Classify for Quota {
        fn response(&self, reply: &Reply<'_>) -> Verdict {
            let throttle = Throttle::new(ThrottleKind::Requests, Some(secs(7)));
            if reply.status == 418 { Verdict::Throttled(throttle) } else { Verdict::Answered }
        }
    }
    let rig = Rig::new(&["a"]);
    let classifier: Box<dyn Classify> = Box::new(Quota);
    let layers = ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new().classifier(classifier))
        .layer(BearerAuthLayer::new(&rig.pool));
    rig.emulator.inject(Fault::status(418));
    assert_eq!(status(&Transport::new(layers.service(rig.emulator.clone())), create()).await, 204);
    assert_between(rig.gaps()[0], 7.0, 7.1);
}
