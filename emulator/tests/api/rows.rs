//! Single rows.

use crate::support::{API, Client, ID};
use dataverse_emulator::{Column, Table};
use serde_json::{Value, json};

#[tokio::test(start_paused = true)]
async fn a_row_is_created_read_updated_and_deleted() {
    let client = Client::new();
    let created =
        client.send("POST accounts", &[("if-none-match", "null")], json!({"name": "A"})).await;
    assert_eq!(created.status, 204);
    let url = created.headers["odata-entityid"].to_str().unwrap().strip_prefix(API).unwrap();

    let row = client.get(url).await;
    assert_eq!((&row.body["name"], &row.body["revenue"]), (&json!("A"), &Value::Null));
    assert_eq!(row.body["_createdby_value"], client.user.user_id());
    let etag = [("if-match", row.headers["etag"].to_str().unwrap())];
    let update =
        async || client.send(&format!("PATCH {url}"), &etag, json!({"revenue": 1.5})).await;
    assert_eq!(update().await.status, 204);
    assert_eq!(update().await.error(), (412, "0x80060882"));

    let row = client.get(&format!("{url}?$select=revenue")).await.body;
    assert_eq!((&row["revenue"], row.get("name")), (&json!(1.5), None));
    assert_eq!(client.send(&format!("DELETE {url}"), &[], Value::Null).await.status, 204);
    assert_eq!(client.get(url).await.error(), (404, "0x80040217"));
}

#[tokio::test(start_paused = true)]
async fn upserts_follow_their_key_and_their_conditions() {
    let client = Client::new();
    let by_key = "PATCH accounts(accountnumber='O''B 1')";
    let show = [("prefer", "return=representation")];
    assert_eq!(
        client.send(by_key, &[("if-match", "*")], json!({})).await.error(),
        (404, "0x80060891")
    );
    assert_eq!(client.send(by_key, &show, json!({"name": "A"})).await.status, 201);
    let updated =
        client.send(by_key, &show, json!({"name": "B", "accountnumber": "dropped"})).await;
    assert_eq!((updated.status, &updated.body["accountnumber"]), (200, &json!("O'B 1")));
    let silent = client.send(by_key, &[], json!({})).await;
    assert_eq!(
        silent.headers["odata-entityid"],
        format!("{API}accounts(accountnumber='O''B%201')")
    );
    assert_eq!(
        client.send(by_key, &[("if-none-match", "*")], json!({})).await.error(),
        (412, "0x80040237")
    );

    let clash = client.send("POST accounts", &[], json!({"accountnumber": "o'b 1"})).await;
    assert_eq!(clash.error(), (412, "0x80060892"));
    assert_eq!(client.send(&format!("PATCH accounts({ID})"), &[], json!({})).await.status, 204);
    assert_eq!(
        client.send("POST accounts", &[], json!({"accountid": ID})).await.error(),
        (412, "0x80040237")
    );
    assert_eq!(client.emulator.rows("accounts").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn what_dataverse_refuses_is_refused_and_stores_nothing() {
    let client = Client::new();
    for (line, body, expected) in [
        ("POST account", json!({}), (404, "0x8006088a")),
        ("POST accounts", json!({"Name": "A"}), (400, "0x0")),
        ("POST accounts", json!({"name": 1}), (400, "0x80048d19")),
        ("POST accounts", json!({"numberofemployees": 1_u64 << 31}), (400, "0x80048d19")),
        ("POST accounts", json!([]), (400, "0x80048d19")),
        ("POST tasks", json!({"subject": "x".repeat(201)}), (400, "0x80044331")),
        ("PATCH accounts", json!({}), (405, "")),
        ("PATCH accounts(1)", json!({}), (400, "0x0")),
        ("PATCH accounts(name='A')", json!({}), (400, "0x0")),
        ("PATCH accounts(accountnumber='O'B')", json!({}), (400, "0x0")),
        ("PATCH accounts(accountnumber='A%2F1')", json!({}), (400, "0x0")),
        ("GET accounts?$skip=1", Value::Null, (400, "0x0")),
        ("GET accounts?$select=nothing", Value::Null, (400, "0x0")),
        ("GET accounts?$filter=name eq 1", Value::Null, (400, "0x0")),
        ("GET accounts?$expand=contacts", Value::Null, (400, "0x0")),
        ("POST accounts", json!({"industrycode": 999}), (400, "0x8004431a")),
        ("POST accounts", json!({"address1_latitude": 91}), (400, "0x8004432f")),
        ("POST accounts", json!({"lastonholdtime": "1752-12-31"}), (400, "0x80040239")),
        ("POST accounts", json!({"name@odata.bnd": "x"}), (400, "0x80048d19")),
        ("POST accounts?$select=nothing", json!({}), (400, "0x0")),
        ("POST contacts", json!({"birthdate": "2000-01-01T00:00:00Z"}), (400, "0x80048d19")),
        ("POST tasks", json!({"statuscode": 5}), (400, "0x80048408")),
        ("POST teams", json!({}), (400, "0x80040203")),
        (&format!("GET accounts?a={}", "x".repeat(33_000)), Value::Null, (414, "none")),
    ] {
        assert_eq!(client.send(line, &[], body).await.error(), expected, "{line:.60}");
    }
    assert_eq!(
        client.send("POST accounts", &[("content-type", "text/plain")], json!({})).await.status,
        415
    );
    assert!(
        client.emulator.rows("accounts").is_empty() && client.emulator.rows("tasks").is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn decimals_keep_their_digits() {
    let client = Client::new();
    client.emulator.add_table(
        Table::new("deal", "deals").column("revenue", Column::Decimal).column("z", Column::Guid),
    );
    let url = format!("deals({ID})");
    let write = async |number: &str| {
        client.send(&format!("PATCH {url}"), &[], format!(r#"{{"revenue":{number}}}"#)).await
    };
    for (written, read) in [
        ("1.50", "1.50"),
        ("-15e2", "-1500"),
        ("0.12345678905", "0.1234567891"),
        ("99999999999.1234567891", "99999999999.1234567891"),
    ] {
        assert_eq!(write(written).await.status, 204);
        for answer in [client.get(&url).await, client.get("deals").await] {
            assert!(answer.text.contains(&format!(r#""revenue":{read},"#)), "{}", answer.text);
        }
    }
    let above = client.get("deals?$count=true&$filter=revenue gt 99999999999.123456789").await;
    assert_eq!(above.body["@odata.count"], 1);
    assert_eq!(write("1e16").await.error(), (400, "0x8004432f"));
    for bad in ["1e99", "\"1.5\"", "true"] {
        assert_eq!(write(bad).await.error(), (400, "0x80048d19"));
    }
}

#[tokio::test(start_paused = true)]
async fn text_is_stored_as_given_but_empty_text_is_null() {
    let client = Client::new();
    client
        .post("accounts", json!({"name": " A\n\"é\" ", "description": "", "accountnumber": "k"}))
        .await;
    assert_eq!(client.column("accounts", "name"), json!([" A\n\"é\" "]));
    assert_eq!(client.column("accounts", "description"), json!([null]));
    let padded = client.post("accounts", json!({"accountnumber": "K "})).await;
    assert_eq!(padded.error(), (412, "0x80060892"));
}

#[tokio::test(start_paused = true)]
async fn values_are_stored_as_dataverse_stores_them() {
    let client = Client::new();
    let table = (Table::new("deal", "deals").with_state().with_creation_time())
        .column("price", Column::Money)
        .column("tags", Column::Choices)
        .column("logo", Column::Image)
        .read_only_column("total", Column::Integer);
    client.emulator.add_table(table);
    let row = json!({
        "dealid": ID, "price": 1.005, "tags": "9, 1", "logo": "AAAA", "total": 3, "statecode": 1,
        "overriddencreatedon": "2020-01-31T10:00:00.5+02:00",
    });
    assert_eq!(client.post("deals", row).await.status, 204);
    let stored = client.get(&format!("deals({ID})")).await;
    assert!(stored.text.contains(r#""price":1.0100"#), "{}", stored.text);
    let columns = ["tags", "total", "statecode", "statuscode", "createdon", "overriddencreatedon"];
    assert_eq!(
        json!(columns.map(|name| &stored.body[name])),
        json!(["1,9", null, 0, 1, "2020-01-31T08:00:00Z", "2027-01-01T00:00:00Z"])
    );
    assert_ne!(stored.body["logo"], "AAAA");

    let inactive = json!({"statecode": 1, "statuscode": 2});
    assert_eq!(client.post("deals", &inactive).await.error(), (400, "0x80048408"));
    client.send(&format!("PATCH deals({ID})"), &[], inactive).await;
    assert_eq!(client.column("deals", "statecode"), json!([1]));
}

#[tokio::test(start_paused = true)]
async fn a_read_that_lags_sees_a_write_only_with_its_session_token() {
    let (client, lag) = (Client::new(), std::time::Duration::from_secs(5));
    let table = Table::new("log", "logs").elastic();
    client.emulator.add_table(table.with_read_lag(lag).with_bare_error_codes());
    let written = client.post("logs", json!({"logid": ID})).await;
    let token = written.headers["x-ms-session-token"].to_str().unwrap();
    let read = format!("GET logs({ID})");
    assert_eq!(client.send(&read, &[], "").await.error(), (404, "404"));
    assert_eq!(client.send(&read, &[("mscrm.sessiontoken", token)], "").await.status, 200);
    assert_eq!(client.post("logs", json!({"logid": ID})).await.error(), (409, "409"));
    tokio::time::sleep(lag).await;
    assert_eq!(client.send(&read, &[], "").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_date_keeps_what_it_should() {
    let client = Client::new();
    let table = Table::new("event", "events").column("utc", Column::DateTime);
    client.emulator.add_table(table.column("clock", Column::ClockTime).column("day", Column::Date));
    let time = "2024-01-31T23:30:00-02:00";
    client.post("events", json!({"utc": time, "clock": time, "day": "2024-01-31"})).await;
    let row = &client.get("events?$filter=day eq 2024-01-31").await.body["value"][0];
    assert_eq!(
        json!([row["utc"], row["clock"], row["day"]]),
        json!(["2024-02-01T01:30:00Z", "2024-01-31T23:30:00Z", "2024-01-31"])
    );
}

#[tokio::test(start_paused = true)]
async fn the_server_fills_in_its_own_columns() {
    let client = Client::new();
    let euro = json!({
        "currencyname": "Euro", "isocurrencycode": "EUR", "currencysymbol": "€", "exchangerate": 0.8,
    });
    client.post("transactioncurrencies", euro).await;
    let contact = json!({
        "contactid": ID, "firstname": "A", "lastname": "B", "annualincome": 1000, "gendercode": 2,
        "address1_line1": "1 Main St", "address1_city": "Town", "birthdate": "2000-02-01",
    });
    client.post("contacts", contact).await;
    let read = async |names: &[&str]| {
        let prefer = [("prefer", r#"odata.include-annotations="*""#)];
        let row = client.send(&format!("GET contacts({ID})"), &prefer, "").await.body;
        let name = |name: &&str| name.replace('#', "@OData.Community.Display.V1.FormattedValue");
        names.iter().map(|one| row[name(one)].clone()).collect::<Value>()
    };
    assert_eq!(
        read(&[
            "fullname",
            "address1_composite",
            "annualincome#",
            "gendercode#",
            "donotemail#",
            "birthdate#"
        ])
        .await,
        json!(["A B", "1 Main St\r\nTown", "$1,000.00", "Female", "Allow", "2/1/2000"])
    );
    assert_eq!(
        read(&["_owninguser_value", "_ownerid_value#", "statuscode#", "createdon#"]).await,
        json!([client.user.user_id(), "a", "Active", "1/1/2027 12:00 AM"])
    );

    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    let team = client.id_of("teams", "isdefault eq true").await;
    let euro = client.id_of("transactioncurrencies", "isocurrencycode eq 'EUR'").await;
    let changes = json!({
        "firstname": null, "statecode": 1, "ownerid@odata.bind": format!("/teams({team})"),
        "transactioncurrencyid@odata.bind": format!("/transactioncurrencies({euro})"),
    });
    assert_eq!(client.send(&format!("PATCH contacts({ID})"), &[], changes).await.status, 204);
    assert_eq!(
        read(&["fullname", "statuscode", "annualincome#", "annualincome_base#", "modifiedon"])
            .await,
        json!(["B", 2, "€1,000.00", "$1,250.00", "2027-01-01T00:01:00Z"])
    );
    let table = "_ownerid_value@Microsoft.Dynamics.CRM.lookuplogicalname";
    assert_eq!(
        read(&["_owninguser_value", "_owningteam_value", table]).await,
        json!([null, team, "team"])
    );
    let delete = client.send(&format!("DELETE transactioncurrencies({euro})"), &[], "").await;
    assert_eq!(
        (delete.error().1, client.emulator.rows("transactioncurrencies").len()),
        ("0x80040227", 2)
    );
}

#[tokio::test(start_paused = true)]
async fn one_column_is_read_set_and_cleared() {
    let client = Client::new();
    let url = format!("accounts({ID})/telephone1");
    let put =
        async || client.send(&format!("PUT {url}"), &[], json!({"value": "555"})).await.status;
    assert_eq!(put().await, 404);
    client.post("accounts", json!({"accountid": ID})).await;
    assert_eq!((put().await, &client.get(&url).await.body["value"]), (204, &json!("555")));
    assert_eq!(client.get(&format!("{url}/$value")).await.text, "555");
    assert_eq!(client.send(&format!("DELETE {url}"), &[], "").await.status, 204);
    assert_eq!(client.get(&url).await.status, 204);
}

#[tokio::test(start_paused = true)]
async fn a_gap_is_told_from_a_mistake() {
    let client = Client::new();
    client.post("accounts", json!({"accountid": ID})).await;
    for (url, status) in [
        ("leads", 501),
        ("msdyn_workorders", 501),
        ("new_things", 404),
        ("Accounts", 404),
        ("RetrieveVersion", 501),
        ("systemusers?$select=caltype", 501),
        ("systemusers?$select=FullName", 400),
        ("accounts?$select=nmae", 400),
        ("accounts?$expand=Account_Appointments", 501),
        ("accounts?$expand=account_tasks", 400),
        ("accounts?$expand=sla_account_sla", 501),
        ("accounts?$apply=aggregate($count as n)", 501),
        (&format!("accounts({ID})/opportunity_customer_accounts"), 501),
        ("readings?$select=ttlinseconds", 501),
        ("EntityDefinitions(LogicalName='lead')", 501),
        ("EntityDefinitions?$filter=EntitySetName eq 'leads'", 501),
        ("GlobalOptionSetDefinitions", 501),
    ] {
        let answer = client.get(url).await;
        assert_eq!(
            (answer.status, answer.text.contains("gap in the emulator")),
            (status, status == 501),
            "{url}"
        );
    }
    let detect = [("mscrm.suppressduplicatedetection", "false")];
    assert_eq!(client.send("POST accounts", &detect, json!({})).await.status, 501);
}
