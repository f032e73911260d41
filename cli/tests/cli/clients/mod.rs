//! Other people's clients, unmodified.

use crate::{export, run, support::*};
use dataverse_emulator::Profile;
use std::{collections::BTreeSet, env, path::Path, time::Duration};
use tokio::process::Command;

/// The command that runs a script of this folder.
fn command_for(name: &str) -> Command {
    let mut command = match name.ends_with(".py") {
        true => Command::new(env::var_os("PYTHON").unwrap_or("python3".into())),
        false => Command::new("node"),
    };
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/clients").join(name));
    command
}

/// Runs a script, which trusts `certificate` and uses no HTTP proxy.
async fn script(name: &str, url: &str, token: &str, certificate: &Path) -> (bool, String) {
    let mut command = command_for(name);
    for variable in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
        command.env_remove(variable);
    }
    command.env("REQUESTS_CA_BUNDLE", certificate).env("NODE_EXTRA_CA_CERTS", certificate);
    run(command.args([url, token])).await
}

async fn through_the_proxy(site: &Site, name: &str) -> String {
    site.make_certificate();
    let proxy = site.proxy("--tls-cert cert.pem --tls-key key.pem").await;
    let (ok, text) = script(name, &proxy.url, KEY, &site.path("cert.pem")).await;
    assert!(ok, "{text}");
    text
}

#[tokio::test]
#[ignore = "needs Node.js, with dynamics-web-api on its NODE_PATH"]
async fn dynamics_web_api_works_through_the_proxy() {
    let site = Site::start(Profile::sandbox(), 1).await;
    through_the_proxy(&site, "dynamics_web_api.cjs").await;
    assert_eq!(["accounts", "new_papers"].map(|set| site.emulator.rows(set).len()), [9, 1]);
}

#[tokio::test]
#[ignore = "needs dataverse-api in the Python that PYTHON names"]
async fn dataverse_api_works_through_the_proxy() {
    let site = Site::start(Profile::sandbox(), 1).await;
    through_the_proxy(&site, "dataverse_api_client.py").await;
    assert_eq!(site.emulator.rows("accounts").len(), 8);
    assert_eq!(site.emulator.rows("new_parts")[0]["new_stock"], 7);
}

#[tokio::test]
#[ignore = "needs PowerPlatform-Dataverse-Client in the Python that PYTHON names"]
async fn microsofts_python_sdk_gets_through_throttling_only_with_the_proxy() {
    let throttling = Profile { requests: 10, window: Duration::from_secs(3), ..Profile::sandbox() };
    let site = Site::start(throttling.clone(), 1).await;
    let (ok, text) =
        script("sdk.py", site.server.url(), &site.users[0].token(), &site.path("emulator.pem"))
            .await;
    assert!(!ok && text.contains("failed with status 429"), "{text}");

    let site = Site::start(throttling, 1).await;
    let text = through_the_proxy(&site, "sdk.py").await;

    let rows = site.emulator.rows("accounts");
    let names: BTreeSet<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!((rows.len(), names.len(), text.trim()), (44, 44, "44 accounts"));
    assert!(site.emulator.usage().refused >= 2);
}

#[tokio::test]
#[ignore = "needs pyarrow and openpyxl in the Python that PYTHON names"]
async fn pyarrow_and_openpyxl_read_an_export_with_its_types() {
    let site = export::site_with_every_type().await;
    site.export("sample --out a.parquet").await;
    site.export("sample --out a.xlsx").await;
    let mut empty = site.command("export sample --out a-empty.parquet");
    assert!(run(empty.args(["--filter", "n eq 1"])).await.0);

    let texts = serde_json::to_string(&export::TEXTS).unwrap();
    let (ok, text) = run(command_for("read_export.py").arg(site.path("a")).arg(texts)).await;
    assert!(ok, "{text}");
}
