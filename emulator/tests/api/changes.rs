//! Change tracking.

use crate::support::{Client, ID};
use serde_json::{Value, json};
use std::{collections::BTreeMap, time::Duration};

const TRACK: &[(&str, &str)] = &[("prefer", "odata.track-changes,odata.maxpagesize=3")];

#[tokio::test(start_paused = true)]
async fn a_copy_that_follows_the_links_equals_the_table() {
    let (client, mut rng) = (Client::new(), fastrand::Rng::with_seed(5));
    let (mut copy, mut url) = (BTreeMap::new(), "accounts?$select=name".to_owned());
    let mut write = async || {
        let row = format!("accounts({})", uuid::Uuid::from_u64_pair(rng.u64(..5), rng.u64(1..6)));
        let method = rng.choice(["PATCH", "PATCH", "DELETE"]).unwrap();
        client
            .send(&format!("{method} {row}"), &[], json!({"name": rng.u32(..).to_string()}))
            .await;
    };
    for round in 0..40 {
        // Rows change between the pages too, until the last rounds.
        let writes = if round < 38 { 3 } else { 0 };
        url = loop {
            for _ in 0..writes {
                write().await;
            }
            let page = client.send(&format!("GET {url}"), TRACK, "").await;
            for row in page.body["value"].as_array().unwrap() {
                match row["id"].as_str() {
                    Some(deleted) => copy.remove(deleted),
                    None => copy
                        .insert(row["accountid"].as_str().unwrap().to_owned(), row["name"].clone()),
                };
            }
            match page.link("@odata.nextLink") {
                Some(next) => url = next,
                None => break page.link("@odata.deltaLink").unwrap(),
            }
        };
    }
    let entry = |row: Value| (row["accountid"].as_str().unwrap().to_owned(), row["name"].clone());
    assert_eq!(copy, client.emulator.rows("accounts").into_iter().map(entry).collect());
    assert_eq!((copy.len() > 9, &client.get(&url).await.body["value"]), (true, &json!([])));
}

#[tokio::test(start_paused = true)]
async fn a_token_lasts_a_week() {
    let mut client = Client::new();
    client.post("accounts", json!({"accountid": ID})).await;
    let link = client.send("GET accounts", TRACK, "").await.link("@odata.deltaLink").unwrap();
    client.send(&format!("DELETE accounts({ID})"), &[], "").await;
    for (days, expected) in [(6, (200, "none")), (2, (400, "0x80044352"))] {
        tokio::time::sleep(Duration::from_hours(24 * days)).await;
        client.token = client.user.token();
        let answer = client.get(&link).await;
        assert_eq!(answer.error(), expected);
        assert_eq!(answer.body["value"][0]["reason"] == "deleted", expected.0 == 200);
    }
    for url in ["GET readings", "GET accounts?$top=1", "GET accounts?$filter=name eq 'a'"] {
        assert_eq!(client.send(url, TRACK, "").await.status, 400, "{url}");
    }
}
