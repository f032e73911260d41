//! What each kind of reply comes to.

use super::*;
use dataverse_tower::{BatchLayer, Idempotent};
use futures_util::future::join_all;
use std::time::Duration;

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_not_the_operations_is_never_success() {
    for fault in foreign_replies() {
        let (emulator, client) = typed(&["a"]);
        let (row, values) =
            (client.create("accounts", &account("old")).await.unwrap(), account("new"));
        let contact = client.create("contacts", &json!({})).await.unwrap();
        let writes = || {
            [
                client.create("accounts", &values).response(),
                client.update("accounts", row, &values).response(),
                client.upsert("accounts", row, &values).response(),
                client.delete("accounts", row).response(),
                client
                    .associate(
                        ("accounts", row),
                        "contact_customer_accounts",
                        ("contacts", contact),
                    )
                    .response(),
            ]
        };
        let mut errors = Vec::new();
        for (alone, (in_batch, as_part)) in
            writes().into_iter().zip(writes().into_iter().zip(writes()))
        {
            emulator.inject(fault.clone().when(is_write));
            errors.push(alone.await.unwrap_err());
            emulator.inject(fault.clone().when(is_write));
            let mut batch = client.batch();
            batch.add(in_batch);
            errors.push(batch.send().await.unwrap_err());
            emulator.inject(fault.clone().in_batch());
            let mut batch = client.batch();
            let part = batch.add(as_part);
            errors.push(batch.send().await.unwrap().get(part).unwrap_err());
        }
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::Unknown, "{error}");
            assert!(error.to_string().contains("sign-in or maintenance page"), "{error}");
        }
        assert_eq!(column(&emulator, "accounts", "name"), ["old"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_is_no_answer_to_an_action_or_a_read() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_operation("new_Close", |_| Value::Null);
    client.who_am_i().await.unwrap();
    emulator.inject(Fault::web_page());
    let error = client.action::<Value>("new_Close", &json!({})).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unknown);

    emulator.inject(Fault::web_page().times(2));
    assert!(client.who_am_i().await.is_ok(), "a read is replayed");
}

#[tokio::test(start_paused = true)]
async fn writes_that_shared_a_batch_which_was_redirected_are_not_sent_again() {
    for fault in foreign_replies() {
        let emulator = dataverse_emulator::Emulator::default();
        let client = typed_on(&emulator, &["a"], |b| b.batch(BatchLayer::new()).concurrency(1));
        emulator.inject(fault.after_commit().when(ends_with("$batch")));
        let creates =
            (0..30).map(|n| client.create("accounts", &account(&n.to_string())).into_future());
        let errors: Vec<_> = join_all(creates).await.into_iter().filter_map(Result::err).collect();
        assert!(errors.len() > 1 && errors.iter().all(|error| error.kind() == ErrorKind::Unknown));
        assert_eq!(emulator.rows("accounts").len(), 30);
    }
}

#[tokio::test(start_paused = true)]
async fn reads_and_writes_outlast_a_failover() {
    let (emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &account("old")).await.unwrap();
    let failover = || Fault::sql_error(40613).lasting(Duration::from_secs(8));
    emulator.inject(failover());
    let (read, created, updated) = tokio::join!(
        client.retrieve::<Account>("accounts", id),
        client.create("accounts", &account("created")),
        client.update("accounts", id, &account("updated")),
    );
    assert!(read.is_ok() && created.is_ok() && updated.is_ok());

    emulator.inject(failover().in_batch());
    let mut batch = client.batch();
    batch.add(client.retrieve::<Account>("accounts", id));
    batch.change_set().add(client.create("accounts", &account("in a batch")));
    assert_eq!(batch.send().await.unwrap().errors().count(), 0);
    assert_eq!(column(&emulator, "accounts", "name"), ["created", "in a batch", "updated"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_is_repeated_only_after_an_sql_error_that_has_undone_it() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_table(logs());
    for (table, fault, kind) in [
        ("accounts", Fault::sql_error(547), ErrorKind::Refused),
        ("accounts", Fault::sql_error(2601), ErrorKind::Refused),
        ("accounts", Fault::sql_error(2627), ErrorKind::Refused),
        ("accounts", Fault::sql_error(10054).after_commit(), ErrorKind::Unknown),
        ("logs", Fault::deadlock().after_commit(), ErrorKind::Unknown),
        ("logs", Fault::error(400, "0x80040265", "No").after_commit(), ErrorKind::Unknown),
    ] {
        emulator.inject(fault.when(is_write));
        assert_eq!(client.create(table, &json!({})).await.unwrap_err().kind(), kind);
    }
    assert_eq!(emulator.calls().into_iter().filter(is_write).count(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_of_a_repeat_does_not_say_that_nothing_ran() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::reset().after_commit().when(is_write));
    let create =
        client.create("accounts", &json!({ "accountid": Uuid::max() })).extension(Idempotent);
    assert_eq!(create.await.unwrap_err().kind(), ErrorKind::Unknown);
    assert_eq!(emulator.rows("accounts").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn conflicts_duplicates_and_privileges_are_told_apart() {
    let (emulator, client) = typed(&["a"]);
    let row = json!({ "accountid": Uuid::max(), "accountnumber": "A" });
    client.create("accounts", &row).await.unwrap();
    let kinds = |error: dataverse_tower::api::Error| {
        [error.is_version_conflict(), error.is_duplicate_key(), error.is_missing_privilege()]
    };
    let stale = client.update("accounts", Uuid::max(), &json!({})).if_match(r#"W/"1""#);
    assert_eq!(kinds(stale.await.unwrap_err()), [true, false, false]);
    for twin in [row, json!({ "accountnumber": "a" })] {
        assert_eq!(
            kinds(client.create("accounts", &twin).await.unwrap_err()),
            [false, true, false]
        );
    }
    emulator.inject(Fault::error(403, "0x80040220", "Principal user is missing prvDeleteAccount"));
    assert_eq!(
        kinds(client.delete("accounts", Uuid::max()).await.unwrap_err()),
        [false, false, true]
    );
}

#[tokio::test(start_paused = true)]
async fn a_missing_lookup_is_named_and_is_not_a_missing_row() {
    let (emulator, client) = typed(&["a"]);
    add_invoices(&emulator);
    let known = client.create("accounts", &json!({ "accountnumber": "A" })).await.unwrap();
    let key = Key::new("number", "1");
    client.upsert("invoices", &key, &json!({})).await.unwrap();
    for (good, bad) in [
        (format!("accounts({known})"), format!("/accounts({})", Uuid::max())),
        ("accounts(accountnumber='A')".to_owned(), "accounts(accountnumber='O''B')".to_owned()),
    ] {
        for (good_name, bad_name) in [("BillTo", "ShipTo"), ("ShipTo", "BillTo")] {
            let values = json!({ format!("{good_name}@odata.bind"): good, format!("{bad_name}@odata.bind"): bad });
            let errors = [
                client.create("invoices", &values).await.unwrap_err(),
                client.update("invoices", &key, &values).optional().await.unwrap_err(),
            ];
            for error in errors {
                assert!(error.is_not_found() && error.to_string().contains(bad_name), "{error}");
                assert_eq!(error.lookup(), Some(bad_name));
            }
        }
        let update = client.update(
            "invoices",
            Key::new("number", "2"),
            &json!({ "BillTo@odata.bind": good }),
        );
        assert_eq!(update.optional().await.unwrap(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batchs_preference_is_joined_with_its_operations() {
    let (emulator, client) = typed(&["a"]);
    let mut batch = client.batch().prefer(r#"odata.include-annotations="*""#);
    let created = batch.add(client.create("accounts", &account("x")).returning::<Account>());
    assert_eq!(batch.send().await.unwrap().get(created).unwrap(), account("x"));
    let part = emulator.calls().pop().unwrap().parts.remove(0);
    assert_eq!(
        part.header("prefer"),
        Some(r#"return=representation, odata.include-annotations="*""#)
    );
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_rolled_back_does_not_undo_a_later_one_of_its_batch() {
    let (emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &json!({})).await.unwrap();
    emulator.inject(Fault::deadlock().in_batch().when(says("first")));
    let mut batch = client.batch().continue_on_error();
    let first = batch.add(client.update("accounts", id, &json!({ "name": "first" })));
    batch.add(client.update("accounts", id, &json!({ "name": "second" })));

    assert_eq!(batch.send().await.unwrap().get(first).unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(column(&emulator, "accounts", "name"), ["second"]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_asks_for_its_rows_back_reports_its_writes_as_done() {
    let (_emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &json!({})).await.unwrap();
    let mut batch = client.batch().prefer("return=representation");
    let update = batch.add(client.update("accounts", id, &json!({ "name": "changed" })));
    let create = batch.add(client.create("accounts", &json!({ "name": "new" })));

    let results = batch.send().await.unwrap();
    results.get(update).unwrap();
    assert_ne!(results.get(create).unwrap(), id);
}
