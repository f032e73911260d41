//! OData queries.

use crate::support::{API, Client, encode};
use serde_json::{Value, json};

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
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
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
        ("name eq description", 501),
        ("Microsoft.Dynamics.CRM.Today(PropertyName='name')", 501),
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
