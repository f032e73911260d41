//! Definitions of tables.

use crate::support::typed;
use dataverse_emulator::{Column, Table};
use dataverse_tower::{
    api::metadata::{ColumnType, DateTimeBehavior, OnDelete},
    bulk::{Mode, Row},
};
use futures_util::{StreamExt, future::try_join_all, stream};
use serde_json::json;
use std::time::Duration;

#[tokio::test(start_paused = true)]
async fn a_table_is_described_by_either_name() {
    let (_emulator, client) = typed(&["a"]);
    let contact = client.metadata("contacts").await.unwrap();
    assert_eq!(client.metadata("Contact").await.unwrap().id, contact.id);
    assert_eq!((&*contact.primary_id, contact.has_bulk_messages), ("contactid", true));

    let column = |name| contact.column(name).unwrap();
    assert_eq!(column("lastname").max_length, Some(50));
    assert_eq!(column("birthdate").date_time_behavior, Some(DateTimeBehavior::DateOnly));
    assert_eq!(column("annualincome").min_value.as_ref().unwrap().as_str(), "0");
    assert_eq!(column("donotemail").options[1].label.as_deref(), Some("Do Not Allow"));
    assert_eq!(column("statuscode").options[1].state, Some(1));
    assert_eq!(column("parentcustomerid").targets, ["account", "contact"]);
    assert_eq!(column("entityimage").kind, ColumnType::Image);
    assert!(contact.column("parentcustomeridname").is_none());
    let parent = contact.relationships.iter().find(|one| one.column == "parentcustomerid").unwrap();
    assert_eq!(
        (parent.navigation.as_deref(), parent.on_delete),
        (Some("parentcustomerid_account"), OnDelete::Cascade)
    );
    assert!(client.metadata("new_nothing").await.unwrap_err().to_string().contains("new_nothing"));
}

#[tokio::test(start_paused = true)]
async fn callers_share_one_read_which_lasts_five_minutes() {
    let (emulator, client) = typed(&["a"]);
    let table = Table::new("deal", "deals");
    emulator.add_table(table.clone());
    client.who_am_i().await.unwrap();
    let before = emulator.calls().len();
    try_join_all((0..50).map(|_| client.metadata("deal"))).await.unwrap();
    assert_eq!(emulator.calls().len() - before, 8);

    emulator.add_table(table.column("name", Column::Text(9)));
    assert!(client.clone().metadata("deal").await.unwrap().column("name").is_none());
    tokio::time::sleep(Duration::from_mins(5)).await;
    assert!(client.metadata("deal").await.unwrap().column("name").is_some());
}

#[tokio::test(start_paused = true)]
async fn a_job_compares_a_column_that_is_newer_than_the_cache() {
    let (emulator, client) = typed(&["a"]);
    let run = async |values: serde_json::Value| {
        let rows = stream::iter([Row::new(&values).source_key(1)]);
        let mut job = client.bulk("deals", Mode::Create).job_id("j").write(rows).await.unwrap();
        job.by_ref().count().await;
        (job.progress().written, job.progress().created)
    };
    emulator.add_table(Table::new("deal", "deals"));
    assert_eq!(run(json!({})).await, (1, 1));
    emulator.add_table(Table::new("deal", "deals").column("name", Column::Text(9)));
    assert_eq!(run(json!({"name": "x"})).await, (1, 1));
    assert_eq!(run(json!({"name": "x"})).await, (1, 0));
}
