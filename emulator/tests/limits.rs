//! The limits model, and its calibration against published measurements of a sandbox.

use dataverse_emulator::{AppUser, BudgetHeaders, Cost, Emulator, Limit, Profile};
use futures_util::{StreamExt, future::join_all, stream};
use http::{Request, response::Parts};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

fn setup(profile: Profile, seed: u64, users: usize, cost: Cost) -> (Emulator, Vec<AppUser>) {
    let emulator = Emulator::seeded(profile, seed);
    emulator.set_cost(move |_| cost);
    let users = (0..users).map(|user| emulator.add_user(&user.to_string())).collect();
    (emulator, users)
}

async fn call(emulator: &Emulator, token: &str) -> Parts {
    let request = Request::post("/api/data/v9.2/accounts")
        .header("authorization", format!("Bearer {token}"))
        .header("content-type", "application/json");
    emulator.clone().oneshot(request.body("{}".to_owned()).unwrap()).await.unwrap().into_parts().0
}

fn retry_after(response: &Parts) -> u64 {
    response.headers["retry-after"].to_str().unwrap().parse().unwrap()
}

/// Has each user make `calls` calls, `at_once` at a time. Returns the successes of all users and
/// the median wall time over nine seeds.
async fn measure(users: usize, calls: usize, at_once: usize, cost: Cost) -> (u64, f64) {
    let mut runs = Vec::new();
    for seed in 0..9 {
        let (emulator, users) = setup(Profile::sandbox(), seed, users, cost);
        let started = Instant::now();
        join_all(users.iter().map(AppUser::token).map(async |token| {
            stream::iter(0..calls)
                .for_each_concurrent(at_once, async |_| drop(call(&emulator, &token).await))
                .await;
        }))
        .await;
        runs.push((emulator.usage().executed, started.elapsed()));
    }
    runs.sort();
    assert_eq!(runs[0].0, runs[8].0);
    (runs[4].0, runs[4].1.as_secs_f64())
}

#[tokio::test(start_paused = true)]
async fn the_sandbox_matches_measured_bursts_of_slow_queries() {
    for (users, each, succeeded, measured) in
        [(1, 64, 64, 20.6), (1, 128, 100, 32.7), (2, 80, 160, 34.0)]
    {
        let (successes, wall) = measure(users, each, each, Cost::REPORT).await;
        println!("{users} x {each}: {successes} succeeded in {wall:.1} s; measured {measured} s");
        assert_eq!(successes, succeeded);
        assert!((wall / measured - 1.0).abs() <= 0.25);
    }
}

#[tokio::test(start_paused = true)]
async fn the_sandbox_matches_measured_create_rates() {
    for (users, measured) in [(1, 287.0..=381.0), (2, 453.0..=517.0)] {
        let (successes, wall) = measure(users, 1000 / users, 32, Cost::WRITE).await;
        println!("{users} users: {:.0} rows/s; measured {measured:?}", 1000.0 / wall);
        assert_eq!(successes, 1000);
        assert!(measured.contains(&(1000.0 / wall)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_request_window_slides_and_belongs_to_one_user() {
    let (emulator, users) =
        setup(Profile { requests: 2, ..Profile::sandbox() }, 0, 2, Cost::LOOKUP);
    let token = users[0].token();
    for left in ["1", "0"] {
        assert_eq!(
            call(&emulator, &token).await.headers["x-ms-ratelimit-burst-remaining-xrm-requests"],
            left
        );
        sleep(Duration::from_secs(100)).await;
    }
    let refusal = call(&emulator, &token).await;
    assert_eq!((refusal.status.as_u16(), retry_after(&refusal)), (429, 100));
    assert!(!refusal.headers.contains_key("x-ms-ratelimit-burst-remaining-xrm-requests"));
    assert_eq!(emulator.calls()[2].refused, Some(Limit::Requests));
    assert_eq!(call(&emulator, &users[1].token()).await.status, 204);

    sleep(Duration::from_secs(100)).await;
    assert_eq!(call(&emulator, &token).await.status, 204);
    assert_eq!(call(&emulator, &token).await.status, 429);
}

#[tokio::test(start_paused = true)]
async fn execution_time_is_charged_at_completion_and_can_be_overshot() {
    let (emulator, users) = setup(Profile::sandbox(), 0, 1, Cost::millis(100_000));
    let token = users[0].token();
    join_all((0..20).map(|_| call(&emulator, &token))).await;
    assert!(emulator.usage().execution_time > Duration::from_secs(1700));

    let wait = retry_after(&call(&emulator, &token).await);
    assert_eq!(emulator.calls()[20].refused, Some(Limit::ExecutionTime));
    sleep(Duration::from_secs(wait - 2)).await;
    assert_eq!(call(&emulator, &token).await.status, 429);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(call(&emulator, &token).await.status, 204);
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_refusal_locks_nothing_and_hanging_up_frees_nothing() {
    let (emulator, users) =
        setup(Profile { concurrent: 1, ..Profile::harsh() }, 0, 1, Cost::millis(10_000));
    let token = users[0].token();
    timeout(Duration::from_secs(1), call(&emulator, &token)).await.unwrap_err();
    assert!((360..=465).contains(&retry_after(&call(&emulator, &token).await)));

    sleep(Duration::from_secs(30)).await;
    assert_eq!(emulator.rows("accounts").len(), 1);
    assert_eq!(call(&emulator, &token).await.status, 204);
}

#[tokio::test(start_paused = true)]
async fn under_a_penalty_sending_on_lengthens_the_wait_up_to_double() {
    let (emulator, users) = setup(Profile { requests: 1, ..Profile::harsh() }, 0, 1, Cost::LOOKUP);
    let token = users[0].token();
    call(&emulator, &token).await;
    let waits = async |calls| {
        join_all((0..calls).map(|_| call(&emulator, &token))).await.iter().map(retry_after).max()
    };
    assert_eq!(waits(10).await, Some(300));
    sleep(Duration::from_secs(10)).await;
    assert_eq!(waits(5).await, Some(295));
    assert_eq!(waits(1000).await, Some(590));
}

#[tokio::test(start_paused = true)]
async fn queueing_is_charged_only_where_the_profile_says() {
    for (charge_queue, seconds) in [(false, 8..13), (true, 45..70)] {
        let (emulator, users) = setup(
            Profile { slots: 1, charge_queue, ..Profile::sandbox() },
            0,
            1,
            Cost::millis(1000),
        );
        let token = users[0].token();
        join_all((0..10).map(|_| call(&emulator, &token))).await;
        assert!(seconds.contains(&emulator.usage().execution_time.as_secs()));
    }
}

#[tokio::test(start_paused = true)]
async fn budget_headers_are_as_truthful_as_the_profile_says() {
    use BudgetHeaders::*;
    for (headers, expected) in
        [(Exact, Some("7997")), (Lagging, Some("7999")), (Full, Some("8000")), (Absent, None)]
    {
        let (emulator, users) = setup(Profile { headers, ..Profile::sandbox() }, 0, 1, Cost::WRITE);
        let token = users[0].token();
        call(&emulator, &token).await;
        call(&emulator, &token).await;
        let headers = call(&emulator, &token).await.headers;
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap());
        assert_eq!(text("x-ms-ratelimit-burst-remaining-xrm-requests"), expected);
        assert_eq!(
            text("x-ms-ratelimit-time-remaining-xrm-requests").map(|t| (&t[..2], t.len())),
            expected.map(|_| ("1,", 8))
        );
        assert_eq!(text("x-ms-dop-hint"), Some("4"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_repeats_exactly() {
    let run = async |seed| {
        let (emulator, users) = setup(Profile::production(), seed, 1, Cost::WRITE);
        let token = users[0].token();
        join_all((0..100).map(|_| call(&emulator, &token))).await;
        (emulator.usage(), emulator.calls().iter().map(|call| call.server).collect::<Vec<_>>())
    };
    assert_eq!(run(1).await, run(1).await);
    assert_ne!(run(1).await, run(2).await);
}

#[tokio::test(start_paused = true)]
async fn only_a_refusal_for_execution_time_can_be_slow() {
    let slow = Profile { slow_refusals: true, ..Profile::sandbox() };
    for (profile, seconds) in [
        (Profile { execution_time: Duration::from_millis(1), ..slow.clone() }, 28..=75),
        (Profile { requests: 1, ..slow }, 0..=0),
    ] {
        let (emulator, users) = setup(profile, 1, 1, Cost::WRITE);
        call(&emulator, &users[0].token()).await;
        let started = Instant::now();
        let refusal = call(&emulator, &users[0].token()).await;
        let took = started.elapsed().as_secs();
        assert!(seconds.contains(&took), "{took}");
        assert!((300..=301).contains(&(took + retry_after(&refusal))));
    }
}
