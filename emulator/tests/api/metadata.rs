//! Table definitions, and the check for bulk messages.

use crate::support::{API, Client};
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

    let other_case = client.get("EntityDefinitions?$filter=LogicalName eq 'Task'").await;
    assert_eq!(other_case.body["value"], json!([]));
    for (url, status) in [
        ("(LogicalName='nothing')/Attributes", 404),
        ("(LogicalName='Task')", 404),
        ("(LogicalName='task')/ManyToManyRelationships", 501),
        ("(LogicalName='task')/Attributes?$select=MaxLength", 400),
        ("(LogicalName='task')/Attributes/Microsoft.Dynamics.CRM.EnumAttributeMetadata", 400),
        ("?$select=IconSmallName", 501),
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
    let get = async |table: &str, rest: &str| {
        client.get(&format!("EntityDefinitions(LogicalName='{table}'){rest}")).await
    };
    assert_eq!(get("account", "/Keys").await.values("KeyAttributes"), json!([["accountnumber"]]));
    let customer = "/ManyToOneRelationships?$filter=ReferencingAttribute eq 'parentcustomerid'";
    assert_eq!(
        get("contact", customer).await.values("ReferencingEntityNavigationPropertyName"),
        json!(["parentcustomerid_account", "parentcustomerid_contact"])
    );
    let cast = |kind| format!("Microsoft.Dynamics.CRM.{kind}AttributeMetadata");
    let revenue =
        get("account", &format!("/Attributes(LogicalName='revenue')/{}", cast("Money"))).await.body;
    assert_eq!(
        json!([
            revenue["Precision"],
            revenue["MinValue"],
            revenue["DisplayName"]["UserLocalizedLabel"]["Label"]
        ]),
        json!([2, 0, "Annual Revenue"])
    );
    let statuses = get(
        "task",
        &format!(
            "/Attributes/{}?$select=LogicalName&$expand=OptionSet($select=Options)",
            cast("Status")
        ),
    )
    .await;
    let completed = &statuses.values("OptionSet")[0]["Options"][3];
    assert_eq!(json!([completed["Value"], completed["State"]]), json!([5, 1]));

    let names = "?$select=LogicalName&$expand=Attributes($select=LogicalName;$filter=AttributeOf eq 'ownerid')";
    assert_eq!(get("account", names).await.body["Attributes"][0]["LogicalName"], "owneridname");
    let csdl = client.get("$metadata").await.text;
    assert!(csdl.contains(r#"<Property Name="birthdate" Type="Edm.Date">"#));
    assert!(
        csdl.contains(r#"<NavigationProperty Name="Account_Tasks" Type="Collection(mscrm.task)""#)
    );
}

#[tokio::test(start_paused = true)]
async fn a_table_is_made_extended_and_deleted_over_the_wire() {
    let client = Client::new();
    let text = |name| json!({"@odata.type": "Microsoft.Dynamics.CRM.StringAttributeMetadata", "SchemaName": name, "MaxLength": 3});
    let table = json!({"SchemaName": "new_City", "Attributes": [text("new_Name")]});
    let created = client.post("EntityDefinitions", &table).await;
    let url = created.headers["odata-entityid"].to_str().unwrap().strip_prefix(API).unwrap();
    assert_eq!(client.post("EntityDefinitions", &table).await.status, 400);
    assert_eq!(client.post("new_cities", json!({"new_name": "Rom"})).await.status, 204);
    assert_eq!(client.post("new_cities", json!({"new_name": "Rome"})).await.status, 400);

    assert_eq!(client.post(&format!("{url}/Attributes"), text("new_Code")).await.status, 204);
    client
        .post(
            &format!("{url}/Keys"),
            json!({"SchemaName": "new_Key", "KeyAttributes": ["new_name"]}),
        )
        .await;
    client.send("PATCH new_cities(new_name='Rom')", &[], json!({"new_code": "R"})).await;
    assert_eq!(client.column("new_cities", "new_code"), json!(["R"]));
    client.send(&format!("DELETE {url}"), &[], "").await;
    assert_eq!(client.get("new_cities").await.status, 404);
}
