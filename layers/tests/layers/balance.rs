use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{balance::*, *};
use futures_util::future::join_all;
use http::{Request, Response};
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::time::{Instant, timeout};
use tokio_test::{assert_pending, assert_ready_ok, task};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

/// A stack on which every identity has its token.
async fn warm(rig: &Rig, strategy: impl Strategy, limit: usize) -> Transport {
    let client = rig.stack_with(IdentityBalancerLayer::builder(strategy), &rig.limit(limit));
    for identity in rig.pool.snapshot().identities {
        status(&client, read().with(Pinned::to(identity.name))).await;
    }
    client
}

#[tokio::test(start_paused = true)]
async fn round_robin_takes_turns_whatever_the_load_and_least_loaded_does_not() {
    async fn senders(strategy: impl Strategy) -> String {
        let rig = Rig::new(&["a", "b", "c"]);
        let client = warm(&rig, strategy, 8).await;
        rig.emulator.inject(Fault::slow(secs(60)));
        let _slow = tokio::spawn(client.send(read()));
        pass(1.0).await;
        for _ in 0..6 {
            status(&client, read()).await;
        }
        rig.senders().split_off(3)
    }
    assert_eq!(senders(RoundRobin).await, "abcabca");
    assert_eq!(senders(LeastLoaded).await, "abcbcbc");
}

#[tokio::test(start_paused = true)]
async fn a_ranking_chooses_as_it_would_among_the_free_identities_alone() {
    struct Unranked<S>(S);
    impl<S: Strategy> Strategy for Unranked<S> {
        fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
            self.0.pick(free)
        }
    }
    async fn senders(strategy: impl Strategy) -> String {
        let rig = Rig::new(&["a", "b", "c"]);
        let client = warm(&rig, strategy, 2).await;
        rig.emulator.inject(Fault::slow(secs(20)).for_user("a").times(2));
        rig.emulator.inject(Fault::throttle(Limit::Requests, 5).for_user("b"));
        for _ in 0..40 {
            spawn_all(&client, 2, read);
            pass(1.0).await;
        }
        rig.senders()
    }
    assert_eq!(senders(RoundRobin).await, senders(Unranked(RoundRobin)).await);
    assert_eq!(senders(LeastLoaded).await, senders(Unranked(LeastLoaded)).await);
    assert_eq!(senders(Headroom).await, senders(Unranked(Headroom)).await);
}

#[tokio::test(start_paused = true)]
async fn headroom_shares_by_the_smaller_of_limit_and_hint() {
    let rig = Rig::new(&["a", "b"]);
    rig.emulator.inject(Fault::status(200).header("x-ms-dop-hint", "4").for_user("a"));
    rig.emulator.inject(Fault::status(200).header("x-ms-dop-hint", "48").for_user("b"));
    let client = warm(&rig, Headroom, 12).await;
    assert_all_succeed(spawn_all(&client, 8, read)).await;
    assert_eq!([0, 1].map(|user| rig.users[user].usage().peak_in_flight), [2, 6]);
}

#[tokio::test(start_paused = true)]
async fn headroom_ramps_an_identity_back_in_after_a_pause() {
    let rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, Headroom, 32).await;
    rig.pool.report_throttled("a", secs(5)).unwrap();
    let mut shares = Vec::new();
    for wait in [5.0, 5.0, 5.0] {
        pass(wait).await;
        let before = rig.users[0].usage().received;
        assert_all_succeed(spawn_all(&client, 12, read)).await;
        shares.push(rig.users[0].usage().received - before);
    }
    assert_eq!(shares, [1, 4, 6]);
}

#[tokio::test(start_paused = true)]
async fn no_request_waits_behind_a_busy_identity_or_a_pinned_waiter() {
    let rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, RoundRobin, 1).await;
    rig.emulator.inject(Fault::slow(secs(100)).for_user("a"));
    let pinned = spawn_all(&client, 3, || tagged("pinned").with(Pinned::to("a")));
    let started = Instant::now();
    assert_all_succeed(spawn_all(&client, 20, read)).await;
    assert_between(started.elapsed(), 0.9, 1.2);

    assert_all_succeed(pinned).await;
    assert!(rig.calls()[2..].iter().all(|call| call.is_from("a") == (tag(call) == "pinned")));
}

#[tokio::test(start_paused = true)]
async fn a_pinned_request_stays_on_its_identity_through_a_pause() {
    let rig = Rig::new(&["a", "b"]);
    let client = rig.stack(4);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 30));
    assert_eq!(status(&client, create().with(Pinned::to("b"))).await, 204);
    assert_eq!(rig.senders(), "bb");
    let error =
        assert_not_sent(client.send(read().with(Pinned::to("z"))).await, ErrorKind::NoIdentity);
    assert!(error.to_string().contains("`z`"));
}

#[tokio::test(start_paused = true)]
async fn a_lease_settles_on_the_first_identity_that_does_not_refuse() {
    let rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, RoundRobin, 4).await;
    let lease = Lease::new();
    rig.emulator.inject(Fault::throttle(Limit::Requests, 1).for_user("a"));
    status(&client, create().with(lease.clone())).await;
    pass(5.0).await;
    rig.emulator.inject(Fault::throttle(Limit::Requests, 1));
    for _ in 0..3 {
        status(&client, create().with(lease.clone())).await;
    }
    assert_eq!(rig.senders().split_off(2), "abbbbb");
    assert_eq!((lease.identity().as_deref(), rig.identity("b").in_flight), (Some("b"), 0));
}

#[tokio::test(start_paused = true)]
async fn calls_that_start_a_lease_together_share_one_identity() {
    let rig = Rig::new(&["a", "b", "c"]);
    let lease = Lease::new();
    assert_all_succeed(spawn_all(&rig.stack(2), 10, || read().with(lease.clone()))).await;
    assert_eq!(rig.senders(), lease.identity().unwrap().repeat(10));
}

#[tokio::test(start_paused = true)]
async fn a_removed_identity_finishes_its_calls_and_gets_no_more() {
    let rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, LeastLoaded, 1).await;
    rig.slow_down(10);
    let calls = spawn_all(&client, 5, read);
    let pinned = tokio::spawn(client.send(read().with(Pinned::to("a"))));
    pass(1.0).await;
    rig.pool.remove("a").unwrap();

    assert_not_sent(pinned.await.unwrap(), ErrorKind::NoIdentity);
    assert_all_succeed(calls).await;
    assert_eq!(rig.users[0].usage().received, 2);
    rig.pool.remove("b").unwrap();
    assert_not_sent(client.send(read()).await, ErrorKind::NoIdentity);
}

#[tokio::test(start_paused = true)]
async fn an_identity_that_comes_back_keeps_its_pause_and_a_new_one_inherits_nothing() {
    let mut rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, LeastLoaded, 1).await;
    rig.pool.report_throttled("a", secs(60)).unwrap();
    rig.pool.report_unhealthy("b").unwrap();
    ["a", "b"].iter().for_each(|name| rig.pool.remove(name).unwrap());
    rig.add("a");
    rig.add("c");
    assert_eq!(rig.identity("a").paused_for, Some(secs(60)));
    let response = client.send(read().with(Priority::Interactive)).await.unwrap();
    assert_eq!(receipt(&response).identity(), Some("c"));
}

#[test]
fn names_must_be_distinct() {
    assert!(
        Pool::new(["a", "a"]).unwrap_err().to_string().contains("two identities are named `a`")
    );
    assert!(Pool::new([""]).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_strategy_that_panics_fails_one_request_and_loses_no_slot() {
    struct PanicsOnce(bool);
    impl Strategy for PanicsOnce {
        fn pick<'a>(&mut self, mut free: Candidates<'a>) -> Option<Candidate<'a>> {
            assert!(std::mem::replace(&mut self.0, true), "a bug in the user's strategy");
            free.next()
        }
    }
    let rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, PanicsOnce(false), 1).await;
    let error = assert_not_sent(client.send(read()).await, ErrorKind::Misconfigured);
    assert!(error.to_string().contains("strategy panicked"));
    assert_all_succeed(spawn_all(&client, 10, read)).await;
    assert_eq!(rig.emulator.usage().peak_in_flight, 2);
}

#[tokio::test(start_paused = true)]
async fn an_inner_service_that_panics_loses_no_slot() {
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let rig = Rig::new(&["a"]);
    let client = Transport::new(ServiceBuilder::new().layer(rig.limit(1)).service_fn(async |_| {
        assert!(HAS_PANICKED.swap(true, Ordering::Relaxed), "a bug in the user's service");
        Ok::<_, BoxError>(Response::new(Body::empty()))
    }));
    assert!(tokio::spawn(client.send(read())).await.unwrap_err().is_panic());
    assert_eq!(status(&client, read()).await, 200);
    assert_eq!(rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn unread_responses_hold_no_slot_unless_asked_to() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(2);
    let unread = join_all((0..20).map(|_| client.send(read()))).await;
    assert_eq!((unread.iter().flatten().count(), rig.identity("a").in_flight), (20, 0));

    let drained = client.send(read().with(HoldSlot)).await.unwrap();
    let dropped = client.send(read().with(HoldSlot)).await.unwrap();
    timeout(secs(60), client.send(read())).await.unwrap_err();
    let mut body = drained.into_body();
    while http_body_util::BodyExt::frame(&mut body).await.is_some() {}
    assert_eq!(rig.identity("a").in_flight, 1);
    drop(dropped);
    assert_eq!(rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn the_inner_services_readiness_is_honoured() {
    let rig = Rig::new(&["a"]);
    let mut client = ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new())
        .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
        .layer(rig.limit(8))
        .layer(BearerAuthLayer::new(&rig.pool))
        .concurrency_limit(1)
        .service(rig.emulator.clone());
    rig.emulator.inject(Fault::throttle(Limit::Requests, 1));
    let first = ServiceExt::<Request<Body>>::ready(&mut client).await.unwrap().call(read());
    let mut second = task::spawn(ServiceExt::<Request<Body>>::ready(&mut client));
    assert_pending!(second.poll());
    drop(second);
    let mut fresh = client.clone();
    drop(client);

    assert_eq!(first.await.unwrap().status(), 200);
    assert_ready_ok!(task::spawn(ServiceExt::<Request<Body>>::ready(&mut fresh)).poll());
}

#[tokio::test(start_paused = true)]
async fn shutdown_refuses_waiters_and_lets_calls_in_flight_finish() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(2);
    rig.emulator.inject(Fault::error(429, "0x80071151", "locked").header("retry-after", "600"));
    rig.slow_down(10);
    let sleeping = tokio::spawn(client.send(create()));
    pass(1.0).await;
    let mut calls = spawn_all(&client, 6, create);
    pass(1.0).await;

    let started = Instant::now();
    let drained = rig.pool.shutdown();
    for waiter in calls.split_off(2) {
        assert_not_sent(waiter.await.unwrap(), ErrorKind::ShutDown);
    }
    assert_eq!(sleeping.await.unwrap().unwrap().status(), 429);
    assert_not_sent(client.send(create()).await, ErrorKind::ShutDown);
    assert!(started.elapsed().is_zero());

    drained.await;
    assert_eq!((rig.emulator.rows("accounts").len(), rig.calls().len()), (2, 3));
    assert_all_succeed(calls).await;
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_on_a_lease_follow_it_off_a_paused_identity() {
    let rig = Rig::new(&["a", "b"]);
    let client = warm(&rig, LeastLoaded, 1).await;
    rig.emulator.inject(Fault::throttle(Limit::Requests, 300));
    let (lease, started) = (Lease::new(), Instant::now());
    assert_all_succeed(spawn_all(&client, 3, || read().with(lease.clone()))).await;
    assert!(started.elapsed() < secs(1));
}
