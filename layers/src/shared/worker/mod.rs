//! One worker: a gate that opens on what its store last said, and has each slot confirmed there.

mod discovery;
mod gate;
mod link;
mod sizing;
mod sync;

pub(super) use gate::SharedGate;

use super::{Scope, SharedBudget};
use crate::{admission::PerIdentity, budget::Millis};
use discovery::Discovery;
use link::Link;
use parking_lot::Mutex;
use sizing::SharedSizing;
use std::{collections::BTreeMap, sync::Arc};

/// Outlives the gate until the store has heard the last of it. Locked only under the pool's lock.
type Handle = Arc<Mutex<Worker>>;

struct Worker {
    id: u64,
    settings: SharedBudget,
    /// On the clock of the first record that it joined.
    joined: Millis,
    identities: PerIdentity<Discovery>,
    links: BTreeMap<Scope, Link>,
    sizing: SharedSizing,
    exchanges: u64,
}
