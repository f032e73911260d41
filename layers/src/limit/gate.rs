use crate::{
    Priority,
    admission::{Attempt, Closed, Cx, Gate, Reason},
    pool::{Identity, PerIdentity},
};

pub(super) struct LimitGate {
    limit: usize,
    in_flight: PerIdentity<usize>,
}

impl LimitGate {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, in_flight: PerIdentity::new() }
    }

    pub(super) fn resize(&mut self, limit: usize) {
        self.limit = limit;
    }
}

impl Gate for LimitGate {
    fn poll(&mut self, identity: &mut Identity, _: Priority, _: &mut Cx) -> Result<(), Closed> {
        match self.in_flight.get(identity.id).copied().unwrap_or(0) < self.limit {
            true => Ok(()),
            false => Err(Closed::because(Reason::Full)),
        }
    }

    fn take(&mut self, identity: &Identity, _: &mut Attempt) {
        *self.in_flight.get_or_insert_with(identity.id, || 0) += 1;
    }

    fn release(&mut self, attempt: &Attempt) {
        *self.in_flight.get_or_insert_with(attempt.identity, || 1) -= 1;
    }

    fn limit(&self, _: &Identity) -> Option<usize> {
        Some(self.limit)
    }
}
