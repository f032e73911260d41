//! The machinery that the balancer and the per-identity layers share.
//!
//! [`State`] makes every decision, under the pool's lock and free of I/O. A request enters a
//! queue, and is admitted once some identity has every [`Gate`] of that queue open. [`Admit`] is
//! the future that takes it there, sends it, and reports the verdict. [`Gated`] is the service of
//! every gate layer.

mod admit;
mod boarding;
mod call;
mod claim;
mod dispatch;
mod gate;
mod gated;
mod gates;
mod intent;
mod latency;
mod lifecycle;
mod line;
mod patience;
mod queue;
mod state;

pub(crate) use admit::Admit;
pub(crate) use boarding::{Departure, Passenger};
pub(crate) use call::{CallId, Replay};
pub(crate) use claim::Claim;
pub use claim::Ticket;
pub(crate) use gate::{Attempt, Closed, Cx, Fate, Gate, Reason, Report, Serial};
pub use gated::GateFuture;
pub(crate) use gated::{Gated, gate_service};
pub(crate) use gates::GateHandle;
pub(crate) use intent::Intent;
pub(crate) use latency::UNINFORMED_HOLD;
pub(crate) use patience::UNPROVEN_PATIENCE;
pub(crate) use queue::{QueueHandle, Settings};
pub(crate) use state::State;
