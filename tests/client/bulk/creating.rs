//! A create only creates, and compares rows as the server stores them.

use super::*;

fn is_duplicate(outcome: &Outcome) -> bool {
    matches!(&outcome.status, Status::Rejected(error) if error.is_duplicate_key())
}

fn changes_a_row(call: &Call) -> bool {
    call.method == "PATCH"
        || ["UpdateMultiple", "UpsertMultiple"].iter().any(|m| call.uri.path().ends_with(m))
}

fn deals() -> Table {
    (Table::new("deal", "deals").with_state().with_creation_time())
        .column("name", Column::Text(40))
        .column("price", Column::Money)
        .column("rate", Column::Decimal)
        .column("due", Column::DateTime)
        .column("tags", Column::Choices)
        .column("logo", Column::Image)
        .column("batch", Column::Guid)
        .read_only_column("total", Column::Integer)
        .lookup("buyer", "new_Purchaser", "accounts", "deals")
}

#[tokio::test(start_paused = true)]
async fn rows_that_share_a_source_key_are_not_merged() {
    let (emulator, client) = typed(&["a"]);
    let name = |n: usize| {
        if (n / 20).is_multiple_of(2) { format!("first {}", n % 20) } else { format!("other {n}") }
    };
    let rows = (0..10_000).map(|n| Row::new(&json!({ "name": name(n) })).source_key(n % 20));
    let (outcomes, progress) = run(job(&client, Mode::Create), rows).await;

    assert_eq!((progress.created, progress.already, progress.rejected), (20, 4980, 5000));
    assert!(outcomes.iter().all(|outcome| is_duplicate(outcome) == (outcome.index / 20 % 2 == 1)));
    let mut first: Vec<_> = (0..20).map(name).collect();
    first.sort();
    assert_eq!(column(&emulator, "accounts", "name"), first);
}

#[tokio::test(start_paused = true)]
async fn a_second_run_keeps_what_users_have_edited_and_adds_the_missing_rows() {
    let (emulator, client) = typed(&["a"]);
    run(job(&client, Mode::Create), (0..1500).map(customer)).await;
    let edits = (0..1000).map(|n| Row::new(&json!({ "name": "edited" })).source_key(n));
    run(job(&client, Mode::Update), edits).await;
    let before = operations(&emulator).len();

    let (outcomes, progress) = run(job(&client, Mode::Create), (0..2000).map(customer)).await;
    assert_eq!((progress.rejected, progress.already, progress.created), (1000, 500, 500));
    assert!(outcomes[..1000].iter().all(is_duplicate));
    assert!(format!("{:?}", outcomes[0]).contains("its `name` differs"));
    assert_eq!(column(&emulator, "accounts", "name")[1000..], ["edited"; 1000]);

    let second_run = operations(&emulator).split_off(before);
    assert!(!second_run.iter().any(changes_a_row));
    let on_rows = second_run.iter().filter(|call| call.uri.path().contains("/accounts"));
    assert!(on_rows.clone().filter(|call| !is_write(call)).count() <= 25, "rows are read together");
    assert_eq!(
        progress.operations,
        on_rows.map(|call| targets(call).len().max(1) as u64).sum::<u64>()
    );
}

#[tokio::test(start_paused = true)]
async fn a_second_run_reads_ahead_of_its_writes() {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, &["a"], |builder| builder.concurrency(1));
    run(job(&client, Mode::Create), (0..3000).map(rounded)).await;
    let (_, progress) = run(job(&client, Mode::Create), (0..6000).map(rounded)).await;
    assert_eq!((progress.already, progress.created), (3000, 3000));
    assert!(progress.operations < 3700, "{progress:?}");
}

#[tokio::test(start_paused = true)]
async fn values_are_compared_as_the_server_stores_them() {
    let buyer = Uuid::from_u128(1);
    let by_key = |number| json!({ "new_Purchaser@odata.bind": format!("accounts(accountnumber='{number}')") });
    // A row, and one that the server would store otherwise.
    let cases = [
        (
            json!({ "overriddencreatedon": "2020-01-31T10:00:00+02:00" }),
            Some(json!({ "overriddencreatedon": "2020-02-01" })),
        ),
        (json!({ "statecode": 1 }), Some(json!({ "statecode": 0 }))),
        (json!({ "statecode": 1, "statuscode": 2 }), None),
        (json!({ "statecode": 0, "statuscode": 1 }), Some(json!({ "statecode": 1 }))),
        (json!({ "tags": "9, 1" }), Some(json!({ "tags": "1" }))),
        (json!({ "logo": "AAAA" }), Some(json!({ "logo": null }))),
        (json!({ "total": 3, "createdon": "2001-01-01" }), None),
        (json!({ "price": 1.005 }), Some(json!({ "price": 1.02 }))),
        (json!({ "rate": 1.23 }), Some(json!({ "rate": 1.234 }))),
        (json!({ "rate": 1e-7 }), Some(json!({ "rate": 0 }))),
        (
            json!({ "due": "2024-01-31T08:00:00.25+01:00" }),
            Some(json!({ "due": "2024-01-31T08:00:00Z" })),
        ),
        (
            json!({ "batch": Uuid::max().to_string().to_uppercase() }),
            Some(json!({ "batch": buyer })),
        ),
        (json!({ "name": "" }), Some(json!({ "name": "x" }))),
        (json!({ "name": "Same" }), Some(json!({ "name": "same" }))),
        (
            json!({ "new_Purchaser@odata.bind": format!("/accounts({buyer})") }),
            Some(json!({ "new_Purchaser@odata.bind": null })),
        ),
        (by_key("A"), Some(by_key("B"))),
    ];
    for (values, other) in cases {
        let (emulator, client) = typed(&["a"]);
        emulator.add_table(deals());
        client
            .create("accounts", &json!({ "accountid": buyer, "accountnumber": "A" }))
            .await
            .unwrap();
        client.create("accounts", &json!({ "accountnumber": "B" })).await.unwrap();
        let create = async |values: &Value| {
            let rows = (0..30).map(|n| Row::new(values).source_key(n));
            run(client.bulk("deals", Mode::Create).job_id("deals"), rows).await.1
        };
        emulator.inject(Fault::reset().after_commit().when(is_write));
        assert_eq!(create(&values).await.written, 30, "{values}");
        let stored = emulator.rows("deals");
        assert_eq!(create(&values).await.already, 30, "{values}");
        if let Some(other) = other {
            assert_eq!(create(&other).await.rejected, 30, "{other}");
        }
        assert_eq!(emulator.rows("deals"), stored);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_row_gets_its_state_or_is_not_written_at_all() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_table(deals().alternate_key(["name"]));
    let inactive =
        |status: u8| Row::new(&json!({ "statecode": 1, "statuscode": status, "total": 1 }));
    for (mode, row) in [
        (Mode::Create, (|row, n: usize| row.source_key(n)) as fn(Row, usize) -> Row),
        (Mode::Upsert, |row, n| row.key(Key::new("name", n.to_string()))),
        (Mode::Upsert, |row, n| row.key(Key::new("name", format!("{n}/24")))),
    ] {
        let rows = (0..600).map(|n| row(inactive(if n == 7 { 1 } else { 2 }), n));
        let writer = client.bulk("deals", mode).job_id("deals").call_time(secs(100));
        let mut job = writer.write(stream::iter(rows)).await.unwrap();
        let rejected: Vec<_> =
            job.by_ref().filter_map(async |o| code(&o).map(String::from)).collect().await;
        assert_eq!((job.progress().created, &rejected[..]), (599, &["0x80048408".to_owned()][..]));
        assert_eq!(job.ignored_columns(), ["total"]);
    }
    let stored = emulator.rows("deals");
    assert!(stored.len() == 3 * 599 && stored.iter().all(|row| row["statecode"] == 1));
}
