use crate::{run, support::*};
use dataverse_emulator::Profile;
use std::{collections::BTreeSet, env, time::Duration};
use tokio::process::Command;

async fn script(url: &str, token: &str, certificate: std::path::PathBuf) -> (bool, String) {
    let mut python = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/sdk.py")).args([url, token]);
    run(python.env("REQUESTS_CA_BUNDLE", certificate).env("no_proxy", "*")).await
}

#[tokio::test]
#[ignore = "needs PowerPlatform-Dataverse-Client in the Python that PYTHON names"]
async fn microsofts_python_sdk_gets_through_throttling_only_with_the_proxy() {
    let throttling = Profile { requests: 10, window: Duration::from_secs(3), ..Profile::sandbox() };
    let site = Site::start(throttling.clone(), 1).await;
    let (ok, text) =
        script(site.server.url(), &site.users[0].token(), site.path("emulator.pem")).await;
    assert!(!ok && text.contains("failed with status 429"), "{text}");

    let site = Site::start(throttling, 1).await;
    site.make_certificate();
    let proxy = site.proxy("--tls-cert cert.pem --tls-key key.pem").await;
    let (ok, text) = script(&proxy.url, KEY, site.path("cert.pem")).await;
    assert!(ok, "{text}");

    let rows = site.emulator.rows("accounts");
    let names: BTreeSet<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!((rows.len(), names.len(), text.trim()), (44, 44, "44 accounts"));
    assert!(site.emulator.usage().refused >= 2);
}
