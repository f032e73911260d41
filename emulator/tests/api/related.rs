//! Reads and writes that go through relationships.

use crate::support::{API, Client, ID};
use serde_json::json;

#[tokio::test(start_paused = true)]
async fn expansions_lead_to_parents_and_children() {
    let client = Client::with_families().await;
    let parents = client.get("contacts?$select=fullname&$expand=parentcustomerid_account($select=name),parentcustomerid_contact").await;
    let row = &parents.body["value"][2];
    assert_eq!(
        json!([row["parentcustomerid_account"]["name"], row["parentcustomerid_contact"]]),
        json!(["B", null])
    );

    let options = "$select=firstname;$filter=firstname ne 'x;y';$orderby=firstname desc;$top=1";
    let children = client
        .get(&format!("accounts?$select=name&$expand=contact_customer_accounts({options})"))
        .await;
    let first = &children.body["value"][0];
    assert_eq!(first["contact_customer_accounts"].as_array().unwrap().len(), 1);
    let link = first["contact_customer_accounts@odata.nextLink"].as_str().unwrap();
    assert_eq!(
        client.get(link.strip_prefix(API).unwrap()).await.values("firstname"),
        json!(["a2"])
    );
}

#[tokio::test(start_paused = true)]
async fn children_are_paged_only_where_expansions_nest() {
    let client = Client::with_families().await;
    let nested =
        "$expand=contact_customer_accounts($select=firstname;$expand=createdby($select=fullname)";
    let page = client
        .send(&format!("GET accounts?{nested})"), &[("prefer", "odata.maxpagesize=1")], "")
        .await;
    let account = &page.body["value"][0];
    assert_eq!(account["contact_customer_accounts"][0]["createdby"]["fullname"], "a");
    let link = account["contact_customer_accounts@odata.nextLink"].as_str().unwrap();
    assert_eq!(client.all(link.strip_prefix(API).unwrap(), 1, "firstname").await, json!(["a2"]));
    assert_eq!(
        client.get(&format!("accounts?{nested};$top=1)")).await.error(),
        (400, "0x80060888")
    );
}

#[tokio::test(start_paused = true)]
async fn filters_and_orders_look_through_relationships() {
    let client = Client::with_families().await;
    for (filter, names) in [
        ("#/any()", "AB"),
        ("not #/any()", "C"),
        ("#/any(c:c/numberofchildren gt 1 or endswith(c/firstname,'x'))", "A"),
        ("#/all(c: c/numberofchildren gt 0)", "BC"),
        ("#/any(c:c/parentcustomerid_account/revenue lt 500)", "B"),
        ("primarycontactid/fullname eq null and createdby/fullname eq 'a'", "ABC"),
    ] {
        let url = format!("accounts?$filter={}", filter.replace('#', "contact_customer_accounts"));
        assert_eq!(client.get(&url).await.names(), names, "{filter}");
    }
    let by_parents_name =
        client.all("contacts?$orderby=_parentcustomerid_value desc", 1, "firstname");
    assert_eq!(by_parents_name.await, json!(["b1", "a1", "a2"]));
}

#[tokio::test(start_paused = true)]
async fn a_url_can_go_on_through_navigation_properties() {
    let client = Client::with_families().await;
    let account = format!("accounts({})", client.id_of("accounts", "name eq 'A'").await);
    let contact = format!("contacts({})", client.id_of("contacts", "firstname eq 'b1'").await);
    let children = format!("{account}/contact_customer_accounts");
    assert_eq!(client.post(&children, json!({"firstname": "a3"})).await.status, 204);
    assert_eq!(client.all(&children, 2, "firstname").await, json!(["a1", "a2", "a3"]));
    assert_eq!(client.get(&format!("{children}/$count")).await.text, "3");
    assert_eq!(
        client.get(&format!("{contact}/parentcustomerid_account/name")).await.body["value"],
        "B"
    );
    assert_eq!(client.get(&format!("{contact}/parentcustomerid_contact")).await.status, 204);
    let owner = client.get(&format!("{contact}/ownerid/$ref")).await.link("@odata.id");
    assert_eq!(owner, Some(format!("systemusers({})", client.user.user_id())));
}

#[tokio::test(start_paused = true)]
async fn a_deep_insert_is_all_or_nothing() {
    let client = Client::new();
    let account = |subject: &str| json!({"primarycontactid": {"lastname": "P"}, "Account_Tasks": [{"subject": "first"}, {"subject": subject}]});
    let counts = || ["accounts", "contacts", "tasks"].map(|set| client.emulator.rows(set).len());
    assert_eq!(client.post("accounts", account(&"x".repeat(201))).await.status, 400);
    assert_eq!(counts(), [0, 0, 0]);
    assert_eq!(client.post("accounts", account("second")).await.status, 204);
    assert_eq!(counts(), [1, 1, 2]);
    assert_eq!(
        client.column("accounts", "_primarycontactid_value"),
        client.column("contacts", "contactid")
    );
    assert_eq!(
        client.column("tasks", "_regardingobjectid_value")[1],
        client.column("accounts", "accountid")[0]
    );

    let endless = format!("{}{{}}{}", r#"{"parentaccountid":"#.repeat(5000), "}".repeat(5000));
    assert_eq!(client.post("accounts", endless).await.status, 400);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_cascades_or_unlinks_as_each_relationship_says() {
    let client = Client::new();
    let contact = json!({"lastname": "child", "Contact_Tasks": [{"Task_Annotation": [{}]}]});
    let account = json!({"accountid": ID, "contact_customer_accounts": [contact], "account_parent_account": [{"name": "branch"}]});
    assert_eq!(client.post("accounts", account).await.status, 204);
    // A row of another table may have the same id, and its children are its own.
    client
        .post(
            "contacts",
            json!({"contactid": ID, "lastname": "twin", "Contact_Tasks": [{"subject": "kept"}]}),
        )
        .await;

    assert_eq!(client.send(&format!("DELETE accounts({ID})"), &[], "").await.status, 204);
    assert_eq!(client.column("accounts", "_parentaccountid_value"), json!([null]));
    assert_eq!(client.column("contacts", "lastname"), json!(["twin"]));
    assert_eq!(client.column("tasks", "subject"), json!(["kept"]));
    assert!(client.emulator.rows("annotations").is_empty());
}

#[tokio::test(start_paused = true)]
async fn rows_that_exist_are_linked_and_follow_their_parents_owner() {
    let client = Client::with_families().await;
    let account = format!("accounts({})", client.id_of("accounts", "name eq 'C'").await);
    let contact = json!({
        "contactid": ID,
        "parentcustomerid_account": {"@odata.id": account},
        "parentcustomerid_contact@odata.bind": null,
    });
    assert_eq!(client.post("contacts", contact).await.status, 204);
    let team = client.id_of("teams", "isdefault").await;
    let assign = json!({"ownerid@odata.bind": format!("teams({team})")});
    client.send(&format!("PATCH {account}"), &[], assign).await;
    let owned = client.get(&format!("contacts?$filter=_owningteam_value eq {team}")).await;
    assert_eq!(
        (owned.values("contactid"), client.emulator.rows("accounts").len()),
        (json!([ID]), 3)
    );

    let unlink = format!("DELETE contacts({ID})/parentcustomerid_account/$ref");
    assert_eq!(client.send(&unlink, &[("if-match", "W/\"1\"")], "").await.status, 412);
}
