//! `@odata.bind` and `$ref`.

use crate::support::{API, Client, ID, OTHER_ID};
use dataverse_emulator::Table;
use serde_json::{Value, json};

const PARENT: &str = "_parentcustomerid_value";

/// Has the account `ID` and the contact `OTHER_ID`.
async fn client() -> Client {
    let client = Client::new();
    client.post("accounts", json!({"accountid": ID, "accountnumber": "A 1"})).await;
    client.post("contacts", json!({"contactid": OTHER_ID})).await;
    client
}

#[tokio::test(start_paused = true)]
async fn a_lookup_is_bound_by_any_form_of_key() {
    let client = client().await;
    let patch =
        async |body: Value| client.send(&format!("PATCH contacts({OTHER_ID})"), &[], body).await;
    let bind = |url: Value| json!({ "parentcustomerid_account@odata.bind": url });
    for url in [
        &format!("accounts({ID})"),
        &format!("{API}accounts({ID})"),
        "/accounts(accountnumber='A 1')",
        "accounts(accountnumber=%27A%201%27)",
    ] {
        patch(bind(url.into())).await;
        assert_eq!(client.column("contacts", PARENT), json!([ID]), "{url}");
        patch(bind(Value::Null)).await;
        assert_eq!(client.column("contacts", PARENT), json!([null]));
    }
    for (body, expected) in [
        (bind(format!("accounts({OTHER_ID})").into()), (404, "0x80040217")),
        (bind("accounts(accountnumber='B')".into()), (404, "0x80060891")),
        (bind(format!("contacts({OTHER_ID})").into()), (400, "0x80048d19")),
        (json!({"parentcustomerid@odata.bind": format!("accounts({ID})")}), (400, "0x80048d19")),
        (json!({ PARENT: ID }), (400, "0x0")),
        (json!({"parentcustomerid_account": {"name": "deep"}}), (501, "0x0")),
    ] {
        assert_eq!(patch(body.clone()).await.error(), expected, "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn references_are_added_and_removed_from_either_end() {
    let client = client().await;
    let children = format!("accounts({ID})/contact_customer_accounts");
    let parent = format!("contacts({OTHER_ID})/parentcustomerid_account/$ref");
    let (account, contact) = (format!("{API}accounts({ID})"), format!("{API}contacts({OTHER_ID})"));
    for (line, url, expected) in [
        (format!("POST {children}/$ref"), &contact, json!([ID])),
        (format!("DELETE {children}({OTHER_ID})/$ref"), &contact, json!([null])),
        (format!("PUT {parent}"), &account, json!([ID])),
        (format!("DELETE {children}/$ref?$id={contact}"), &contact, json!([null])),
        (format!("PUT {parent}"), &account, json!([ID])),
        (format!("DELETE {parent}"), &account, json!([null])),
    ] {
        assert_eq!(
            client.send(&line, &[], json!({ "@odata.id": url })).await.status,
            204,
            "{line}"
        );
        assert_eq!(client.column("contacts", PARENT), expected, "{line}");
    }
    for (line, url, status) in [
        (format!("PUT {parent}"), format!("accounts({ID})"), 400),
        (format!("POST {children}/$ref"), format!("{API}contacts({ID})"), 404),
        (format!("POST accounts({ID})/nothing/$ref"), contact, 404),
    ] {
        assert_eq!(
            client.send(&line, &[], json!({ "@odata.id": url })).await.status,
            status,
            "{line}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_can_be_a_key_and_is_cleared_with_its_target() {
    let client = client().await;
    let notes = Table::new("note", "notes").lookup("about", "About", "accounts", "account_notes");
    client.emulator.add_table(notes.alternate_key(["about"]));
    client.post("notes", json!({"About@odata.bind": format!("accounts({ID})")})).await;
    assert_eq!(client.get(&format!("notes(_about_value={ID})")).await.body["_about_value"], ID);
    client.send(&format!("DELETE accounts({ID})"), &[], "").await;
    assert_eq!(client.column("notes", "_about_value"), json!([null]));
}
