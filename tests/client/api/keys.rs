//! Keys that no URL can hold.

use super::*;
use futures_util::future::try_join_all;

fn number(text: &str) -> Key {
    Key::new("number", text)
}

#[tokio::test(start_paused = true)]
async fn every_operation_finds_its_row_by_a_query() {
    let (emulator, client) = typed(&["a"]);
    add_invoices(&emulator);
    emulator.add_operation("new_Send", |input| json!({ "Id": input["Target"] }));
    let mut keys = ["INV/24/7", "50%", "a?b", "R&D: <1+1>", "a\nb", "x'/\"y\\", "INV/24/_"];
    for key in keys {
        assert_eq!(
            client.update("invoices", number(key), &account("x")).optional().await.unwrap(),
            None
        );
        client.upsert("invoices", number(key), &account("first")).await.unwrap();
        client.upsert("invoices", number(key), &account("second")).await.unwrap();
        let read: Account = client.retrieve("invoices", number(key)).await.unwrap();
        assert_eq!(read, account("second"));
        let again = client.upsert("invoices", number(key), &account("x")).create_only().await;
        assert!(again.unwrap_err().is_duplicate_key());
    }
    keys.sort();
    assert_eq!(column(&emulator, "invoices", "number"), keys);

    let invoice = number("inv/24/7");
    let sent: Value =
        client.action_on(("invoices", &invoice), "new_Send", &json!({})).await.unwrap();
    let reference = client.reference("invoices", &invoice).await.unwrap();
    assert_eq!(reference, format!("invoices({})", sent["Id"].as_str().unwrap()));
    let payer = Key::new("accountnumber", "C/1");
    client.upsert("accounts", &payer, &json!({})).await.unwrap();
    client.associate(("accounts", &payer), "billed", ("invoices", &invoice)).await.unwrap();
    let stored: Value = client.retrieve("invoices", &invoice).await.unwrap();
    assert_eq!(stored["_billto_value"], emulator.rows("accounts")[0]["accountid"]);
    client.disassociate(("accounts", &payer), "billed", ("invoices", &invoice)).await.unwrap();
    assert_eq!(column(&emulator, "invoices", "_billto_value"), [""; 7]);

    client.delete("invoices", &invoice).await.unwrap();
    assert!(client.delete("invoices", &invoice).await.unwrap_err().is_not_found());
    assert_eq!(emulator.rows("invoices").len(), 6);
}

#[tokio::test(start_paused = true)]
async fn upserts_that_race_for_one_new_key_make_one_row() {
    let (emulator, client) = typed(&["a", "b"]);
    add_invoices(&emulator);
    let upserts =
        (0..10).map(|_| client.upsert("invoices", number("1/1"), &account("x")).into_future());
    try_join_all(upserts).await.unwrap();
    assert_eq!(emulator.rows("invoices").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_with_a_lookup_in_it_sets_that_lookup() {
    let (emulator, client) = typed(&["a"]);
    add_invoices(&emulator);
    let invoice = client.create("invoices", &json!({})).await.unwrap();
    for name in ["first", "second"] {
        let key = Key::new("_invoice_value", invoice).and("code", "A/1");
        client.upsert("lines", key, &account(name)).await.unwrap();
    }
    assert_eq!(column(&emulator, "lines", "name"), ["second"]);
    assert_eq!(column(&emulator, "lines", "_invoice_value"), [invoice.to_string()]);
}

#[tokio::test(start_paused = true)]
async fn columns_that_are_no_key_name_no_row() {
    let (emulator, client) = typed(&["a"]);
    client.create("accounts", &account("A/B")).await.unwrap();
    let error = client.delete("accounts", Key::new("name", "A/B")).await.unwrap_err();
    assert!(error.to_string().contains("no active alternate key"), "{error}");
    assert_eq!(emulator.rows("accounts").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_batch_finds_its_rows_in_one_query_and_keeps_its_order() {
    let (emulator, client) = typed(&["a"]);
    add_invoices(&emulator);
    let mut batch = client.batch();
    for name in ["first", "second"] {
        for n in 0..20 {
            batch.add(client.upsert("invoices", number(&format!("{n}/24")), &account(name)));
        }
    }
    batch.add(client.delete("invoices", number("0/24")));
    assert_eq!(batch.send().await.unwrap().errors().count(), 0);
    assert_eq!(column(&emulator, "invoices", "name"), ["second"; 19]);
    assert_eq!(emulator.calls().into_iter().filter(ends_with("/invoices")).count(), 1);

    let mut batch = client.batch();
    batch.add(client.create("invoices", &json!({ "number": "new/1" })));
    batch.add(client.delete("invoices", number("new/1")).optional());
    assert_eq!(batch.send().await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_query_fails_has_not_run() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::status(502).when(ends_with("/accounts")).always());
    let delete = client.delete("accounts", Key::new("accountnumber", "A/1")).optional();
    assert_eq!(delete.await.unwrap_err().kind(), ErrorKind::NotRun);
}

#[tokio::test(start_paused = true)]
async fn a_null_for_a_keys_column_does_not_take_the_key_away() {
    for number in ["A1", "A/1"] {
        let (emulator, client) = typed(&["a"]);
        for name in ["first", "second", "third"] {
            let values = json!({ "accountnumber": null, "name": name });
            client.upsert("accounts", Key::new("accountnumber", number), &values).await.unwrap();
        }
        assert_eq!(column(&emulator, "accounts", "accountnumber"), [number]);
        assert_eq!(column(&emulator, "accounts", "name"), ["third"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_in_a_key_is_neither_moved_nor_cleared_by_the_values() {
    for code in ["A1", "A/1"] {
        let (emulator, client) = typed(&["a"]);
        add_invoices(&emulator);
        let own = client.create("invoices", &json!({})).await.unwrap();
        let other = client.create("invoices", &json!({})).await.unwrap();
        let upsert = |invoice: Value| {
            let key = Key::new("_invoice_value", own).and("code", code);
            client.upsert("lines", key, &json!({ "Invoice@odata.bind": invoice }))
        };
        upsert(Value::Null).await.unwrap();
        upsert(Value::Null).await.unwrap();
        upsert(format!("invoices({own})").into()).await.unwrap();
        let moved = upsert(format!("invoices({other})").into()).await;
        assert_eq!(moved.unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(column(&emulator, "lines", "_invoice_value"), [own.to_string()]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_does_not_use_a_slash_key_for_the_row_that_has_lost_it() {
    let (emulator, client) = typed(&["a"]);
    let key = || Key::new("accountnumber", "A/1");
    let old = json!({ "accountnumber": "A/1", "name": "old" });
    let id = client.create("accounts", &old).await.unwrap();

    let mut batch = client.batch();
    batch.add(client.update("accounts", id, &json!({ "accountnumber": "ARCHIVED" })));
    batch.add(client.upsert("accounts", key(), &json!({ "name": "new" })));
    assert_eq!(batch.send().await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(column(&emulator, "accounts", "name"), ["old"]);

    for (name, only_creates) in [("second", false), ("third", true)] {
        let mut batch = client.batch();
        batch.add(client.delete("accounts", key()));
        let upsert = client.upsert("accounts", key(), &json!({ "name": name }));
        batch.add(if only_creates { upsert.create_only() } else { upsert });
        assert_eq!(batch.send().await.unwrap().errors().count(), 0);
        assert_eq!(column(&emulator, "accounts", "name"), [name]);
        assert_eq!(column(&emulator, "accounts", "accountnumber"), ["A/1"]);
    }
}
