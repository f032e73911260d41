//! Elastic tables.

use super::*;

fn log(n: usize, values: Value) -> Row {
    let mut row = json!({ "partitionid": format!("p{}", n % 3) });
    row.as_object_mut().unwrap().extend(values.as_object().unwrap().clone());
    Row::new(&row).source_key(n)
}

async fn write(client: &Client, mode: Mode, count: usize, values: Value) -> Progress {
    run(client.bulk("logs", mode).job_id("logs"), (0..count).map(|n| log(n, values.clone())))
        .await
        .1
}

/// Each kind of elastic table, with a client and another process's client.
fn sites() -> [(Emulator, Client, Client); 3] {
    [logs(), logs().with_bare_error_codes(), logs().with_read_lag(secs(8))].map(|table| {
        let (emulator, client) = typed(&["a"]);
        emulator.add_table(table);
        let other = typed_on(&emulator, &["b"], |builder| builder);
        (emulator, client, other)
    })
}

#[tokio::test(start_paused = true)]
async fn an_upsert_keeps_the_other_columns_unless_it_asks_to_replace() {
    for (emulator, client, other) in sites() {
        write(&client, Mode::Create, 100, json!({ "a": "1" })).await;
        let progress = write(&other, Mode::Upsert, 200, json!({ "b": "2" })).await;
        assert_eq!((progress.updated, progress.created), (100, 100));
        assert_eq!(column(&emulator, "logs", "a")[100..], ["1"; 100]);
        assert_eq!(column(&emulator, "logs", "b"), ["2"; 200]);

        let writer = client.bulk("logs", Mode::Upsert).job_id("logs").replace();
        run(writer, (0..200).map(|n| log(n, json!({ "a": "3" })))).await;
        assert_eq!(column(&emulator, "logs", "b"), [""; 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_without_its_partition_is_found() {
    for (emulator, client, _) in sites() {
        write(&client, Mode::Create, 100, json!({ "a": "1" })).await;
        for (mode, name) in [(Mode::Update, "2"), (Mode::Upsert, "3")] {
            assert_eq!(
                write(&client, mode, 100, json!({ "a": name, "partitionid": null })).await.updated,
                100
            );
            assert_eq!(column(&emulator, "logs", "a"), [name; 100]);
        }
        let progress = write(&client, Mode::Delete, 110, json!({ "partitionid": null })).await;
        assert_eq!((progress.written, progress.already, emulator.rows("logs").len()), (110, 10, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_run_and_a_lost_reply_are_settled_though_reads_are_stale() {
    for (emulator, client, other) in sites() {
        emulator.inject(Fault::reset().after_commit().when(is_write));
        assert_eq!(write(&client, Mode::Create, 100, json!({ "a": "1" })).await.written, 100);
        write(&client, Mode::Create, 150, json!({ "a": "1" })).await;
        assert_eq!(write(&other, Mode::Create, 150, json!({ "a": "1" })).await.already, 150);

        // A stale read would show the value that the lost call did not write.
        sleep(secs(60)).await;
        write(&client, Mode::Update, 150, json!({ "a": "2" })).await;
        emulator.inject(Fault::reset().when(is_write).times(2));
        assert_eq!(write(&other, Mode::Update, 150, json!({ "a": "1" })).await.written, 150);
        assert_eq!(column(&emulator, "logs", "a"), ["1"; 150]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_that_is_listed_as_a_success_is_not_sent_again() {
    let [(emulator, client, _), ..] = sites();
    let status = |index| if index == 3 { 400 } else { 201 };
    let details: Vec<_> =
        (0..50).map(|i| json!({ "RequestIndex": i, "StatusCode": status(i) })).collect();
    let error = json!({ "error": {
        "code": "0x80044331",
        "@Microsoft.PowerApps.CDS.ErrorDetails.Plugin.BulkApiErrorDetails": json!(details).to_string(),
    }});
    emulator.inject(
        Fault::status(400)
            .body("application/json", error.to_string())
            .after_commit()
            .when(is_write),
    );
    let rows = (0..50).map(|n| log(n, json!({ "a": "x".repeat(if n == 3 { 10 } else { 1 }) })));
    let (_, progress) = run(client.bulk("logs", Mode::Create).job_id("logs"), rows).await;
    assert_eq!((progress.created, progress.rejected, progress.operations), (49, 1, 51));
}

#[tokio::test(start_paused = true)]
async fn a_plug_ins_error_rejects_a_row_only_if_the_row_was_not_kept() {
    for (emulator, client, _) in sites() {
        let refusal = Fault::error(400, "0x80040265", "No").in_batch().always();
        emulator.inject(refusal.clone().when(says("kept")).after_commit());
        emulator.inject(refusal.when(says("not")));
        let rows = [log(0, json!({ "a": "kept" })), log(1, json!({ "a": "not" }))];
        let (outcomes, progress) =
            run(client.bulk("logs", Mode::Create).job_id("logs"), rows).await;
        assert_eq!((progress.written, code(&outcomes[1])), (1, Some("0x80040265")));
        assert_eq!(column(&emulator, "logs", "a"), ["kept"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_read_is_no_proof_of_a_write() {
    let [.., (emulator, client, other)] = sites();
    write(&client, Mode::Create, 50, json!({ "a": "open" })).await;
    tokio::time::sleep(secs(60)).await;
    write(&client, Mode::Delete, 50, json!({})).await;
    emulator.inject(Fault::reset().when(is_write));
    assert_eq!(write(&other, Mode::Create, 50, json!({ "a": "open" })).await.written, 50);
    assert_eq!(emulator.rows("logs").len(), 50);

    tokio::time::sleep(secs(60)).await;
    write(&client, Mode::Update, 1, json!({ "a": "closed" })).await;
    emulator.inject(Fault::error(400, "0x80040265", "No").in_batch().always().when(says("open")));
    assert_eq!(write(&other, Mode::Update, 1, json!({ "a": "open" })).await.rejected, 1);
}
