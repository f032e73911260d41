use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{balance::WhenUnavailable, pool::BreakerState, *};
use futures_util::future::join_all;
use std::time::Duration;
use tokio::time::Instant;

fn interactive() -> http::Request<Body> {
    read().with(Priority::Interactive)
}

#[tokio::test(start_paused = true)]
async fn an_interactive_request_waits_30_seconds_and_counts_against_no_breaker() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    rig.emulator.inject(Fault::slow(secs(200)));
    let slow = spawn_all(&client, 1, read);
    pass(1.0).await;
    for _ in 0..4 {
        let started = Instant::now();
        let error = assert_not_sent(client.send(interactive()).await, ErrorKind::Busy);
        assert_eq!((started.elapsed(), error.receipt().unwrap().waited()), (secs(30), secs(30)));
        assert_eq!(error.pool().unwrap().identities[0].in_flight, 1);
    }
    assert_eq!(rig.identity("a").breaker, Some(BreakerState::Closed));
    assert_all_succeed(slow).await;
    assert_eq!(rig.calls().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_known_to_be_too_long_fails_at_once_and_says_when_to_return() {
    let rig = Rig::new(&["a", "b"]);
    let client = rig.stack(1);
    rig.pool.report_throttled("a", secs(100)).unwrap();
    rig.pool.report_throttled("b", secs(20)).unwrap();
    let waiting = tokio::spawn(client.send(interactive()));
    pass(1.0).await;
    rig.pool.report_throttled("b", secs(45)).unwrap();

    let started = Instant::now();
    for outcome in [waiting.await.unwrap(), client.send(interactive()).await] {
        assert_eq!(assert_not_sent(outcome, ErrorKind::Busy).retry_after(), Some(secs(45)));
    }
    assert!(started.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn the_limit_covers_all_attempts_and_the_caller_gets_the_last_response() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 12).always());
    let response = rig.stack(1).send(interactive()).await.unwrap();
    assert_eq!((response.status().as_u16(), receipt(&response).attempts()), (429, 3));
    assert_between(receipt(&response).waited(), 24.0, 24.1);
}

#[tokio::test(start_paused = true)]
async fn a_requests_limit_beats_its_stacks() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack_with(balancer().wait_limit(WaitLimit::Total(secs(2))), &rig.limit(1));
    rig.pool.report_throttled("a", secs(10)).unwrap();
    assert_not_sent(client.send(read()).await, ErrorKind::Busy);
    assert_eq!(status(&client, read().with(WaitLimit::Total(Duration::MAX))).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_that_moves_is_no_failure_and_is_logged_once() {
    let log = Log::capture();
    let rig = Rig::new(&["a"]);
    rig.slow_down(30);
    rig.pool.report_throttled("a", secs(17 * 60)).unwrap();
    assert_all_succeed(spawn_all(&rig.stack(1), 100, read)).await;
    assert!(rig.calls()[99].arrived > secs(3000));
    assert_eq!(log.text().matches("requests have waited 30 s").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_stands_still_for_20_minutes_fails() {
    let rig = Rig::new(&["a"]);
    let started = Instant::now();
    let error = assert_not_sent(rig.stack(0).send(read()).await, ErrorKind::Busy);
    assert!(error.to_string().contains("no progress"), "{error}");
    assert_between(started.elapsed(), 1200.0, 1200.2);
}

#[tokio::test(start_paused = true)]
async fn a_queue_can_be_bounded_and_then_still_takes_interactive_requests() {
    let rig = Rig::new(&["a"]);
    let limit = rig.limit(0);
    let client = rig.stack_with(balancer().max_waiting(10_000), &limit);
    let _waiting = spawn_all(&client, 10_000, read);
    pass(1.0).await;
    let error = assert_not_sent(client.send(read()).await, ErrorKind::QueueFull);
    assert_eq!(error.pool().unwrap().oldest_wait, Some(secs(1)));
    assert_eq!(rig.pool.snapshot().waiting, 10_000);

    limit.resize(1);
    assert_eq!(status(&client, interactive()).await, 200);
}

#[tokio::test(start_paused = true)]
async fn fail_fast_waits_only_for_a_token() {
    let rig = Rig::new(&["a"]);
    let client =
        rig.stack_with(balancer().when_unavailable(WhenUnavailable::FailFast), &rig.limit(2));
    let outcomes = join_all((0..5).map(|_| client.send(read()))).await;
    assert_eq!(outcomes.iter().flatten().count(), 2);

    rig.emulator.inject(Fault::throttle(Limit::Requests, 5));
    assert_eq!(status(&client, read()).await, 429);
    assert_eq!(
        assert_not_sent(client.send(read()).await, ErrorKind::Busy).retry_after(),
        Some(secs(5))
    );
}

#[tokio::test(start_paused = true)]
async fn fail_open_sends_first_attempts_through_a_pause_but_not_replays() {
    let rig = Rig::new(&["a", "b", "c"]);
    let client =
        rig.stack_with(balancer().when_unavailable(WhenUnavailable::FailOpen), &rig.limit(1));
    rig.pool.report_throttled("a", secs(100)).unwrap();
    rig.pool.report_throttled("b", secs(50)).unwrap();
    rig.pool.quarantine("c", "by hand").unwrap();
    assert_eq!(status(&client, read()).await, 200);
    assert_all_succeed(spawn_all(&client, 3, read)).await;
    assert_eq!(rig.senders().split_off(1), "bbb");
    assert!(rig.identity("b").paused_for.is_some(), "an answer does not end the pause");

    rig.emulator.inject(Fault::throttle(Limit::Requests, 60));
    assert_eq!(status(&client, read()).await, 200);
    assert_between(rig.gaps()[4], 60.0, 60.1);
}

#[tokio::test(start_paused = true)]
async fn before_the_first_answer_a_dead_address_fails_everything_within_30_seconds() {
    let rig = Rig::new(&["a", "b"]);
    rig.emulator.inject(Fault::refuse_connection().always());
    let started = Instant::now();
    for outcome in join_all(spawn_all(&rig.stack(4), 500, create)).await {
        let error = outcome.unwrap().unwrap_err();
        assert_eq!(error.delivery(), Delivery::NotSent);
        assert!(error.to_string().contains("could not connect: connection refused"), "{error}");
    }
    assert!(started.elapsed() <= Duration::from_secs_f64(30.5), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn after_it_an_outage_fails_interactive_requests_at_once_and_kills_no_import() {
    for callers in [8, 64, 1000] {
        let rig = Rig::new(&["a", "b"]);
        let client = rig.stack(32);
        status(&client, read()).await;
        rig.emulator.inject(Fault::refuse_connection().lasting(secs(600)));
        let import = spawn_all(&client, callers, create);
        pass(100.0).await;

        let started = Instant::now();
        let error = assert_not_sent(client.send(interactive()).await, ErrorKind::Broken);
        assert!(
            started.elapsed().is_zero() && error.to_string().contains("`b`: could not connect")
        );
        assert_all_succeed(import).await;
        assert_eq!(rig.emulator.rows("accounts").len(), callers);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_request_waits_out_an_outage_but_not_for_ever() {
    let rig = Rig::new(&["a", "b"]);
    let client = rig.stack(4);
    status(&client, read()).await;
    rig.emulator.inject(Fault::refuse_connection().lasting(secs(600)));
    assert_eq!(status(&client, create()).await, 204);

    rig.emulator.inject(Fault::refuse_connection().always());
    let started = Instant::now();
    assert_not_sent(client.send(create()).await, ErrorKind::Connect);
    assert_between(started.elapsed(), 1190.0, 1210.0);
}

#[tokio::test(start_paused = true)]
async fn a_long_time_in_a_moving_queue_costs_no_retries() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    rig.slow_down(60);
    rig.emulator.inject(Fault::status(503).when(|call| tag(call) == "last"));
    let mut calls = spawn_all(&client, 30, read);
    calls.extend(spawn_all(&client, 1, || tagged("last")));
    assert_all_succeed(calls).await;
}
