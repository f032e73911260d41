//! OData queries.

use crate::support::{API, Client, encode};
use dataverse_emulator::{Column, Cost, Switch, Table};
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

#[tokio::test(start_paused = true)]
async fn queries_filter_sort_and_page() {
    let client = Client::new();
    for (number, name) in "dbeacf".chars().enumerate() {
        client.send("POST accounts", &[], json!({"name": name, "numberofemployees": number})).await;
    }
    assert_eq!(client.get("accounts?%24top=2").await.names(), "db");
    assert_eq!(
        client.get("accounts?$filter=name+ne+'x and y'+and+numberofemployees gt 3").await.names(),
        "cf"
    );

    let mut next = Some("accounts?$orderby=name desc&$filter=name ne 'F'&$count=true".to_owned());
    let mut pages = Vec::new();
    while let Some(url) = next {
        let page = client
            .send(&format!("GET {url}"), &[("prefer", "odata.maxpagesize=2")], Value::Null)
            .await;
        assert_eq!(
            (&page.body["@odata.count"], page.headers["preference-applied"].to_str().unwrap()),
            (&json!(5), "odata.maxpagesize=2")
        );
        next = page.body["@odata.nextLink"]
            .as_str()
            .map(|link| link.strip_prefix(API).unwrap().to_owned());
        if let Some(link) = &next {
            assert_eq!(
                client.get(&link.replace("%25", "%2525")).await.status,
                400,
                "a link encoded again"
            );
        }
        pages.push(page.names());
    }
    assert_eq!(pages, ["ed", "cb", "a"]);
}

#[tokio::test(start_paused = true)]
async fn no_url_makes_it_panic() {
    let client = Client::new();
    client.send("POST accounts", &[], json!({"name": "A"})).await;
    let pieces = [
        "(",
        ")",
        "'",
        "=",
        ",",
        "/",
        "?",
        "&",
        " ",
        "%",
        "%C3%A9",
        "accountnumber",
        "name",
        " eq ",
        "$filter=",
        "$orderby=",
        "$skiptoken=",
        "$top=",
        "1",
        "not ",
        " or ",
        "contains(",
        "@a",
        "[",
        "fetchXml=",
        "$expand=",
        "$select=",
        "$deltatoken=",
        "primarycontactid",
        "Account_Tasks",
        "/any(",
        "o:",
        ";",
        "%22",
        "$ref",
        "$count",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..6000 {
        let tail: String = (0..rng.usize(..9)).map(|_| rng.choice(pieces).unwrap()).collect();
        assert!(
            [200, 400, 404, 501].contains(&client.get(&format!("accounts{tail}")).await.status),
            "{tail}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn filters_combine_as_in_sql() {
    let client = Client::with_accounts().await;
    let get = async |filter: &str| {
        let filter = encode(&filter.replace('#', "numberofemployees"));
        client.get(&format!("accounts?$filter={filter}&@name='b'&@two=2")).await
    };
    for (filter, names) in [
        ("# eq 1 or # gt 2 and name ne 'a'", "ac%d<&"),
        ("(# eq 1 or # gt 2) and name ne 'a'", "c%d<&"),
        ("not (# le @two)", "c%d<&"),
        ("# eq @unset or name eq @name", "Be"),
        ("not(# ne null)", "e"),
        ("contains(name,'<') or startswith(name, @name)", "Bd<&"),
        ("endswith(name,'[%]')", "c%"),
        ("not startswith(name,'[a-c]') and not contains(name,'__')", "e"),
        ("name eq 'or (''x'')'", ""),
        ("name eq name and # lt 2", "a"),
        (r#"Microsoft.Dynamics.CRM.Between(PropertyName='#',PropertyValues=["2","3"])"#, "Bc%"),
        ("Microsoft.Dynamics.CRM.NotIn(PropertyName='#',PropertyValues=['2','3'])", "ad<&"),
    ] {
        assert_eq!(get(filter).await.names(), names, "{filter}");
    }
    for (filter, status) in [
        ("(# eq 1", 400),
        ("# eq 1 or", 400),
        ("not # eq 1", 400),
        ("contains(#,'1')", 400),
        (&"(".repeat(9000), 400),
        (&"not ".repeat(7000), 400),
        (&["# eq 1"; 501].join(" or "), 400),
        ("name eq #", 400),
        ("Microsoft.Dynamics.CRM.Today(PropertyName='name')", 400),
        ("Microsoft.Dynamics.CRM.ThisFiscalYear(PropertyName='createdon')", 501),
    ] {
        assert_eq!(get(filter).await.status, status, "{filter:.60}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_takes_its_values_in_place_or_from_an_alias() {
    let client = Client::with_accounts().await;
    let values = crate::support::encode(r#"["b","d<&","b","z)"]"#);
    for filter in [
        format!("(PropertyName='name',PropertyValues={values})"),
        format!("(PropertyName=@a,PropertyValues=@b)&@a='name'&@b={values}"),
    ] {
        let url = format!("accounts?$filter=Microsoft.Dynamics.CRM.In{filter}");
        assert_eq!(client.get(&url).await.names(), "Bd<&");
    }
}

#[tokio::test(start_paused = true)]
async fn date_functions_go_by_the_emulators_clock() {
    let client = Client::new();
    // Wednesday, 31 March 2027, at noon.
    client.emulator.set_time(SystemTime::UNIX_EPOCH + Duration::from_secs(1_806_494_400));
    let times = ["02-28T13", "03-27T23", "03-28T00", "03-30T09", "03-31T10", "04-01T00"];
    let row = |(name, time)| json!({"name": name, "lastonholdtime": format!("2027-{time}:00:00Z")});
    client.emulator.add_rows("accounts", "abcdef".chars().zip(times).map(row)).unwrap();
    for (function, value, names) in [
        ("Today", "", "e"),
        ("Yesterday", "", "d"),
        ("ThisWeek", "", "cdef"),
        ("LastMonth", "", "a"),
        ("Last7Days", "", "bcde"),
        ("LastXHours", ",PropertyValue=3", "e"),
        ("LastXMonths", ",PropertyValue=1", "abcde"),
        ("NextXDays", ",PropertyValue='1'", "f"),
        ("OlderThanXDays", ",PropertyValue=3", "abc"),
        ("OnOrBefore", ",PropertyValue='2027-03-27'", "ab"),
    ] {
        let call =
            format!("Microsoft.Dynamics.CRM.{function}(PropertyName='lastonholdtime'{value})");
        assert_eq!(client.get(&format!("accounts?$filter={call}")).await.names(), names, "{call}");
    }
}

#[tokio::test(start_paused = true)]
async fn ids_are_made_and_ordered_as_sql_servers_are() {
    let client = Client::new();
    let ascending = [
        "01000000-0000-0000-0000-000000000000",
        "00000001-0000-0000-0000-000000000000",
        "00000000-0100-0000-0000-000000000000",
        "00000000-0000-0100-0000-000000000000",
        "00000000-0000-0001-0000-000000000000",
        "00000000-0000-0000-0001-000000000000",
        "00000000-0000-0000-0100-000000000000",
        "00000000-0000-0000-0000-000000000001",
        "00000000-0000-0000-0000-010000000000",
    ];
    let rows = ascending.iter().rev().map(|id| json!({"accountid": id}));
    client.emulator.add_rows("accounts", rows).unwrap();
    let range =
        format!("accounts?$filter=accountid gt {} and accountid le {}", ascending[1], ascending[7]);
    assert_eq!(client.all(&range, 2, "accountid").await, json!(ascending[2..8]));
    let mut backwards = ascending;
    backwards.reverse();
    assert_eq!(
        client.all("accounts?$orderby=accountid desc", 2, "accountid").await,
        json!(backwards)
    );

    client.emulator.add_rows("tasks", (0..300).map(|n| json!({"percentcomplete": n / 3}))).unwrap();
    let tasks = client.emulator.rows("tasks");
    assert!(tasks.is_sorted_by_key(|task| task["percentcomplete"].as_u64()));
    let end = |task: &Value| task["activityid"].as_str().unwrap()[19..].to_owned();
    assert!(tasks.iter().all(|task| end(task) == end(&tasks[0])));

    client.emulator.switch_on(Switch::TextIdOrder);
    backwards.sort_unstable();
    assert_eq!(client.all("accounts", 2, "accountid").await, json!(backwards));
    client.emulator.switch_on(Switch::NoIdRanges);
    assert_eq!(client.get(&range).await.status, 400);
}

#[tokio::test(start_paused = true)]
async fn an_index_finds_what_a_scan_finds_through_any_writes() {
    let (client, mut rng) = (Client::new(), fastrand::Rng::with_seed(3));
    for _ in 0..300 {
        let row = format!("accounts({})", uuid::Uuid::from_u128(rng.u128(1..30)));
        let name = rng.choice([Some("a"), Some("A "), Some("b"), None]).unwrap();
        let method = rng.choice(["PATCH", "PATCH", "DELETE"]).unwrap();
        client.send(&format!("{method} {row}"), &[], json!({ "name": name })).await;
        let found = async |filter| {
            client.all(&format!("accounts?$select=name&$filter={filter}"), 4, "accountid").await
        };
        assert_eq!(found("name eq 'a'").await, found("not (name ne 'a')").await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_query_costs_by_its_rows_its_columns_and_its_list() {
    let client = Client::new();
    let columns = (0..22).map(|number| format!("c{number}"));
    let table = Table::new("wide", "wides");
    client
        .emulator
        .add_table(columns.fold(table, |table, name| table.column(&name, Column::Integer)));
    client.emulator.add_rows("wides", (0..1000).map(|n| json!({"c0": n}))).unwrap();
    let asked = std::sync::Arc::new(parking_lot::Mutex::new(Cost::LOOKUP));
    let latest = asked.clone();
    client.emulator.set_cost(move |call| {
        *latest.lock() = Cost::of(call);
        Cost::of(call)
    });
    let list = encode(&json!((0..2000).map(|n| n.to_string()).collect::<Vec<_>>()).to_string());
    let fifteen = (0..15).map(|number| format!("c{number}")).collect::<Vec<_>>().join(",");
    for (options, micros) in [
        ("$select=c0,c1,c2", 106_000),
        ("$select=c0&$top=10", 7_000),
        (&format!("$select={fifteen}"), 516_000),
        ("", 926_000),
        (
            &format!(
                "$select=c0&$filter=Microsoft.Dynamics.CRM.In(PropertyName='c0',PropertyValues={list})"
            ),
            480_000,
        ),
    ] {
        assert_eq!(client.get(&format!("wides?{options}")).await.status, 200);
        let Cost { service, charged } = *asked.lock();
        assert_eq!(
            ((service.as_secs_f64() * 1e6).round() as u64, charged),
            (micros, 0.24),
            "{options:.40}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn text_is_compared_without_accents() {
    let client = Client::new();
    client
        .emulator
        .add_rows("accounts", ["f", "É", "d"].map(|name| json!({ "name": name })))
        .unwrap();
    assert_eq!(client.get("accounts?$orderby=name").await.names(), "dÉf");
    assert_eq!(
        client.get("accounts?$filter=name eq 'e' and startswith(name,'e')").await.names(),
        "É"
    );
}
