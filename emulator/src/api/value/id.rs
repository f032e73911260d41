//! How SQL Server orders and makes ids.

use crate::switch::{Switch, Switches};
use uuid::Uuid;

#[derive(Clone, Copy)]
pub(crate) enum IdOrder {
    /// By the fifth group, then the fourth, and then the first three with their bytes reversed.
    SqlServer,
    Text,
}

impl IdOrder {
    pub(crate) fn of(switches: Switches) -> Self {
        if switches.has(Switch::TextIdOrder) { Self::Text } else { Self::SqlServer }
    }

    /// A number that sorts as the id does.
    pub(crate) fn rank(self, id: Uuid) -> u128 {
        let (first_groups, last_groups) = id.as_u64_pair();
        match self {
            Self::SqlServer => {
                u128::from(last_groups.rotate_left(16)) << 64
                    | u128::from(first_groups.swap_bytes())
            }
            Self::Text => id.as_u128(),
        }
    }
}

/// Ids as `NEWSEQUENTIALID` makes them: they share their last two groups, and rise in SQL Server's
/// order.
pub(crate) struct IdSequence {
    counter: u64,
    machine: u64,
}

impl IdSequence {
    pub(crate) fn new(rng: &mut fastrand::Rng) -> Self {
        // The fixed bits are those of real ids: a version, a variant and Azure's network prefix.
        let counter = 0x11f1 << 48 | rng.u64(..1 << 47);
        let machine = 0x8000_000d_3a00_0000 | rng.u64(..1 << 14) << 48 | rng.u64(..1 << 24);
        Self { counter, machine }
    }

    pub(crate) fn next(&mut self) -> Uuid {
        self.counter += 2;
        Uuid::from_u64_pair(self.counter.swap_bytes(), self.machine)
    }
}
