use crate::support::*;
use bytes::Bytes;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{classify::*, *};
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use std::{
    io::{self, Write},
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt};

/// Dataverse's classifier, keeping its latest verdict.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Option<Verdict>>>);

impl Classify for Spy {
    fn response(&self, reply: &Reply<'_>) -> Verdict {
        *self.0.lock().unwrap().insert(DataverseClassifier.response(reply))
    }
}

/// Passes `response` through a balancer.
async fn classify(path: &str, response: Response<Body>) -> (Verdict, Body) {
    let spy = Spy::default();
    let response = Arc::new(Mutex::new(Some(response)));
    let client = ServiceBuilder::new()
        .layer(balancer().classifier(spy.clone()).build(&Pool::new(["a"]).unwrap()))
        .service_fn(move |_| {
            std::future::ready(response.lock().unwrap().take().ok_or("sent twice"))
        });
    let response = client.oneshot(Request::get(path).body(()).unwrap()).await.unwrap();
    (spy.0.lock().unwrap().unwrap(), response.into_body())
}

fn throttled(kind: ThrottleKind) -> Verdict {
    Verdict::Throttled(Throttle::new(kind, None))
}

fn reply(status: u16, body: impl Into<Body>) -> Response<Body> {
    Response::builder().status(status).body(body.into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn replies_are_read_by_status_and_code_and_handed_on_intact() {
    use {ThrottleKind::*, Verdict::*};
    let cases = [
        (429, r#"{"error":{"code":"0x80072322","message":"x"}}"#, throttled(Requests)),
        (429, "\u{feff}{ \"error\" : {\n \"code\" : \"0X80072321\" } }", throttled(ExecutionTime)),
        (
            429,
            r#"{"error":{"message":"\"code\":\"0x1\"","code":"0x80072326"}}"#,
            throttled(Concurrency),
        ),
        (429, r#"{"error":{"code":"-2147015902"}}"#, throttled(Requests)),
        (429, r#"{"Message":"x","ErrorCode":"0x80072321"}"#, throttled(ExecutionTime)),
        (429, r#"{"error":{"code":"","message":"0x80071151"}}"#, throttled(Unspecified)),
        (429, r#"{"error":{"code":"429"}}"#, throttled(Unspecified)),
        (429, r#"{"error":{"code":"0x8007"#, throttled(Unspecified)),
        (429, r#"{"error":{"code":"0x80071151"}}"#, throttled(Operation)),
        (429, r#"{"error":{"code":"0x80048544"}}"#, throttled(Operation)),
        (401, "", Unauthorized),
        (403, r#"{"error":{"code":"0x80072560"}}"#, Disowned),
        (403, r#"{"error":{"code":"0x8004A112"}}"#, Disowned),
        (403, r#"{"error":{"code":"0x80040220","message":"0x80072560 is disabled"}}"#, Answered),
        (408, "", Answered),
        (500, r#"{"error":{"code":"0x80040216"}}"#, Answered),
        (500, r#"{"error":{"code":"0x80044150","message":"Sql Number: 547"}}"#, Answered),
        (500, r#"{"error":{"code":"0x80044150","message":"Sql Number: 40613"}}"#, Interrupted),
        (500, r#"{"error":{"code":"0x80044150"}}"#, Interrupted),
        (500, r#"{"error":{"code":"","message":"error"}}"#, Failed),
        (500, r#"{"error":{"code":"InternalServerError"}}"#, Failed),
        (500, "<html>error</html>", Failed),
        (503, r#"{"error":{"code":"0x80040216"}}"#, Failed),
    ];
    for (status, text, expected) in cases {
        let (verdict, body) = classify(ACCOUNTS, reply(status, streamed(text.as_bytes(), 3))).await;
        assert_eq!(verdict, expected, "{status} {text}");
        assert_eq!(body.bytes().await.unwrap(), text);
    }
    assert_eq!(classify("/api/search/v1.0/query", reply(429, "")).await.0, throttled(Operation));

    for (code, is_partial) in [("429", true), ("0x80071151", true), ("0x80072322", false)] {
        let reply = reply(429, format!(r#"{{"error":{{"code":"{code}"}}}}"#));
        let verdict =
            classify("/api/data/v9.2/a/Microsoft.Dynamics.CRM.CreateMultiple", reply).await.0;
        assert!(matches!(verdict, Throttled(throttle) if throttle.partial == is_partial), "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_multipart_401_is_a_parts_answer() {
    let mut response = reply(401, "");
    response.headers_mut().insert("content-type", "Multipart/Mixed; boundary=b".parse().unwrap());
    assert_eq!(classify(ACCOUNTS, response).await.0, Verdict::Answered);
}

#[tokio::test(start_paused = true)]
async fn compressed_errors_are_read_and_stay_compressed() {
    let text =
        format!(r#"{{"error":{{"code":"0x80071151","message":"{}"}}}}"#, "x".repeat(2_000_000));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).and(zlib.write_all(text.as_bytes())).unwrap();
    for (encoding, bytes) in [("gzip", gzip.finish().unwrap()), ("deflate", zlib.finish().unwrap())]
    {
        let mut response = reply(429, bytes.clone());
        response.headers_mut().insert("content-encoding", encoding.parse().unwrap());
        let (verdict, body) = classify(ACCOUNTS, response).await;
        assert_eq!(verdict, throttled(ThrottleKind::Operation));
        assert_eq!(body.bytes().await.unwrap(), bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_body_that_never_ends_stalls_or_breaks_is_still_classified() {
    let piece = |text| Ok::<_, io::Error>(Frame::data(Bytes::from_static(text)));
    let start = || stream::iter([piece(br#"{"error":{"code":"0x80072322","#)]);
    let bodies = [
        (
            Body::new(StreamBody::new(
                start().chain(stream::repeat_with(move || piece(&[b' '; 512]))),
            )),
            0,
        ),
        (Body::new(StreamBody::new(start().chain(stream::pending()))), 5),
        (
            Body::new(StreamBody::new(
                start().chain(stream::iter([Err(io::Error::other("reset"))])),
            )),
            0,
        ),
    ];
    for (number, (body, seconds)) in bodies.into_iter().enumerate() {
        let started = Instant::now();
        let (verdict, mut body) = classify(ACCOUNTS, reply(429, body)).await;
        assert_eq!(
            (verdict, started.elapsed()),
            (throttled(ThrottleKind::Requests), secs(seconds))
        );
        assert!(
            body.frame().await.unwrap().unwrap().into_data().unwrap().starts_with(b"{\"error\"")
        );
        if number == 2 {
            assert_eq!(body.frame().await.unwrap().unwrap_err().kind(), ErrorKind::Body);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_bytes_make_the_classifier_panic_or_change_the_body() {
    let mut rng = fastrand::Rng::with_seed(1);
    let pieces: [&[u8]; 12] = [
        b"\"error\"",
        b"\"code\"",
        b"\"ErrorCode\"",
        b":",
        b"{",
        b"\"",
        b"0x",
        b"-",
        b"8007",
        b"\xc3\xa9",
        b"\xff",
        b"Retry-After:",
    ];
    for _ in 0..3000 {
        let bytes: Vec<u8> =
            (0..rng.usize(..12)).flat_map(|_| rng.choice(pieces).unwrap()).copied().collect();
        let mut response =
            reply(rng.choice([403, 429, 500]).unwrap(), streamed(&bytes, rng.usize(1..9)));
        let (name, value) = rng
            .choice([("content-type", "multipart/mixed"), ("content-encoding", "gzip"), ("a", "b")])
            .unwrap();
        response.headers_mut().insert(name, value.parse().unwrap());
        assert_eq!(classify(ACCOUNTS, response).await.1.bytes().await.unwrap(), bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn the_latest_capacity_headers_are_readable_per_identity() {
    let rig = Rig::new(&["a"]);
    let client = rig.without_retry(balancer(), &rig.limit(1));
    status(&client, read()).await;
    rig.emulator.inject(Fault::throttle(Limit::Requests, 1));
    status(&client, read()).await;
    let signals = rig.identity("a").signals;
    assert_eq!((signals.hint, signals.requests_left), (Some(4), Some(7999)));
    assert!((secs(1199)..secs(1200)).contains(&signals.time_left.unwrap()));
}

#[tokio::test(start_paused = true)]
async fn another_apis_classifier_can_vouch_that_nothing_was_sent() {
    struct Picky;
    impl Classify for Picky {
        fn response(&self, _: &Reply<'_>) -> Verdict {
            Verdict::Throttled(Throttle::new(ThrottleKind::Requests, Some(Duration::MAX)))
        }
        fn was_not_sent(&self, error: &(dyn std::error::Error + 'static)) -> bool {
            error.to_string() == "no socket"
        }
    }
    let layers = ServiceBuilder::new().layer(ThrottleRetryLayer::new().classifier(Picky));
    let failing =
        layers.clone().service_fn(async |_| Err::<Response<Body>, BoxError>("no socket".into()));
    let error = assert_not_sent(failing.oneshot(create()).await, ErrorKind::Connect);
    assert_eq!(error.receipt().unwrap().attempts(), 3);

    let answering = layers.service_fn(async |_| Ok::<_, BoxError>(reply(200, "")));
    assert_eq!(receipt(&answering.oneshot(create()).await.unwrap()).attempts(), 1);
}
