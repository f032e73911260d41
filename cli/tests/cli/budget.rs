use crate::{run, support::*, until};
use dataverse_emulator::{Cost, Fault, Profile};
use futures_util::future::join_all;
use serde_json::Value;

async fn budget(site: &Site, action: &str) -> Value {
    let (ok, text) =
        run(&mut site.command(&format!("budget --shared sqlite:budget.db --json {action}"))).await;
    assert!(ok, "{text}");
    serde_json::from_str::<Value>(&text).unwrap()["budgets"][0].take()
}

#[tokio::test]
async fn sidecars_share_a_limit_that_an_operator_steers() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let options = "--shared sqlite:budget.db --max-concurrency 2";
    let proxies = [site.proxy(options).await, site.proxy(options).await];
    for proxy in &proxies {
        proxy.create().await;
    }
    site.emulator.set_cost(|_| Cost::millis(150));
    let burst = async || {
        let responses = join_all(proxies.iter().cycle().take(12).map(Running::create)).await;
        assert!(responses.iter().all(|response| response.status() == 204));
        site.emulator.usage().peak_in_flight
    };
    assert_eq!(burst().await, 2);
    assert_eq!(budget(&site, "resize 5").await["limit_source"], "set by an operator");
    assert_eq!(burst().await, 5);

    assert_eq!(budget(&site, "hold").await["held"], true);
    let sent = site.writes();
    let release = async {
        until(async || budget(&site, "").await["workers"][0]["waiting"] == true).await;
        assert_eq!(site.writes(), sent);
        budget(&site, "release").await;
    };
    assert_eq!(tokio::join!(proxies[0].create(), release).0.status(), 204);
}

#[tokio::test]
async fn an_unconfirmed_write_is_listed_until_it_is_resolved() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let proxy = site.proxy("--shared sqlite:budget.db").await;
    site.emulator.inject(Fault::reset().after_commit().when(|call| call.method == "POST"));
    assert_eq!(proxy.create().await.status(), 502);

    let request = site.emulator.calls().pop().unwrap();
    let (_, text) = run(&mut site.command("budget --shared sqlite:budget.db")).await;
    assert!(text.contains(request.header("x-ms-client-request-id").unwrap()), "{text}");
    let resolve =
        format!("resolve {}", budget(&site, "").await["unconfirmed"][0]["id"].as_str().unwrap());
    assert!(budget(&site, &resolve).await["unconfirmed"][0].is_null());
    assert!(
        !run(&mut site.command(&format!("budget --shared sqlite:budget.db {resolve}"))).await.0
    );
}

#[tokio::test]
async fn a_mistyped_store_is_named_and_not_made() {
    let site = Site::start(Profile::sandbox(), 1).await;
    let (ok, text) = run(&mut site.command("budget --shared sqlite:bugdet.db")).await;
    assert!(!ok && text.contains("there is no store at bugdet.db"), "{text}");
    assert!(!site.path("bugdet.db").exists());
}

#[tokio::test]
async fn a_sidecar_is_unhealthy_while_its_store_is_down() {
    let site = Site::start(Profile::sandbox(), 1).await;
    std::fs::create_dir(site.path("store")).unwrap();
    let proxy = site.proxy("--shared sqlite:store/budget.db").await;
    let health = async || proxy.request("GET", "/healthz").send().await.unwrap().status();
    assert_eq!((proxy.create().await.status().as_u16(), health().await.as_u16()), (204, 200));

    std::fs::rename(site.path("store"), site.path("away")).unwrap();
    let outage = async {
        until(async || health().await == 503).await;
        std::fs::rename(site.path("away"), site.path("store")).unwrap();
    };
    assert_eq!(tokio::join!(proxy.create(), outage).0.status(), 204);
    assert_eq!(health().await, 200);
}
