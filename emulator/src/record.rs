use crate::{Limit, api::QueryWork};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, Uri};
use std::{collections::VecDeque, time::Duration};

/// A request, as the emulator saw it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The name of the user whose token or client id it carried.
    pub user: Option<String>,
    /// Its method.
    pub method: Method,
    /// Its URI.
    pub uri: Uri,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub body: Bytes,
    /// When it arrived, counted from when the emulator was made.
    pub arrived: Duration,
    /// How long the server worked on it, its wait for a slot included. Zero until that has ended.
    pub took: Duration,
    /// The web server that it landed on.
    pub server: usize,
    /// Whether it has run against the tables.
    pub executed: bool,
    /// The limit that refused it. A scripted 429 does not count.
    pub refused: Option<Limit>,
    /// The status of the response, once there is one.
    pub status: Option<StatusCode>,
    /// The operations of a well-formed `$batch`, in order, with change sets flattened.
    ///
    /// Each has its own headers only, and an absolute path as its URI. One that was never reached
    /// has no `status`. One that ran in a change set keeps its own, even if it was rolled back.
    pub parts: Vec<Call>,
    /// What it read when it was admitted, if it is a query.
    pub(crate) query: Option<QueryWork>,
}

impl Call {
    pub(crate) fn new(method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Self {
        Self {
            user: None,
            method,
            uri,
            headers,
            body,
            arrived: Duration::ZERO,
            took: Duration::ZERO,
            server: 0,
            executed: false,
            refused: None,
            status: None,
            parts: Vec::new(),
            query: None,
        }
    }

    /// The first value of a header, as text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Whether the user of this name sent it.
    pub fn is_from(&self, user: &str) -> bool {
        self.user.as_deref() == Some(user)
    }
}

/// Counts of authenticated requests. Unlike the record of calls, they are never cut short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Requests that arrived.
    pub received: u64,
    /// Requests that ran to their end.
    pub executed: u64,
    /// Requests refused by any of the three limits.
    pub refused: u64,
    /// Those refused by the concurrency limit.
    pub refused_concurrency: u64,
    /// Requests that are queued or running now.
    pub in_flight: usize,
    /// The most there have been.
    pub peak_in_flight: usize,
    /// The execution time charged.
    pub execution_time: Duration,
}

impl Usage {
    pub(crate) fn arrive(&mut self, refused: Option<Limit>) {
        self.refused += u64::from(refused.is_some());
        self.refused_concurrency += u64::from(refused == Some(Limit::Concurrency));
        self.in_flight += usize::from(refused.is_none());
        self.peak_in_flight = self.peak_in_flight.max(self.in_flight);
    }

    pub(crate) fn complete(&mut self, charge: Duration) {
        self.in_flight -= 1;
        self.executed += 1;
        self.execution_time += charge;
    }
}

/// The latest calls.
pub(crate) struct Record {
    calls: VecDeque<Call>,
    dropped: usize,
    pub(crate) capacity: usize,
}

impl Record {
    pub(crate) fn new() -> Self {
        Self { calls: VecDeque::new(), dropped: 0, capacity: 100_000 }
    }

    /// Returns the call's number.
    pub(crate) fn push(&mut self, call: &Call) -> usize {
        let number = self.dropped + self.calls.len();
        match self.capacity {
            0 => self.dropped += 1,
            _ => self.calls.push_back(call.clone()),
        }
        let excess = self.calls.len().saturating_sub(self.capacity);
        self.calls.drain(..excess);
        self.dropped += excess;
        number
    }

    pub(crate) fn update(&mut self, number: usize, change: impl FnOnce(&mut Call)) {
        number.checked_sub(self.dropped).and_then(|index| self.calls.get_mut(index)).map(change);
    }

    pub(crate) fn to_vec(&self) -> Vec<Call> {
        self.calls.iter().cloned().collect()
    }
}
