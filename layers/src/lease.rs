use parking_lot::Mutex;
use smol_str::SmolStr;
use std::sync::Arc;

/// Keeps a sequence of calls, such as a chunked upload, on one identity.
///
/// Put a clone in each request. The first one that the server does not refuse settles the
/// identity. A lease holds no slot between calls.
#[derive(Clone, Debug, Default)]
pub struct Lease(Arc<Mutex<Tenure>>);

#[derive(Debug, Default)]
struct Tenure {
    identity: Option<SmolStr>,
    attempts_in_flight: usize,
    settled: bool,
}

impl Lease {
    /// A lease that has no identity yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The name of the identity that the lease is on.
    pub fn identity(&self) -> Option<Arc<str>> {
        self.name().map(Into::into)
    }

    pub(crate) fn name(&self) -> Option<SmolStr> {
        self.0.lock().identity.clone()
    }

    pub(crate) fn begin_attempt(&self, identity: &SmolStr) {
        let mut tenure = self.0.lock();
        tenure.identity.get_or_insert_with(|| identity.clone());
        tenure.attempts_in_flight += 1;
    }

    /// Returns whether the lease has lost its identity.
    pub(crate) fn end_attempt(&self, may_have_run: bool) -> bool {
        let mut tenure = self.0.lock();
        tenure.attempts_in_flight = tenure.attempts_in_flight.saturating_sub(1);
        tenure.settled |= may_have_run;
        if !tenure.settled && tenure.attempts_in_flight == 0 {
            tenure.identity = None;
        }
        tenure.identity.is_none()
    }
}
