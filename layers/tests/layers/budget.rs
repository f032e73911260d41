use crate::support::*;
use dataverse_emulator::{BudgetHeaders, Cost, Fault, Limit, Profile};
use dataverse_tower_layers::{budget::Budget, *};
use http::Request;
use std::time::Duration;
use tokio::time::Instant;
use tower::ServiceBuilder;

fn budgeted(rig: &Rig, limit: usize, budget: Budget) -> Transport {
    let layers = ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new())
        .layer(balancer().build(&rig.pool))
        .layer(rig.limit(limit))
        .layer(BudgetLayer::new(&rig.pool, budget))
        .layer(BearerAuthLayer::new(&rig.pool));
    Transport::new(layers.service(rig.emulator.clone()))
}

/// Writes cost 2.9 s, of which `charged` counts; reads are lookups.
fn importing(profile: Profile, names: &[&str], charged: f64) -> Rig {
    let rig = Rig::with_profile(Profile { slots: 1000, ..profile }, names);
    rig.emulator.set_cost(move |call| {
        if call.method == "GET" { Cost::LOOKUP } else { Cost { charged, ..Cost::millis(2900) } }
    });
    rig
}

fn live() -> Request<Body> {
    who_am_i().with(Priority::Interactive)
}

fn import() -> Request<Body> {
    create().with(Priority::Background)
}

/// Makes a live read every two seconds, and checks that each succeeds.
async fn stay_live(client: &Transport, seconds: u64) {
    let started = Instant::now();
    while started.elapsed() < secs(seconds) {
        assert_eq!(status(client, live()).await, 200, "at {:?}", started.elapsed());
        pass(2.0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_set_number_of_requests_is_never_exceeded_and_calls_are_delayed_not_failed() {
    let rig = Rig::with_profile(Profile { requests: 100, ..Profile::harsh() }, &["a", "b"]);
    let started = Instant::now();
    assert_all_succeed(spawn_all(
        &budgeted(&rig, 32, Budget::learned().requests(100)),
        1000,
        create,
    ))
    .await;
    assert_eq!(rig.emulator.usage().refused, 0);
    assert_between(started.elapsed(), 1200.0, 1206.0);
}

#[tokio::test(start_paused = true)]
async fn calls_in_flight_reserve_their_expected_time() {
    let rig = importing(Profile::sandbox(), &["a"], 1.0);
    let client = budgeted(&rig, 32, Budget::learned().execution_time(secs(300)));
    let _calls = spawn_all(&client, 1000, create);
    pass(290.0).await;
    assert_between(rig.emulator.usage().execution_time, 280.0, 320.0);
}

#[tokio::test(start_paused = true)]
async fn an_interactive_request_learns_at_once_that_a_set_budget_is_spent() {
    let rig = Rig::new(&["a"]);
    let client = budgeted(&rig, 8, Budget::learned().requests(3).window(secs(60)));
    assert_all_succeed(spawn_all(&client, 3, live)).await;
    let error = assert_not_sent(client.send(live()).await, ErrorKind::Busy);
    assert!(error.to_string().contains("spent its budget"));
    assert_between(error.retry_after().unwrap(), 59.9, 60.2);
}

#[tokio::test(start_paused = true)]
async fn a_learned_budget_avoids_most_refusals_at_no_cost_in_time() {
    let mut runs = Vec::new();
    for learns in [false, true] {
        let rig =
            Rig::with_profile(Profile { requests: 1500, slots: 1000, ..Profile::harsh() }, &["a"]);
        let client = if learns { budgeted(&rig, 32, Budget::learned()) } else { rig.stack(32) };
        let started = Instant::now();
        assert_all_succeed(spawn_all(&client, 10_000, who_am_i)).await;
        runs.push((rig.emulator.usage().refused, started.elapsed()));
    }
    assert!(runs[1].0 * 2 < runs[0].0 && runs[1].1 < runs[0].1.mul_f64(1.01), "{runs:?}");
}

#[tokio::test(start_paused = true)]
async fn neither_the_charge_nor_the_number_of_servers_is_assumed() {
    for (servers, charged) in [(4, 1.0), (1, 0.24)] {
        let rig = importing(Profile { servers, ..Profile::sandbox() }, &["a"], charged);
        let started = Instant::now();
        assert_all_succeed(spawn_all(&budgeted(&rig, 32, Budget::learned()), 1400, import)).await;
        assert!(started.elapsed() < secs(140));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lesson_that_was_too_low_is_outgrown() {
    let rig = importing(Profile::sandbox(), &["a"], 0.0);
    let calls = spawn_all(&budgeted(&rig, 32, Budget::learned()), 2000, import);
    let started = Instant::now();
    pass(20.0).await;
    rig.emulator.inject(Fault::throttle(Limit::ExecutionTime, 1));
    assert_all_succeed(calls).await;
    assert!(started.elapsed() < secs(200), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn the_reserve_exists_before_the_first_429_and_is_lent_out_hours_after_live_traffic() {
    let rig = importing(Profile::sandbox(), &["a"], 1.0);
    let client = budgeted(&rig, 16, Budget::learned());
    status(&client, live()).await;
    let _import = spawn_all(&client, 1100, import);
    stay_live(&client, 850).await;
    assert_eq!((rig.emulator.usage().refused, rig.emulator.rows("accounts").len()), (0, 1100));

    for is_remembered in [true, false] {
        pass(2.0 * 3600.0).await;
        assert_all_succeed(spawn_all(&client, 500, import)).await;
        assert_eq!(rig.emulator.usage().refused == 0, is_remembered);
    }
}

#[tokio::test(start_paused = true)]
async fn one_identity_explores_while_the_other_keeps_the_reserve() {
    let rig = importing(
        Profile { headers: BudgetHeaders::Absent, ..Profile::production() },
        &["a", "b"],
        1.0,
    );
    let client = budgeted(&rig, 32, Budget::learned());
    status(&client, live()).await;
    let _import = spawn_all(&client, 10_000, import);
    stay_live(&client, 850).await;

    let mut usage = [0, 1].map(|user| rig.users[user].usage());
    usage.sort_by_key(|usage| usage.refused);
    assert!(usage[0].refused == 0 && usage[1].refused > 0, "{usage:?}");
    assert!(usage[0].execution_time > secs(3 * 3500), "the keeper uses the evidence: {usage:?}");
}

#[tokio::test(start_paused = true)]
async fn the_reserve_grows_with_live_traffic() {
    let rig = Rig::with_profile(Profile { requests: 600, ..Profile::harsh() }, &["a"]);
    let client = budgeted(&rig, 8, Budget::learned().requests(600));
    stay_live(&client, 60).await;
    let _others = spawn_all(&client, 5000, read);
    let started = Instant::now();
    stay_live(&client, 900).await;
    let waited = started.elapsed() - secs(900);
    assert!(waited < secs(3) && rig.emulator.usage().refused == 0 && rig.calls().len() > 1400);
}

#[tokio::test(start_paused = true)]
async fn headers_slow_an_import_when_another_client_drains_the_reserve() {
    let rig = importing(Profile::sandbox(), &["a"], 1.0);
    let client = budgeted(&rig, 4, Budget::learned());
    status(&client, live()).await;
    assert_all_succeed(spawn_all(&rig.stack(32), 200, create)).await;
    let _import = spawn_all(&client, 3000, import);
    stay_live(&client, 270).await;
    assert_eq!(rig.emulator.usage().refused, 0);
}

#[tokio::test(start_paused = true)]
async fn headers_that_look_rested_grant_nothing_and_end_no_pause() {
    let rig =
        Rig::with_profile(Profile { headers: BudgetHeaders::Full, ..Profile::sandbox() }, &["a"]);
    let client = budgeted(&rig, 8, Budget::learned().requests(4));
    rig.emulator.inject(Fault::slow(Duration::from_secs(5)));
    rig.emulator.inject(Fault::throttle(Limit::Requests, 100));
    assert_all_succeed(spawn_all(&client, 5, read)).await;
    let seconds: Vec<_> = rig.calls().iter().map(|call| call.arrived.as_secs()).collect();
    assert_eq!(seconds, [0, 0, 0, 0, 100, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_live_request_that_finds_the_budget_spent_gets_a_reserve_in_the_next_window() {
    let rig = Rig::new(&["a"]);
    let client = budgeted(&rig, 8, Budget::learned().requests(100));
    let _import = spawn_all(&client, 1000, import);
    pass(100.0).await;
    assert_not_sent(client.send(live()).await, ErrorKind::Busy);
    pass(250.0).await;
    assert_eq!(status(&client, live()).await, 200);
}

#[tokio::test(start_paused = true)]
async fn the_last_usable_identity_does_not_explore() {
    for leave in [Pool::remove, |pool: &Pool, name: &str| pool.report_throttled(name, secs(900))] {
        let rig = importing(Profile::harsh(), &["a", "b"], 1.0);
        let client = budgeted(&rig, 16, Budget::learned());
        stay_live(&client, 10).await;
        leave(&rig.pool, "b").unwrap();
        let _import = spawn_all(&client, 3000, import);
        stay_live(&client, 400).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_low_lesson_is_forgotten_even_where_nothing_can_disprove_it() {
    let rig = importing(Profile::sandbox(), &["a"], 0.0);
    let client = budgeted(&rig, 8, Budget::learned());
    let _import = spawn_all(&client, 5000, import);
    stay_live(&client, 20).await;
    rig.emulator.inject(Fault::throttle(Limit::ExecutionTime, 1));
    stay_live(&client, 1000).await;
    let before = rig.emulator.rows("accounts").len();
    stay_live(&client, 600).await;
    assert!(rig.emulator.rows("accounts").len() - before > 600);
}

#[tokio::test(start_paused = true)]
async fn a_window_longer_than_the_wait_limit_still_only_delays() {
    let rig = Rig::new(&["a"]);
    assert_all_succeed(spawn_all(
        &budgeted(&rig, 8, Budget::learned().requests(3).window(secs(3000))),
        7,
        read,
    ))
    .await;
    assert!(rig.calls()[6].arrived > secs(6000));
}

#[tokio::test(start_paused = true)]
async fn headers_that_say_nothing_is_left_do_not_stop_an_import() {
    let rig = Rig::new(&["a"]);
    let exhausted = Fault::status(204).header("x-ms-ratelimit-burst-remaining-xrm-requests", "0");
    rig.emulator.inject(exhausted.when(|call| call.method == "GET").always());
    let client = budgeted(&rig, 8, Budget::learned());
    status(&client, live()).await;
    let started = Instant::now();
    assert_all_succeed(spawn_all(&client, 5, || read().with(Priority::Background))).await;
    assert!(started.elapsed() < secs(100), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_normal_backlog_that_fills_the_budget_does_not_starve_background_work() {
    let rig = importing(Profile::sandbox(), &["a"], 1.0);
    let client = budgeted(&rig, 4, Budget::learned());
    let _backlog = spawn_all(&client, 5000, create);
    pass(700.0).await;
    let started = Instant::now();
    assert_all_succeed(spawn_all(&client, 3, import)).await;
    assert!(started.elapsed() < secs(400), "{:?}", started.elapsed());
}
