//! What makes reads identical, and which tables a request bears on.

use crate::{AttemptTimeout, Deadline, MaxAge, Pinned, Priority, WaitLimit};
use http::{HeaderName, HeaderValue, Method, Request, Uri, header};
use smol_str::SmolStr;
use std::time::Duration;

/// These differ from one request to the next, and change nothing in the reply.
const IGNORED_HEADERS: [&str; 8] = [
    "baggage",
    "cache-control",
    "request-id",
    "traceparent",
    "tracestate",
    "x-ms-client-request-id",
    "x-ms-client-session-id",
    "x-request-id",
];

/// Reads with equal keys get equal replies.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    uri: Uri,
    headers: Vec<(HeaderName, HeaderValue)>,
    pinned: Option<SmolStr>,
}

/// How a read waits. None should wait on a request that is less urgent, or that gives up sooner.
#[derive(PartialEq)]
pub(super) struct Urgency(Option<Priority>, Option<WaitLimit>, Option<Deadline>, Option<Duration>);

/// The tables that a read can show, or that a write can change.
#[derive(Clone)]
pub(super) enum Tables {
    One(SmolStr),
    Any,
}

impl Key {
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        let headers =
            request.headers().iter().filter(|(name, _)| !IGNORED_HEADERS.contains(&name.as_str()));
        let mut headers: Vec<_> =
            headers.map(|(name, value)| (name.clone(), value.clone())).collect();
        headers.sort_by(|a, b| a.0.as_str().cmp(b.0.as_str()));
        let pinned = request.extensions().get().map(|Pinned(name)| name.clone());
        Self { uri: request.uri().clone(), headers, pinned }
    }

    /// Roughly, in bytes.
    pub(super) fn size(&self) -> usize {
        let headers = self.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        self.uri.path().len() + self.uri.query().map_or(0, str::len) + headers.sum::<usize>()
    }
}

impl Urgency {
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        let given = request.extensions();
        let timeout = given.get().map(|AttemptTimeout(timeout)| *timeout);
        Self(given.get().copied(), given.get().copied(), given.get().copied(), timeout)
    }
}

impl Tables {
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        let resource = request
            .uri()
            .path()
            .split_once("/api/data/")
            .and_then(|(_, rest)| rest.split_once('/'));
        let Some((_version, resource)) = resource else { return Self::Any };
        let (first, rest) = resource.split_once('/').unwrap_or((resource, ""));
        let set = first.split(['(', '%']).next().unwrap_or_default();
        // The names of actions and functions have capitals, and entity sets have none.
        let is_table = set.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        let stays_in_table = match *request.method() {
            Method::GET => rest.is_empty() && !looks_beyond_its_table(request),
            Method::POST | Method::PATCH => {
                let is_bulk = ["CreateMultiple", "UpdateMultiple", "UpsertMultiple"]
                    .iter()
                    .any(|name| rest.ends_with(name));
                rest.is_empty() || is_bulk
            }
            // A deletion can cascade.
            _ => false,
        };
        if is_table && stays_in_table { Self::One(set.into()) } else { Self::Any }
    }
}

/// Expansions, joins, paths and the names of lookups' targets come from other tables.
fn looks_beyond_its_table<B>(request: &Request<B>) -> bool {
    let query = request.uri().query().unwrap_or_default().to_ascii_lowercase();
    let mut preferences =
        request.headers().get_all("prefer").iter().filter_map(|line| line.to_str().ok());
    ["expand", "fetchxml", "query", "apply", "/", "%2f"].iter().any(|sign| query.contains(sign))
        || preferences.any(|line| line.contains("include-annotations"))
}

/// How old a reply the request will take. `None` if it wants one that is made for it.
pub(super) fn max_age<B>(request: &Request<B>) -> Option<Duration> {
    if let Some(MaxAge(age)) = request.extensions().get() {
        return Some(*age);
    }
    let lines = request
        .headers()
        .get_all(header::CACHE_CONTROL)
        .iter()
        .filter_map(|line| line.to_str().ok());
    let mut age = None;
    for directive in lines.flat_map(|line| line.split(',')).map(str::trim) {
        match directive.split_once('=') {
            Some((name, seconds)) if name.eq_ignore_ascii_case("max-age") => {
                age = seconds.trim_matches('"').parse().ok().map(Duration::from_secs);
            }
            None if ["no-cache", "no-store"]
                .iter()
                .any(|name| directive.eq_ignore_ascii_case(name)) =>
            {
                return None;
            }
            _ => {}
        }
    }
    age
}
