//! The ways to name a row.

use super::*;

#[tokio::test(start_paused = true)]
async fn rows_whose_keys_no_url_can_hold_are_written_in_every_mode() {
    for every in [8, 1] {
        let (emulator, client) = typed(&["a", "b"]);
        let key =
            |n: usize| if n.is_multiple_of(every) { format!("INV/24/{n}") } else { n.to_string() };
        let rows = |name: &'static str, count| (0..count).map(move |n| keyed(&key(n), name));
        emulator.inject(Fault::reset().after_commit().when(is_write).times(3));
        assert_eq!(run(job(&client, Mode::Upsert), rows("first", 4000)).await.1.written, 4000);
        let (outcomes, _) = run(job(&client, Mode::Upsert), rows("second", 5000)).await;
        assert_eq!(
            [0, 4000].map(|n| outcomes[n].change),
            [Some(Change::Updated), Some(Change::Created)]
        );
        assert_eq!(column(&emulator, "accounts", "name"), ["second"; 5000]);
        let mut keys: Vec<_> = (0..5000).map(key).collect();
        keys.sort();
        assert_eq!(column(&emulator, "accounts", "accountnumber"), keys);
        assert!(operations(&emulator).iter().filter(|call| !is_write(call)).count() < 150);

        let missing = || [keyed("no/such", "x")];
        let (outcomes, progress) =
            run(job(&client, Mode::Update), rows("third", 100).chain(missing())).await;
        assert_eq!((progress.updated, code(&outcomes[100])), (100, Some("0x80060891")));
        let (_, progress) = run(job(&client, Mode::Delete), rows("", 90).chain(missing())).await;
        assert_eq!((progress.written, progress.already), (91, 1));
        assert_eq!(column(&emulator, "accounts", "name")[4900..], ["third"; 10]);
    }
}

#[tokio::test(start_paused = true)]
async fn keys_that_differ_only_in_what_the_server_may_ignore_get_their_own_rows() {
    let (emulator, client) = typed(&["a"]);
    // The client takes all three for one key, and this server tells the first from the others.
    let rows = ["e/²", "e/2", "É/2 "].map(|key| keyed(key, key));
    assert_eq!(run(job(&client, Mode::Upsert), rows).await.1.created, 2);
    assert_eq!(column(&emulator, "accounts", "name"), ["e/²", "É/2 "]);
}

#[tokio::test(start_paused = true)]
async fn a_key_of_several_columns_and_a_bad_one_beside_it() {
    let (emulator, client) = typed(&["a"]);
    add_invoices(&emulator);
    let invoices = [Uuid::from_u128(1), Uuid::from_u128(2)];
    for id in invoices {
        client.create("invoices", &json!({ "invoiceid": id })).await.unwrap();
    }
    for name in ["first", "second"] {
        let line = |key: Key, n: usize| {
            Row::new(&json!({ "name": name })).key(key.and("code", format!("A/{n}")))
        };
        let good = (0..700).map(|n| line(Key::new("_invoice_value", invoices[n % 2]), n / 2));
        let rows = good.chain([line(Key::new("_invoice_value", "no id"), 0)]);
        let (_, progress) = run(client.bulk("lines", Mode::Upsert), rows).await;
        assert_eq!((progress.written, progress.rejected), (700, 1));
        assert_eq!(column(&emulator, "lines", "name"), [name; 700]);
    }
}

#[tokio::test(start_paused = true)]
async fn of_an_id_and_an_alternate_key_for_one_row_the_later_wins() {
    let by_id = |n: usize| {
        Row::new(&json!({ "name": "earlier", "accountnumber": n.to_string() })).source_key(n)
    };
    let by_key = |n: usize| keyed(&n.to_string(), "later");
    let in_turn = (0..1000).map(by_id).chain((0..1000).map(by_key)).collect::<Vec<_>>();
    let in_pairs = (0..1000).flat_map(|n| [by_id(n), by_key(n)]).collect();
    for rows in [in_turn, in_pairs] {
        let (emulator, client) = typed(&["a", "b"]);
        emulator.inject(Fault::slow(secs(400)).when(is_write));
        assert_eq!(run(job(&client, Mode::Upsert), rows).await.1.written, 2000);
        sleep(secs(600)).await;
        assert_eq!(column(&emulator, "accounts", "name"), ["later"; 1000]);
    }

    let (_emulator, client) = typed(&["a"]);
    let mut rejected = Vec::new();
    for worker in 0..2 {
        let writer = job(&client, Mode::Upsert).partition(worker, 2);
        let outcomes: Vec<_> =
            writer.write(stream::iter([by_id(1), by_key(1)])).await.unwrap().collect().await;
        rejected.extend(outcomes.iter().filter(|o| code(o).is_some()).map(|o| o.index));
    }
    assert_eq!(rejected, [1]);
}

#[tokio::test(start_paused = true)]
async fn an_upsert_by_id_has_the_id_in_its_column() {
    let (emulator, client) = typed(&["a"]);
    let (outcomes, _) = run(job(&client, Mode::Upsert), (0..30).map(customer)).await;
    let expected = json!({
        "@odata.type": "Microsoft.Dynamics.CRM.account",
        "accountid": derive_id("test", "0"),
        "name": "Customer 0",
    });
    assert_eq!((&targets(&multiples(&emulator)[0])[0], outcomes[0].change), (&expected, None));

    let (outcomes, _) = run(job(&client, Mode::Upsert), [29, 30].map(customer)).await;
    assert_eq!([0, 1].map(|n| outcomes[n].change), [Some(Change::Updated), Some(Change::Created)]);
}

#[tokio::test(start_paused = true)]
async fn a_rejection_for_a_lookup_names_it() {
    let (emulator, client) = typed(&["a"]);
    add_invoices(&emulator);
    client.create("accounts", &json!({ "accountnumber": "A" })).await.unwrap();
    let invoice = |n: usize| {
        let account =
            |is_bad| format!("accounts(accountnumber='{}')", if is_bad { "B" } else { "A" });
        let values =
            json!({ "BillTo@odata.bind": account(n == 3), "ShipTo@odata.bind": account(n == 4) });
        Row::new(&values).source_key(n)
    };
    let (outcomes, _) =
        run(client.bulk("invoices", Mode::Create).job_id("j"), (0..50).map(invoice)).await;
    let lookups = outcomes.iter().filter_map(|outcome| match &outcome.status {
        Status::Rejected(error) => Some((outcome.index, error.lookup()?)),
        _ => None,
    });
    assert_eq!(lookups.collect::<Vec<_>>(), [(3, "BillTo"), (4, "ShipTo")]);
}
