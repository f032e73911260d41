//! The commands, run as real processes.

mod budget;
mod check;
mod clients;
mod conformance;
mod emulate;
mod export;
mod proxy;
#[expect(dead_code, reason = "the benchmarks use the rest")]
#[path = "../support/mod.rs"]
mod support;

use reqwest::{Client, ClientBuilder, RequestBuilder};
use std::time::Duration;
use support::{KEY, Running, Site};
use tokio::process::Command;

/// Returns whether it succeeded, and all that it printed.
async fn run(command: &mut Command) -> (bool, String) {
    let output = command.output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

async fn until(condition: impl AsyncFn() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), waiting).await.expect("the condition to hold");
}

fn client() -> ClientBuilder {
    Client::builder().no_proxy().tls_certs_only([])
}

impl Running {
    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = client()
            .build()
            .unwrap()
            .request(method.parse().unwrap(), format!("{}{path}", self.url));
        request.bearer_auth(KEY)
    }

    async fn create(&self) -> reqwest::Response {
        self.request("POST", "/api/data/v9.2/accounts")
            .json(&serde_json::json!({}))
            .send()
            .await
            .unwrap()
    }

    async fn limits(&self) -> serde_json::Value {
        self.request("GET", "/limits").send().await.unwrap().json().await.unwrap()
    }
}

impl Site {
    /// Writes `cert.pem` and `key.pem`, and returns the certificate.
    fn make_certificate(&self) -> String {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        self.write("cert.pem", &identity.cert.pem());
        self.write("key.pem", &identity.signing_key.serialize_pem());
        identity.cert.pem()
    }

    fn writes(&self) -> usize {
        self.emulator.calls().iter().filter(|call| call.method == "POST").count()
    }
}
