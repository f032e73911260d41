//! A pool's gates, and the handles that own them.

use super::Gate;
use super::State;
use crate::Pool;
use slab::Slab;
use smallvec::SmallVec;
use std::{
    any::Any,
    ops::{Index, IndexMut},
    sync::Arc,
};

/// A gate's place in its pool. Small, since every slot and ticket holds a set of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct GateKey(u32);

pub(super) type GateSet = SmallVec<[GateKey; 4]>;

#[derive(Default)]
pub(super) struct Gates(Slab<Box<dyn Gate>>);

impl Gates {
    fn insert(&mut self, gate: impl Gate) -> GateKey {
        GateKey(self.0.insert(Box::new(gate)) as u32)
    }

    pub(super) fn remove(&mut self, key: GateKey) -> Box<dyn Gate> {
        self.0.remove(key.0 as usize)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (GateKey, &dyn Gate)> {
        self.0.iter().map(|(key, gate)| (GateKey(key as u32), &**gate))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Gate> {
        self.0.iter_mut().map(|(_, gate)| &mut **gate)
    }
}

impl Index<GateKey> for Gates {
    type Output = dyn Gate;

    fn index(&self, key: GateKey) -> &dyn Gate {
        &*self.0[key.0 as usize]
    }
}

impl IndexMut<GateKey> for Gates {
    fn index_mut(&mut self, key: GateKey) -> &mut dyn Gate {
        &mut *self.0[key.0 as usize]
    }
}

/// Owns a gate that lives under its pool's lock. No queue heeds the gate until a request has
/// passed through its layer.
pub(crate) struct GateHandle {
    pub(crate) pool: Pool,
    pub(super) key: GateKey,
}

impl GateHandle {
    pub(crate) fn new(pool: &Pool, gate: impl Gate) -> Arc<Self> {
        let key = pool.0.with(|state| state.gates.insert(gate));
        Arc::new(Self { pool: pool.clone(), key })
    }

    /// Changes the gate's settings, and admits whatever that lets through.
    pub(crate) fn update<G: Gate, R>(&self, change: impl FnOnce(&mut G) -> R) -> Option<R> {
        self.pool.0.with(|state: &mut State| {
            let gate: &mut dyn Any = &mut state.gates[self.key];
            let result = gate.downcast_mut().map(change);
            state.gates[self.key].keep_alive(&mut state.cx);
            state.reconsider();
            result
        })
    }
}

impl Drop for GateHandle {
    fn drop(&mut self) {
        self.pool.0.with(|state| state.remove_gate(self.key));
    }
}

impl std::fmt::Debug for GateHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.pool.fmt(f)
    }
}
