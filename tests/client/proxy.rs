use crate::support::*;
use bytes::Bytes;
use dataverse_emulator::{Cost, Emulator, Fault, Limit};
use dataverse_tower::{
    Body, Builder, Dataverse, Transport,
    api::{Client, Key},
    proxy::Proxy,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, request};
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const PROXY: &str = "http://localhost:8080";

type Frames = stream::BoxStream<'static, Result<Frame<Bytes>, &'static str>>;

fn pieces(bytes: Vec<u8>) -> Frames {
    let pieces: Vec<_> = bytes.chunks(1 << 16).map(Bytes::copy_from_slice).collect();
    stream::iter(pieces).map(|piece| Ok(Frame::data(piece))).boxed()
}

struct Rig {
    emulator: Emulator,
    dataverse: Dataverse,
    proxy: Proxy,
}

impl Rig {
    fn new(change: impl FnOnce(Builder) -> Builder) -> Self {
        let emulator = Emulator::default();
        Self::on(change(in_process(&emulator)), emulator)
    }

    /// The reply to each create has this body.
    fn replying(body: impl Fn() -> Frames + Clone + Send + Sync + 'static) -> Self {
        let replace = move |response: Response<_>| match response.status().as_u16() {
            204 => response.map(|_| Body::new(StreamBody::new(body()))),
            _ => response.map(Body::new),
        };
        let emulator = Emulator::default();
        let transport = tower::ServiceExt::<Request<Body>>::map_response(emulator.clone(), replace);
        Self::on(in_process(&emulator).transport(Transport::new(transport)), emulator)
    }

    fn on(builder: Builder, emulator: Emulator) -> Self {
        let dataverse = with_users(builder, &emulator, &["a"]).0.build().unwrap();
        Self { proxy: Proxy::new(dataverse.clone(), "key").unwrap(), emulator, dataverse }
    }

    /// A client that knows only the proxy's URL and key.
    fn client(&self) -> Client {
        let with_key = |mut request: Request<Body>| {
            request.headers_mut().insert("authorization", "Bearer key".parse().unwrap());
            request
        };
        Client::new(
            &PROXY.parse().unwrap(),
            tower::ServiceExt::map_request(self.proxy.clone(), with_key),
        )
    }

    async fn send(&self, request: request::Builder, body: impl Into<Body>) -> Response<String> {
        let request =
            request.header("host", "localhost:8080").header("authorization", "Bearer key");
        let (head, body) =
            self.proxy.forward(request.body(body.into()).unwrap()).await.into_parts();
        Response::from_parts(head, String::from_utf8(body.bytes().await.unwrap().into()).unwrap())
    }

    async fn create(&self, priority: &str) -> Response<String> {
        let request = Request::post(ACCOUNTS).header("content-type", "application/json");
        self.send(
            request.header("x-dvtower-priority", priority),
            json!({ "name": priority }).to_string(),
        )
        .await
    }
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[track_caller]
fn assert_own_error(response: &Response<String>, status: u16, delivery: &str, words: &str) {
    let body: Value = serde_json::from_str(response.body()).unwrap();
    assert_eq!(
        (response.status().as_u16(), &body["error"]["@dvtower.delivery"]),
        (status, &json!(delivery))
    );
    assert_eq!(response.headers()["x-dvtower-delivery"], delivery);
    assert!(
        body["error"]["code"].is_string()
            && body["error"]["message"].as_str().unwrap().contains(words),
        "{body}"
    );
}

#[tokio::test(start_paused = true)]
async fn only_callers_with_the_key_reach_the_web_api() {
    let rig = Rig::new(|builder| builder);
    for key in ["", "Bearer", "Bearer ke", "Bearer key2", "Basic key"] {
        let request =
            Request::get(ACCOUNTS).header("host", "localhost").header("authorization", key);
        assert_eq!(rig.proxy.forward(request.body(Body::empty()).unwrap()).await.status(), 401);
    }
    assert_own_error(&rig.send(Request::get("/main.aspx"), "").await, 404, "not-sent", "/api/");
    assert_own_error(&rig.create("urgent").await, 400, "not-sent", "x-dvtower-priority");
    assert!(rig.emulator.calls().is_empty());

    let elsewhere = Request::get(format!("https://elsewhere.test{ACCOUNTS}"))
        .header("connection", "x-private")
        .header("x-private", "1");
    assert_eq!(rig.send(elsewhere, "").await.status(), 200);
    let seen = rig.emulator.calls().pop().unwrap();
    assert!(
        seen.is_from("a") && seen.header("x-private").is_none() && seen.header("host").is_none()
    );
}

#[tokio::test(start_paused = true)]
async fn links_lead_back_through_the_proxy_and_rows_are_never_altered() {
    let rig = Rig::new(|builder| builder);
    let texts = [rig.emulator.url(), PROXY.to_owned()]
        .map(|url| format!(r#"{url}/x "@odata.id":"{url}/x""#));
    for text in &texts {
        let created = rig
            .client()
            .create("accounts", &json!({ "description": text }))
            .response()
            .await
            .unwrap();
        for name in ["location", "odata-entityid"] {
            assert!(
                created.headers()[name]
                    .to_str()
                    .unwrap()
                    .starts_with(&format!("{PROXY}{ACCOUNTS}("))
            );
        }
    }
    assert_eq!(column(&rig.emulator, "accounts", "description"), [&*texts[1], &*texts[0]]);

    let first_page = || {
        Request::get(ACCOUNTS)
            .header("prefer", "odata.maxpagesize=1")
            .header("accept-encoding", "br, gzip")
    };
    let direct = rig.dataverse.send(first_page().body(Body::empty()).unwrap()).await.unwrap();
    let direct: Value = serde_json::from_slice(&direct.into_body().bytes().await.unwrap()).unwrap();
    let proxied: Value = serde_json::from_str(rig.send(first_page(), "").await.body()).unwrap();
    assert_eq!(proxied["value"], direct["value"]);
    for link in ["@odata.nextLink", "@odata.context"] {
        assert_eq!(
            proxied[link],
            direct[link].as_str().unwrap().replacen(&rig.emulator.url(), PROXY, 1)
        );
    }
    let rows: Vec<Value> =
        rig.client().query("accounts").page_size(1).rows().try_collect().await.unwrap();
    assert_eq!(rows.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn links_in_requests_lead_to_the_environment() {
    const CONTACTS: &str = "contact_customer_accounts";
    let rig = Rig::new(|builder| builder);
    let (client, key) = (rig.client(), Key::new("accountnumber", "A 1"));
    client.upsert("accounts", &key, &json!({})).await.unwrap();
    let bind = format!("{PROXY}/api/data/v9.2/{}", key.reference("accounts").unwrap());
    let contact = client
        .create("contacts", &json!({ "parentcustomerid_account@odata.bind": bind }))
        .await
        .unwrap();
    let has_parent = || !rig.emulator.rows("contacts")[0]["_parentcustomerid_value"].is_null();
    assert!(has_parent());

    client.disassociate(("accounts", &key), CONTACTS, ("contacts", contact)).await.unwrap();
    assert!(!has_parent());
    let mut batch = client.batch();
    batch.change_set().add(client.associate(("accounts", &key), CONTACTS, ("contacts", contact)));
    assert_eq!(batch.send().await.unwrap().errors().count(), 0);
    assert!(has_parent());
}

#[tokio::test(start_paused = true)]
async fn urls_inside_a_batch_are_rewritten_both_ways() {
    let rig = Rig::new(|builder| builder);
    let part = |line: &str, body: &str| {
        format!(
            "--b\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\r\n\r\n{line} HTTP/1.1\r\n\
             Content-Type: application/json\r\nPrefer: odata.maxpagesize=1\r\n\r\n{body}\r\n"
        )
    };
    let create = part(
        &format!("POST {PROXY}{ACCOUNTS}"),
        &json!({ "name": format!("{PROXY}/") }).to_string(),
    );
    let body =
        [&*create, &create, &part(&format!("GET {PROXY}{ACCOUNTS}?$select=name"), ""), "--b--\r\n"]
            .concat();
    let request = Request::post("/api/data/v9.2/$batch")
        .header("content-type", r#"multipart/mixed; boundary="b""#);
    let reply = rig.send(request, body).await;

    assert_eq!(reply.status(), 200, "{}", reply.body());
    assert!(!reply.body().contains(&rig.emulator.url()), "{}", reply.body());
    assert_eq!(reply.body().matches(&format!(": {PROXY}{ACCOUNTS}(")).count(), 4);
    assert!(
        reply.body().contains(&format!(r#""@odata.nextLink":"{PROXY}{ACCOUNTS}?$select=name&"#))
    );
    assert_eq!(
        column(&rig.emulator, "accounts", "name"),
        [format!("{PROXY}/"), format!("{PROXY}/")]
    );
}

#[tokio::test(start_paused = true)]
async fn errors_files_and_impersonation_pass_intact() {
    let rig = Rig::new(|builder| builder);
    let other = rig.emulator.add_user("other");
    rig.client()
        .create("accounts", &json!({}))
        .impersonate(other.object_id().parse().unwrap())
        .await
        .unwrap();
    assert_eq!(column(&rig.emulator, "accounts", "_createdby_value"), [other.user_id()]);

    let error = json!({ "error": { "code": "0x80040265", "message": format!("see {}/x", rig.emulator.url()) } });
    let file = json!({ "@odata.id": format!("{}/x", rig.emulator.url()) });
    for (status, path, body) in [(400, "", error), (200, "(1)/new_file/$value", file)] {
        rig.emulator.inject(Fault::status(status).body("application/json", body.to_string()));
        let response = rig.send(Request::get(format!("{ACCOUNTS}{path}")), "").await;
        assert_eq!((response.status().as_u16(), response.body()), (status, &body.to_string()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_stays_unsent_gets_a_429_in_time() {
    let rig = Rig::new(|builder| builder.concurrency(1));
    rig.emulator.inject(Fault::slow(secs(100)).when(says("normal")));
    let started = Instant::now();
    let waiter = async {
        sleep(secs(1)).await;
        (rig.create("background").await, started.elapsed())
    };
    let (slow, (refused, after)) = tokio::join!(rig.create("normal"), waiter);
    assert_own_error(&refused, 429, "not-sent", "request not sent");
    assert!(
        refused.headers().contains_key("retry-after")
            && after.as_secs() == 61
            && slow.status() == 204
    );

    rig.emulator.inject(Fault::throttle(Limit::Requests, 200));
    assert_eq!(rig.create("normal").await.headers()["retry-after"], "200");
    assert_eq!(rig.create("normal").await.headers()["retry-after"], "200");
    assert_eq!(rig.emulator.rows("accounts").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_write_without_an_answer_is_unknown_and_sent_once() {
    let rig = Rig::new(|builder| builder);
    rig.client().who_am_i().await.unwrap();
    rig.emulator.inject(Fault::hang().after_commit());
    let started = Instant::now();
    assert_own_error(&rig.create("normal").await, 504, "unknown", "outcome unknown");
    assert_eq!(started.elapsed(), secs(110));

    rig.emulator.inject(Fault::reset().after_commit());
    assert_own_error(&rig.create("normal").await, 502, "unknown", "outcome unknown");
    assert_eq!(rig.emulator.rows("accounts").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_streamed_reply_breaks_or_stalls_gets_an_error_and_no_half_reply() {
    for (bytes, stalls, status) in [(1, false, 502), (1, true, 504), (20 << 20, false, 502)] {
        let rig = Rig::replying(move || {
            let end = if stalls {
                stream::pending().boxed()
            } else {
                stream::iter([Err("reset")]).boxed()
            };
            pieces(vec![b' '; bytes]).chain(end).boxed()
        });
        assert_own_error(&rig.create("normal").await, status, "unknown", "outcome unknown");
        assert_eq!(rig.emulator.rows("accounts").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_reply_to_a_write_arrives_whole() {
    let text = || (0..2_000_000).map(|number| format!("{number},")).collect::<String>();
    let rig = Rig::replying(move || pieces(text().into()));
    assert!(*rig.create("normal").await.body() == text());
}

#[tokio::test(start_paused = true)]
async fn priorities_hold_and_a_caller_that_leaves_is_not_served() {
    let rig = Rig::new(|builder| builder.concurrency(1));
    rig.client().who_am_i().await.unwrap();
    rig.emulator.set_cost(|_| Cost::millis(2000));
    let leaves = timeout(secs(1), rig.create("NORMAL"));
    let (.., left) = tokio::join!(biased; rig.create("normal"), rig.create("background"), rig.create("interactive"), leaves);

    assert!(left.is_err());
    let names: Vec<_> =
        rig.emulator.rows("accounts").iter().map(|row| row["name"].clone()).collect();
    assert_eq!(names, ["normal", "interactive", "background"]);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_leaves_a_write_in_doubt_is_marked_and_invites_no_resend() {
    let rig = Rig::new(|builder| builder);
    let own = [
        (Fault::status(503), 503),
        (Fault::error(500, "0x80040216", "Unexpected"), 500),
        (Fault::sql_error(40613), 500),
    ];
    let foreign = foreign_replies().into_iter().map(|fault| (fault, 502));
    for (fault, status) in own.into_iter().chain(foreign) {
        rig.send(Request::get(ACCOUNTS), "").await;
        rig.emulator.inject(fault.header("retry-after", "2").when(is_write));
        let response =
            rig.send(Request::delete(format!("{ACCOUNTS}(accountnumber='1')")), "").await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["x-dvtower-delivery"], "unknown");
        assert!(!response.headers().contains_key("retry-after"));
    }
    let refused = rig.send(Request::delete(format!("{ACCOUNTS}(accountnumber='1')")), "").await;
    assert!(refused.status() == 404 && !refused.headers().contains_key("x-dvtower-delivery"));
}

#[tokio::test(start_paused = true)]
async fn a_base_url_that_ends_in_a_slash_works() {
    let rig = Rig::new(|builder| builder);
    let post = |path| {
        Request::post(format!("{PROXY}//api/data/v9.2/{path}"))
            .header("content-type", "application/json")
    };
    assert_eq!(rig.send(post("accounts"), r#"{"accountnumber":"1"}"#).await.status(), 204);
    let bind = json!({ "parentcustomerid_account@odata.bind": format!("{PROXY}/{ACCOUNTS}(accountnumber='1')") });
    assert_eq!(rig.send(post("contacts"), bind.to_string()).await.status(), 204);
}

#[tokio::test]
async fn a_large_body_keeps_a_length_both_ways() {
    let row = json!({ "@odata.id": format!("{PROXY}/x"), "description": "x".repeat(14_000_000) })
        .to_string();
    let reply = row.clone().into_bytes();
    let small_buffer = dataverse_tower::ThrottleRetryLayer::new().replay_buffer(12 << 20, 12 << 20);
    let rig = Rig::new(|builder| builder.retry(small_buffer));
    let request = Request::post(ACCOUNTS).header("content-type", "application/json");
    let body = Body::new(StreamBody::new(pieces(row.clone().into())));
    rig.send(request.header("content-length", row.len()), body).await;
    let call = rig.emulator.calls().pop().unwrap();
    assert!(call.body.starts_with(br#"{"@odata.id":"https://dataverse.test/x""#));
    assert_eq!(call.header("content-length"), Some(&*call.body.len().to_string()));

    let response = Rig::replying(move || pieces(reply.clone())).create("normal").await;
    assert_eq!(response.headers()["content-length"], response.body().len().to_string());
}

#[tokio::test(start_paused = true)]
async fn links_on_the_hosts_twin_are_rewritten() {
    let (plain, twin) =
        ("https://contoso.crm.dynamics.test", "https://contoso.api.crm.dynamics.test");
    for (own, other) in [(plain, twin), (twin, plain)] {
        let emulator = Emulator::default();
        emulator.set_url(own);
        let rig = Rig::on(in_process(&emulator), emulator);
        let page = |origin| {
            json!({ "@odata.nextLink": format!("{origin}/api/x"), "url": format!("{other}/x") })
                .to_string()
        };
        rig.emulator.inject(
            Fault::status(200)
                .body("application/json", page(other))
                .header("location", &format!("{other}/api/y")),
        );
        let response = rig.send(Request::get(ACCOUNTS), "").await;
        assert_eq!(*response.body(), page(PROXY));
        assert_eq!(response.headers()["location"], format!("{PROXY}/api/y"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_in_an_alias_is_rewritten_and_text_in_one_is_not() {
    let rig = Rig::new(|builder| builder);
    rig.emulator.add_operation("new_Echo", Value::clone);
    let link =
        |origin: &str| json!({ "@odata.id": format!("{origin}{ACCOUNTS}(1)"), "note": "1+1 & 2" });
    let text = link(PROXY).to_string();
    let parameters =
        [("Row", dataverse_tower::api::Literal::json(&link(PROXY))), ("Text", (&text).into())];
    let mut batch = rig.client().batch();
    let in_batch = batch.add(rig.client().function::<Value>("new_Echo", &parameters));
    assert_eq!(batch.send().await.unwrap().get(in_batch).unwrap()["Text"], text);
    let quoted = format!("/api/data/v9.2/new_Echo(Row=@r)?@r=%7B'@odata.id':'{PROXY}/api/x'%7D");
    assert_eq!(rig.send(Request::get(quoted), "").await.status(), 200);

    let sent = operations(&rig.emulator);
    let queries = sent.iter().map(|call| {
        percent_encoding::percent_decode_str(call.uri.query().unwrap()).decode_utf8_lossy()
    });
    let expected = [
        format!("@Row={}&@Text='{text}'", link("https://dataverse.test")),
        "@r={'@odata.id':'https://dataverse.test/api/x'}".to_owned(),
    ];
    assert_eq!(queries.collect::<Vec<_>>(), expected);
}
