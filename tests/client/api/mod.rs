mod elastic;
mod keys;
mod metadata;
mod queries;
mod related;
mod replies;
mod scans;
mod scope;

use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower::{
    Priority,
    api::{Bypass, Client, Decimal, ErrorKind, Key, Literal, Uuid},
};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const AWKWARD: [&str; 8] = [
    "O'Neil",
    "x' or name ne 'x",
    "a&$top=0",
    "50% + #1?",
    "Müller 株式会社",
    "<b>\"x\"</b>",
    "two\r\nlines",
    "@other",
];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    name: String,
}

fn account(name: &str) -> Account {
    Account { name: name.into() }
}

async fn add_accounts(client: &Client, names: impl IntoIterator<Item = impl AsRef<str>>) {
    for name in names {
        client.create("accounts", &account(name.as_ref())).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_is_created_read_changed_and_deleted() {
    let (emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &account("Contoso")).await.unwrap();
    client.update("accounts", id, &json!({ "numberofemployees": 3 })).await.unwrap();

    let row: Value = client.retrieve("accounts", id).await.unwrap();
    assert_eq!((&row["name"], &row["numberofemployees"]), (&json!("Contoso"), &json!(3)));
    assert_eq!(row["_createdby_value"], json!(client.who_am_i().await.unwrap().user_id));
    let changed = client.upsert("accounts", id, &account("Fabrikam")).returning::<Account>();
    assert_eq!(changed.select(["name"]).await.unwrap(), account("Fabrikam"));

    let misfit = client.retrieve::<Vec<u8>>("accounts", id).await.unwrap_err().to_string();
    assert!(misfit.contains("expected a sequence"), "{misfit}");

    client.delete("accounts", id).await.unwrap();
    assert!(emulator.rows("accounts").is_empty());
    assert_eq!(client.retrieve::<Account>("accounts", id).optional().await.unwrap(), None);
    assert!(client.retrieve::<Account>("acounts", id).optional().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn an_update_of_a_missing_row_creates_none_and_its_error_says_why() {
    let (emulator, client) = typed(&["a"]);
    let id = Uuid::from_u128(7);
    let error = client.update("accounts", id, &account("Ghost")).await.unwrap_err();

    assert!(emulator.rows("accounts").is_empty());
    assert!(error.is_not_found() && error.kind() == ErrorKind::Refused);
    assert_eq!((error.status().unwrap().as_u16(), error.code()), (404, Some("0x80040217")));
    assert!(error.message().unwrap().contains("Does Not Exist"));
    assert!(error.to_string().contains(error.request_id().unwrap()));
    assert!(!format!("{error:?}").contains(&id.to_string()));
}

#[tokio::test(start_paused = true)]
async fn errors_say_whether_a_write_can_have_run() {
    let (emulator, client) = typed(&["a"]);
    client.who_am_i().await.unwrap();
    for (fault, kind) in [
        (Fault::status(503), ErrorKind::Unknown),
        (Fault::reset(), ErrorKind::Unknown),
        (Fault::error(500, "0x80040265", "no"), ErrorKind::Refused),
        (Fault::status(204), ErrorKind::Unknown),
    ] {
        emulator.inject(fault);
        assert_eq!(client.create("accounts", &account("x")).await.unwrap_err().kind(), kind);
        client.who_am_i().await.unwrap();
    }
    assert_eq!(client.create("accounts", &[1]).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(emulator.calls().iter().filter(|call| call.method == "POST").count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_key_is_exact_or_refused_before_sending() {
    let (emulator, client) = typed(&["a"]);
    let good = ["00042", "A#1", "Müller", "O'Neil", "a b,c=(d)"];
    for key in good {
        client.upsert("accounts", Key::new("accountnumber", key), &account(key)).await.unwrap();
        let read = client.retrieve::<Account>("accounts", Key::new("accountnumber", key));
        assert_eq!(read.await.unwrap(), account(key));
    }
    assert_eq!(column(&emulator, "accounts", "accountnumber"), good);

    let sent = emulator.calls().len();
    for key in [Some(""), None] {
        let error = client.upsert("accounts", Key::new("accountnumber", key), &account("x")).await;
        assert!(error.unwrap_err().to_string().contains("key's `accountnumber`"));
    }
    let renumbered = json!({ "accountnumber": "other" });
    let error = client.update("accounts", Key::new("accountnumber", "A#1"), &renumbered).await;
    assert!(error.unwrap_err().to_string().contains("another value than the key"));
    for table in ["", "accounts?x", "../x", "accounts(1)"] {
        assert_eq!(client.delete(table, Uuid::max()).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(emulator.calls().len(), sent);
}

#[tokio::test(start_paused = true)]
async fn a_decimal_keeps_its_digits_both_ways() {
    #[derive(Serialize, Deserialize)]
    struct Money {
        revenue: Decimal,
    }
    const DIGITS: &str = "99999999999.1234567891";
    let (emulator, client) = typed(&["a"]);
    let table = dataverse_emulator::Table::new("deal", "deals");
    emulator.add_table(table.column("revenue", dataverse_emulator::Column::Decimal));
    let id = client.create("deals", &Money { revenue: DIGITS.parse().unwrap() }).await.unwrap();
    assert!(says(DIGITS)(emulator.calls().last().unwrap()));
    assert_eq!(client.retrieve::<Money>("deals", id).await.unwrap().revenue.as_str(), DIGITS);
    assert!(["", "1,5", "\"1\"", "1 or 2"].iter().all(|text| text.parse::<Decimal>().is_err()));
}

#[tokio::test(start_paused = true)]
async fn etags_guard_reads_and_writes() {
    let (_emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &account("one")).await.unwrap();
    let row: Value = client.retrieve("accounts", id).await.unwrap();
    let etag = row["@odata.etag"].as_str().unwrap();
    let read = || client.retrieve::<Account>("accounts", id).if_changed(etag);

    assert_eq!(read().await.unwrap(), None);
    client.update("accounts", id, &account("two")).if_match(etag).await.unwrap();
    let stale = client.update("accounts", id, &account("three")).if_match(etag).await;
    assert_eq!(stale.unwrap_err().code(), Some("0x80060882"));
    assert!(client.upsert("accounts", id, &account("four")).create_only().await.is_err());
    assert_eq!(read().await.unwrap(), Some(account("two")));
}

#[tokio::test(start_paused = true)]
async fn options_hold_for_one_call_only() {
    let (emulator, client) = typed(&["a"]);
    let other = emulator.add_user("other");
    let create = |name| client.create("accounts", &account(name));
    let special = create("1").impersonate(other.object_id().parse().unwrap());
    let special = special.bypass(Bypass::Step(Uuid::max())).bypass(Bypass::Step(Uuid::nil()));
    special.bypass(Bypass::Async).bypass(Bypass::Sync).bypass(Bypass::Flows).await.unwrap();
    create("2").await.unwrap();

    let [.., special, plain] = &emulator.calls()[..] else { panic!() };
    assert_eq!(
        special.header("mscrm.bypassbusinesslogicexecution"),
        Some("CustomSync,CustomAsync")
    );
    assert_eq!(special.header("mscrm.suppresscallbackregistrationexpanderjob"), Some("true"));
    let steps = format!("{},{}", Uuid::max(), Uuid::nil());
    assert_eq!(special.header("mscrm.bypassbusinesslogicexecutionstepids"), Some(&*steps));
    assert!(plain.headers.keys().all(|name| !name.as_str().starts_with("mscrm")));
    let is_others = |row: &Value| row["_createdby_value"] == other.user_id();
    assert_eq!(emulator.rows("accounts").iter().map(is_others).collect::<Vec<_>>(), [true, false]);
    let error = create("3").header("consistency", "Strong\r\nx: y").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn rows_are_associated_and_disassociated() {
    const CONTACTS: &str = "contact_customer_accounts";
    let (emulator, client) = typed(&["a"]);
    let key = Key::new("accountnumber", "O'Neil #1");
    client.upsert("accounts", &key, &account("x")).await.unwrap();
    let contact = client.create("contacts", &json!({})).await.unwrap();
    let parent = || emulator.rows("contacts")[0]["_parentcustomerid_value"].clone();
    let account = emulator.rows("accounts")[0]["accountid"].clone();

    client.associate(("accounts", &key), CONTACTS, ("contacts", contact)).await.unwrap();
    assert_eq!(parent(), account);
    client.disassociate(("accounts", &key), CONTACTS, ("contacts", contact)).await.unwrap();
    assert_eq!(parent(), Value::Null);
    let bind = json!({ "parentcustomerid_account@odata.bind": key.reference("accounts").unwrap() });
    client.update("contacts", contact, &bind).await.unwrap();
    assert_eq!(parent(), account);

    let bind = json!({ "parentcustomerid_account@odata.bind": Key::from(Uuid::max()).reference("accounts").unwrap() });
    assert!(client.update("contacts", contact, &bind).optional().await.unwrap_err().is_not_found());
}

#[tokio::test(start_paused = true)]
async fn a_call_is_busy_whether_the_server_or_the_queue_turned_it_away() {
    let (emulator, client) = typed(&["a"]);
    let create = || client.create("accounts", &account("x")).priority(Priority::Interactive);
    emulator.inject(Fault::status(503));
    assert!(!create().await.unwrap_err().is_busy());
    emulator.inject(Fault::throttle(Limit::Requests, 60));
    for kind in [ErrorKind::Refused, ErrorKind::NotRun] {
        let error = create().await.unwrap_err();
        assert_eq!(
            (error.kind(), error.is_busy(), error.retry_after().is_some()),
            (kind, true, true)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn actions_and_functions_get_their_parameters() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_operation("new_Echo", |input| json!({ "Input": input }));
    emulator.add_operation("new_Quiet", |_| Value::Null);
    let id = client.create("accounts", &account("x")).await.unwrap();

    for text in AWKWARD {
        let called: Value =
            client.function("new_Echo", &[("Text", text.into()), ("N", 2.into())]).await.unwrap();
        assert_eq!(called["Input"], json!({ "Text": text, "N": 2 }));
    }
    let run: Value =
        client.action_on(("accounts", id), "new_Echo", &json!({ "N": 1 })).await.unwrap();
    assert_eq!(run["Input"], json!({ "N": 1, "Target": id }));
    let bound: Value = client.function_on(("accounts", id), "new_Echo", &[]).await.unwrap();
    assert_eq!(bound["Input"]["Target"], json!(id));
    client.action::<()>("new_Quiet", &json!({})).await.unwrap();
}
