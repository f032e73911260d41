mod creating;
mod elastic;
mod keys;
mod recovery;
mod stopping;
mod unchanged;

use crate::support::*;
use dataverse_emulator::{Call, Column, Cost, Emulator, Fault, Limit, Profile, Table};
use dataverse_tower::{
    WaitLimit,
    api::{Client, ErrorKind, Key, Uuid},
    bulk::{BulkWriter, Change, Mode, Outcome, Progress, Row, Status, derive_id},
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json, value::RawValue};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn customer(number: usize) -> Row {
    Row::new(&json!({ "name": format!("Customer {number}") })).source_key(number)
}

fn keyed(key: &str, name: &str) -> Row {
    Row::new(&json!({ "name": name })).key(Key::new("accountnumber", key))
}

fn invalid(number: usize) -> Row {
    Row::new(&json!({ "name": "x".repeat(200) })).source_key(number)
}

/// It reads back as a little other than it was sent.
fn rounded(number: usize) -> Row {
    Row::new(&json!({ "revenue": 0.1 + 0.2 })).source_key(number)
}

fn job(client: &Client, mode: Mode) -> BulkWriter {
    client.bulk("accounts", mode).job_id("test")
}

/// Returns the outcomes in input order, having checked that each row has exactly one.
async fn run(writer: BulkWriter, rows: impl IntoIterator<Item = Row>) -> (Vec<Outcome>, Progress) {
    let rows: Vec<_> = rows.into_iter().collect();
    let count = rows.len() as u64;
    let mut job = writer.write(stream::iter(rows)).await.unwrap();
    let mut outcomes: Vec<_> = job.by_ref().collect().await;
    outcomes.sort_by_key(|outcome| outcome.index);
    assert!(outcomes.iter().map(|outcome| outcome.index).eq(0..count));
    assert_eq!((job.progress().read, job.progress().done()), (count, count));
    (outcomes, job.progress())
}

fn code(outcome: &Outcome) -> Option<&str> {
    match &outcome.status {
        Status::Rejected(error) => Some(error.code().unwrap_or("unsent")),
        _ => None,
    }
}

fn targets(call: &Call) -> Vec<Value> {
    let mut body: Value = serde_json::from_slice(&call.body).unwrap_or_default();
    serde_json::from_value(body["Targets"].take()).unwrap_or_default()
}

fn multiples(emulator: &Emulator) -> Vec<Call> {
    emulator.calls().into_iter().filter(ends_with("Multiple")).collect()
}

fn sizes(emulator: &Emulator) -> Vec<usize> {
    multiples(emulator).iter().map(|call| targets(call).len()).collect()
}

#[tokio::test(start_paused = true)]
async fn rows_are_created_updated_and_deleted_under_derived_ids() {
    let (emulator, client) = typed(&["a", "b"]);
    let (outcomes, progress) = run(job(&client, Mode::Create), (0..300).map(customer)).await;
    assert_eq!((progress.written, progress.already, progress.operations), (300, 0, 300));
    assert_eq!(sizes(&emulator), [100; 3]);
    assert_eq!(outcomes[7].id, Some(derive_id("test", "7")));
    let stored: Value = client.retrieve("accounts", derive_id("test", "7")).await.unwrap();
    assert_eq!(stored["name"], "Customer 7");

    let renamed = (0..300).map(|n| Row::new(&json!({ "name": "new" })).source_key(n));
    assert_eq!(run(job(&client, Mode::Update), renamed).await.1.written, 300);
    assert_eq!(column(&emulator, "accounts", "name"), ["new"; 300]);

    let (_, progress) =
        run(job(&client, Mode::Delete), (0..310).map(|n| Row::empty().source_key(n))).await;
    assert_eq!((progress.written, progress.already), (310, 10));
    assert!(emulator.rows("accounts").is_empty());
}

#[test]
fn derived_ids_never_change() {
    assert_eq!(derive_id("erp", "C-1").to_string(), "5cc9ffe5-840c-577d-b308-b53de3d6bf2a");
}

#[tokio::test(start_paused = true)]
async fn calls_grow_toward_five_seconds() {
    let emulator = Emulator::default();
    let client = typed_on(&emulator, &["a"], |builder| builder.concurrency(2));
    run(job(&client, Mode::Create), (0..12_000).map(customer)).await;
    let sizes = sizes(&emulator);
    assert!((180..=300).contains(&sizes[sizes.len() - 2]), "{sizes:?}");

    run(job(&client, Mode::Create).call_time(secs(10)), (12_000..30_000).map(customer)).await;
    let sizes = self::sizes(&emulator);
    assert!((450..=650).contains(&sizes[sizes.len() - 2]), "{sizes:?}");
}

#[tokio::test(start_paused = true)]
async fn bad_rows_are_isolated_and_the_good_ones_land() {
    let (emulator, client) = typed(&["a"]);
    let row = |number| match number {
        5 | 250 => invalid(number),
        6 => Row::new(&json!({ "nothing": 1 })).source_key(number),
        7 => Row::new(&[1]).source_key(number),
        8 => Row::new(&json!({ "name": "no key" })),
        9 => Row::new(&json!({ "accountid": "not a GUID" })),
        _ => customer(number),
    };
    let (outcomes, progress) = run(job(&client, Mode::Create), (0..500).map(row)).await;

    let rejected: Vec<_> = outcomes.iter().filter_map(|o| Some((o.index, code(o)?))).collect();
    let unsent = [7, 8, 9].map(|index| (index, "unsent"));
    assert_eq!(
        rejected,
        [&[(5, "0x80044331"), (6, "0x0")], &unsent[..], &[(250, "0x80044331")]].concat()
    );
    assert_eq!((progress.written, emulator.rows("accounts").len()), (494, 494));
    let Status::Rejected(error) = &outcomes[5].status else { panic!() };
    assert!(error.message().unwrap().contains("maximum allowed length"));
    assert!(outcomes[5].row.json().unwrap().contains("xxx"));
}

#[tokio::test(start_paused = true)]
async fn a_table_without_bulk_messages_is_written_by_batch() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_table(
        Table::new("account", "accounts").column("name", Column::Text(160)).without_bulk_messages(),
    );
    assert_eq!(run(job(&client, Mode::Create), (0..300).map(customer)).await.1.written, 300);
    assert_eq!((emulator.rows("accounts").len(), multiples(&emulator).len()), (300, 0));
    assert!(emulator.calls().len() < 15);
}

#[tokio::test(start_paused = true)]
async fn an_elastic_table_keeps_its_partial_success() {
    for has_details in [true, false] {
        let (emulator, client) = typed(&["a"]);
        emulator.add_table(
            Table::new("account", "accounts").column("name", Column::Text(160)).elastic(),
        );
        if !has_details {
            emulator.inject(
                Fault::error(400, "0x80044331", "some").after_commit().when(ends_with("Multiple")),
            );
        }
        let row = |n: usize| {
            let name = "x".repeat(if n % 40 == 3 { 200 } else { 9 });
            Row::new(&json!({ "name": name, "partitionid": format!("p{}", n % 3) })).source_key(n)
        };
        let (_, progress) = run(job(&client, Mode::Create), (0..200).map(row)).await;
        assert_eq!(
            (progress.written, progress.rejected, emulator.rows("accounts").len()),
            (195, 5, 195)
        );
        let resent = emulator.calls().into_iter().flat_map(|call| call.parts);
        assert_eq!(resent.filter(|part| part.method == "POST").count(), 5);

        assert_eq!(run(job(&client, Mode::Delete), (0..200).map(row)).await.1.written, 200);
        assert!(emulator.rows("accounts").is_empty());
        assert!(emulator.calls().iter().any(ends_with("DeleteMultiple")));
    }
}

#[tokio::test(start_paused = true)]
async fn an_update_of_a_missing_row_is_rejected_and_creates_none() {
    let (emulator, client) = typed(&["a"]);
    run(job(&client, Mode::Create), (0..99).map(customer)).await;
    let rows = (0..100).map(customer).chain([keyed("nobody", "x")]);
    let (outcomes, progress) = run(job(&client, Mode::Update), rows).await;
    assert_eq!(
        (code(&outcomes[99]), code(&outcomes[100])),
        (Some("0x80040217"), Some("0x80060891"))
    );
    assert_eq!((progress.written, emulator.rows("accounts").len()), (99, 99));
}

#[tokio::test(start_paused = true)]
async fn an_upsert_by_alternate_key_has_the_key_in_its_odata_id_only() {
    let (emulator, client) = typed(&["a"]);
    let mut keys: Vec<_> = (0..40).map(|number| format!("K{number}")).collect();
    keys.extend(["O'Neil", "A#1", "00042", "Müller"].map(String::from));
    let row = |key: &str| {
        let values = json!({ "name": key, "accountnumber": key });
        Row::new(&values).key(Key::new("accountnumber", key)).source_key(key)
    };
    let refused = [row(""), row("one").key(Key::new("accountnumber", "other"))];
    let rows = keys.iter().map(|key| row(key)).chain(refused);
    let (outcomes, progress) = run(job(&client, Mode::Upsert), rows).await;

    assert_eq!((progress.written, progress.rejected), (44, 2));
    assert!(outcomes.iter().all(|outcome| outcome.id.is_none()));
    keys.sort();
    assert_eq!(column(&emulator, "accounts", "accountnumber"), keys);
    let expected = json!({
        "@odata.type": "Microsoft.Dynamics.CRM.account",
        "@odata.id": "accounts(accountnumber='O''Neil')",
        "name": "O'Neil",
    });
    assert_eq!(targets(&multiples(&emulator)[0])[40], expected);
}

#[tokio::test(start_paused = true)]
async fn a_number_keeps_its_digits() {
    let (emulator, client) = typed(&["a"]);
    let values = RawValue::from_string(r#"{"revenue":99999999999.1234567891}"#.into()).unwrap();
    run(job(&client, Mode::Create), (0..30).map(|n| Row::new(&values).source_key(n))).await;
    assert!(says(r#""revenue":99999999999.1234567891"#)(&multiples(&emulator)[0]));
}

#[tokio::test(start_paused = true)]
async fn of_rows_with_one_key_the_later_wins() {
    let (emulator, client) = typed(&["a", "b"]);
    let spellings = ["key", "KEY", "Key "];
    let rows = (0..600)
        .map(|n| keyed(&format!("{}{}", n % 200, spellings[n / 200]), &(n / 200).to_string()));
    assert_eq!(run(job(&client, Mode::Upsert), rows).await.1.written, 600);
    assert_eq!(column(&emulator, "accounts", "name"), ["2"; 200]);
}

#[tokio::test(start_paused = true)]
async fn a_deadlock_is_retried_and_an_error_that_mentions_1205_is_not() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::deadlock().when(ends_with("Multiple")).times(2));
    assert_eq!(run(job(&client, Mode::Create), (0..100).map(customer)).await.1.written, 100);
    let [first, second, third] = &multiples(&emulator)[..] else { panic!() };
    assert!(third.arrived - second.arrived > second.arrived - first.arrived);

    emulator.inject(Fault::deadlock().in_batch().when(says("Customer 101")));
    let refusal = Fault::error(400, "0x80040265", "Customer C-1205 is blocked. Sql Number: 1205");
    emulator.inject(refusal.in_batch().when(says("Customer 102")));
    let (outcomes, _) = run(job(&client, Mode::Create), (100..103).map(customer)).await;
    assert_eq!(outcomes.iter().map(code).collect::<Vec<_>>(), [None, None, Some("0x80040265")]);
    assert_eq!(emulator.rows("accounts").len(), 102);
}

#[tokio::test(start_paused = true)]
async fn no_row_fails_for_having_waited() {
    let emulator = Emulator::new(Profile { execution_time: secs(20), ..Profile::sandbox() });
    let client = typed_on(&emulator, &["a"], |builder| {
        let builder = builder.concurrency(2).wait_limit(WaitLimit::Total(secs(5)));
        builder.balancer(|balancer| balancer.attempt_timeout(secs(20)).max_waiting(1))
    });
    // The very last call is throttled, for longer than any wait limit.
    emulator.inject(Fault::throttle(Limit::ExecutionTime, 3000).when(says("Customer 1999")));
    assert_eq!(run(job(&client, Mode::Create), (0..2000).map(customer)).await.1.written, 2000);
    assert_eq!(emulator.rows("accounts").len(), 2000);
}

#[tokio::test(start_paused = true)]
async fn workers_split_one_input_by_key() {
    let (emulator, client) = typed(&["a"]);
    let rows = || {
        (0..900)
            .map(|n| keyed(&(n % 450).to_string(), &(n / 450).to_string()))
            .chain([Row::empty()])
    };
    let mut indexes = Vec::new();
    for worker in 0..3 {
        let job = job(&client, Mode::Upsert).partition(worker, 3).write(stream::iter(rows())).await;
        let own: Vec<_> = job.unwrap().map(|outcome| outcome.index).collect().await;
        assert!(
            (240..360).contains(&own.len())
                && own.iter().all(|i| *i >= 450 || own.contains(&(i + 450)))
        );
        indexes.extend(own);
    }
    indexes.sort();
    assert!(indexes.into_iter().eq(0..901));
    assert_eq!(column(&emulator, "accounts", "name"), ["1"; 450]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_input_is_written_as_it_comes() {
    let (emulator, client) = typed(&["a"]);
    let rows = stream::iter((0..3).map(customer)).chain(stream::pending());
    let started = Instant::now();
    assert_eq!(job(&client, Mode::Create).write(rows).await.unwrap().take(3).count().await, 3);
    assert!(started.elapsed() < secs(2) && emulator.rows("accounts").len() == 3);
}

#[tokio::test(start_paused = true)]
async fn the_input_is_read_no_further_than_it_can_be_held() {
    let (emulator, client) = typed(&["a"]);
    emulator
        .set_cost(|call| if call.method == "GET" { Cost::LOOKUP } else { Cost::millis(100_000) });
    let one_key = stream::repeat(keyed("same", &"x".repeat(100)));
    for rows in [one_key.boxed(), stream::iter((0..).map(customer)).boxed()] {
        let mut job = job(&client, Mode::Upsert).write(rows).await.unwrap();
        timeout(secs(20), job.next()).await.unwrap_err();
        assert!(job.progress().read < 130_000);
    }
}

/// The sizes of the `*Multiple` calls of a job that outlasts one budget.
async fn call_sizes(change: fn(BulkWriter) -> BulkWriter, row: fn(usize) -> Row) -> Vec<usize> {
    let emulator = Emulator::new(Profile { execution_time: secs(700), ..Profile::sandbox() });
    let client = typed_on(&emulator, &["a"], |builder| builder);
    run(change(job(&client, Mode::Create)), (0..75_000).map(row)).await;
    let calls = emulator.calls().into_iter().filter(ends_with("CreateMultiple"));
    let rows = |call: Call| {
        serde_json::from_slice::<Value>(&call.body).unwrap()["Targets"].as_array().unwrap().len()
    };
    calls.map(rows).collect()
}

#[tokio::test(start_paused = true)]
async fn calls_grow_once_execution_time_is_the_limit() {
    let sizes = call_sizes(|writer| writer, customer).await;
    assert!(sizes[..100].iter().all(|&rows| rows < 400), "{sizes:?}");
    assert!(sizes.iter().any(|&rows| rows > 800), "{sizes:?}");
}

#[tokio::test(start_paused = true)]
async fn calls_stay_short_if_a_time_is_set_or_rows_are_often_bad() {
    let some_bad = |number| if number % 3000 == 0 { invalid(number) } else { customer(number) };
    let timed = call_sizes(|writer| writer.call_time(secs(5)), customer).await;
    for sizes in [timed, call_sizes(|writer| writer, some_bad).await] {
        assert!(sizes.iter().all(|&rows| rows < 450), "{sizes:?}");
    }
}
