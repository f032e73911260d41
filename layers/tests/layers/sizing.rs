use crate::support::*;
use dataverse_emulator::{Cost, Fault, Limit, Profile};
use dataverse_tower_layers::{limit::*, *};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tokio::time::Instant;

fn sized(rig: &Rig, sizing: impl Sizing) -> Transport {
    rig.stack_with(balancer(), &ConcurrencyLimitLayer::new(&rig.pool, sizing))
}

/// Two identities with no budget to run out of, on a backend of this many slots.
fn backend(slots: usize, cost: impl Fn() -> u64 + Send + 'static) -> Rig {
    let rig = Rig::with_profile(
        Profile { slots, requests: usize::MAX, ..Profile::sandbox() },
        &["a", "b"],
    );
    rig.emulator.keep_calls(0);
    rig.emulator.set_cost(move |_| Cost { charged: 0.0, ..Cost::millis(cost()) });
    rig
}

/// The mean number of calls at the server over the next while.
async fn mean_in_flight(rig: &Rig, seconds: u32) -> f64 {
    let mut sum = 0;
    for _ in 0..seconds {
        pass(1.0).await;
        sum += rig.emulator.usage().in_flight;
    }
    sum as f64 / f64::from(seconds)
}

#[tokio::test(start_paused = true)]
async fn the_hint_is_followed_within_its_bounds() {
    for (hint, bounds, peak) in
        [(12, (0, 99), 12), (200, (0, 99), 52), (2, (8, 16), 8), (48, (8, 16), 16)]
    {
        let rig = Rig::with_profile(Profile { hint, ..Profile::sandbox() }, &["a"]);
        rig.slow_down(1);
        assert_all_succeed(spawn_all(
            &sized(&rig, FollowHint.bounded(bounds.0, bounds.1)),
            200,
            read,
        ))
        .await;
        assert_eq!(rig.emulator.usage().peak_in_flight, peak);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_concurrency_refusals_makes_one_cut_that_grows_back() {
    let rig = Rig::new(&["a", "b"]);
    let client = sized(&rig, Aimd::new(32).grow_every(secs(60)).and(30));
    rig.emulator.inject(Fault::throttle(Limit::Concurrency, 8).when(|call| tag(call) == "last"));
    rig.emulator
        .inject(Fault::throttle(Limit::Concurrency, 2).delayed(secs(1)).for_user("a").times(29));
    let on_a = |tag| tagged(tag).with(Pinned::to("a"));
    let mut calls = spawn_all(&client, 29, || on_a(""));
    calls.extend(spawn_all(&client, 1, || on_a("last")));
    assert_all_succeed(calls).await;

    assert!(rig.calls()[30].arrived > secs(8));
    assert_eq!([rig.identity("a").limit, rig.identity("b").limit], [Some(22), Some(30)]);
    pass(180.0).await;
    assert_eq!(rig.identity("a").limit, Some(25));
    pass(3600.0).await;
    assert_eq!(rig.identity("a").limit, Some(30));
}

#[tokio::test(start_paused = true)]
async fn a_hint_above_the_real_limit_costs_one_episode_of_refusals() {
    let rig = Rig::with_profile(Profile { hint: 48, slots: 200, ..Profile::harsh() }, &["a"]);
    rig.slow_down(5);
    assert_all_succeed(spawn_all(&sized(&rig, Auto::new()), 3000, read)).await;
    let refusals: Vec<_> = rig.calls().into_iter().filter(|call| call.refused.is_some()).collect();
    assert!(refusals.last().unwrap().arrived - refusals[0].arrived < secs(1));
}

#[tokio::test(start_paused = true)]
async fn the_gradient_settles_at_the_backends_size_from_above_and_below() {
    for slots in [6, 20, 45] {
        let rig = backend(slots, || 2000);
        let _calls = spawn_all(&sized(&rig, Gradient::new().bounded(0, 32)), 10_000, read);
        pass(240.0).await;
        let load = mean_in_flight(&rig, 120).await / slots as f64;
        // The mean includes a test at a lower load, which takes long on a small backend.
        assert!((0.9..1.35).contains(&load), "{slots} slots: {load}");
    }
}

#[tokio::test(start_paused = true)]
async fn costlier_calls_and_jitter_are_not_taken_for_congestion() {
    static SERVED: AtomicUsize = AtomicUsize::new(0);
    let step: fn() -> u64 = || if SERVED.fetch_add(1, Relaxed) < 1000 { 200 } else { 2000 };
    let mixture = || if fastrand::u8(..10) == 0 { 15_000 } else { 500 };
    for cost in [step, mixture] {
        let rig = backend(1000, cost);
        let _calls = spawn_all(&sized(&rig, Auto::new()), 10_000, read);
        pass(30.0).await;
        let load = mean_in_flight(&rig, 240).await;
        assert!(load > 0.85 * 64.0, "{load}");
        assert_eq!(rig.users[0].usage().peak_in_flight, 32);
    }
}

#[tokio::test(start_paused = true)]
async fn live_reads_that_begin_during_an_import_do_not_queue_behind_it() {
    let rig = importing(20);
    let client = sized(&rig, Auto::new());
    let _import = spawn_all(&client, 6000, || create().with(Priority::Background));
    pass(100.0).await;
    let (before, mut slow) = (rig.emulator.rows("accounts").len(), 0);
    for _ in 0..1000 {
        let started = Instant::now();
        assert_eq!(status(&client, who_am_i().with(Priority::Interactive)).await, 200);
        slow += usize::from(started.elapsed().as_millis() > 300);
        pass(0.45).await;
    }
    let imported = rig.emulator.rows("accounts").len() - before;
    assert!(slow <= 10 && imported > 2500, "{slow} slow reads, {imported} rows");
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_interactive_requests_does_not_starve_the_rest() {
    let rig = backend(1000, || 1000);
    let client = sized(&rig, Auto::new());
    let _flood = spawn_all(&client, 1800, || read().with(Priority::Interactive));
    let started = Instant::now();
    assert_all_succeed(spawn_all(&client, 5, || read().with(Priority::Background))).await;
    assert!(started.elapsed() < secs(10), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_strategy_can_be_swapped_while_requests_wait_and_an_explicit_size_wins() {
    let rig = backend(1000, || 1000);
    let limit = ConcurrencyLimitLayer::new(&rig.pool, Auto::new());
    let calls = spawn_all(&rig.stack_with(balancer(), &limit), 2000, read);
    pass(2.0).await;
    limit.resize(60);
    pass(2.0).await;
    limit.resize(Auto::new());
    assert_all_succeed(calls).await;
    assert_eq!(rig.users[0].usage().peak_in_flight, 60);
}

#[tokio::test(start_paused = true)]
async fn a_strategy_that_panics_loses_no_slot() {
    struct Broken;
    impl Sizing for Broken {
        fn limit(&self, _: &Load) -> usize {
            panic!("a bug in the user's strategy")
        }
        fn ended(&mut self, _: &Load, _: &Sample) {
            panic!("a bug in the user's strategy")
        }
    }
    let rig = Rig::new(&["a"]);
    assert_all_succeed(spawn_all(&sized(&rig, Broken), 3, read)).await;
    assert_eq!((rig.emulator.usage().peak_in_flight, rig.identity("a").in_flight), (1, 0));
}

/// Writes take 2.9 s, reads tagged `costly` 600 ms, and other reads 6 ms.
fn importing(slots: usize) -> Rig {
    let rig = backend(slots, || 0);
    rig.emulator.set_cost(|call| {
        let millis = match (call.method == "GET", tag(call)) {
            (false, _) => 2900,
            (_, "costly") => 600,
            _ => 6,
        };
        Cost { charged: 0.0, ..Cost::millis(millis) }
    });
    rig
}

/// Keeps one caller reading, a share of the time at a higher cost.
fn keep_reading(client: &Transport, priority: Priority, costly_share: f64) {
    let client = client.clone();
    tokio::spawn(async move {
        loop {
            let mut request = who_am_i().with(priority);
            let tag = if fastrand::f64() < costly_share { "costly" } else { "" };
            request.headers_mut().insert("x-tag", tag.parse().unwrap());
            status(&client, request).await;
            pass(0.1).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn reads_of_other_costs_beside_an_import_are_not_taken_for_a_queue() {
    use Priority::{Interactive, Normal};
    for (priority, callers, costly_share) in
        [(Interactive, 1, 0.02), (Interactive, 1, 0.15), (Interactive, 1, 1.0), (Normal, 10, 0.0)]
    {
        let rig = importing(1000);
        let client = sized(&rig, Auto::new());
        (0..callers).for_each(|_| keep_reading(&client, priority, costly_share));
        let _import = spawn_all(&client, 8000, || create().with(Priority::Background));
        pass(120.0).await;
        let load = mean_in_flight(&rig, 120).await;
        assert!(load > 45.0, "{priority:?}, {costly_share}: {load}");
    }
}

#[tokio::test(start_paused = true)]
async fn auto_takes_over_from_a_limit_that_was_too_high() {
    let rig = importing(20);
    let limit = rig.limit(30);
    let client = rig.stack_with(balancer(), &limit);
    let _import = spawn_all(&client, 5000, || create().with(Priority::Background));
    keep_reading(&client, Priority::Interactive, 0.0);
    pass(30.0).await;
    limit.resize(Auto::new());
    pass(60.0).await;
    assert!((12.0..20.0).contains(&mean_in_flight(&rig, 60).await));
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_refusal_at_a_low_load_is_put_down_to_another_client() {
    let rig = backend(1000, || 1000);
    let client = sized(&rig, Auto::new());
    rig.emulator.inject(Fault::throttle(Limit::Concurrency, 5));
    status(&client, read()).await;
    pass(10.0).await;
    assert_all_succeed(spawn_all(&client, 1000, read)).await;
    assert_eq!(rig.users[0].usage().peak_in_flight, 32);
}
