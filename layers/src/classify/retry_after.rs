use http::{HeaderMap, header};
use std::time::{Duration, SystemTime};

/// No real pause comes near this. Honouring a garbled one would lose the identity for good.
const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);

/// Reads `Retry-After` as seconds, whole or fractional, or as an HTTP date.
///
/// A date is measured against the response's own `Date`, so a wrong local clock does not matter.
/// Returns `None` for a value that is absent, unreadable, not positive, or over a day.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    parse(text(header::RETRY_AFTER)?, text(header::DATE))
}

pub(super) fn parse(value: &str, date: Option<&str>) -> Option<Duration> {
    let value = value.trim();
    let delay = match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => {
            let sent = date.and_then(|date| httpdate::parse_http_date(date).ok());
            let until = httpdate::parse_http_date(value).ok()?;
            until.duration_since(sent.unwrap_or_else(SystemTime::now)).ok()?
        }
    };
    (!delay.is_zero() && delay <= LONGEST).then_some(delay)
}
