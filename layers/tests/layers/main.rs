//! The layers against the emulator, in virtual time.

mod affinity;
mod auth;
mod balance;
mod batch;
mod batch_equivalence;
mod breaker;
mod budget;
mod classify;
mod deadline;
mod gates;
mod limit;
#[cfg(feature = "metrics")]
mod metrics;
mod order;
mod parsers;
mod pause;
mod priority;
mod retry;
mod runtimes;
mod sizing;
mod stalls;
mod stock_layers;
mod support;
mod waiting;
