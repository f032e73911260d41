use crate::support::*;
use bytes::Bytes;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{pool::BreakerState, *};
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};
use tokio::time::{Instant, timeout};
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt};

fn with_buffer(rig: &Rig, per_request: usize, total: usize) -> Transport {
    let retry = ThrottleRetryLayer::new().replay_buffer(per_request, total);
    Transport::new(
        ServiceBuilder::new().layer(retry).service(rig.without_retry(balancer(), &rig.limit(8))),
    )
}

fn patch(body: Body) -> Request<Body> {
    let request = Request::patch(format!("{ACCOUNTS}(accountnumber='1')"));
    request.header("content-type", "application/json").header("x-tag", "mine").body(body).unwrap()
}

fn row(size: usize) -> String {
    format!(r#"{{"name":"Contoso"{}}}"#, " ".repeat(size))
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_stored_and_then_answered_5xx_is_not_replayed() {
    for code in [500, 502, 503, 504] {
        let rig = Rig::new(&["a", "b"]);
        rig.emulator.inject(Fault::status(code).after_commit());
        assert_eq!(status(&rig.stack(4), create()).await, code);
        assert_eq!((rig.calls().len(), rig.emulator.rows("accounts").len()), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_reset_or_times_out_has_an_unknown_outcome() {
    for (fault, kind) in
        [(Fault::reset(), ErrorKind::Transport), (Fault::hang(), ErrorKind::TimedOut)]
    {
        let rig = Rig::new(&["a", "b"]);
        rig.emulator.inject(fault.after_commit());
        let started = Instant::now();
        let error = rig.stack(4).send(create()).await.unwrap_err();
        assert_eq!((error.kind(), error.delivery()), (kind, Delivery::Unknown));
        assert_eq!(error.receipt().unwrap().attempts(), 1);
        assert_eq!(error.pool().unwrap().identities.len(), 2);
        assert_eq!(rig.emulator.rows("accounts").len(), 1);
        assert_eq!(started.elapsed() >= secs(240), kind == ErrorKind::TimedOut);
    }
}

#[tokio::test(start_paused = true)]
async fn an_earlier_429_does_not_hide_that_a_write_may_have_run() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 1));
    rig.emulator.inject(Fault::reset().after_commit());
    let error = rig.stack(4).send(create()).await.unwrap_err();
    assert_eq!((error.delivery(), error.receipt().unwrap().attempts()), (Delivery::Unknown, 2));
}

#[tokio::test(start_paused = true)]
async fn a_later_connect_error_does_not_hide_it_either() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::reset().after_commit());
    rig.emulator.inject(Fault::refuse_connection().always());
    let error = rig.stack(4).send(create().with(Idempotent)).await.unwrap_err();
    assert_eq!(error.delivery(), Delivery::Unknown);
}

#[tokio::test(start_paused = true)]
async fn reads_and_idempotent_writes_are_replayed_after_a_failure() {
    for fault in [Fault::status(503), Fault::status(500), Fault::reset(), Fault::hang()] {
        for request in [read(), patch(row(0).into()).with(Idempotent)] {
            let rig = Rig::new(&["a"]);
            rig.emulator.inject(fault.clone());
            let response = rig.stack(4).send(request).await.unwrap();
            assert!(response.status().is_success());
            assert_eq!(receipt(&response).attempts(), 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_never_connected_is_replayed_up_to_three_attempts() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(4);
    rig.emulator.inject(Fault::refuse_connection().times(2));
    assert_eq!(status(&client, create()).await, 204);

    rig.emulator.inject(Fault::refuse_connection().always());
    let error = assert_not_sent(
        client.send(create().with(Priority::Interactive)).await,
        ErrorKind::Connect,
    );
    assert_eq!(error.receipt().unwrap().attempts(), 3);
    assert_eq!(rig.emulator.rows("accounts").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn every_attempt_has_the_same_bytes_and_headers() {
    let text = row(900);
    for body in [Body::from(text.clone()), streamed(text.as_bytes(), 7)] {
        let rig = Rig::new(&["a"]);
        rig.emulator.inject(Fault::throttle(Limit::Requests, 2));
        assert_eq!(status(&with_buffer(&rig, 1000, 1 << 20), patch(body)).await, 204);
        let [first, second] = &rig.calls()[..] else { panic!("{:?}", rig.calls()) };
        assert_eq!(
            (&first.body, &first.headers, &first.uri),
            (&second.body, &second.headers, &second.uri)
        );
        assert_eq!(first.body, text);
    }
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_over_the_cap_is_sent_once_and_whole() {
    let rig = Rig::new(&["a"]);
    let text = row(5000);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 2));
    let client = with_buffer(&rig, 1000, 1 << 20);
    assert_eq!(status(&client, patch(streamed(text.as_bytes(), 7))).await, 429);
    assert_eq!(rig.calls().iter().map(|call| &call.body).collect::<Vec<_>>(), [&text]);
}

#[tokio::test(start_paused = true)]
async fn a_request_body_that_fails_is_not_sent() {
    let rig = Rig::new(&["a"]);
    let frames = [Ok(Frame::data(Bytes::from("{"))), Err(io::Error::other("disk"))];
    let body = Body::new(StreamBody::new(stream::iter(frames)));
    assert_not_sent(rig.stack(4).send(patch(body)).await, ErrorKind::Body);
    assert!(rig.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn request_trailers_are_replayed() {
    let attempts = Arc::new(AtomicUsize::new(0));
    let server = tower::service_fn(move |request: Request<Body>| {
        let first = attempts.fetch_add(1, Relaxed) == 0;
        async move {
            let body = request.into_body().collect().await?;
            assert_eq!(body.trailers().unwrap()["checksum"], "1");
            assert_eq!(body.to_bytes(), "data");
            Ok::<_, BoxError>(
                Response::builder().status(if first { 429 } else { 200 }).body(Body::empty())?,
            )
        }
    });
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 1.into())]);
    let frames =
        [Frame::data(Bytes::from("data")), Frame::trailers(trailers)].map(Ok::<_, io::Error>);
    let client = ServiceBuilder::new().layer(ThrottleRetryLayer::new()).service(server);
    let response =
        client.oneshot(Request::new(StreamBody::new(stream::iter(frames)))).await.unwrap();
    assert_eq!((response.status().as_u16(), receipt(&response).attempts()), (200, 2));
}

#[tokio::test(start_paused = true)]
async fn buffered_bodies_stay_under_the_total_cap_and_all_get_through() {
    const KIB: usize = 1024;
    let rig = Rig::new(&["a"]);
    let client = with_buffer(&rig, 64 * KIB, 100 * KIB);
    rig.pool.report_throttled("a", secs(60)).unwrap();
    let pulled = Arc::new(AtomicUsize::new(0));
    let calls = spawn_all(&client, 50, || {
        let pulled = pulled.clone();
        let pieces: Vec<_> =
            row(40 * KIB).as_bytes().chunks(KIB).map(Bytes::copy_from_slice).collect();
        patch(Body::new(StreamBody::new(stream::iter(pieces).then(move |piece| {
            pulled.fetch_add(piece.len(), Relaxed);
            async move {
                pass(0.001).await;
                Ok::<_, io::Error>(Frame::data(piece))
            }
        }))))
    });
    pass(30.0).await;
    // The total, one body over it, and the piece that each of the others has in hand.
    assert!(pulled.load(Relaxed) <= (100 + 41 + 50) * KIB, "{pulled:?}");
    assert_all_succeed(calls).await;
}

#[tokio::test(start_paused = true)]
async fn any_retry_after_is_honoured_or_backed_off_from() {
    let values = [
        (Some("5"), 5.0, 5.1),
        (Some("0.249"), 0.249, 0.35),
        (Some("0.000001"), 0.08, 0.1),
        (Some("Sat, 02 Jan 2027 10:00:07 GMT"), 7.0, 7.1),
        (Some("Sat, 02 Jan 2027 09:00:00 GMT"), 1.0, 1.35),
        (Some("0"), 1.0, 1.35),
        (Some("-1"), 1.0, 1.35),
        (Some("NaN"), 1.0, 1.35),
        (Some("99999999999999999999"), 1.0, 1.35),
        (Some(""), 1.0, 1.35),
        (None, 1.0, 1.35),
    ];
    let bodies = [
        ("application/json", r#"{"error":{"code":"0x80072321"}}"#),
        ("text/html", "<h1>429</h1>"),
        ("", ""),
    ];
    for ((value, least, most), (content_type, body)) in
        values.iter().flat_map(|v| bodies.map(|b| (*v, b)))
    {
        let rig = Rig::new(&["a"]);
        let fault = Fault::status(429)
            .body(content_type, body)
            .header("date", "Sat, 02 Jan 2027 10:00:00 GMT");
        rig.emulator.inject(
            value.into_iter().fold(fault, |fault, value| fault.header("retry-after", value)),
        );
        assert_eq!(status(&rig.stack(4), create()).await, 204);
        assert_between(rig.gaps()[0], least, most);
    }
}

#[tokio::test(start_paused = true)]
async fn throttles_without_retry_after_back_off_further_and_end() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::status(429).always());
    let started = Instant::now();
    assert_eq!(status(&rig.stack(4), create()).await, 429);
    assert_between(started.elapsed(), 1200.0, 1201.0);
    assert_between(rig.gaps()[3], 8.0, 10.1);
    assert_between(*rig.gaps().last().unwrap(), 48.0, 60.1);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_refused_for_ever_gets_64_attempts() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::throttle(Limit::Requests, 1).always());
    assert_eq!(status(&rig.stack(4), create()).await, 429);
    assert_eq!(rig.calls().len(), 64);

    let below = rig.without_retry(balancer(), &ConcurrencyLimitLayer::new(&rig.pool, 4));
    let client = Transport::new(ThrottleRetryLayer::new().max_throttles(2).layer(below));
    assert_eq!(status(&client, create()).await, 429);
    assert_eq!(rig.calls().len(), 64 + 2);
}

#[tokio::test(start_paused = true)]
async fn the_servers_own_errors_are_sent_once_and_leave_the_breaker_alone() {
    let redirect = Fault::status(302).header("location", "https://dataverse.test/elsewhere");
    let business = Fault::error(500, "0x80040265", "The plug-in says no.");
    for (code, fault) in [(400, Fault::error(400, "0x0", "no")), (500, business), (302, redirect)] {
        let rig = Rig::new(&["a"]);
        let client = rig.stack(4);
        rig.emulator.inject(fault.always());
        for _ in 0..10 {
            assert_eq!(status(&client, read()).await, code);
        }
        assert_eq!(rig.calls().len(), 10);
        assert_eq!(rig.identity("a").breaker, Some(BreakerState::Closed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_during_a_pause_sends_nothing_more_and_holds_no_slot() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(4);
    rig.emulator.inject(Fault::throttle(Limit::ExecutionTime, 300));
    timeout(secs(1), client.send(create())).await.unwrap_err();
    assert_eq!((rig.identity("a").in_flight, rig.pool.snapshot().waiting), (0, 0));
    pass(600.0).await;
    assert_eq!(rig.calls().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn one_read_that_always_fails_gets_three_attempts_and_opens_no_breaker() {
    for others in [0, 20] {
        let rig = Rig::new(&["a"]);
        let client = rig.stack(1);
        rig.emulator.inject(Fault::status(504).when(|call| tag(call) == "poison").always());
        let others = spawn_all(&client, others, read);
        assert_eq!(status(&client, tagged("poison")).await, 504);
        assert_eq!(rig.calls().iter().filter(|call| tag(call) == "poison").count(), 3);
        assert_eq!(rig.identity("a").breaker, Some(BreakerState::Closed));
        assert_all_succeed(others).await;
    }
}

#[tokio::test(start_paused = true)]
async fn replays_of_failures_share_one_budget_across_stacks() {
    let rig = Rig::new(&["a"]);
    let stack = || {
        let layers = ServiceBuilder::new()
            .layer(ThrottleRetryLayer::new())
            .layer(BearerAuthLayer::new(&rig.pool));
        Transport::new(layers.service(rig.emulator.clone()))
    };
    rig.emulator.inject(Fault::status(503).always());
    join_all([stack(), stack()].iter().flat_map(|client| spawn_all(client, 500, read))).await;
    assert_eq!(rig.calls().len(), 1000 + 100);
}

#[tokio::test(start_paused = true)]
async fn a_throttle_about_the_request_leaves_the_identity_alone() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let lock = Fault::error(429, "0x80071151", "Cannot start the requested operation");
    rig.emulator.inject(lock.when(|call| tag(call) == "publish").times(2));
    let publish = tokio::spawn(client.send(tagged("publish")));
    pass(0.5).await;
    let identity = rig.identity("a");
    assert_eq!((identity.paused_for, identity.in_flight), (None, 0));
    assert_eq!(status(&client, read()).await, 200);

    let response = publish.await.unwrap().unwrap();
    assert_eq!((response.status().as_u16(), receipt(&response).attempts()), (200, 3));
    assert_between(receipt(&response).waited(), 3.0, 3.8);
}

#[tokio::test(start_paused = true)]
async fn a_multipart_429_pauses_the_identity_and_is_never_replayed() {
    let rig = Rig::new(&["a", "b"]);
    let body = "--b\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n--b\r\n\r\nHTTP/1.1 429 Unknown\r\n\
        Retry-After: 17\r\n\r\n{\"error\":{\"code\":\"0x80072321\"}}\r\n--b--\r\n";
    rig.emulator
        .inject(Fault::status(429).body("multipart/mixed; boundary=b", body).after_commit());
    let response = rig.stack(4).send(create()).await.unwrap();
    assert_eq!(response.into_body().bytes().await.unwrap(), body);
    assert_eq!(rig.calls().len(), 1);
    assert_eq!(rig.identity("a").paused_for, Some(secs(17)));
}

#[tokio::test(start_paused = true)]
async fn alone_the_layer_sleeps_through_retry_after_within_the_wait_limit() {
    let rig = Rig::new(&["a"]);
    let client = Transport::new(
        ServiceBuilder::new().layer(ThrottleRetryLayer::new()).service(rig.emulator.clone()),
    );
    let signed = || {
        let mut request = create();
        let token = format!("Bearer {}", rig.users[0].token());
        request.headers_mut().insert("authorization", token.parse().unwrap());
        request
    };
    rig.emulator.inject(Fault::throttle(Limit::Requests, 40).times(2));
    assert_eq!(status(&client, signed().with(Priority::Interactive)).await, 429);
    assert_eq!(status(&client, signed()).await, 204);
    assert_between(rig.gaps()[1], 40.0, 40.1);
}

#[tokio::test(start_paused = true)]
async fn a_429_between_two_failures_does_not_hide_them() {
    let rig = Rig::new(&["a"]);
    for fault in [Fault::status(503), Fault::throttle(Limit::Requests, 1), Fault::reset().always()]
    {
        rig.emulator.inject(fault);
    }
    let error = rig.stack(4).send(create().with(Idempotent)).await.unwrap_err();
    assert_eq!(error.delivery(), Delivery::Unknown);
}

#[tokio::test(start_paused = true)]
async fn the_connect_error_of_some_other_call_proves_nothing() {
    let rig = Rig::new(&["a"]);
    let audited = rig.stack(4).and_then(async |_| {
        let audit = Error::connect(io::Error::from(io::ErrorKind::ConnectionRefused));
        Err::<Response<Body>, _>(Error::from(BoxError::from(io::Error::other(audit))))
    });
    let error = ThrottleRetryLayer::new().layer(audited).oneshot(create()).await.unwrap_err();
    assert_eq!((error.delivery(), rig.emulator.rows("accounts").len()), (Delivery::Unknown, 1));
}

#[tokio::test(start_paused = true)]
async fn the_retry_after_of_a_503_is_honoured() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(4);
    rig.emulator.inject(Fault::status(503).header("retry-after", "2").times(2));
    assert_eq!(status(&client, read()).await, 200);
    rig.gaps().into_iter().for_each(|gap| assert_between(gap, 2.0, 2.1));

    rig.emulator.inject(Fault::status(503).header("retry-after", "60"));
    assert_eq!(status(&client, read().with(Priority::Interactive)).await, 503);
}

#[tokio::test(start_paused = true)]
async fn reads_outlast_a_failover_and_no_breaker_opens() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(8);
    rig.emulator.inject(Fault::sql_error(40613).lasting(secs(20)));
    let reads = spawn_all(&client, 300, read);
    assert_eq!(status(&client, create()).await, 500, "a write is not repeated");
    pass(10.0).await;
    assert_eq!(rig.identity("a").breaker, Some(pool::BreakerState::Closed));
    assert_all_succeed(reads).await;

    for (number, attempts) in [(547, 1), (40613, 7)] {
        rig.emulator.clear_faults();
        rig.emulator.inject(Fault::sql_error(number).always());
        assert_eq!(receipt(&client.send(read()).await.unwrap()).attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_web_page_with_status_200_is_an_error_with_or_without_a_balancer() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::web_page().always());
    let alone = Transport::new(
        ServiceBuilder::new().layer(ThrottleRetryLayer::new()).service(rig.emulator.clone()),
    );
    for client in [rig.stack(4), alone] {
        let error = client.send(create()).await.unwrap_err();
        assert_eq!((error.kind(), error.delivery()), (ErrorKind::ForeignReply, Delivery::Unknown));
        assert!(error.message().contains("text/html") && error.receipt().unwrap().attempts() == 1);
    }
}
