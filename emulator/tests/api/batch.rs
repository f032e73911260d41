//! `$batch`.

use crate::{
    multipart::{CONTINUE, bad_create, change_set, create, multipart, operation},
    support::{API, Client, ID},
};
use dataverse_emulator::Cost;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::Instant;

#[tokio::test(start_paused = true)]
async fn operations_run_in_order_and_are_recorded() {
    let client = Client::new();
    let parts = [
        operation(&format!("POST {API}accounts"), json!({"accountid": ID})),
        operation(&format!("PATCH /api/data/v9.2/accounts({ID})"), json!({"name": "A"})),
        operation("GET accounts?$filter=name eq 'A'", Value::Null),
    ];
    let answer = client.batch(&[("prefer", "return=representation")], &parts).await;
    assert_eq!(answer.statuses(), (200, vec![204, 204, 200]), "outer headers do not apply");
    assert!(answer.text.contains(r#""name":"A""#) && !answer.text.contains("Content-Length"));
    assert_eq!(answer.lines("OData-EntityId: ")[0], format!("{API}accounts({ID})"));
    let content_type = answer.headers["content-type"].to_str().unwrap();
    let id = content_type.strip_prefix("multipart/mixed; boundary=batchresponse_").unwrap();
    assert!(answer.text.ends_with(&format!("}}\r\n--batchresponse_{id}--\r\n")));

    assert_eq!(client.recorded(), [(true, Some(204)), (true, Some(204)), (true, Some(200))]);
    let part = &client.emulator.calls()[0].parts[1];
    assert!(part.is_from("a") && part.method == "PATCH" && part.header("prefer").is_none());
    assert_eq!(part.body, r#"{"name":"A"}"#);
    assert_eq!(client.emulator.usage().executed, 1);
}

#[tokio::test(start_paused = true)]
async fn a_failure_stops_the_batch_unless_told_to_continue() {
    let client = Client::new();
    let parts = [create("A"), bad_create(), create("B")];
    let stopped = client.batch(&[], &parts).await;
    assert_eq!(stopped.statuses(), (400, vec![204, 400]));
    assert_eq!(client.recorded(), [(true, Some(204)), (true, Some(400)), (false, None)]);
    assert_eq!(stopped.lines("REQ_ID: ").len(), 1);
    assert_ne!(stopped.headers["req_id"], stopped.lines("REQ_ID: ")[0]);
    assert_eq!(client.batch(CONTINUE, &parts).await.statuses(), (200, vec![204, 400, 204]));
    assert_eq!(client.column("accounts", "name"), json!(["A", "A", "B"]));
}

#[tokio::test(start_paused = true)]
async fn a_change_set_is_atomic_except_on_elastic_tables() {
    let client = Client::new();
    client.post("accounts", json!({"accountid": ID, "accountnumber": "1"})).await;
    let before = client.emulator.rows("accounts");
    let target = json!({"@odata.type": "Microsoft.Dynamics.CRM.account", "accountnumber": "2"});
    let set = change_set(&[
        operation(&format!("PATCH accounts({ID})"), json!({"accountnumber": "3"})),
        operation(
            "POST accounts/Microsoft.Dynamics.CRM.CreateMultiple",
            json!({"Targets": [target]}),
        ),
        operation(&format!("DELETE accounts({ID})"), Value::Null),
        operation("POST readings", json!({"name": "stays"})),
        bad_create(),
    ]);
    let answer = client.batch(&[], &[set]).await;
    assert_eq!((answer.statuses(), answer.lines("Content-ID: ")), ((400, vec![400]), vec!["5"]));
    assert!(!answer.text.contains("changesetresponse"));
    assert_eq!(client.emulator.rows("accounts"), before);
    assert_eq!(client.column("readings", "name"), json!(["stays"]));
    for (key, status) in [(1, 200), (2, 404), (3, 404)] {
        assert_eq!(client.get(&format!("accounts(accountnumber='{key}')")).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn content_ids_refer_to_earlier_rows() {
    let client = Client::new();
    let child = operation("POST contacts", json!({"parentcustomerid_account@odata.bind": "$1"}));
    let set = change_set(&[
        create("A"),
        child.clone(),
        operation("PATCH $1", json!({"name": "B"})),
        operation("POST contacts", json!({})),
        operation("PUT $4/parentcustomerid_account/$ref", json!({"@odata.id": "$1"})),
    ]);
    let answer = client.batch(&[], &[set]).await;
    assert_eq!(answer.statuses(), (200, vec![204; 5]));
    assert_eq!(answer.lines("Content-ID: "), ["1", "2", "3", "4", "5"]);
    assert_eq!(answer.lines("--changesetresponse_").len(), 6);
    let id = &client.column("accounts", "accountid")[0];
    assert_eq!(client.column("contacts", "_parentcustomerid_value"), json!([id, id]));

    let forward = client.batch(&[], &[change_set(&[child.replace("$1", "$2"), create("C")])]).await;
    assert_eq!(forward.statuses(), (400, vec![400]));
    assert_eq!(client.column("accounts", "name"), json!(["B"]));
}

#[tokio::test(start_paused = true)]
async fn lines_may_end_in_a_line_feed_alone() {
    let client = Client::new();
    let good = multipart("b", &[create("A"), change_set(&[create("B")])]);
    for body in [good.replace("\r\n", "\n"), good.replace("json\r\n", "json\n")] {
        assert_eq!(client.raw_batch(&[], &body).await.statuses(), (200, vec![204, 204]));
    }
    assert_eq!(client.column("accounts", "name"), json!(["A", "B", "A", "B"]));
}

#[tokio::test(start_paused = true)]
async fn a_malformed_batch_runs_nothing() {
    let client = Client::new();
    client.emulator.switch_on(dataverse_emulator::Switch::StrictBatches);
    let after_one = |part: String| multipart("b", &[create("A"), part]);
    let good = after_one(create("B"));
    for body in [
        good.replace("\r\n", "\n"),
        good.replace("HTTP/1.1\r\n", "HTTP/1.1\n"),
        good.replace("json\r\n", "json\n"),
        good.replace("--b--\r\n", ""),
        good.replace("Content-Transfer-Encoding: binary\r\n", ""),
        multipart("b", &vec![create("A"); 1001]),
        after_one(operation("POST $batch", Value::Null)),
        after_one(operation("GET https://other.test/api/data/v9.2/accounts", Value::Null)),
        after_one(change_set(&[operation("GET accounts", Value::Null)])),
        after_one(change_set(&[change_set(&[create("B")]).replace("set", "inner")])),
        after_one(change_set(&[create("B"), create("C")]).replace("ID: 2", "ID: 1")),
    ] {
        assert_eq!(client.raw_batch(&[], &body).await.error(), (400, "0x80048d19"), "{body:.600}");
    }
    assert_eq!(client.post("$batch", &good).await.status, 400);
    assert!(client.emulator.rows("accounts").is_empty());
    assert_eq!(client.batch(&[], &vec![create("A"); 1000]).await.statuses().1.len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn parts_under_another_boundary_are_skipped() {
    let client = Client::new();
    let foreign = multipart("bb", &[create("X")]);
    assert_eq!(client.raw_batch(&[], &foreign).await.statuses(), (200, vec![]));
    let mixed = format!("--b\r\n{}--c\r\n{}--b--", create("A"), create("X"));
    let bare = [("content-type", "multipart/mixed;boundary=b")];
    assert_eq!(client.raw_batch(&bare, &mixed).await.statuses(), (200, vec![204]));
    assert_eq!(client.column("accounts", "name"), json!(["A"]));
}

#[tokio::test(start_paused = true)]
async fn urls_may_be_longer_inside_a_batch() {
    let start = format!("{API}accounts?a=");
    let get = |length: usize| {
        operation(&format!("GET {start}{}", "x".repeat(length - start.len())), Value::Null)
    };
    let answer = Client::new().batch(CONTINUE, &[get(65_536), get(65_537), get(90_000)]).await;
    assert_eq!(answer.statuses(), (200, vec![200, 414, 414]));
}

#[tokio::test(start_paused = true)]
async fn each_operation_that_is_reached_takes_its_own_time() {
    let client = Client::new();
    client.emulator.set_cost(|call| match call.method.as_str() {
        "GET" => Cost { charged: 0.0, ..Cost::millis(100) },
        _ => Cost::millis(0),
    });
    let mut parts = vec![operation("GET WhoAmI", Value::Null); 500];
    let started = Instant::now();
    client.batch(&[], &parts).await;
    assert!((48.5..52.5).contains(&started.elapsed().as_secs_f64()));
    assert_eq!(client.emulator.usage().execution_time, Duration::from_millis(500));

    parts[0] = bad_create();
    let started = Instant::now();
    client.batch(&[], &parts).await;
    assert!(started.elapsed() < Duration::from_millis(50));
    assert_eq!(client.emulator.usage().execution_time, Duration::from_millis(501));
}

#[tokio::test(start_paused = true)]
async fn no_damage_to_a_batch_makes_it_panic() {
    let client = Client::new();
    let set = change_set(&[create("A"), operation("PATCH $1", json!({}))]);
    let good = multipart("b", &[operation("GET accounts", Value::Null), set]);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let (mut body, at) = (good.clone(), rng.usize(..good.len()));
        let piece =
            rng.choice(["", "\r\n", "\n", "--b\r\n", "--", ":", " ", "é", "\0", "$"]).unwrap();
        body.replace_range(at..good.len().min(at + rng.usize(..40)), piece);
        assert!(client.raw_batch(&[], &body).await.status < 502);
    }
}

#[tokio::test(start_paused = true)]
async fn a_part_that_repeats_a_header_has_the_whole_batch_refused() {
    let client = Client::new();
    let twice = create("B").replace(" HTTP/1.1\r\n", " HTTP/1.1\r\nPrefer: a\r\nprefer: b\r\n");
    assert_eq!(client.batch(&[], &[create("A"), twice]).await.error(), (400, "0x80048d19"));
    assert!(client.emulator.rows("accounts").is_empty());
}
