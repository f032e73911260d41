//! Table definitions, and the check for bulk messages.

use crate::support::Client;
use dataverse_emulator::Table;
use serde_json::json;

#[tokio::test(start_paused = true)]
async fn definitions_are_found_by_either_name() {
    let client = Client::new();
    let url = "EntityDefinitions?%24select=EntitySetName%2CPrimaryIdAttribute&%24filter=LogicalName+eq+%27task%27";
    let found = client.get(url).await.body["value"].take();
    let one = client.get("EntityDefinitions(LogicalName='task')").await.body;
    assert_eq!(
        found,
        json!([{"MetadataId": one["MetadataId"], "EntitySetName": "tasks", "PrimaryIdAttribute": "activityid"}])
    );
    assert_eq!((&one["LogicalName"], &one["TableType"]), (&json!("task"), &json!("Standard")));
    let elastic = client.get("EntityDefinitions?$filter=EntitySetName eq @s&@s='readings'").await;
    assert_eq!(elastic.body["value"][0]["TableType"], "Elastic");

    let picklists = "Attributes/Microsoft.Dynamics.CRM.PicklistAttributeMetadata?$select=LogicalName&$expand=OptionSet($select=Options)";
    for empty in [
        &format!("EntityDefinitions(LogicalName='task')/{picklists}"),
        "EntityDefinitions?$filter=LogicalName eq 'Task'",
    ] {
        assert_eq!(client.get(empty).await.body["value"], json!([]));
    }
    for (url, status) in [
        (&*format!("(LogicalName='nothing')/{picklists}"), 404),
        ("(LogicalName='Task')", 404),
        ("(LogicalName='task')/ManyToManyRelationships", 501),
        ("(LogicalName='task')/Attributes?$select=DisplayName", 501),
        ("?$select=DisplayName", 501),
    ] {
        assert_eq!(client.get(&format!("EntityDefinitions{url}")).await.status, status, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn message_filters_say_which_bulk_messages_a_table_has() {
    let client = Client::new();
    client.emulator.add_table(Table::new("note", "notes").without_bulk_messages());
    for (message, table, listed) in [
        ("CreateMultiple", "account", 1),
        ("UpdateMultiple", "account", 1),
        ("UpsertMultiple", "account", 0),
        ("DeleteMultiple", "account", 0),
        ("DeleteMultiple", "reading", 1),
        ("CreateMultiple", "note", 0),
        ("CreateMultiple", "nothing", 0),
    ] {
        for rest in [
            format!("'{message}' and primaryobjecttypecode eq '{table}'"),
            format!("@m and primaryobjecttypecode eq @t&@m='{message}'&@t='{table}'"),
        ] {
            let url = format!(
                "sdkmessagefilters?$select=sdkmessagefilterid&$filter=sdkmessageid/name eq {rest}"
            );
            assert_eq!(
                client.get(&url).await.body["value"].as_array().unwrap().len(),
                listed,
                "{rest}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn columns_lookups_and_keys_are_described() {
    let client = Client::new();
    let list = async |table: &str, rest: &str| {
        let url = format!("EntityDefinitions(LogicalName='{table}')/{rest}");
        client.get(&url).await.body["value"].take()
    };
    assert_eq!(
        list("account", "Keys?$select=KeyAttributes").await,
        json!([{"KeyAttributes": ["accountnumber"]}])
    );
    let lookups = list("contact", "ManyToOneRelationships").await;
    assert_eq!(lookups[0]["ReferencingEntityNavigationPropertyName"], "parentcustomerid_account");
    assert_eq!(
        list("task", "Attributes?$select=LogicalName,IsValidForCreate").await[1],
        json!({"LogicalName": "createdby", "IsValidForCreate": false})
    );
    let decimals = "Attributes/Microsoft.Dynamics.CRM.DecimalAttributeMetadata";
    assert_eq!(
        list("account", &format!("{decimals}?$select=LogicalName,Precision")).await,
        json!([{"LogicalName": "revenue", "Precision": 10}])
    );
}
