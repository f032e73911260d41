use parking_lot::Mutex;
use smol_str::SmolStr;
use std::sync::Arc;

/// Keeps a sequence of calls, such as a chunked upload, on one identity.
///
/// Put a clone in each request. The first one that the server does not refuse settles the
/// identity. A lease holds no slot between calls.
#[derive(Clone, Debug, Default)]
pub struct Lease(Arc<Mutex<LeaseState>>);

#[derive(Debug, Default)]
struct LeaseState {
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
        let mut state = self.0.lock();
        state.identity.get_or_insert_with(|| identity.clone());
        state.attempts_in_flight += 1;
    }

    /// Returns whether the lease has lost its identity.
    pub(crate) fn end_attempt(&self, may_have_run: bool) -> bool {
        let mut state = self.0.lock();
        state.attempts_in_flight = state.attempts_in_flight.saturating_sub(1);
        state.settled |= may_have_run;
        if !state.settled && state.attempts_in_flight == 0 {
            state.identity = None;
        }
        state.identity.is_none()
    }
}
