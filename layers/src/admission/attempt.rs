use super::IdentityId;
use crate::{
    Priority,
    verdict::{Signals, Verdict},
};
use smol_str::SmolStr;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// One admission of one request, or of one batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// The identity that it is sent as.
    pub identity: IdentityId,
    /// When it was admitted. From its sending on, when it was sent.
    pub admitted: Instant,
    /// The priority of its request.
    pub priority: Priority,
    /// The requests that it carries: more than one if [`BatchLayer`](crate::BatchLayer) filled it.
    /// A batch is filled after admission, so [`on_admit`](super::Gate::on_admit) sees 1 for it.
    pub parts: u16,
    pub(crate) weight: u16,
    pub(crate) identity_name: SmolStr,
    pub(crate) serial: Serial,
    pub(crate) call: CallId,
    /// The identity's calls in flight in all stacks, this one included.
    pub(crate) in_flight: usize,
    /// The identity's concurrency hint at admission.
    pub(crate) hint: Option<usize>,
    /// It was admitted by failing open, past gates that were closed.
    pub(crate) is_forced: bool,
}

impl Attempt {
    /// A number that is unique in the pool, and higher for later attempts.
    pub fn number(&self) -> u64 {
        self.serial.0
    }

    /// The name of its identity.
    pub fn identity_name(&self) -> &str {
        &self.identity_name
    }
}

/// How an attempt ended.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AttemptOutcome {
    /// What it showed. `None` if it was not sent, or if nobody was left to hear the reply.
    pub verdict: Option<Verdict>,
    /// The time since it was sent.
    pub latency: Duration,
    /// The latest that the server has said of the identity's capacity.
    pub signals: Signals,
    /// The cause of a failure, in words.
    pub(crate) failure: Option<Arc<str>>,
    pub(crate) slot_use: SlotUse,
}

impl AttemptOutcome {
    /// Whether it went to the inner service. If not, its slot was given back unused, and a gate that
    /// has charged for it in [`on_admit`](super::Gate::on_admit) should refund that.
    pub fn was_sent(&self) -> bool {
        self.verdict.is_some() || self.slot_use == SlotUse::Abandoned
    }

    /// Whether the server may have done work for it.
    pub fn may_have_run(&self) -> bool {
        self.verdict.map_or(self.slot_use == SlotUse::Abandoned, Verdict::may_have_run)
    }
}

/// What an attempt that has ended still needs its slot for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SlotUse {
    #[default]
    None,
    /// The response body is still being read.
    Draining,
    /// No reply was heard, and the server may still be working.
    Abandoned,
}

/// Orders attempts by when they were admitted, which a clock cannot do within one tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(pub(crate) u64);

/// Orders calls by arrival. It is the same for all attempts of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub(crate) u64);
