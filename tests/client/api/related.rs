//! Expanded collections, many rows by key, and files.

use crate::support::typed;
use bytes::Bytes;
use dataverse_emulator::{Column, Fault, Table};
use dataverse_tower::api::{ErrorKind, Key, Uuid};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use std::io;

#[tokio::test(start_paused = true)]
async fn expanded_collections_come_whole() {
    let (emulator, client) = typed(&["a"]);
    emulator.add_table(Table::new("line", "lines").lookup("order", "order", "accounts", "lines"));
    let accounts = [5003, 7].map(|count| json!({"lines": vec![json!({}); count]}));
    emulator.add_rows("accounts", accounts).unwrap();
    for expansion in
        ["lines($select=lineid)", "lines($select=lineid;$expand=createdby($select=fullname))"]
    {
        let query = client.query("accounts").select(["name"]).expand(expansion).page_size(1000);
        let rows: Vec<Value> = query.rows().try_collect().await.unwrap();
        let id: Uuid = rows[0]["accountid"].as_str().unwrap().parse().unwrap();
        let one: Value = client.retrieve("accounts", id).expand(expansion).await.unwrap();
        let sizes = [&rows[0], &rows[1], &one].map(|row| row["lines"].as_array().unwrap().len());
        assert_eq!(sizes, [5003, 7, 5003], "{expansion}");
    }
}

#[tokio::test(start_paused = true)]
async fn many_rows_are_read_by_key_in_few_requests() {
    let (emulator, client) = typed(&["a"]);
    let row = |n| json!({"accountnumber": format!("A/{n}"), "numberofemployees": n});
    emulator.add_rows("accounts", (0..1000).map(row)).unwrap();
    let keys = (0..1200).rev().map(|n| Key::new("accountnumber", format!("a/{n}")));
    let found = client.retrieve_many::<Value>("accounts", keys).select(["numberofemployees"]).await;
    let numbers =
        found.unwrap().into_iter().map(|row| row.and_then(|row| row["numberofemployees"].as_u64()));
    assert!(numbers.eq((0..1200).rev().map(|n| (n < 1000).then_some(n))));
    assert_eq!(
        emulator.calls().iter().filter(|call| call.uri.path().ends_with("/accounts")).count(),
        3
    );
}

#[tokio::test(start_paused = true)]
async fn a_wrong_column_ends_a_read_of_many_rows_after_few_requests() {
    let (emulator, client) = typed(&["a"]);
    let read = client.retrieve_many::<Value>("accounts", (1..=1000).map(Uuid::from_u128));
    assert!(read.select(["nmae"]).await.unwrap_err().to_string().contains("nmae"));
    assert!(emulator.calls().len() < 30, "{}", emulator.calls().len());
}

fn pieces(content: &[u8]) -> impl futures_util::Stream<Item = io::Result<Bytes>> {
    stream::iter(content.chunks(100_001).map(|piece| Ok(Bytes::copy_from_slice(piece))))
}

#[tokio::test(start_paused = true)]
async fn files_go_up_and_down_in_chunks_as_one_identity() {
    let (emulator, client) = typed(&["a", "b"]);
    emulator.add_table(Table::new("paper", "papers").column("scan", Column::File));
    let row = ("papers", client.create("papers", &json!({})).await.unwrap());
    assert!(client.download(row, "scan").await.unwrap().is_none());
    emulator
        .inject(Fault::reset().after_commit().when(|call| call.header("content-range").is_some()));
    for size in [9_000_000, 8 << 20, 10, 0] {
        let content: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        let before = emulator.calls().len();
        client.upload(row, "scan", "é & 1.bin", size, pieces(&content)).await.unwrap();
        assert!(emulator.calls()[before..].windows(2).all(|pair| pair[0].user == pair[1].user));
        let download = client.download(row, "scan").await.unwrap().unwrap();
        assert_eq!((download.name(), download.size()), ("é & 1.bin", size));
        assert!(download.try_collect::<Vec<_>>().await.unwrap().concat() == content);
    }

    let content = vec![1; 5_000_000];
    for wrong_size in [4_999_999, 5_000_001, 3] {
        let error =
            client.upload(row, "scan", "b", wrong_size, pieces(&content)).await.unwrap_err();
        assert_eq!(
            (error.kind(), &emulator.rows("papers")[0]["scan_name"]),
            (ErrorKind::Invalid, &json!("é & 1.bin"))
        );
    }
    client.upload(row, "scan", "b", 5_000_000, pieces(&content)).await.unwrap();
    let download = client.download(row, "scan").await.unwrap().unwrap();
    client.upload(row, "scan", "a%20b", 5_000_000, pieces(&vec![2; 5_000_000])).await.unwrap();
    assert_eq!(download.map(|chunk| chunk.is_ok()).collect::<Vec<_>>().await, [true, false]);
    assert_eq!(client.download(row, "scan").await.unwrap().unwrap().name(), "a%20b");
}
