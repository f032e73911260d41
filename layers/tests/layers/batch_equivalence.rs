//! Any mix of requests leaves the same rows and responses with and without the batch layer.

use crate::{batch::batching, support::*};
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::*;
use fastrand::Rng;
use futures_util::future::join_all;
use http::{Method, Request};
use serde_json::{Value, json};

const CALLERS: u64 = 60;
const STEPS: usize = 8;
const TEXTS: [&str; 6] =
    ["plain", "O'Neil \"& Sons\"", "Müller 株式会社", "a\r\n--batch_0--\r\n", "HTTP/1.1 429 x", ""];

/// Callers keep to their own rows, so the order among them does not matter.
fn request(caller: u64, other_user: &str, rng: &mut Rng) -> Request<Body> {
    let id = format!("00000000-0000-0000-{caller:04}-00000000000{}", rng.u8(1..3));
    let (by_id, by_key) =
        (format!("{ACCOUNTS}({id})"), format!("{ACCOUNTS}(accountnumber='K%20{caller}')"));
    let name = match rng.u8(..8) {
        0 => "too long ".repeat(30),
        _ => rng.choice(TEXTS).unwrap().to_owned(),
    };
    let values = json!({ "name": name, "description": caller.to_string() });
    let filter =
        format!("{ACCOUNTS}?$select=name&$orderby=name&$filter=description%20eq%20'{caller}'");
    let (method, uri, body) = match rng.u8(..10) {
        0 | 1 => {
            (Method::POST, ACCOUNTS.into(), json!({ "accountid": id, "name": name }).to_string())
        }
        2 => (Method::PATCH, by_id, values.to_string()),
        3 => (Method::PATCH, by_key, values.to_string()),
        4 => (Method::PATCH, by_id, "{\"unfinished".into()),
        5 => (Method::DELETE, by_id, String::new()),
        6 => (Method::GET, format!("{by_id}?$select=name,nothing"), String::new()),
        7 => (Method::GET, filter, String::new()),
        _ => (Method::GET, by_id, String::new()),
    };
    let mut request = Request::builder().method(method).uri(uri);
    for (name, value, one_in) in [
        ("content-type", "application/json", 1),
        ("prefer", "return=representation", 4),
        ("if-match", "*", 5),
        ("if-none-match", "*", 9),
        ("callerobjectid", other_user, 4),
    ] {
        if rng.u8(..one_in) == 0 {
            request = request.header(name, value);
        }
    }
    let priority = if rng.bool() { Priority::Normal } else { Priority::Background };
    request.extension(priority).body(body.into()).unwrap()
}

/// Versions, times and generated ids depend on the order of all writes.
fn comparable(mut value: Value) -> Value {
    if let Some(row) = value.as_object_mut() {
        for name in ["@odata.etag", "versionnumber", "createdon", "modifiedon"] {
            row.remove(name);
        }
        if !row
            .get("accountid")
            .and_then(Value::as_str)
            .is_some_and(|id| id.starts_with("00000000"))
        {
            row.remove("accountid");
        }
    }
    if let Some(rows) = value.get_mut("value").and_then(Value::as_array_mut) {
        rows.iter_mut().for_each(|row| *row = row["name"].take());
    }
    value
}

/// Returns every response, the rows that are left, and the number of requests that it took.
async fn run(seed: u64, is_batching: bool) -> (Vec<Vec<Value>>, Vec<String>, u64) {
    let rig = Rig::new(&["a"]);
    let other_user = rig.emulator.add_user("other").object_id();
    let client = if is_batching { batching(&rig, BatchLayer::new(), 2) } else { rig.stack(2) };
    let sometimes = |call: &dataverse_emulator::Call| call.body.len() % 7 == 3;
    rig.emulator.inject(Fault::throttle(Limit::Requests, 2).in_batch().when(sometimes).times(5));
    rig.emulator.inject(Fault::throttle(Limit::Requests, 2).when(sometimes).times(3));

    let callers = (0..CALLERS).map(async |caller| {
        let (mut rng, mut seen) = (Rng::with_seed(seed * CALLERS + caller), Vec::new());
        for _ in 0..STEPS {
            let (head, body) =
                client.send(request(caller, &other_user, &mut rng)).await.unwrap().into_parts();
            let headers = ["content-type", "location", "odata-entityid", "preference-applied"]
                .map(|name| head.headers.get(name).map(|value| value.to_str().unwrap().to_owned()));
            let body = body.bytes().await.unwrap();
            let body =
                (!body.is_empty()).then(|| comparable(serde_json::from_slice(&body).unwrap()));
            seen.push(json!([
                head.status.as_u16(),
                headers,
                head.headers.contains_key("etag"),
                body
            ]));
        }
        seen
    });
    let responses = join_all(callers).await;
    let rows = rig.emulator.rows("accounts").into_iter();
    let mut rows: Vec<_> = rows.map(|row| comparable(row).to_string()).collect();
    rows.sort();
    (responses, rows, rig.emulator.usage().received)
}

#[tokio::test(start_paused = true)]
async fn the_layer_changes_no_response_and_no_row() {
    for seed in 0..12 {
        let ((responses, rows, alone), batched) = (run(seed, false).await, run(seed, true).await);
        for (with, without) in batched.0.iter().flatten().zip(responses.iter().flatten()) {
            assert_eq!(with, without, "seed {seed}");
        }
        assert_eq!(batched.1, rows, "seed {seed}");
        assert!(batched.2 * 3 < alone * 2, "seed {seed}: {} requests against {alone}", batched.2);
    }
}
