//! One worker: a gate that opens on what its store last said, and has each slot confirmed there.

mod advice;
mod discovery;
mod gate;
mod link;
mod sync;

pub(super) use gate::SharedGate;

use super::{Scope, SharedBudget, record::Millis};
use crate::pool::{PerIdentity, Shared};
use advice::Adviser;
use discovery::Discovery;
use link::Link;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

/// Outlives the gate until the store has heard the last of it. Locked only under the pool's lock.
type Handle = Arc<Mutex<Worker>>;

struct Worker {
    id: u64,
    pool: Weak<Shared>,
    settings: SharedBudget,
    /// On the clock of the first record that it joined.
    joined: Millis,
    identities: PerIdentity<Discovery>,
    links: BTreeMap<Scope, Link>,
    adviser: Adviser,
    exchanges: u64,
}
