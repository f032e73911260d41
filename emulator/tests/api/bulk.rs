//! The bulk messages, and elastic tables.

use crate::support::{Answer, Client, ID, OTHER_ID};
use dataverse_emulator::{Cost, Table};
use serde_json::{Value, json};

const DETAILS: &str = "@Microsoft.PowerApps.CDS.ErrorDetails.Plugin.BulkApiErrorDetails";

impl Client {
    async fn bulk_with(
        &self,
        headers: &[(&str, &str)],
        verb: &str,
        table: &str,
        mut targets: Value,
    ) -> Answer {
        for target in targets.as_array_mut().unwrap() {
            let kind = format!("Microsoft.Dynamics.CRM.{table}");
            target.as_object_mut().unwrap().entry("@odata.type").or_insert(kind.into());
        }
        let line = format!("POST {table}s/Microsoft.Dynamics.CRM.{verb}Multiple");
        self.send(&line, headers, json!({ "Targets": targets })).await
    }

    async fn bulk(&self, verb: &str, table: &str, targets: Value) -> Answer {
        self.bulk_with(&[], verb, table, targets).await
    }
}

#[tokio::test(start_paused = true)]
async fn rows_are_created_updated_and_upserted() {
    let client = Client::new();
    let targets = json!([{"accountid": ID, "name": "A"}, {"accountnumber": "O'B 1"}]);
    let created = client.bulk("Create", "account", targets).await;
    assert_eq!(
        (created.status, &created.body["Ids"]),
        (200, &client.column("accounts", "accountid"))
    );
    assert_eq!(Cost::of(&client.emulator.calls()[0]), Cost::millis(1332));

    let twice = json!([{"accountid": ID, "name": "first"}, {"accountid": ID, "name": "second"}]);
    assert_eq!(client.bulk("Update", "account", twice).await.status, 204);
    let targets = json!([
        {"@odata.id": "accounts(accountnumber='O''B 1')", "name": "B"},
        {"@odata.id": "accounts(accountnumber='new%20one')", "name": "C"},
        {"@odata.id": format!("accounts({OTHER_ID})"), "name": "D"},
    ]);
    assert_eq!(client.bulk("Upsert", "account", targets).await.status, 204);
    assert_eq!(client.column("accounts", "name"), json!(["first", "D", "B", "C"]));
    assert_eq!(client.column("accounts", "accountnumber")[3], "new one");
}

#[tokio::test(start_paused = true)]
async fn any_failure_rolls_back_a_standard_table() {
    let client = Client::new();
    client.post("accounts", json!({"accountid": ID, "accountnumber": "1"})).await;
    let before = client.emulator.rows("accounts");
    let key = |number: &str| format!("accounts(accountnumber='{number}')");
    for (verb, bad, expected) in [
        ("Create", json!({"accountid": ID}), (412, "0x80040237")),
        ("Create", json!({"accountnumber": "1"}), (412, "0x80060892")),
        ("Create", json!({"name": "x".repeat(161)}), (400, "0x80044331")),
        ("Create", json!({"nothing": 1}), (400, "0x0")),
        ("Create", json!({"@odata.type": null}), (400, "0x80048d19")),
        ("Create", json!({"@odata.type": "Microsoft.Dynamics.CRM.task"}), (400, "0x80048d19")),
        ("Update", json!({"accountid": OTHER_ID}), (404, "0x80040217")),
        ("Update", json!({"name": "no id"}), (400, "0x80040203")),
        ("Upsert", json!({"@odata.id": key("K")}), (400, "0x80040203")),
        ("Upsert", json!({"@odata.id": key("2"), "accountnumber": "2"}), (400, "0x80040203")),
        ("Delete", json!({"accountid": ID}), (400, "0x80040800")),
    ] {
        let good = match verb {
            "Update" => json!({"accountid": ID, "name": "changed"}),
            "Upsert" => json!({"@odata.id": key("k")}),
            _ => json!({}),
        };
        assert_eq!(
            client.bulk(verb, "account", json!([good, bad])).await.error(),
            expected,
            "{bad}"
        );
        assert_eq!(client.emulator.rows("accounts"), before);
    }
    client.emulator.add_table(Table::new("note", "notes").without_bulk_messages());
    for verb in ["Create", "Update", "Upsert"] {
        assert_eq!(client.bulk(verb, "note", json!([{}])).await.error(), (400, "0x80040800"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_elastic_table_succeeds_in_part() {
    let client = Client::new();
    let targets = json!([{"name": "A"}, {"readingid": ID, "name": "too long"}, {"name": "B"}]);
    let terse = client.bulk("Create", "reading", targets.clone()).await;
    assert_eq!((terse.status, terse.body["error"].get(DETAILS)), (400, None));
    let all = [("prefer", "odata.include-annotations=\"*\"")];
    let full = client.bulk_with(&all, "Create", "reading", targets).await;
    let details: Value =
        serde_json::from_str(full.body["error"][DETAILS].as_str().unwrap()).unwrap();
    assert_eq!(details, json!([{"RequestIndex": 1, "Id": ID, "StatusCode": 400}]));
    assert_eq!(client.column("readings", "name"), json!(["A", "B", "A", "B"]));
}

#[tokio::test(start_paused = true)]
async fn an_elastic_row_is_known_by_its_id_and_partition() {
    let client = Client::new();
    let (plain, in_p) =
        (format!("readings({ID})"), format!("readings(readingid={ID},partitionid='p')"));
    client.post("readings", json!({"readingid": ID, "partitionid": "p", "name": "P"})).await;
    assert_eq!(client.get(&plain).await.status, 404);
    assert_eq!(client.post("readings", json!({"readingid": ID, "name": "N"})).await.status, 204);
    assert_eq!(client.get(&plain).await.body["name"], "N");
    assert_eq!(client.get(&format!("{plain}?partitionId=p")).await.body["name"], "P");

    let row = json!([{"readingid": ID, "partitionid": "p", "level": 1}]);
    client.bulk("Update", "reading", row).await;
    assert_eq!(client.get(&in_p).await.body["name"], "P", "an update merges");
    client.bulk("Upsert", "reading", json!([{"@odata.id": in_p, "level": 2}])).await;
    let replaced = client.get(&in_p).await.body;
    assert_eq!((&replaced["name"], &replaced["level"]), (&Value::Null, &json!(2)));

    let row = json!([{"readingid": ID, "partitionid": "p"}]);
    assert_eq!(client.bulk("Delete", "reading", row).await.status, 204);
    assert_eq!(client.column("readings", "name"), json!(["N"]));
}
