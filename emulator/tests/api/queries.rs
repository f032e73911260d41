//! OData queries.

use crate::support::{API, Client};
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
