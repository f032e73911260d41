use crate::{client, run, support::*, until};
use dataverse_emulator::{Cost, Fault, Profile};
use futures_util::future::join_all;
use serde_json::json;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

const WHO_AM_I: &str = "/api/data/v9.2/WhoAmI";

fn is_write(call: &dataverse_emulator::Call) -> bool {
    call.method == "POST"
}

#[tokio::test]
async fn with_no_key_set_one_is_made_and_printed() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let mut proxy =
        Running::start(site.command("proxy --listen localhost:0").env_remove("DVTOWER_KEY")).await;
    let line = proxy.output.next_line().await.unwrap().unwrap();
    let request = client().build().unwrap().get(format!("{}{WHO_AM_I}", proxy.url));
    assert_eq!(
        request
            .bearer_auth(line.strip_prefix("DVTOWER_KEY=").unwrap())
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    for (method, path) in [("GET", WHO_AM_I), ("GET", "/limits"), ("POST", "/reload")] {
        assert_eq!(proxy.request(method, path).send().await.unwrap().status(), 401);
    }
}

#[tokio::test]
async fn off_loopback_it_needs_tls_and_with_tls_its_links_are_https() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let (ok, text) = run(&mut site.command("proxy --listen 0.0.0.0:0")).await;
    assert!(!ok && text.contains("--tls-cert"), "{text}");

    let certificate = reqwest::Certificate::from_pem(site.make_certificate().as_bytes()).unwrap();
    let proxy = site.proxy("--tls-cert cert.pem --tls-key key.pem").await;
    let request = client()
        .tls_certs_only([certificate])
        .build()
        .unwrap()
        .post(format!("{}/api/data/v9.2/accounts", proxy.url));
    let response = request.bearer_auth(KEY).json(&json!({})).send().await.unwrap();
    assert!(
        proxy.url.starts_with("https://")
            && response.headers()["location"].to_str().unwrap().starts_with(&proxy.url)
    );
}

#[tokio::test]
async fn the_limit_is_fixed_and_changed_at_run_time() {
    let site = Site::start(Profile::sandbox(), 1).await;
    site.emulator.set_cost(|_| Cost::millis(150));
    let proxy = site.proxy("--max-concurrency 2").await;
    for limit in [2, 5] {
        join_all((0..10).map(|_| proxy.create())).await;
        assert_eq!(site.emulator.usage().peak_in_flight, limit);
        let resized =
            proxy.request("PUT", "/limits").json(&json!({ "max_concurrency": 5 })).send().await;
        assert_eq!(resized.unwrap().status(), 200);
    }
    for wrong in [json!({}), json!({ "max_concurrency": 0 }), json!({ "limit": 1 })] {
        assert_eq!(
            proxy.request("PUT", "/limits").json(&wrong).send().await.unwrap().status(),
            422
        );
    }
}

#[tokio::test]
async fn with_batch_waiting_requests_share_calls() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let proxy = site.proxy("--max-concurrency 1 --batch").await;
    for response in join_all((0..30).map(|_| proxy.create())).await {
        assert!(response.headers()["odata-entityid"].to_str().unwrap().starts_with(&proxy.url));
    }
    assert!(site.emulator.rows("accounts").len() == 30 && site.writes() < 15);
}

#[tokio::test]
async fn a_caller_that_hangs_up_cancels_its_queued_request_and_timeouts_can_be_set() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let proxy = site.proxy("--max-concurrency 1 --write-timeout 3 --queue-timeout 1.5").await;
    site.emulator.inject(Fault::hang().when(is_write));
    let others = async {
        until(async || site.writes() == 1).await;
        tokio::select! {
            _ = proxy.create() => panic!("it was to wait"),
            () = until(async || proxy.limits().await["waiting"] == 1) => {}
        }
        let is_gone = until(async || proxy.limits().await["waiting"] == 0);
        tokio::time::timeout(Duration::from_secs(1), is_gone).await.unwrap();
        proxy.create().await
    };
    let (hung, queued) = tokio::join!(proxy.create(), others);
    assert_eq!((hung.status().as_u16(), queued.status().as_u16(), site.writes()), (504, 429, 1));
}

#[tokio::test]
async fn on_sigterm_calls_in_flight_finish_and_waiting_ones_are_refused() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let mut proxy = site.proxy("--max-concurrency 1").await;
    site.emulator.inject(Fault::slow(Duration::from_secs(2)).when(is_write));
    let stop = async {
        until(async || site.writes() == 1 && proxy.limits().await["waiting"] == 1).await;
        proxy.signal("TERM").await;
    };
    let (first, second, ()) = tokio::join!(proxy.create(), proxy.create(), stop);
    let mut statuses = [first.status().as_u16(), second.status().as_u16()];
    statuses.sort();
    assert_eq!((statuses, site.emulator.rows("accounts").len()), ([204, 503], 1));
    assert!(proxy.process.wait().await.unwrap().success());
}

#[tokio::test]
async fn credentials_are_reloaded_without_a_restart() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let (url, user) = (site.server.url(), &site.users[0]);
    let config = format!(
        "\u{feff}url = '{url}'\r\n[identities.a]\r\nclient_id = '{}'\r\nclient_secret.file = 'secret'",
        user.client_id()
    );
    site.write("dvtower.toml", &config);
    site.write("secret", "an old one");
    let proxy = site.proxy("--config dvtower.toml").await;
    let health = async || proxy.request("GET", "/healthz").send().await.unwrap().status();
    assert!(proxy.create().await.text().await.unwrap().contains("the client secret is wrong"));
    assert_eq!(health().await, 503);

    site.write("secret", &user.secret());
    proxy.signal("HUP").await;
    until(async || health().await == 200).await;
    site.write("dvtower.toml", "unknown = 1");
    assert_eq!(proxy.request("POST", "/reload").send().await.unwrap().status(), 422);
    assert_eq!(proxy.create().await.status(), 204);
}

#[tokio::test]
async fn metrics_reach_prometheus_and_an_otlp_collector() {
    let received = Arc::new(Mutex::new(Vec::new()));
    let (listener, log) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), received.clone());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let collect = async move |uri: http::Uri, body: bytes::Bytes| {
        log.lock().unwrap().push(format!("{uri} {}", String::from_utf8_lossy(&body)));
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(collect)).into_future());

    let site = Site::start(Profile::sandbox(), 1).await;
    let mut command = site.command("proxy --listen 127.0.0.1:0");
    let proxy = Running::start(command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)).await;
    proxy.create().await;
    let scrape =
        client().build().unwrap().get(format!("{}/metrics", proxy.url)).send().await.unwrap();
    let text = scrape.text().await.unwrap();
    assert!(
        text.lines().any(|line| line.starts_with("dataverse_calls_total{") && line.ends_with(" 1")),
        "{text}"
    );

    assert!(proxy.terminate().await.success());
    for (path, name) in [("/v1/metrics", "dataverse.calls"), ("/v1/traces", "dataverse.call")] {
        assert!(
            received.lock().unwrap().iter().any(|one| one.starts_with(path) && one.contains(name)),
            "{path}"
        );
    }
}

#[tokio::test]
async fn large_bodies_stream_through_whole() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let proxy = site.proxy("").await;
    let document = |origin: &str| {
        json!({ "value": "x".repeat(20_000_000), "@odata.nextLink": format!("{origin}/api/x") })
            .to_string()
    };
    site.emulator.inject(
        Fault::status(200).body("application/json", document(site.server.url())).when(is_write),
    );
    let request = proxy
        .request("POST", "/api/data/v9.2/new_Large")
        .header("content-type", "application/json");
    let response = request.body(document(&proxy.url)).send().await.unwrap();
    assert!(response.text().await.unwrap() == document(&proxy.url));
    assert!(site.emulator.calls().pop().unwrap().body == document(site.server.url()));
}

#[tokio::test]
async fn a_read_with_a_maximum_age_is_answered_from_the_cache_until_its_table_is_written() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let proxy = site.proxy("").await;
    let rows = async |cache_control| {
        let request = proxy.request("GET", "/api/data/v9.2/accounts");
        let response = request.header("cache-control", cache_control).send().await.unwrap();
        response.json::<serde_json::Value>().await.unwrap()["value"].as_array().unwrap().len()
    };
    assert_eq!(rows("max-age=600").await, 0);
    site.emulator.add_rows("accounts", [json!({})]).unwrap();
    assert_eq!((rows("max-age=600").await, rows("no-cache").await), (0, 1));
    proxy.create().await;
    assert_eq!(rows("max-age=600").await, 2);
}
