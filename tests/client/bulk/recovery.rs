//! Lost replies, and jobs that are run again.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_a_call_that_timed_out_and_commits_late() {
    for old_name in ["other", "first"] {
        let (emulator, client) = typed(&["a", "b"]);
        let rows = |name: &'static str| (0..50).map(move |n| keyed(&n.to_string(), name));
        run(job(&client, Mode::Upsert), rows(old_name)).await;
        emulator.inject(Fault::slow(secs(400)).when(ends_with("Multiple")));
        let (_, progress) =
            run(job(&client, Mode::Upsert), rows("first").chain(rows("second"))).await;
        sleep(secs(600)).await;

        assert_eq!(progress.written, 100);
        assert_eq!(column(&emulator, "accounts", "name"), ["second"; 50]);
        let [_, late, next, ..] = &multiples(&emulator)[..] else { panic!() };
        assert!(next.arrived > late.arrived + secs(405));
    }
}

#[tokio::test(start_paused = true)]
async fn rows_that_time_out_and_commit_are_settled_and_later_calls_shrink() {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, &["a"], |builder| {
        builder.concurrency(1).balancer(|balancer| balancer.attempt_timeout(secs(30)))
    });
    emulator.inject(Fault::slow(secs(45)).when(ends_with("Multiple")));
    let (_, progress) = run(job(&client, Mode::Create), (0..1500).map(customer)).await;

    assert_eq!(
        (progress.written, progress.already, emulator.rows("accounts").len()),
        (1500, 0, 1500)
    );
    let sizes = sizes(&emulator);
    let parts = emulator.calls().into_iter().flat_map(|call| call.parts);
    let singles = parts.filter(|part| part.method != "GET").count();
    assert_eq!(sizes.iter().sum::<usize>() + singles, 1500, "no row is sent twice");
    assert!(sizes[..8].contains(&50), "{sizes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_is_settled_in_every_mode() {
    let faults = [
        Fault::reset(),
        Fault::reset().after_commit(),
        Fault::status(502).after_commit(),
        Fault::cut_off(),
    ];
    for (fault, rows) in faults.iter().flat_map(|fault| [(fault, 10), (fault, 100)]) {
        let (emulator, client) = typed(&["a"]);
        for (mode, name) in
            [(Mode::Create, "c"), (Mode::Update, "u"), (Mode::Upsert, "s"), (Mode::Delete, "")]
        {
            emulator.inject(fault.clone().when(|call| call.method == "POST"));
            let input = (0..rows).map(|n| Row::new(&json!({ "name": name })).source_key(n));
            let (_, progress) = run(job(&client, mode), input).await;
            assert_eq!((progress.written, progress.already), (rows as u64, 0), "{mode:?}");
            assert_eq!(column(&emulator, "accounts", "name"), vec![name; rows * name.len()]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rows_that_cannot_be_read_back_end_as_unknown() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::status(503).after_commit().when(is_write).always());
    emulator.inject(Fault::status(503).when(ends_with("/accounts")).always());
    let (_, progress) = run(job(&client, Mode::Create), (0..100).map(customer)).await;
    assert_eq!((progress.unknown, multiples(&emulator).len()), (100, 1));
}

#[tokio::test(start_paused = true)]
async fn the_same_job_after_a_crash_finishes_it_without_duplicates() {
    let own_id = |n: usize| {
        let values = json!({ "accountid": Uuid::from_u128(n as u128 + 1), "name": "x", "revenue": 0.1 + 0.2 });
        Row::new(&values)
    };
    for make in [customer, own_id] {
        let emulator = Emulator::default();
        let client = typed_on(&emulator, &["a"], |builder| builder.concurrency(4));
        let first =
            job(&client, Mode::Create).write(stream::iter((0..6000).map(make))).await.unwrap();
        timeout(secs(15), first.count()).await.unwrap_err();
        let stored = emulator.rows("accounts").len() as u64;

        let client = typed_on(&emulator, &["b"], |builder| builder.concurrency(4));
        let (_, progress) = run(job(&client, Mode::Create), (0..6000).map(make)).await;
        assert_eq!((progress.written, emulator.rows("accounts").len()), (6000, 6000));
        assert!(stored > 1000 && progress.already >= stored, "{stored} {progress:?}");
        assert!(
            emulator.calls().iter().flat_map(|call| &call.parts).all(|part| part.method != "PATCH")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_create_leaves_anothers_row_of_the_same_id_alone() {
    let (emulator, client) = typed(&["a"]);
    let row = |n: u128, name| json!({ "accountid": Uuid::from_u128(n), "name": name });
    client.create("accounts", &row(5, "theirs")).await.unwrap();
    let (outcomes, progress) =
        run(job(&client, Mode::Create), (1..=50).map(|n| Row::new(&row(n, "ours")))).await;
    assert_eq!((progress.written, code(&outcomes[4])), (49, Some("0x80040237")));
    assert_eq!(emulator.rows("accounts")[4]["name"], "theirs");
}

#[tokio::test(start_paused = true)]
async fn an_elastic_call_that_was_throttled_after_writing_is_read_back_and_not_sent_again() {
    let emulator = Emulator::default();
    emulator.add_table(dataverse_emulator::Table::new("new_log", "new_logs").elastic());
    let client = typed_on(&emulator, &["a"], |builder| builder);
    let throttled = Fault::error(429, "429", "Request rate is large").after_commit();
    emulator.inject(throttled.when(|call| call.uri.path().ends_with("Multiple")));
    let rows = (0..50).map(|number| Row::new(&json!({})).source_key(number));
    let (_, progress) = run(client.bulk("new_logs", Mode::Create).job_id("log"), rows).await;
    assert_eq!((progress.written, multiples(&emulator).len()), (50, 1));
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_a_slow_call_that_a_gateway_gave_up_on() {
    let emulator = Emulator::default();
    let server = emulator.clone();
    let gateway = tower::service_fn(move |request| {
        let response = timeout(secs(230), tower::ServiceExt::oneshot(server.clone(), request));
        let gave_up = http::Response::builder().status(502).body(Default::default()).unwrap();
        async { response.await.unwrap_or(Ok(gave_up)) }
    });
    let client = typed_on(&emulator, &["a"], |builder| {
        builder.transport(dataverse_tower::Transport::new(gateway))
    });
    emulator.inject(Fault::slow(secs(300)).when(ends_with("Multiple")));
    let rows = |name: &'static str| (0..50).map(move |n| keyed(&n.to_string(), name));
    run(job(&client, Mode::Upsert), rows("first").chain(rows("second"))).await;
    sleep(secs(600)).await;
    assert_eq!(column(&emulator, "accounts", "name"), ["second"; 50]);
}

#[tokio::test(start_paused = true)]
async fn a_row_that_fails_every_call_it_is_in_takes_no_other_with_it() {
    for status in [400, 403, 502] {
        let (emulator, client) = typed(&["a"]);
        emulator.inject(Fault::status(status).when(says("Customer 7\"")).always());
        let long_key = keyed(&"é".repeat(11_000), "x");
        let (outcomes, progress) =
            run(job(&client, Mode::Upsert), (0..100).map(customer).chain([long_key])).await;
        assert_eq!((progress.written, emulator.rows("accounts").len()), (99, 99), "{status}");
        assert_eq!(code(&outcomes[100]), Some("unsent"));
    }
}

#[tokio::test(start_paused = true)]
async fn another_rows_absence_does_not_count_as_a_delete() {
    let (_emulator, client) = typed(&["a"]);
    run(job(&client, Mode::Create), (0..30).map(customer)).await;
    let as_nobody = job(&client, Mode::Delete).impersonate(Uuid::max());
    assert_eq!(run(as_nobody, (0..30).map(customer)).await.1.rejected, 30);
}

#[tokio::test(start_paused = true)]
async fn a_row_that_a_lost_call_made_and_that_cannot_be_seen_is_not_rejected() {
    let invisible = Fault::status(200).body("application/json", r#"{"value":[]}"#);
    for read in [Fault::error(403, "0x80040220", "No prvReadAccount"), invisible] {
        let (emulator, client) = typed(&["a"]);
        emulator.inject(Fault::reset().after_commit().when(ends_with("Multiple")));
        emulator.inject(read.when(ends_with("/accounts")).always());
        let (_, progress) = run(job(&client, Mode::Create), (0..50).map(customer)).await;
        assert_eq!((progress.unknown, emulator.rows("accounts").len()), (50, 50), "{progress:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_not_the_calls_writes_no_row_and_loses_none() {
    let faults =
        foreign_replies().into_iter().flat_map(|fault| [fault.clone().after_commit(), fault]);
    for (fault, count) in faults.flat_map(|fault| [(fault.clone(), 10), (fault, 200)]) {
        let (emulator, client) = typed(&["a"]);
        for (mode, name) in
            [(Mode::Create, "c"), (Mode::Update, "u"), (Mode::Upsert, "s"), (Mode::Delete, "")]
        {
            emulator.inject(fault.clone().when(is_write).times(2));
            let rows = (0..count).map(|n| Row::new(&json!({ "name": name })).source_key(n));
            assert_eq!(run(job(&client, mode), rows).await.1.written, count as u64);
            assert_eq!(column(&emulator, "accounts", "name"), vec![name; count * name.len()]);
            emulator.clear_faults();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_that_stays_stops_the_job_and_is_named() {
    let (emulator, client) = typed(&["a"]);
    let mut job =
        job(&client, Mode::Create).write(stream::iter((0..100).map(customer))).await.unwrap();
    emulator.inject(Fault::web_page().always());
    job.by_ref().count().await;
    assert_eq!(job.progress().unknown, 100);
    assert!(job.stopped_by().unwrap().to_string().contains("sign-in or maintenance page"));
}

#[tokio::test(start_paused = true)]
async fn a_failover_rejects_no_row() {
    for (number, seconds, count) in
        [(40613, 5, 500), (40613, 300, 500), (40613, 5, 10), (40197, 20, 500)]
    {
        for strikes_reads in [true, false] {
            let (emulator, client) = typed(&["a"]);
            let job = job(&client, Mode::Create)
                .write(stream::iter((0..count).map(customer)))
                .await
                .unwrap();
            let failover =
                Fault::sql_error(number).when(move |call| strikes_reads || is_write(call));
            emulator
                .inject(failover.clone().when(|call| call.parts.is_empty()).lasting(secs(seconds)));
            emulator.inject(failover.in_batch().lasting(secs(seconds)));
            let outcomes: Vec<_> = job.collect().await;
            assert!(
                outcomes.iter().all(|outcome| outcome.change == Some(Change::Created)),
                "{outcomes:?}"
            );
            assert_eq!((outcomes.len(), emulator.rows("accounts").len()), (count, count));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_sql_error_that_stays_rejects_only_its_row() {
    for (number, attempts) in [(547, 1..=1), (2627, 1..=1), (50_000, 2..=7)] {
        let (emulator, client) = typed(&["a"]);
        let error = Fault::sql_error(number).when(says("Customer 7\"")).always();
        emulator.inject(error.clone().when(ends_with("Multiple")));
        emulator.inject(error.in_batch());
        let (outcomes, progress) = run(job(&client, Mode::Create), (0..100).map(customer)).await;
        assert_eq!((progress.written, code(&outcomes[7])), (99, Some("0x80044150")));
        let parts = emulator.calls().into_iter().flat_map(|call| call.parts);
        assert!(attempts.contains(&parts.filter(says("Customer 7\"")).count()));
    }
}
