use super::{Classify, Reply, Signals, Throttle, ThrottleKind, Verdict, retry_after};
use crate::batch::multipart::is_multipart;
use http::{HeaderMap, HeaderValue};
use memchr::memmem;
use std::time::Duration;

const REQUEST_LIMIT: u32 = 0x8007_2322;
const EXECUTION_TIME_LIMIT: u32 = 0x8007_2321;
const CONCURRENCY_LIMIT: u32 = 0x8007_2326;

/// Not a member of the organization, disabled (two codes), and without any role.
const DISOWNED: [u32; 4] = [0x8007_2560, 0x8004_0225, 0x8004_a112, 0x8004_2f09];

const HINT: &str = "x-ms-dop-hint";
const REQUESTS_LEFT: &str = "x-ms-ratelimit-burst-remaining-xrm-requests";
const TIME_LEFT: &str = "x-ms-ratelimit-time-remaining-xrm-requests";

/// Classifies the replies of the Dataverse Web API by status and error `code`, never by message.
#[derive(Clone, Copy, Debug, Default)]
pub struct DataverseClassifier;

impl Classify for DataverseClassifier {
    fn response(&self, reply: &Reply<'_>) -> Verdict {
        match reply.status.as_u16() {
            ..=400 => Verdict::Answered,
            429 => Verdict::Throttled(throttle(reply)),
            502..=504 => Verdict::Failed,
            // A `$batch` takes the status of the part that stopped it; the parts before it ran.
            _ if is_multipart(reply.headers) => Verdict::Answered,
            401 => Verdict::Unauthorized,
            403 if error_code(reply.body).is_some_and(|code| DISOWNED.contains(&code)) => {
                Verdict::Disowned
            }
            500.. if error_code(reply.body).is_none() => Verdict::Failed,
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

fn throttle(reply: &Reply<'_>) -> Throttle {
    let kind = match error_code(reply.body).unwrap_or(0) {
        REQUEST_LIMIT => ThrottleKind::Requests,
        EXECUTION_TIME_LIMIT => ThrottleKind::ExecutionTime,
        CONCURRENCY_LIMIT => ThrottleKind::Concurrency,
        0 if !is_search(reply.path) => ThrottleKind::Unspecified,
        _ => ThrottleKind::Operation,
    };
    let has_parts = is_multipart(reply.headers);
    let partial = has_parts || is_for_some_rows(reply, kind);
    let of_part = || has_parts.then(|| part_retry_after(reply.body)).flatten();
    Throttle { kind, retry_after: retry_after(reply.headers).or_else(of_part), partial }
}

/// An elastic table's back end throttles a bulk message row by row, with the code `429`.
fn is_for_some_rows(reply: &Reply<'_>, kind: ThrottleKind) -> bool {
    let says = |text| String::from_utf8_lossy(reply.body).contains(text);
    reply.path.ends_with("Multiple")
        && (kind == ThrottleKind::Operation || says("BulkApiErrorDetails") || says("\"429\""))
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

/// The code of the last error in `body`; 0 for an empty one. `None` if there is no Dataverse
/// error.
///
/// This scans and does not parse, since the body may be cut short or be multipart. Quotes inside
/// JSON strings are escaped, so no message or row can imitate a key.
fn error_code(body: &[u8]) -> Option<u32> {
    let nested = || {
        memmem::rfind_iter(body, br#""error""#).find_map(|at| {
            let error = value_of(&body[at..], br#""error""#)?.strip_prefix(b"{")?;
            value_of(error, br#""code""#)
        })
    };
    let value = nested().or_else(|| value_of(body, br#""ErrorCode""#))?;
    let value = value.strip_prefix(b"\"").unwrap_or(value);
    let end = value.iter().position(|b| b"\",}".contains(b))?;
    let code = str::from_utf8(value[..end].trim_ascii()).ok()?;
    match code.split_at_checked(2) {
        _ if code.is_empty() => Some(0),
        Some(("0x" | "0X", hex)) => u32::from_str_radix(hex, 16).ok(),
        // The same 32 bits as a signed decimal. A small number is some gateway's own code.
        _ => code.parse::<i32>().ok().filter(|code| *code < 0).map(i32::cast_unsigned),
    }
}

/// The text from the start of the value of the first `key` in `json`.
fn value_of<'a>(json: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let after_key = &json[memmem::find(json, key)? + key.len()..];
    Some(after_key.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}
