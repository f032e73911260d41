//! OData and FetchXML queries.

use super::*;

#[tokio::test(start_paused = true)]
async fn values_in_queries_stay_values() {
    let (_emulator, client) = typed(&["a"]);
    add_accounts(&client, AWKWARD).await;
    let as_attribute = r#"<condition attribute="name" operator="eq" value="@name"/>"#;
    let as_element =
        r#"<condition attribute="name" operator="in"><value>@name</value></condition>"#;
    for name in AWKWARD {
        let query = client.query("accounts").filter("name eq @name").filter("name ne null");
        let found: Vec<Account> =
            query.param("name", "replaced").param("name", name).rows().try_collect().await.unwrap();
        assert_eq!(found, [account(name)]);

        for condition in [as_attribute, as_element] {
            let xml = format!(
                r#"<fetch><entity name="account"><attribute name="name"/><filter>{condition}</filter></entity></fetch>"#
            );
            let rows = client.fetch_xml("accounts", &xml).param("name", name).rows();
            assert_eq!(
                rows.try_collect::<Vec<Account>>().await.unwrap(),
                [account(name)],
                "{condition}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn queries_follow_pages_as_one_identity() {
    let (emulator, client) = typed(&["a", "b"]);
    let names: Vec<_> = (10..35).map(|number| format!("a + b {number}")).collect();
    add_accounts(&client, &names).await;
    let query = client.query("accounts").select(["name"]).order_by(["name"]).page_size(10);
    let xml = r#"<fetch count="10"><entity name="account"><attribute name="name"/><order attribute="name"/></entity></fetch>"#;

    for rows in [query.clone().rows(), client.fetch_xml("accounts", xml).rows()] {
        let before = emulator.calls().len();
        emulator.inject(
            Fault::throttle(Limit::Requests, 9)
                .when(|call| call.uri.query().unwrap().contains("cookie")),
        );
        let found: Vec<String> = rows.map_ok(|row: Account| row.name).try_collect().await.unwrap();
        assert_eq!(found, names);
        let calls = emulator.calls().split_off(before);
        assert_eq!(calls.len(), 4);
        assert!(calls.iter().all(|call| call.user == calls[0].user));
    }
    for top in [0, 3, 10, 13] {
        assert_eq!(query.clone().top(top).rows::<Value>().count().await, top);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expansion_is_one_query_option() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::status(200).body("application/json", r#"{"value":[]}"#).times(2));
    let expansion = "contacts($select=a;$top=1)";
    client.query("accounts").expand(expansion).rows::<Value>().count().await;
    client.retrieve::<Value>("accounts", Uuid::nil()).expand(expansion).await.unwrap();
    let queries: Vec<_> =
        emulator.calls().iter().filter_map(|call| call.uri.query().map(str::to_owned)).collect();
    assert_eq!(queries, ["$expand=contacts($select%3Da%3B$top%3D1)"; 2]);
}

#[tokio::test(start_paused = true)]
async fn an_at_sign_in_a_constant_is_no_parameter() {
    let (_emulator, client) = typed(&["a"]);
    add_accounts(&client, ["@contoso.com", "other"]).await;
    let xml = r#"<fetch><entity name="account"><attribute name="name"/><filter>
        <condition attribute="name" operator="eq" value="@contoso.com"/></filter></entity></fetch>"#;
    let query = client.query("accounts").filter("name eq '@contoso.com'");
    for rows in [query.rows(), client.fetch_xml("accounts", xml).rows()] {
        assert_eq!(rows.try_collect::<Vec<Account>>().await.unwrap(), [account("@contoso.com")]);
    }
}

#[tokio::test(start_paused = true)]
async fn fetch_xml_pages_from_a_given_page_and_with_annotations_of_the_callers() {
    let (emulator, client) = typed(&["a"]);
    add_accounts(&client, (0..7).map(|number| number.to_string())).await;
    let xml = r#"<fetch count="2" page="@page"><entity name="account"><all-attributes/></entity></fetch>"#;
    for preference in ["odata.include-annotations=A.B,x", "OData.Include-Annotations=\"A,B\",x"] {
        let query = client.fetch_xml("accounts", xml).param("page", 2).prefer(preference);
        assert_eq!(query.rows().try_collect::<Vec<Account>>().await.unwrap().len(), 5);
        let last = emulator.calls().pop().unwrap();
        assert_eq!(last.header("prefer"), Some("odata.include-annotations=\"*\",x"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_join_to_many_rows_is_paged_without_the_cookie() {
    let page = |has_more| {
        let page = json!({
            "value": [],
            "@Microsoft.Dynamics.CRM.morerecords": has_more,
            "@Microsoft.Dynamics.CRM.fetchxmlpagingcookie": "<cookie pagingcookie='%253Cc%252F%253E'/>",
        });
        Fault::status(200).body("application/json", page.to_string())
    };
    for (link, takes_cookie) in [
        (r#"from="parentcustomerid" to="accountid""#, false),
        (r#"from="parentcustomerid" to="accountid" link-type="exists""#, true),
        (r#"from="contactid" to="primarycontactid""#, true),
        (r#"from="activityid" to="new_callid""#, true),
    ] {
        let (emulator, client) = typed(&["a"]);
        [true, false].into_iter().for_each(|has_more| emulator.inject(page(has_more)));
        let xml = format!(
            r#"<fetch><entity name="account"><link-entity name="contact" {link}/></entity></fetch>"#
        );
        client.fetch_xml("accounts", &xml).rows().try_collect::<Vec<Value>>().await.unwrap();
        let second = emulator.calls().pop().unwrap().uri.to_string();
        assert!(second.contains("page%3D%222%22"), "{second}");
        assert_eq!(second.contains("paging-cookie"), takes_cookie, "{link}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_does_not_fit_names_the_column() {
    let (_emulator, client) = typed(&["a"]);
    client.create("accounts", &json!({})).await.unwrap();
    let error = client.query("accounts").rows::<Account>().try_next().await.unwrap_err();
    assert!(error.to_string().contains("at `name`: expected a string"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_link_to_another_host_is_followed_at_home() {
    let (emulator, client) = typed(&["a"]);
    add_accounts(&client, ["stored"]).await;
    let page =
        json!({ "value": [], "@odata.nextLink": "https://elsewhere.test/api/data/v9.2/accounts" });
    emulator.inject(Fault::status(200).body("application/json", page.to_string()));
    let found: Vec<Account> = client.query("accounts").rows().try_collect().await.unwrap();
    assert_eq!(found, [account("stored")]);
}

#[tokio::test(start_paused = true)]
async fn a_query_that_cannot_be_sent_ends_with_the_cause() {
    let (emulator, client) = typed(&["a"]);
    let long = client.query("accounts").filter("name eq @v").param("v", "x".repeat(40_000));
    for (rows, cause) in [
        (long.rows::<Value>(), "limit of 32768"),
        (client.query("accounts").param("v", f64::NAN).rows(), "finite"),
        (client.query("accounts").param("v", Literal::date_time("1 or 2")).rows(), "a date"),
        (
            client.query("accounts").filter("name eq @name").param("nmae", 1).rows(),
            "@name has been given",
        ),
        (
            client.query("accounts").expand("a($filter=b eq 'it''s' or c eq @c)").rows(),
            "@c has been given",
        ),
        (client.fetch_xml("accounts", "<fetch></entity>").rows(), "FetchXML is not valid"),
        (client.fetch_xml("accounts", "<fetch top='@n'/>").rows(), "@n has been given no value"),
        (client.fetch_xml("accounts", "<fetch/>").param("v", 1).rows(), "exactly @v"),
    ] {
        let [Err(error)] = &rows.collect::<Vec<_>>().await[..] else { panic!("{cause}") };
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(emulator.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_wildcard_in_a_value_stands_for_itself() {
    let (_emulator, client) = typed(&["a"]);
    for name in ["5%", "50", "a_b", "axb", "[x]", "x"] {
        client.create("accounts", &account(name)).await.unwrap();
    }
    let names = async |rows: dataverse_tower::api::Rows<Account>| {
        rows.map_ok(|row| row.name).try_collect::<Vec<_>>().await.unwrap()
    };
    let xml = r#"<fetch><entity name="account"><filter>
        <condition attribute="name" operator="begins-with" value="@x"/></filter></entity></fetch>"#;
    for text in ["5%", "a_b", "[x]"] {
        for filter in
            ["contains(name,@x)", "name eq @x and startswith( name, @x )", "endswith(name,@x)"]
        {
            assert_eq!(
                names(client.query("accounts").filter(filter).param("x", text).rows()).await,
                [text]
            );
        }
        assert_eq!(names(client.fetch_xml("accounts", xml).param("x", text).rows()).await, [text]);
    }
    let query =
        client.query("accounts").filter("contains(name,@x)").param("x", Literal::pattern("a_b"));
    assert_eq!(names(query.rows()).await, ["a_b", "axb"]);
}
