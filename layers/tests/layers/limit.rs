use crate::support::*;
use dataverse_emulator::Fault;
use dataverse_tower_layers::{balance::LeastLoaded, *};
use http::Request;
use tokio::time::timeout;
use tokio_test::{assert_pending, task};
use tower::{Layer, ServiceBuilder, ServiceExt};

#[tokio::test(start_paused = true)]
async fn readied_idle_clones_and_unpolled_futures_take_no_slot() {
    let rig = Rig::new(&["a"]);
    let client = ServiceBuilder::new()
        .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
        .layer(rig.limit(2))
        .layer(BearerAuthLayer::new(&rig.pool))
        .service(rig.emulator.clone());
    let mut idle = Vec::new();
    let mut unpolled = Vec::new();
    for _ in 0..50 {
        let mut clone = ServiceExt::<Request<Body>>::ready_oneshot(client.clone()).await.unwrap();
        unpolled.push(tower::Service::call(&mut clone, read()));
        idle.push(ServiceExt::<Request<Body>>::ready_oneshot(clone).await.unwrap());
    }
    assert_all_succeed(spawn_all(&Transport::new(client), 10, read)).await;
    drop(unpolled);
    assert_eq!((rig.calls().len(), rig.emulator.usage().peak_in_flight), (10, 2));
    assert_eq!(rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn shrinking_cancels_nothing_and_growth_wakes_waiters_at_once() {
    let rig = Rig::new(&["a"]);
    let limit = rig.limit(8);
    let client = rig.stack_with(balancer(), &limit);
    rig.emulator.inject(Fault::slow(secs(10)).times(6));
    rig.emulator.inject(Fault::slow(secs(100)).times(2));
    let mut running = spawn_all(&client, 8, read);
    pass(1.0).await;
    limit.resize(2);
    let mut waiters: Vec<_> = (0..7).map(|_| task::spawn(client.send(read()))).collect();
    waiters.iter_mut().for_each(|waiter| assert_pending!(waiter.poll()));

    let longest = running.split_off(6);
    assert_all_succeed(running).await;
    pass(40.0).await;
    assert_eq!(rig.identity("a").in_flight, 2);
    assert!(!waiters.iter().any(|waiter| waiter.is_woken()), "nothing polls them while they wait");

    limit.resize(8);
    let woken: Vec<_> = waiters.iter().map(|waiter| waiter.is_woken()).collect();
    assert_eq!(woken, [true, true, true, true, true, true, false]);

    // A slot that is offered to a waiter that is then dropped goes to the next.
    drop(waiters.remove(0));
    assert!(waiters[5].is_woken());
    drop(waiters);
    assert_all_succeed(longest).await;
    assert_eq!((rig.identity("a").in_flight, rig.pool.snapshot().waiting), (0, 0));
    assert_eq!(rig.calls().len(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_timed_out_keeps_its_slot_for_three_times_the_p99() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    rig.emulator.inject(Fault::slow(secs(10)).times(2));
    status(&client, read()).await;
    client.send(create().with(AttemptTimeout(secs(1)))).await.unwrap_err();
    assert_eq!(rig.identity("a").in_flight, 1);

    status(&client, read()).await;
    assert_between(rig.gaps()[1], 31.0, 31.3);
    assert_eq!(rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn callers_that_keep_hanging_up_do_not_pile_calls_on_the_server() {
    for answered_before in [0, 5] {
        let rig = Rig::new(&["a"]);
        let client = rig.stack(2);
        rig.slow_down(10);
        assert_all_succeed(spawn_all(&client, answered_before, read)).await;
        for _ in 0..2000 {
            timeout(secs(1) / 5, client.send(read())).await.unwrap_err();
        }
        assert_eq!(rig.emulator.usage().peak_in_flight, 2);
        assert!(rig.calls().len() >= 12, "the slots do come back");
        pass(600.0).await;
        assert_eq!(rig.identity("a").in_flight, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn services_built_by_one_layer_share_its_limit_and_take_turns() {
    let rig = Rig::new(&["a", "b"]);
    let limit = rig.limit(5);
    let signed = BearerAuthLayer::new(&rig.pool).layer(rig.emulator.clone());
    let mut calls = spawn_all(&Transport::new(limit.layer(signed.clone())), 100, || tagged("1"));
    calls.extend(spawn_all(&Transport::new(limit.layer(signed)), 25, || tagged("2")));
    assert_all_succeed(calls).await;

    assert!(rig.users.iter().all(|user| user.usage().peak_in_flight == 5));
    let last_of_second = rig.calls().iter().rposition(|call| tag(call) == "2").unwrap();
    assert!(last_of_second < 60, "{last_of_second}");
}

#[tokio::test(start_paused = true)]
async fn each_stack_obeys_only_its_own_layers() {
    let rig = Rig::new(&["a"]);
    let _never_stacked = rig.limit(1);
    let (narrow, wide) = (rig.stack(2), rig.stack(10));
    assert_all_succeed(spawn_all(&wide, 50, read)).await;
    assert_eq!((rig.emulator.usage().peak_in_flight, rig.identity("a").limit), (10, Some(10)));

    rig.slow_down(10);
    let calls = [narrow, wide].iter().flat_map(|client| spawn_all(client, 20, read)).collect();
    pass(1.0).await;
    assert_eq!(rig.emulator.usage().in_flight, 12);
    assert_all_succeed(calls).await;
}
