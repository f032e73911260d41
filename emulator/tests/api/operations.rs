//! Custom actions and functions, and `BulkDelete`.

use crate::support::{Client, ID, OTHER_ID};
use serde_json::{Value, json};

#[tokio::test(start_paused = true)]
async fn a_handler_gets_the_body_or_the_parameters() {
    let client = Client::new();
    client.emulator.add_operation("new_Echo", |input| json!({ "Input": input }));
    client.emulator.add_operation("new_Quiet", |_| Value::Null);
    client.post("accounts", json!({"accountid": ID, "accountnumber": "1"})).await;
    let bound = "accounts(accountnumber='1')/Microsoft.Dynamics.CRM.new_Echo";

    assert_eq!(client.post("new_Echo", json!({"A": [1]})).await.body["Input"], json!({"A": [1]}));
    assert_eq!(
        client.post(bound, json!({"A": 1})).await.body["Input"],
        json!({"A": 1, "Target": ID})
    );
    let url =
        format!("new_Echo(A=@a,B=2,C='x,/y',D={ID},E=@e,F=@f,G=2024-01-31)?@a='O''B'&@e=['x']");
    assert_eq!(
        client.get(&url).await.body["Input"],
        json!({"A": "O'B", "B": 2, "C": "x,/y", "D": ID, "E": ["x"], "F": null, "G": "2024-01-31"})
    );
    assert_eq!(client.get(&format!("{bound}()")).await.body["Input"], json!({"Target": ID}));
    assert_eq!(client.post("new_Quiet", "").await.status, 204);

    assert_eq!(client.get("new_Echo(A=bare)").await.status, 400);
    assert_eq!(client.post("new_Echo", "[]").await.error(), (400, "0x80048d19"));
    assert_eq!(client.post("new_Missing", "{}").await.error(), (404, "0x8006088a"));
    assert_eq!(client.post(&bound.replace('1', "2"), "{}").await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn bulk_delete_removes_the_listed_rows() {
    let client = Client::new();
    client.post("accounts", json!({"accountid": ID})).await;
    client.post("accounts", json!({"name": "stays"})).await;
    let job = |operator: &str| {
        let values = [ID, OTHER_ID].map(|id| json!({"Value": id, "Type": "System.Guid"}));
        let condition =
            json!({"AttributeName": "accountid", "Operator": operator, "Values": values});
        let query = json!({"EntityName": "account", "Criteria": {"Conditions": [condition]}});
        json!({"JobName": "j", "StartDateTime": "2024-01-31T08:00:00Z", "QuerySet": [query]})
    };
    assert_eq!(client.post("BulkDelete", job("NotIn")).await.status, 501);
    assert_eq!(client.post("BulkDelete", "{}").await.status, 400);
    assert_eq!(
        client.post("BulkDelete", job("In")).await.body["JobId"].as_str().unwrap().len(),
        36
    );
    assert_eq!(client.column("accounts", "name"), json!(["stays"]));
}
