//! Tables from a schema file.

use crate::support::{Client, ID};
use serde_json::{Value, json};

fn schema() -> Value {
    json!({"format": 1, "tables": [{
        "name": "new_Order", "entity_set": "new_orders", "primary_id": "new_orderid",
        "primary_name": "new_name",
        "columns": [
            {"name": "new_OrderId", "type": "Uniqueidentifier"},
            {"name": "new_Name", "type": "String", "max_length": 5},
            {"name": "new_Tags", "type": "MultiSelectPicklist", "options": [[1, "Red"], [2, "Big"]]},
            {"name": "new_Count", "type": "Integer", "min": 1, "max": 9, "default": 1},
            {"name": "new_Account", "type": "Lookup"},
        ],
        "lookups": [{
            "name": "new_account_orders", "column": "new_account", "navigation": "new_Account",
            "target": "account", "on_delete": "Restrict",
        }],
        "keys": [{"name": "new_Key", "columns": ["new_name", "new_count"]}],
    }]})
}

#[tokio::test(start_paused = true)]
async fn a_schema_drives_validation_keys_and_relationships() {
    let client = Client::new();
    client.emulator.add_schema(&schema().to_string()).unwrap();
    let order = json!({"new_name": "a", "new_tags": "2, 1"});
    client.post("accounts", json!({"accountid": ID, "new_account_orders": [order]})).await;
    let prefer = [("prefer", "odata.include-annotations=*")];
    let order = client.send("GET new_orders(new_name='a',new_count=1)", &prefer, "").await.body;
    assert_eq!(order["new_tags@OData.Community.Display.V1.FormattedValue"], "Red; Big");
    let big = "Microsoft.Dynamics.CRM.ContainValues(PropertyName='new_tags',PropertyValues=['2'])";
    assert_eq!(client.get(&format!("new_orders/$count?$filter={big}")).await.text, "1");
    for refused in [json!({"new_name": "a"}), json!({"new_count": 0}), json!({"new_tags": "3"})] {
        assert!(client.post("new_orders", &refused).await.status >= 400, "{refused}");
    }
    assert_eq!(
        client.send(&format!("DELETE accounts({ID})"), &[], "").await.error().1,
        "0x80040227"
    );
    assert_eq!(client.emulator.rows("accounts").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_mistake_in_a_schema_or_a_row_is_named() {
    let client = Client::new();
    for (pointer, value, cause) in [
        ("/format", json!(2), "has format 2"),
        ("/tables/0/primary_id", json!("id"), "no Uniqueidentifier column `id`"),
        ("/tables/0/columns/1/type", json!("Text"), "unknown variant `Text`"),
        ("/tables/0/columns/1/name", json!("new_Tags"), "two columns named `new_tags`"),
        ("/tables/0/columns/3/default", json!("x"), "not of its type"),
        ("/tables/0/lookups/0/column", json!("new_name"), "which is no lookup"),
        ("/tables/0/keys/0/columns/0", json!("nothing"), "`new_Order` names the column `nothing`"),
    ] {
        let mut schema = schema();
        *schema.pointer_mut(pointer).unwrap() = value;
        let error = client.emulator.add_schema(&schema.to_string()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(client.get("new_orders").await.status, 404);
    let error = client.emulator.add_rows("accounts", [json!({}), json!({"nmae": 1})]).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("row 1 of `accounts`: Could not find a property named 'nmae'")
    );
}
