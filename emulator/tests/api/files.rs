//! File and image columns.

use crate::support::{API, Client, ID};
use dataverse_emulator::{Column, Table};
use serde_json::json;

const BINARY: (&str, &str) = ("content-type", "application/octet-stream");

async fn client() -> (Client, String) {
    let client = Client::new();
    client.emulator.add_table(Table::new("paper", "papers").column("scan", Column::File));
    client.post("papers", json!({"paperid": ID})).await;
    (client, format!("papers({ID})/scan"))
}

#[tokio::test(start_paused = true)]
async fn a_file_is_stored_read_in_ranges_and_deleted() {
    let (client, file) = client().await;
    assert_eq!(
        client
            .send(&format!("PATCH {file}"), &[BINARY, ("x-ms-file-name", "a.txt")], "0123456789")
            .await
            .status,
        204
    );
    assert_eq!(client.column("papers", "scan_name"), json!(["a.txt"]));
    let read =
        async |range| client.send(&format!("GET {file}/$value"), &[("range", range)], "").await;
    let part = read("bytes=8-99").await;
    assert_eq!(
        (part.status, &*part.text, &part.headers["x-ms-file-size"]),
        (206, "89", &10.into())
    );
    assert_eq!(read("bytes=10-").await.status, 416);
    assert_eq!(
        client.send(&format!("PATCH papers({ID})"), &[], json!({"scan": "AAAA"})).await.status,
        400
    );
    assert_eq!(client.send(&format!("DELETE {file}"), &[], "").await.status, 204);
    assert_eq!(client.get(&format!("{file}/$value")).await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn a_file_in_chunks_appears_with_its_last() {
    let (client, file) = client().await;
    let start = format!("PATCH {file}?x-ms-file-name=%C3%A9.txt");
    let started = client.send(&start, &[("x-ms-transfer-mode", "chunked")], "").await;
    let session = started.headers["location"].to_str().unwrap().strip_prefix(API).unwrap();
    for (range, chunk, expected) in [
        ("0-2/99999999", "abc", (400, "0x80044a02")),
        ("0-2/5", "ab", (400, "0x80040203")),
        ("0-2/5", "abc", (206, "none")),
        ("0-2/5", "abc", (206, "none")),
        ("3-4/5", "de", (204, "none")),
    ] {
        assert_eq!(client.column("papers", "scan"), json!([null]));
        let headers = [BINARY, ("content-range", &format!("bytes {range}"))];
        assert_eq!(
            client.send(&format!("PATCH {session}"), &headers, chunk).await.error(),
            expected,
            "{range}"
        );
    }
    assert_eq!(client.get(&format!("{file}/$value")).await.text, "abcde");
    assert_eq!(client.column("papers", "scan_name"), json!(["é.txt"]));
}

#[tokio::test(start_paused = true)]
async fn an_image_is_a_thumbnail_unless_its_full_size_is_asked_for() {
    let client = Client::new();
    client.post("accounts", json!({"accountid": ID, "entityimage": "cGl4ZWxz"})).await;
    let url = format!("accounts({ID})/entityimage/$value");
    assert_ne!(client.get(&url).await.text, "pixels");
    assert_eq!(client.get(&format!("{url}?size=full")).await.text, "pixels");
}
