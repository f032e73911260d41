//! Seeded properties of the parsers for `Retry-After`, the budget headers and multipart replies.

use bytes::Bytes;
use dataverse_tower_layers::{
    Body,
    batch::multipart::{self, Part},
    classify::{Classify, DataverseClassifier, retry_after},
};
use fastrand::Rng;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use std::time::{Duration, UNIX_EPOCH};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const HINT: &str = "x-ms-dop-hint";
const REQUESTS: &str = "x-ms-ratelimit-burst-remaining-xrm-requests";
const TIME: &str = "x-ms-ratelimit-time-remaining-xrm-requests";

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let pair = |&(name, value): &(_, &str)| {
        (HeaderName::from_static(name), HeaderValue::from_bytes(value.as_bytes()).unwrap())
    };
    pairs.iter().map(pair).collect()
}

fn glued(rng: &mut Rng, pieces: &[&str]) -> String {
    (0..rng.usize(..7)).map(|_| *rng.choice(pieces).unwrap()).collect()
}

#[test]
fn a_retry_after_of_up_to_a_day_reads_back_as_seconds_or_as_a_date() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let delay = Duration::from_secs(rng.u64(..=2 * DAY.as_secs()) >> rng.u32(..18));
        let expected = Some(delay).filter(|&delay| !delay.is_zero() && delay <= DAY);
        let seconds = delay.as_secs().to_string();
        assert_eq!(retry_after(&headers(&[("retry-after", &seconds)])), expected);

        let sent = UNIX_EPOCH + Duration::from_secs(rng.u64(..4_000_000_000));
        let [date, until] = [sent, sent + delay].map(httpdate::fmt_http_date);
        assert_eq!(retry_after(&headers(&[("date", &date), ("retry-after", &until)])), expected);
    }
}

#[test]
fn budget_headers_read_back_with_their_thousands_separators() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..2000 {
        let (hint, requests) = (rng.usize(1..2000), rng.u64(..100_000));
        let (thousands, units, cents) = (rng.u32(1..20), rng.u32(..1000), rng.u32(..100));
        let signals = DataverseClassifier.signals(&headers(&[
            (HINT, &hint.to_string()),
            (REQUESTS, &requests.to_string()),
            (TIME, &format!("{thousands},{units:03}.{cents:02}")),
        ]));
        assert_eq!((signals.hint, signals.requests_left), (Some(hint), Some(requests)));
        let read = (signals.time_left.unwrap().as_secs_f64() * 100.0).round();
        assert_eq!(read, f64::from((thousands * 1000 + units) * 100 + cents));
    }
}

#[test]
fn no_text_gives_a_pause_or_a_hint_that_would_stall_an_identity() {
    let pieces = ["0", "7", "99999999999", "-", "+", ".", ",", "e", "inf", "NaN", " ", "é", "GMT"];
    let mut rng = Rng::with_seed(3);
    for _ in 0..20_000 {
        let text = glued(&mut rng, &pieces);
        let all = headers(&["retry-after", HINT, REQUESTS, TIME].map(|name| (name, &*text)));
        assert!(retry_after(&all).is_none_or(|delay| !delay.is_zero() && delay <= DAY), "{text}");
        assert_ne!(DataverseClassifier.signals(&all).hint, Some(0), "{text}");
    }
}

#[tokio::test]
async fn a_multipart_reply_reads_back_and_one_cut_short_tells_no_lie() {
    let pieces = ["{}", "é", "\r\n", "--", "--other", "x--b", "HTTP/1.1 500 Error", "a: b", "z"];
    let mut rng = Rng::with_seed(4);
    for _ in 0..500 {
        let answer = |_| (rng.choice([200, 404, 429]).unwrap(), glued(&mut rng, &pieces) + ".");
        let answers: Vec<(u16, String)> = (0..4).map(answer).collect();
        let part = |(status, body): &(u16, String)| {
            format!(
                "--b\r\nContent-Type: application/http\r\n\r\nHTTP/1.1 {status} X\r\n\r\n{body}\r\n"
            )
        };
        let whole = Bytes::from(answers.iter().map(part).collect::<String>() + "--b--\r\n");

        for length in [whole.len(), rng.usize(..whole.len())] {
            let reply = Response::builder().header("content-type", "multipart/mixed; boundary=b");
            let reply = reply.body(Body::from(whole.slice(..length))).unwrap();
            let parts = multipart::read(reply, answers.len()).await;
            assert_eq!(parts.len(), answers.len());
            for (part, (status, body)) in parts.iter().zip(&answers) {
                match part {
                    Part::Response(read) => assert_eq!(
                        (read.status().as_u16(), &read.body()[..]),
                        (*status, body.as_bytes())
                    ),
                    part => assert!(matches!(part, Part::Unknown) && length < whole.len()),
                }
            }
        }
    }
}
