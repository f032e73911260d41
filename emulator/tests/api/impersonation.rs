//! Acting on behalf of another user.

use crate::support::{Client, ID};
use dataverse_emulator::Standing;
use serde_json::json;

#[tokio::test(start_paused = true)]
async fn rows_name_both_the_user_and_the_real_caller() {
    let client = Client::new();
    let other = client.emulator.add_user("other");
    let create = async |name, id: &str| client.send("POST tasks", &[(name, id)], json!({})).await;
    create("CallerObjectId", &other.object_id()).await;
    create("MSCRMCallerID", &other.user_id()).await;
    client.post("tasks", json!({})).await;

    assert_eq!(create("MSCRMCallerID", ID).await.error(), (404, "0x80040217"));
    assert_eq!(create("CallerObjectId", &other.user_id()).await.status, 404);
    assert_eq!(create("CallerObjectId", "other").await.status, 400);
    other.set_standing(Standing::UserDisabled);
    assert_eq!(create("MSCRMCallerID", &other.user_id()).await.error(), (403, "0x80040225"));

    let (caller, user) = (client.user.user_id(), other.user_id());
    assert_eq!(client.column("tasks", "_createdby_value"), json!([user, user, caller]));
    assert_eq!(client.column("tasks", "_createdonbehalfby_value"), json!([caller, caller, null]));
}
