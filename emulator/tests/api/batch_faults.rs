//! The four shapes of a failing batch.

use crate::{
    multipart::{CONTINUE, change_set, create},
    support::Client,
};
use dataverse_emulator::{Fault, Limit};
use serde_json::json;

fn three() -> [String; 3] {
    ["A", "B", "C"].map(create)
}

fn on_b(fault: Fault) -> Fault {
    fault.in_batch().for_user("a").when(|call| call.body == r#"{"name":"B"}"#)
}

#[tokio::test(start_paused = true)]
async fn a_plain_fault_strikes_the_whole_batch() {
    let client = Client::new();
    client.emulator.inject(Fault::throttle(Limit::Requests, 5).when(|call| call.parts.len() == 3));
    assert_eq!(client.batch(&[], &three()).await.error(), (429, "0x80072322"));
    assert_eq!(client.recorded(), [(false, None); 3]);
    assert!(client.emulator.rows("accounts").is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_throttled_operation_leaves_earlier_ones_committed() {
    let client = Client::new();
    client.emulator.inject(on_b(Fault::throttle(Limit::ExecutionTime, 7)).times(2));
    assert_eq!(client.post("accounts", json!({"name": "B"})).await.status, 204);

    let stopped = client.batch(&[], &three()).await;
    assert_eq!(
        (stopped.statuses(), stopped.lines("Retry-After: ")),
        ((429, vec![204, 429]), vec!["7"])
    );
    assert_eq!(client.recorded(), [(true, Some(204)), (false, Some(429)), (false, None)]);
    assert_eq!(client.batch(CONTINUE, &three()).await.statuses(), (200, vec![204, 429, 204]));
    assert_eq!(client.column("accounts", "name"), json!(["B", "A", "A", "C"]));
}

#[tokio::test(start_paused = true)]
async fn a_struck_operation_runs_only_after_commit() {
    let client = Client::new();
    client.emulator.inject(on_b(Fault::deadlock()).after_commit().times(2));
    let answer = client.batch(&[], &[change_set(&three())]).await;
    assert_eq!(answer.statuses(), (500, vec![500]));
    assert!(answer.text.contains("0x80044150") && answer.text.contains("Sql Number: 1205\""));
    assert!(client.emulator.rows("accounts").is_empty());

    assert_eq!(client.batch(&[], &three()).await.statuses(), (500, vec![204, 500]));
    assert_eq!(client.column("accounts", "name"), json!(["A", "B"]));
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_reply_hides_what_was_committed() {
    let client = Client::new();
    let whole = client.batch(&[], &three()).await;
    client.emulator.inject(Fault::cut_off());
    let cut = client.batch(&[], &three()).await;
    assert_eq!((cut.status, cut.text.len()), (200, whole.text.len() / 2));
    assert_eq!(client.emulator.rows("accounts").len(), 6);
}
