use super::{Load, Sample, Sizing, limit_after_refusal};
use crate::{
    admission::{IdentityId, PerIdentity},
    classify::{ThrottleKind, Verdict},
};
use std::time::Duration;
use tokio::time::Instant;

/// Cuts an identity's limit when the server refuses it for concurrency, and grows it back slowly.
///
/// A cut leaves three quarters of the calls that were in flight when the refused one was sent. The
/// refusals of one burst make one cut.
#[derive(Clone, Debug)]
pub struct Aimd {
    ceiling: usize,
    step: Duration,
    cuts: PerIdentity<Cut>,
}

#[derive(Clone, Copy, Debug)]
struct Cut {
    to: usize,
    at: Instant,
}

impl Aimd {
    /// Starts at `ceiling`, and never grows past it.
    pub fn new(ceiling: usize) -> Self {
        Self { ceiling, step: Duration::from_secs(5 * 60), cuts: PerIdentity::new() }
    }

    /// Grows by one this often. The default is 5 minutes, since a refusal pauses the identity for
    /// longer than that.
    #[must_use]
    pub fn grow_every(self, step: Duration) -> Self {
        Self { step, ..self }
    }
}

impl Sizing for Aimd {
    fn limit(&self, load: &Load) -> usize {
        let Some(cut) = self.cuts.get(IdentityId(load.identity)) else { return self.ceiling };
        let steps = (load.now - cut.at).div_duration_f64(self.step) as usize;
        cut.to.saturating_add(steps).min(self.ceiling)
    }

    fn ended(&mut self, load: &Load, sample: &Sample) {
        let identity = IdentityId(load.identity);
        if matches!(sample.verdict, Some(Verdict::Throttled(t)) if t.kind == ThrottleKind::Concurrency)
            && self.cuts.get(identity).is_none_or(|cut| sample.sent > cut.at)
        {
            let refused_at = sample.in_flight_when_sent.min(self.limit(load));
            let cut = Cut { to: limit_after_refusal(refused_at), at: load.now };
            *self.cuts.get_or_insert_with(identity, || cut) = cut;
        }
    }

    fn forget(&mut self, identity: usize) {
        self.cuts.remove(IdentityId(identity));
    }
}
