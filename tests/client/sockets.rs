//! The hyper transport, over loopback.

use crate::support::*;
use dataverse_emulator::{Emulator, Fault};
use dataverse_tower::{Dataverse, Delivery, ErrorKind, ThrottleRetryLayer, auth::Token};
use futures_util::future::join_all;
use std::time::Duration;

/// A client that has a token already, and makes one attempt.
fn with_token(emulator: &Emulator, url: &str) -> Dataverse {
    let user = emulator.add_user("a");
    let token = move || std::future::ready(Token::new(&user.token(), Duration::from_secs(600)));
    let builder = Dataverse::builder().url(url).identity("a", token);
    builder.retry(ThrottleRetryLayer::new().max_failures(1)).build().unwrap()
}

#[tokio::test]
async fn warm_up_opens_connections_that_later_calls_reuse() {
    let emulator = Emulator::default();
    let server = emulator.serve_https().await.unwrap();
    let dataverse = with_users(over_tls(&server), &emulator, &["a", "b"]).0.build().unwrap();
    dataverse.warm_up().await.unwrap();
    let opened = server.connections();
    assert!(opened >= 4, "{opened}");

    assert_eq!(
        join_all([create(), create()].map(|request| status(&dataverse, request))).await,
        [204; 2]
    );
    assert_eq!((server.connections(), emulator.rows("accounts").len()), (opened, 2));
    assert_eq!(emulator.calls().pop().unwrap().header("content-length"), Some("18"));
}

#[tokio::test]
async fn a_connection_that_drops_after_a_write_leaves_one_row_and_an_unknown_outcome() {
    let emulator = Emulator::default();
    let server = emulator.serve_https().await.unwrap();
    let dataverse = with_users(over_tls(&server), &emulator, &["a"]).0.build().unwrap();
    status(&dataverse, create()).await;
    emulator.inject(Fault::reset().after_commit());
    assert_eq!(dataverse.send(create()).await.unwrap_err().delivery(), Delivery::Unknown);
    assert_eq!(emulator.rows("accounts").len(), 2);
}

#[tokio::test]
async fn a_closed_port_or_an_untrusted_certificate_means_not_sent() {
    let emulator = Emulator::default();
    let untrusted = emulator.serve_https().await.unwrap();
    // Bound and not listening, so that no other test can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed_url = format!("http://{}", closed.local_addr().unwrap());
    for (url, cause) in [(&*closed_url, "refused"), (untrusted.url(), "certificate")] {
        let error = with_token(&emulator, url).send(create()).await.unwrap_err();
        assert_eq!((error.kind(), error.delivery()), (ErrorKind::Connect, Delivery::NotSent));
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(emulator.calls().is_empty());
}

#[tokio::test]
async fn plain_http_works_on_loopback_and_redirects_are_not_followed() {
    let emulator = Emulator::default();
    let server = emulator.serve_http().await.unwrap();
    emulator.inject(Fault::status(307).header("location", &format!("{}{ACCOUNTS}", server.url())));
    assert_eq!(status(&with_token(&emulator, server.url()), create()).await, 307);
    assert_eq!(emulator.calls().len(), 1);
}
