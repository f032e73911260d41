//! Owners of what lives under a pool's lock: a gate, a queue, and one request's entry.

use crate::{
    Pool,
    admission::{EntryId, Gate, GateKey, PoolGate, PublicGate, QueueKey, Settings, Strategy},
    body::HeldSlot,
    credentials::Credentials,
    handle::Handle,
};
use std::{fmt, sync::Arc};

pub(crate) struct GateHandle {
    pub(super) pool: Pool,
    pub(super) key: GateKey,
}

impl GateHandle {
    pub(crate) fn new(pool: &Pool, gate: impl PoolGate) -> Arc<Self> {
        let key = pool.with(|state| state.add_gate(Box::new(gate)));
        Arc::new(Self { pool: pool.clone(), key })
    }

    pub(crate) fn public(pool: &Pool, gate: impl Gate) -> Arc<Self> {
        Self::new(pool, PublicGate(gate))
    }

    /// For the gate that holds the pool's tokens, which the pool owns.
    pub(crate) fn credentials(pool: &Pool) -> Arc<Self> {
        Arc::new(Self { pool: pool.clone(), key: Credentials::KEY })
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Changes the gate's settings, and admits whatever that lets through.
    pub(crate) fn update<G: PoolGate, R>(&self, change: impl FnOnce(&mut G) -> R) -> Option<R> {
        self.pool.with(|state| {
            let (gate, identities, cx) = state.gate::<G>(self.key)?;
            let result = change(gate);
            gate.on_alarm(identities, cx);
            state.reconsider();
            Some(result)
        })
    }
}

impl Drop for GateHandle {
    fn drop(&mut self) {
        if self.key != Credentials::KEY {
            self.pool.with(|state| state.remove_gate(self.key));
        }
    }
}

impl fmt::Debug for GateHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(f)
    }
}

pub(crate) struct QueueHandle {
    pub(super) pool: Pool,
    pub(super) key: QueueKey,
    /// A copy, to be read without the lock.
    pub(super) settings: Settings,
    /// The gate that has made this queue for itself. It must outlive the queue's requests.
    _owner: Option<Arc<GateHandle>>,
}

impl QueueHandle {
    pub(crate) fn new(
        pool: &Pool,
        strategy: Box<dyn Strategy>,
        settings: Settings,
        owner: Option<Arc<GateHandle>>,
    ) -> Handle<Self> {
        let gate = owner.as_ref().map(|gate| gate.key);
        let key = pool.with(|state| state.add_queue(strategy, settings.clone(), gate));
        Handle::new(Self { pool: pool.clone(), key, settings, _owner: owner })
    }
}

impl Drop for QueueHandle {
    fn drop(&mut self) {
        self.pool.with(|state| state.remove_queue(self.key));
    }
}

impl fmt::Debug for QueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(f)
    }
}

/// Owns a request's place in its queue, and then its slot. Dropping it gives up either.
pub(super) struct EntryGuard {
    pub(super) queue: Handle<QueueHandle>,
    /// `None` before the entry is made, and after it has ended.
    pub(super) id: Option<EntryId>,
}

impl Drop for EntryGuard {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.queue.pool.with(|state| state.leave(id));
        }
    }
}

impl HeldSlot for EntryGuard {
    fn renew(&self) {
        if let Some(id) = self.id {
            self.queue.pool.with(|state| state.renew_drain(id));
        }
    }
}
