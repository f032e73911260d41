use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::*;
use tokio::time::Instant;
use tower::Layer;

#[track_caller]
fn assert_timed_out(outcome: Outcome, delivery: Delivery) {
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.delivery()), (ErrorKind::TimedOut, delivery), "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_interactive_call_ends_within_a_minute_and_its_attempt_keeps_the_slot() {
    let rig = Rig::new(&["a"]);
    let (client, started) = (rig.stack(4), Instant::now());
    rig.slow_down(200);
    assert_timed_out(client.send(read().with(Priority::Interactive)).await, Delivery::Unknown);
    assert_eq!((started.elapsed(), rig.identity("a").in_flight), (secs(60), 1));

    pass(200.0).await;
    assert_eq!((rig.calls().len(), rig.identity("a").in_flight), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_covers_the_queue_the_attempts_and_the_body() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let in_five = |request: http::Request<Body>| request.with(Deadline::after(secs(5)));

    rig.emulator.inject(Fault::slow(secs(20)));
    let slow = spawn_all(&client, 1, read);
    pass(1.0).await;
    let started = Instant::now();
    assert_not_sent(client.send(in_five(create())).await, ErrorKind::Busy);
    assert_eq!(started.elapsed(), secs(5));
    assert_all_succeed(slow).await;

    let started = Instant::now();
    client.send(in_five(tagged("stall"))).await.unwrap().into_body().bytes().await.unwrap_err();
    assert_eq!(started.elapsed(), secs(5));

    // The refusal of the first attempt must not be passed off as the outcome of the second.
    rig.emulator.inject(Fault::throttle(Limit::Requests, 2));
    rig.emulator.inject(Fault::slow(secs(20)));
    let started = Instant::now();
    assert_timed_out(client.send(in_five(create())).await, Delivery::Unknown);
    assert_eq!(started.elapsed(), secs(5));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_past_its_deadline_is_not_sent() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    status(&client, read()).await;
    assert_timed_out(client.send(create().with(Deadline::after(secs(0)))).await, Delivery::NotSent);
    assert_eq!((rig.calls().len(), rig.identity("a").in_flight), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn the_retry_layer_keeps_a_deadline_by_itself() {
    let hangs = tower::service_fn(|_| std::future::pending::<Outcome>());
    let client = Transport::new(ThrottleRetryLayer::new().layer(hangs));
    assert_timed_out(client.send(create().with(Deadline::after(secs(5)))).await, Delivery::Unknown);
}

#[tokio::test(start_paused = true)]
async fn a_member_of_a_batch_keeps_its_own_deadline() {
    let rig = Rig::new(&["a"]);
    let client =
        Transport::new(BatchLayer::new().layer(rig.without_retry(balancer(), &rig.limit(1))));
    status(&client, create()).await;
    rig.emulator.inject(Fault::slow(secs(100)).when(|call| call.uri.path().ends_with("$batch")));
    let (others, started) = (spawn_all(&client, 3, create), Instant::now());
    let hurried = tokio::spawn(client.send(create().with(Deadline::after(secs(5)))));

    assert_timed_out(hurried.await.unwrap(), Delivery::Unknown);
    assert_eq!(started.elapsed(), secs(5));
    assert_all_succeed(others).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_can_ask_for_a_longer_attempt_and_others_wait_behind_it() {
    for priority in [Priority::Normal, Priority::Interactive] {
        let rig = Rig::new(&["a"]);
        let client = rig.stack(1);
        rig.emulator.inject(Fault::slow(secs(3000)));
        let long = || create().with(AttemptTimeout(secs(3600))).with(priority);
        let mut calls = spawn_all(&client, 1, long);
        pass(1.0).await;
        calls.extend(spawn_all(&client, 1, read));
        assert_all_succeed(calls).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_back_off_between_attempts_can_be_set() {
    let rig = Rig::new(&["a"]);
    let retry = ThrottleRetryLayer::new().backoff(secs(4), secs(60));
    let client = Transport::new(retry.layer(rig.without_retry(balancer(), &rig.limit(1))));
    rig.emulator.inject(Fault::status(502).times(2));
    assert_eq!(status(&client, read()).await, 200);
    assert_between(rig.gaps()[0], 4.0, 5.1);
    assert_between(rig.gaps()[1], 8.0, 10.1);
}
