//! Decides which request goes when, and as which identity.
//!
//! [`State`] makes every decision, under the lock in [`Shared`] and free of I/O. A request becomes
//! an entry of a queue, and is offered a slot once some identity has all its [`Gate`]s open. This
//! module knows no layer: layers take part through [`Gate`], [`PoolGate`], [`Strategy`] and
//! [`Batchable`].

mod attempt;
mod closed;
mod coalesce;
mod context;
mod dispatch;
mod entry;
mod gate;
mod identities;
mod identity;
mod lanes;
mod latency;
mod lifecycle;
mod lock;
mod offers;
mod pool_gate;
mod queue;
mod slots;
mod state;
mod strategy;
mod wait_policy;

pub use {
    attempt::{Attempt, AttemptOutcome},
    closed::{Closed, Severity},
    context::GateContext,
    gate::{Gate, Report, RequestHead},
    identity::{IdentityId, IdentityView},
    queue::WhenUnavailable,
    strategy::{Candidate, Candidates, LeastLoaded, Strategy},
};
pub(crate) use {
    attempt::{CallId, Serial, SlotUse},
    coalesce::{BatchMember, Batchable, FormedBatch, Waiting},
    context::TRAFFIC_MEMORY,
    entry::{EntryId, Limits, Replay, RequestOptions},
    identities::{Identities, PerIdentity},
    identity::Identity,
    latency::DEFAULT_RUN_ON,
    lifecycle::{Admission, AdmissionStatus, EntrySummary},
    lock::Shared,
    pool_gate::{Confirmation, GateKey, GateSet, PoolGate, PublicGate},
    queue::{QueueKey, Settings},
    state::State,
    wait_policy::UNPROVEN_TIMEOUT,
};
