use super::{
    Classify, Reply, Signals, Throttle, ThrottleKind, Verdict,
    effect::{Effect, Expected, effect, is_gateway_failure},
    retry_after,
    server_error::ServerError,
};
use crate::multipart::is_multipart;
use http::{HeaderMap, HeaderValue};
use std::time::Duration;

const REQUEST_LIMIT: u32 = 0x8007_2322;
const EXECUTION_TIME_LIMIT: u32 = 0x8007_2321;
const CONCURRENCY_LIMIT: u32 = 0x8007_2326;

/// Not a member of the organization, disabled (two codes), and without any role.
const DISOWNED: [u32; 4] = [0x8007_2560, 0x8004_0225, 0x8004_a112, 0x8004_2f09];

const HINT: &str = "x-ms-dop-hint";
const REQUESTS_LEFT: &str = "x-ms-ratelimit-burst-remaining-xrm-requests";
const TIME_LEFT: &str = "x-ms-ratelimit-time-remaining-xrm-requests";

/// Classifies the replies of the Dataverse Web API by status, media type and error `code`. Of a
/// message it reads only the number of an SQL error.
#[derive(Clone, Copy, Debug, Default)]
pub struct DataverseClassifier;

impl Classify for DataverseClassifier {
    fn response(&self, reply: &Reply<'_>) -> Verdict {
        let effect = effect(reply, Expected::AnyAnswer);
        let error = || ServerError::find(reply.body);
        match reply.status.as_u16() {
            200..300 if effect == Effect::Foreign => Verdict::Failed,
            ..=400 => Verdict::Answered,
            429 => Verdict::Throttled(throttle(reply, effect)),
            _ if is_gateway_failure(reply) => Verdict::Failed,
            _ if is_multipart(reply.headers) => Verdict::Answered,
            401 => Verdict::Unauthorized,
            403 if error_code(reply).is_some_and(|code| DISOWNED.contains(&code)) => {
                Verdict::Disowned
            }
            500.. if error().and_then(ServerError::sql_failure).is_some() => Verdict::Interrupted,
            _ => Verdict::Answered,
        }
    }

    fn signals(&self, headers: &HeaderMap) -> Signals {
        // Written like `1,199.46`.
        let number =
            |value: &HeaderValue| value.to_str().ok()?.replace(',', "").parse::<f64>().ok();
        let mut signals = Signals::default();
        // One pass costs less than hashing these long names.
        for (name, value) in headers {
            match name.as_str() {
                HINT => {
                    signals.hint = value
                        .to_str()
                        .ok()
                        .and_then(|hint| hint.parse().ok())
                        .filter(|&hint| hint > 0)
                }
                REQUESTS_LEFT => {
                    signals.requests_left =
                        number(value).filter(|n| n.is_finite()).map(|n| n as u64)
                }
                TIME_LEFT => {
                    signals.time_left = number(value).and_then(|seconds| {
                        Duration::try_from_secs_f64(seconds.clamp(0.0, f64::MAX)).ok()
                    })
                }
                _ => {}
            }
        }
        signals
    }
}

fn throttle(reply: &Reply<'_>, effect: Effect) -> Throttle {
    let of_part = || is_multipart(reply.headers).then(|| part_retry_after(reply.body)).flatten();
    Throttle {
        kind: throttle_kind(reply),
        retry_after: retry_after(reply.headers).or_else(of_part),
        partial: effect != Effect::Refused,
    }
}

pub(super) fn throttle_kind(reply: &Reply<'_>) -> ThrottleKind {
    match error_code(reply).unwrap_or(0) {
        REQUEST_LIMIT => ThrottleKind::Requests,
        EXECUTION_TIME_LIMIT => ThrottleKind::ExecutionTime,
        CONCURRENCY_LIMIT => ThrottleKind::Concurrency,
        0 if !is_search(reply.path) => ThrottleKind::Unspecified,
        _ => ThrottleKind::Operation,
    }
}

/// Search has a limit of its own, of one request a second.
fn is_search(path: &str) -> bool {
    path.starts_with("/api/search/")
        || ["/searchquery", "/searchsuggest", "/searchautocomplete"]
            .iter()
            .any(|action| path.ends_with(action))
}

fn part_retry_after(body: &[u8]) -> Option<Duration> {
    String::from_utf8_lossy(body).lines().rev().find_map(|line| {
        let (name, value) = line.split_once(':')?;
        name.eq_ignore_ascii_case("retry-after").then(|| retry_after::parse(value, None))?
    })
}

fn error_code(reply: &Reply<'_>) -> Option<u32> {
    ServerError::find(reply.body)?.code()
}
