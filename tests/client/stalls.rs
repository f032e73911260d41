//! Ordinary programs on the recommended stack, with its defaults.

use crate::support::*;
use bytes::Bytes;
use dataverse_emulator::{Cost, Emulator, Fault};
use dataverse_tower::{
    Body, Config, Deadline, Transport,
    api::ErrorKind,
    bulk::{Mode, Row},
    pool::BreakerState,
};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future::join_all, stream};
use http::Request;
use http_body::Frame;
use serde_json::{Value, json};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};
use tokio::time::{Instant, sleep};

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn rows(count: usize) -> impl futures_util::Stream<Item = Row> {
    stream::iter(0..count).map(|n| Row::new(&json!({ "name": n.to_string() })).source_key(n))
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_updates_each_of_its_buffered_creates_runs_at_the_speed_of_the_updates() {
    let ((emulator, client), started) = (typed(&["a"]), Instant::now());
    let create = |_| client.create("accounts", &json!({})).into_future();
    let mut creates = stream::iter(0..200).map(create).buffer_unordered(50);
    while let Some(id) = creates.next().await {
        client.update("accounts", id.unwrap(), &json!({ "name": "updated" })).await.unwrap();
    }
    assert!(started.elapsed() < secs(25), "{:?}", started.elapsed());
    assert_eq!(column(&emulator, "accounts", "name"), ["updated"; 200]);
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_sleeps_over_buffered_reads_delays_no_other_task() {
    let (_emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &json!({})).await.unwrap();
    let sleeper = client.clone();
    let sleeper = tokio::spawn(async move {
        let read = |_| sleeper.retrieve::<Value>("accounts", id).into_future();
        let mut reads = stream::iter(0..200).map(read).buffer_unordered(200);
        reads.next().await.unwrap().unwrap();
        sleep(secs(300)).await;
        reads.try_collect::<Vec<_>>().await.unwrap().len()
    });
    sleep(secs(2)).await;

    let started = Instant::now();
    client.who_am_i().await.unwrap();
    assert!(started.elapsed() < Duration::from_millis(200), "{:?}", started.elapsed());
    assert_eq!(sleeper.await.unwrap(), 199);
}

#[tokio::test(start_paused = true)]
async fn a_job_goes_on_after_a_reply_whose_body_stalls() {
    static HAS_STALLED: AtomicBool = AtomicBool::new(false);
    let emulator = Emulator::default();
    let server = Transport::new(emulator.clone());
    let wire = tower::service_fn(move |request: Request<Body>| {
        let stalls = request.uri().path().ends_with("Multiple") && !HAS_STALLED.swap(true, Relaxed);
        let never = stream::pending::<std::io::Result<Frame<Bytes>>>();
        let never = Body::new(http_body_util::StreamBody::new(never));
        server.send(request).map_ok(move |r| r.map(|body| if stalls { never } else { body }))
    });
    let builder = in_process(&emulator).transport(Transport::new(wire));
    let dataverse = with_users(builder, &emulator, &["a"]).0.build().unwrap();

    let job = dataverse.client().bulk("accounts", Mode::Create).job_id("job").write(rows(500));
    let mut job = job.await.unwrap();
    job.by_ref().count().await;
    dataverse.shutdown().await;
    assert!(HAS_STALLED.load(Relaxed));
    assert_eq!((job.progress().written, emulator.rows("accounts").len()), (500, 500));
}

#[tokio::test(start_paused = true)]
async fn a_paged_query_waits_out_an_outage() {
    for outage in [Fault::status(503), Fault::refuse_connection(), Fault::reset()] {
        let (emulator, client) = typed(&["a", "b"]);
        join_all((0..30).map(|_| client.create("accounts", &json!({})).into_future())).await;
        let mut rows = client.query("accounts").page_size(10).rows::<Value>();
        rows.next().await.unwrap().unwrap();
        emulator.inject(outage.lasting(secs(20)));
        assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap().len(), 29);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_costs_a_job_little_more_than_its_length() {
    let mut took = Vec::new();
    for outage in [0, 180] {
        let ((emulator, client), started) = (typed(&["a"]), Instant::now());
        let job = client.bulk("accounts", Mode::Create).job_id("job").write(rows(25_000));
        let mut job = job.await.unwrap();
        let break_down = async {
            sleep(secs(20)).await;
            emulator.inject(Fault::status(503).lasting(secs(outage)));
        };
        tokio::join!(job.by_ref().count(), break_down);
        assert_eq!((job.progress().written, emulator.rows("accounts").len()), (25_000, 25_000));
        took.push(started.elapsed());
    }
    assert!(took[1] < took[0] + secs(180 + 60), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn twenty_thousand_creates_can_be_joined() {
    let (emulator, client) = typed(&["a", "b"]);
    emulator.set_cost(|_| Cost::millis(5));
    let creates = (0..20_000).map(|_| client.create("accounts", &json!({})).into_future());
    assert_eq!(join_all(creates).await.into_iter().flatten().count(), 20_000);
    assert_eq!(emulator.rows("accounts").len(), 20_000);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_covers_all_that_a_typed_call_does() {
    let (emulator, client) = typed(&["a"]);
    client.who_am_i().await.unwrap();
    emulator.inject(Fault::hang().always());
    let key = dataverse_tower::api::Key::new("accountnumber", "A/1");
    let (upsert, started) = (client.upsert("accounts", key, &json!({})), Instant::now());
    let error = upsert.extension(Deadline::after(secs(5))).await.unwrap_err();
    assert_eq!((error.kind(), started.elapsed()), (ErrorKind::NotRun, secs(5)), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_the_tokens_that_are_valid() {
    let emulator = Emulator::default();
    let (builder, users) = with_users(in_process(&emulator), &emulator, &["a"]);
    let dataverse = builder.build().unwrap();
    status(&dataverse, read()).await;
    let variable =
        ("X_CONNECTION_STRING_a".to_owned(), users[0].connection_string(&emulator.url()));
    dataverse.reload(&Config::from_vars("X", [variable]).unwrap()).await.unwrap();

    emulator.inject(Fault::status(503).at_token_endpoint().always());
    assert_eq!(status(&dataverse, read()).await, 200);
    let tokens: Vec<_> = emulator
        .calls()
        .into_iter()
        .filter_map(|c| c.headers.get("authorization").cloned())
        .collect();
    assert_eq!(tokens.first(), tokens.last());
}

#[tokio::test(start_paused = true)]
async fn the_breakers_settings_can_be_reached_from_the_builder() {
    let emulator = Emulator::default();
    let builder = in_process(&emulator).breaker(|breaker| breaker.failures(1));
    let dataverse = with_users(builder, &emulator, &["a"]).0.build().unwrap();
    status(&dataverse, read()).await;
    emulator.inject(Fault::status(503).always());
    status(&dataverse, create()).await;
    sleep(Duration::from_millis(200)).await;
    assert_eq!(dataverse.pool().snapshot().identities[0].breaker, Some(BreakerState::Open));
}

#[tokio::test(start_paused = true)]
async fn a_gate_on_the_builder_is_charged_once_for_the_first_request() {
    use dataverse_tower::{Priority, gate::*};
    struct OnePerMinute(Instant);
    impl Gate for OnePerMinute {
        fn check(
            &mut self,
            _: IdentityView<'_>,
            _: Priority,
            cx: &mut GateContext,
        ) -> Result<(), Closed> {
            let closed = Closed::new(Severity::OverBudget, "one a minute").until(self.0);
            if cx.now() < self.0 { Err(closed) } else { Ok(()) }
        }

        fn on_admit(&mut self, attempt: &Attempt) {
            self.0 = attempt.admitted + secs(60);
        }
    }
    let (emulator, started) = (Emulator::default(), Instant::now());
    let client = typed_on(&emulator, &["a"], |builder| builder.gate(OnePerMinute(started)));
    for minute in 0..3 {
        client.who_am_i().await.unwrap();
        assert_eq!(started.elapsed().as_secs(), 60 * minute);
    }
}
