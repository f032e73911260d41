//! Settings that come from the process's environment. Each test runs its client in a child
//! process, whose variables point only at loopback.

use crate::support::*;
use dataverse_emulator::{Emulator, Fault, Server};
use dataverse_tower::{Credential, Dataverse};
use std::{env, net::SocketAddr, path::Path};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufStream, copy_bidirectional},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::mpsc,
};

const IN_CHILD: &str = "RUN_AS_CHILD";

/// Runs the current test again, with only these variables and those that trust `server`.
async fn run_child(server: &Server, vars: &[(&str, String)]) {
    let test = std::thread::current().name().unwrap().to_owned();
    let certificate =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}.pem", server.address().port()));
    std::fs::write(&certificate, server.certificate_pem()).unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", &test])
        .env_clear()
        .envs([(IN_CHILD, "1"), ("AZURE_AUTHORITY_HOST", server.url())])
        .env("SSL_CERT_FILE", &certificate)
        .envs(vars.iter().cloned())
        .output()
        .await
        .unwrap();
    std::fs::remove_file(certificate).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

/// A proxy that tunnels every `CONNECT` to `upstream`, and reports each request head.
async fn proxy(upstream: SocketAddr) -> (SocketAddr, mpsc::UnboundedReceiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (report, heads)) = (listener.local_addr().unwrap(), mpsc::unbounded_channel());
    tokio::spawn(async move {
        loop {
            let (mut client, mut head) =
                (BufStream::new(listener.accept().await.unwrap().0), String::new());
            while client.read_line(&mut head).await.unwrap() > 2 {}
            report.send(head).unwrap();
            let mut client = client.into_inner();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut server = TcpStream::connect(upstream).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    });
    (address, heads)
}

#[tokio::test]
async fn from_env_reads_identities_roots_and_the_proxy() {
    if env::var_os(IN_CHILD).is_some() {
        return assert_eq!(status(&Dataverse::from_env().unwrap(), create()).await, 204);
    }
    for (no_proxy, tunnelled) in [("", true), ("127.0.0.1", false)] {
        let emulator = Emulator::default();
        let server = emulator.serve_https().await.unwrap();
        let (proxy, mut heads) = proxy(server.address()).await;
        let vars = [
            (
                "DATAVERSE_CONNECTION_STRING_A",
                emulator.add_user("a").connection_string(server.url()),
            ),
            ("HTTPS_PROXY", format!("http://user:word@{proxy}")),
            ("NO_PROXY", no_proxy.to_owned()),
        ];
        run_child(&server, &vars).await;

        assert_eq!(emulator.rows("accounts").len(), 1);
        let heads: Vec<_> = std::iter::from_fn(|| heads.try_recv().ok()).collect();
        assert_eq!(heads.len(), if tunnelled { server.connections() } else { 0 });
        let connect = format!("CONNECT {}", server.address());
        assert!(
            heads
                .iter()
                .all(|head| head.starts_with(&connect) && head.contains("Basic dXNlcjp3b3Jk"))
        );
    }
}

#[tokio::test]
async fn a_managed_identity_asks_its_endpoint_and_never_a_proxy() {
    if env::var_os(IN_CHILD).is_some() {
        assert!(env::var("IDENTITY_ENDPOINT").unwrap().starts_with("http://127.0.0.1:"));
        assert!(env::var_os("IDENTITY_HEADER").is_some());
        let credential = Credential::managed_identity(Some(&env::var("CLIENT_ID").unwrap()));
        let builder = Dataverse::builder().url(&env::var("URL").unwrap()).identity("b", credential);
        return assert_eq!(status(&builder.build().unwrap(), create()).await, 204);
    }
    let emulator = Emulator::default();
    let (server, endpoint) =
        (emulator.serve_https().await.unwrap(), emulator.serve_http().await.unwrap());
    let [_, user] = ["a", "b"].map(|name| emulator.add_user(name));
    let (proxy, mut heads) = proxy(endpoint.address()).await;
    let vars = [
        ("IDENTITY_ENDPOINT", format!("{}/msi/token", endpoint.url())),
        ("IDENTITY_HEADER", emulator.tenant_id()),
        ("HTTP_PROXY", format!("http://{proxy}")),
        ("CLIENT_ID", user.client_id()),
        ("URL", server.url().to_owned()),
    ];
    run_child(&server, &vars).await;
    assert_eq!(emulator.rows("accounts")[0]["_createdby_value"], user.user_id());
    assert!(heads.try_recv().is_err());
}

#[tokio::test]
async fn a_managed_identity_that_is_refused_says_why() {
    if env::var_os(IN_CHILD).is_some() {
        assert!(env::var("IDENTITY_ENDPOINT").unwrap().starts_with("http://127.0.0.1:"));
        assert!(env::var_os("IDENTITY_HEADER").is_some());
        let builder = Dataverse::builder().url(&env::var("URL").unwrap());
        let dataverse = builder.identity("a", Credential::managed_identity(None)).build().unwrap();
        let error = dataverse.warm_up().await.unwrap_err().to_string();
        return assert!(error.contains(&env::var("CAUSE").unwrap()), "{error}");
    }
    for (status, cause) in [(400, "is not assigned to this resource"), (410, "answered 410")] {
        let emulator = Emulator::default();
        let (server, endpoint) =
            (emulator.serve_https().await.unwrap(), emulator.serve_http().await.unwrap());
        let fault = Fault::status(status).body("application/json", "{}");
        emulator.inject(fault.at_token_endpoint().always());
        let vars = [
            ("IDENTITY_ENDPOINT", format!("{}/msi/token", endpoint.url())),
            ("IDENTITY_HEADER", emulator.tenant_id()),
            ("URL", server.url().to_owned()),
            ("CAUSE", cause.to_owned()),
        ];
        run_child(&server, &vars).await;
    }
}
