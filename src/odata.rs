//! What every request to the Web API has in common.

use http::{HeaderMap, HeaderName, HeaderValue};

pub(crate) const ROOT: &str = "/api/data/v9.2/";

/// What Microsoft asks every request to carry.
static STANDARD_HEADERS: [(HeaderName, HeaderValue); 5] = [
    header("accept", "application/json"),
    header("odata-version", "4.0"),
    header("odata-maxversion", "4.0"),
    header("if-none-match", "null"),
    header("user-agent", concat!("dataverse-tower/", env!("CARGO_PKG_VERSION"))),
];

const fn header(name: &'static str, value: &'static str) -> (HeaderName, HeaderValue) {
    (HeaderName::from_static(name), HeaderValue::from_static(value))
}

/// Adds those that are missing.
pub(crate) fn add_standard_headers(headers: &mut HeaderMap) {
    for (name, value) in &STANDARD_HEADERS {
        headers.entry(name).or_insert_with(|| value.clone());
    }
}
