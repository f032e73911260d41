use crate::support::*;
use dataverse_emulator::{Call, Fault, Limit};
use dataverse_tower_layers::{pool::BreakerState::*, *};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

fn stack(rig: &Rig) -> Transport {
    rig.without_retry(balancer(), &rig.limit(8))
}

fn is_probe(call: &Call) -> bool {
    call.uri.path().ends_with("/WhoAmI")
}

/// Three requests fail, and so does the probe that follows.
async fn trip(rig: &Rig, client: &Transport) {
    rig.emulator.inject(Fault::status(503).for_user("a").times(4));
    for _ in 0..3 {
        assert_eq!(status(client, read().with(Pinned::to("a"))).await, 503);
    }
    pass(0.1).await;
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

/// The same stack on a pool that has no credentials, and so cannot probe by itself.
fn bare_stack(rig: &Rig) -> (Pool, Transport) {
    let (pool, token) = (Pool::new(["a"]).unwrap(), format!("Bearer {}", rig.users[0].token()));
    let layers = tower::ServiceBuilder::new()
        .layer(CircuitBreakerLayer::new(&pool))
        .layer(ConcurrencyLimitLayer::new(&pool, 8))
        .map_request(move |mut request: http::Request<Body>| {
            request.headers_mut().insert("authorization", token.parse().unwrap());
            request
        });
    (pool, Transport::new(layers.service(rig.emulator.clone())))
}

async fn assert_interactive_calls_work(client: &Transport, seconds: u64) {
    for _ in 0..seconds * 4 {
        let started = Instant::now();
        assert_eq!(status(client, read().with(Priority::Interactive)).await, 200);
        assert!(started.elapsed() < secs(1));
        pass(0.25).await;
    }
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
    assert_all_succeed(spawn_all(&client, 20, create)).await;
    assert!(rig.calls()[4..12].iter().all(is_probe), "no write is spent as a probe");
    for (gap, least) in rig.gaps()[4..].iter().zip([1.0, 2.0, 4.0, 8.0, 16.0, 24.0, 24.0, 24.0]) {
        assert_between(*gap, least, least * 1.25 + 0.1);
    }
    assert_eq!(rig.identity("a").breaker, Some(Closed));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_gets_404_closes_the_breaker() {
    let (rig, client) = tripped().await;
    rig.emulator.inject(Fault::error(404, "0x80040217", "Does Not Exist"));
    assert_eq!(status(&client, read()).await, 200);
    assert_eq!(rig.calls()[5].status.map(|status| status.as_u16()), Some(404));
    assert_eq!(rig.identity("a").breaker, Some(Closed));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_is_given_up_and_one_that_is_throttled_pauses() {
    for (fault, wait) in [(Fault::hang(), 32.0), (Fault::throttle(Limit::Requests, 50), 50.0)] {
        let (rig, client) = tripped().await;
        rig.emulator.inject(fault);
        assert_eq!(status(&client, read()).await, 200);
        assert_between(rig.gaps()[5], wait, wait + 1.0);
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_credential_a_request_is_the_probe_and_one_that_hangs_makes_way() {
    let rig = Rig::new(&["a"]);
    let (pool, client) = bare_stack(&rig);
    status(&client, read()).await;
    rig.emulator.inject(Fault::status(503).times(3));
    for _ in 0..3 {
        status(&client, read()).await;
    }
    assert_eq!(pool.snapshot().identities[0].breaker, Some(Open));

    rig.emulator.inject(Fault::hang());
    timeout(secs(3), client.send(read())).await.unwrap_err();
    assert_all_succeed(spawn_all(&client, 5, read)).await;
    assert_between(rig.gaps()[4], 30.0, 30.1);
    assert_eq!(pool.snapshot().identities[0].breaker, Some(Closed));
}

#[tokio::test(start_paused = true)]
async fn writes_that_fail_on_one_table_stop_no_other_route() {
    for has_credential in [true, false] {
        let rig = Rig::new(&["a"]);
        let client = if has_credential { stack(&rig) } else { bare_stack(&rig).1 };
        status(&client, read()).await;
        rig.emulator.inject(Fault::status(502).when(|call| call.method == "POST").always());
        let _writes = spawn_all(&client, 100, create);
        pass(0.2).await;
        assert_interactive_calls_work(&client, 60).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_query_that_always_fails_cannot_keep_the_breaker_open_after_an_outage() {
    for has_credential in [true, false] {
        let rig = Rig::new(&["a"]);
        let client = if has_credential { stack(&rig) } else { bare_stack(&rig).1 };
        status(&client, read()).await;
        rig.emulator.inject(Fault::status(502).when(|call| tag(call) == "bad").always());
        rig.emulator.inject(Fault::status(503).lasting(secs(10)));
        let poller = client.clone();
        tokio::spawn(async move {
            loop {
                tokio::spawn(poller.send(tagged("bad")));
                pass(5.0).await;
            }
        });
        for _ in 0..40 {
            let _ = client.send(read().with(Priority::Interactive)).await;
            pass(1.0).await;
        }
        assert_interactive_calls_work(&client, 120).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_real_outage_opens_the_breaker_before_it_has_cost_many_writes() {
    let rig = Rig::new(&["a"]);
    let client = stack(&rig);
    status(&client, read()).await;
    rig.emulator.inject(Fault::status(503).lasting(secs(300)));
    let writes = spawn_all(&client, 500, create);
    pass(200.0).await;
    assert_not_sent(client.send(read().with(Priority::Interactive)).await, ErrorKind::Broken);

    let outcomes = join_all(writes).await.into_iter().flatten().flatten();
    let failed = outcomes.filter(|response| response.status() == 503).count();
    assert!(failed <= 3 * 8, "{failed}");
    assert_eq!(rig.emulator.rows("accounts").len(), 500 - failed);
}

#[tokio::test(start_paused = true)]
async fn a_setting_on_a_clone_leaves_the_original_alone() {
    let rig = Rig::new(&["a"]);
    let breaker = CircuitBreakerLayer::new(&rig.pool);
    let _strict = breaker.clone().failures(1);
    let layers = tower::ServiceBuilder::new().layer(breaker).layer(BearerAuthLayer::new(&rig.pool));
    let client = Transport::new(layers.service(rig.emulator.clone()));
    rig.emulator.inject(Fault::refuse_connection());
    client.send(read()).await.unwrap_err();
    assert_eq!(rig.identity("a").breaker, Some(Closed));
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
async fn an_interactive_request_waits_for_a_probe_that_is_due() {
    let rig = Rig::new(&["a", "b"]);
    let client = stack(&rig);
    trip(&rig, &client).await;
    pass(2.0).await;
    assert_all_succeed(spawn_all(&client, 20, || read().with(Pinned::to("b")))).await;
    let request = read().with(Pinned::to("a")).with(Priority::Interactive);
    assert_eq!(status(&client, request).await, 200);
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
    rig.emulator.inject(Fault::status(503).times(2));
    assert_eq!([status(&client, read()).await, status(&client, read()).await], [503, 200]);
    assert_between(rig.gaps()[1], 5.0, 5.1);
}
