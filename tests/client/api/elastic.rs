//! Elastic tables.

use super::*;
use futures_util::future::try_join_all;
use std::time::Duration;

#[tokio::test(start_paused = true)]
async fn an_upsert_keeps_the_other_columns_unless_it_asks_to_replace() {
    let lagging = logs().with_bare_error_codes().with_read_lag(Duration::from_secs(5));
    for table in [logs(), lagging] {
        let (emulator, client) = typed(&["a"]);
        emulator.add_table(table);
        let other_process = typed_on(&emulator, &["b"], |builder| builder);
        let (id, cells) = (Uuid::max(), || ["a", "b"].map(|name| column(&emulator, "logs", name)));
        let key = Key::new("logid", id).and("partitionid", "p");
        client.upsert("logs", &key, &json!({ "a": "1" })).await.unwrap();
        other_process.upsert("logs", &key, &json!({ "b": "2" })).await.unwrap();
        assert_eq!(cells(), [["1"], ["2"]]);

        client.upsert("logs", id, &json!({ "a": "3" })).await.unwrap();
        let mut batch = client.batch();
        batch.add(client.upsert("logs", id, &json!({ "a": "4", "partitionid": "p" })));
        assert_eq!(batch.send().await.unwrap().errors().count(), 0);
        assert_eq!(cells(), [["4"], ["2"]]);

        client.upsert("logs", &key, &json!({ "a": "5" })).replace().await.unwrap();
        assert_eq!(cells(), [["5"], [""]]);
        let standard = client.upsert("accounts", id, &json!({})).replace().await;
        assert_eq!(standard.unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[tokio::test(start_paused = true)]
async fn upserts_on_a_standard_table_read_its_kind_once() {
    let (emulator, client) = typed(&["a"]);
    for _ in 0..2 {
        let upserts = (1..=50).map(|n| client.upsert("accounts", Uuid::from_u128(n), &json!({})));
        try_join_all(upserts.map(IntoFuture::into_future)).await.unwrap();
    }
    assert_eq!(operations(&emulator).len(), 101);
}

#[tokio::test(start_paused = true)]
async fn a_row_in_a_partition_is_not_taken_for_missing() {
    for table in [logs(), logs().with_bare_error_codes()] {
        let (emulator, client) = typed(&["a"]);
        emulator.add_table(table);
        let row = json!({ "logid": Uuid::max(), "partitionid": "p" });
        let id = client.create("logs", &row).await.unwrap();
        assert!(client.create("logs", &row).await.unwrap_err().is_duplicate_key());

        let error = client.delete("logs", id).optional().await.unwrap_err();
        assert!(!error.is_not_found() && error.to_string().contains("`partitionid`"), "{error}");
        let key = Key::new("logid", id).and("partitionid", "p");
        assert_eq!(client.delete("logs", &key).optional().await.unwrap(), Some(()));
        assert_eq!(client.delete("logs", &key).optional().await.unwrap(), None);
        assert_eq!(client.delete("logs", id).optional().await.unwrap(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_top_goes_on_past_a_page_of_500() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_table(logs());
    try_join_all((0..2100).map(|_| client.create("logs", &json!({})).into_future())).await.unwrap();
    for top in [500, 501, 2000] {
        let xml = format!(r#"<fetch top="{top}"><entity name="log"/></fetch>"#);
        for rows in [client.query("logs").top(top).rows(), client.fetch_xml("logs", &xml).rows()] {
            let rows: Vec<Value> = rows.try_collect().await.unwrap();
            assert!(
                rows.iter()
                    .map(|r| &r["logid"])
                    .eq(emulator.rows("logs")[..top].iter().map(|r| &r["logid"]))
            );
        }
    }
}
