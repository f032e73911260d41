//! Jobs that skip the rows which are unchanged.

use super::*;

fn full(number: usize, city: &str) -> Row {
    let values = json!({ "name": format!("Customer {number}"), "address1_city": city, "fax": null, "name@odata.type": "#String" });
    Row::new(&values).key(Key::new("accountnumber", format!("A-{number}")))
}

fn skipping(client: &Client, mode: Mode) -> BulkWriter {
    job(client, mode).skip_unchanged()
}

#[tokio::test(start_paused = true)]
async fn only_the_columns_that_differ_are_sent_and_in_full_calls() {
    for mode in [Mode::Upsert, Mode::Update] {
        let (emulator, client) = typed(&["a"]);
        run(skipping(&client, Mode::Upsert), (0..4000).map(|n| full(n, "Oslo"))).await;
        let before = multiples(&emulator).len();

        let rows = (0..4000).map(|n| full(n, if n % 40 == 0 { "Bergen" } else { "Oslo" }));
        let (_, progress) = run(skipping(&client, mode), rows).await;
        assert_eq!((progress.already, progress.updated, progress.operations), (3900, 100, 110));
        let calls = multiples(&emulator).split_off(before);
        let sent = targets(&calls[0]);
        assert_eq!((calls.len(), sent.len()), (1, 100));
        let names: Vec<_> = sent[0].as_object().unwrap().keys().collect();
        assert!(names.len() == 3 && sent[0]["address1_city"] == "Bergen", "{names:?}");
        let cities = column(&emulator, "accounts", "address1_city");
        assert_eq!(cities.iter().filter(|city| *city == "Bergen").count(), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeated_key_is_compared_with_what_the_row_before_it_wrote() {
    let (emulator, client) = typed(&["a"]);
    run(job(&client, Mode::Upsert), [full(1, "Oslo")]).await;
    let rows = ["Bergen", "Bergen", "Oslo"].map(|city| full(1, city));
    let (outcomes, _) = run(skipping(&client, Mode::Upsert), rows).await;
    let changes: Vec<_> = outcomes.iter().map(|outcome| outcome.change).collect();
    assert_eq!(changes, [Some(Change::Updated), None, Some(Change::Updated)]);
    assert_eq!(column(&emulator, "accounts", "address1_city"), ["Oslo"]);
}

#[tokio::test(start_paused = true)]
async fn a_row_that_is_deleted_after_it_was_compared_is_created_whole() {
    for is_by_key in [true, false] {
        let (emulator, client) = typed(&["a"]);
        let row = |city| match is_by_key {
            true => full(1, city),
            false => Row::new(&json!({"name": "Customer 1", "address1_city": city})).source_key(1),
        };
        run(job(&client, Mode::Upsert), [row("Oslo")]).await;
        let id: Uuid = column(&emulator, "accounts", "accountid")[0].parse().unwrap();
        // The input stays open, so the changed row waits for others to fill its call.
        let pause = stream::once(sleep(secs(60))).filter_map(async |()| None);
        let rows = stream::iter([row("Bergen")]).chain(pause);
        let job = skipping(&client, Mode::Upsert).write(rows).await.unwrap();
        let delete = async {
            while !emulator.calls().iter().any(|call| call.uri.to_string().contains("CRM.In")) {
                sleep(Duration::from_millis(1)).await;
            }
            sleep(Duration::from_millis(20)).await;
            client.delete("accounts", id).await.unwrap();
        };
        let (outcomes, ()) = tokio::join!(job.collect::<Vec<_>>(), delete);
        assert_eq!(outcomes[0].change, Some(Change::Created));
        assert_eq!(column(&emulator, "accounts", "name"), ["Customer 1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_is_written_unless_it_is_known_to_be_the_same() {
    let (emulator, client) = typed(&["a"]);
    let written = async |table, values: Value| {
        let writer = client.bulk(table, Mode::Upsert).job_id("test").skip_unchanged();
        let (_, progress) = run(writer, [Row::new(&values).source_key(1)]).await;
        (progress.written - progress.already, progress.rejected)
    };
    assert_eq!(written("accounts", json!({"name": "A", "revenue": 1.5})).await, (1, 0));
    assert_eq!(written("accounts", json!({"name": "A", "revenue": 1.50})).await, (0, 0));
    assert_eq!(written("accounts", json!({"name": "a"})).await, (1, 0));
    assert_eq!(written("accounts", json!({"name": "a "})).await, (1, 0));
    assert_eq!(written("accounts", json!({"revenue": null})).await, (1, 0));
    assert_eq!(written("accounts", json!({"revenue": null, "nmae": null})).await, (0, 1));

    // A user who may only write.
    let refusal = Fault::error(403, "0x80040220", "No.");
    emulator.inject(refusal.when(|call| call.method == "GET" && ends_with("/accounts")(call)));
    assert_eq!(written("accounts", json!({"revenue": null})).await, (1, 0));

    // A secured column reads as null for a user who may not read it.
    let secured = json!({"value": [{"LogicalName": "fax", "IsSecured": true}]}).to_string();
    let reply = Fault::status(200).body("application/json", secured);
    emulator.inject(reply.when(ends_with("/Attributes")));
    assert_eq!(written("accounts", json!({"fax": null})).await, (1, 0));
    assert_eq!(written("accounts", json!({"fax": null})).await, (0, 0));

    emulator.add_table(Table::new("event", "events").column("n", Column::Integer).elastic());
    for _ in 0..2 {
        assert_eq!(written("events", json!({"n": 1})).await, (1, 0));
    }
}
