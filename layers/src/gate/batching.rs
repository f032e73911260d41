//! Hands a batch that admission has formed to the layer that sends it, and takes its slot back in.

use super::handles::{EntryGuard, QueueHandle};
use crate::{
    Pool, Priority,
    admission::{BatchMember, FormedBatch},
    classify::Classify,
    handle::Handle,
};
use parking_lot::Mutex;
use std::sync::Arc;

/// A request extension that goes with a `Batchable`. It starts the task that sends a batch.
#[derive(Clone, Copy)]
pub(crate) struct BatchSender(pub(crate) fn(PendingBatch));

/// A batch that has a slot, and is yet to be sent.
pub(crate) struct PendingBatch {
    /// To be put in the extensions of the batch's request.
    pub(crate) slot: ReservedSlot,
    pub(crate) members: Vec<BatchMember>,
    pub(crate) priority: Priority,
    pub(crate) pool: Pool,
    pub(crate) classifier: Option<Arc<dyn Classify>>,
}

/// A request extension that carries a slot, which is used in place of a new one.
#[derive(Clone)]
pub(crate) struct ReservedSlot(Arc<Mutex<Option<EntryGuard>>>);

impl PendingBatch {
    pub(super) fn new(
        batch: FormedBatch,
        queue: &Handle<QueueHandle>,
        priority: Priority,
        classifier: Option<Arc<dyn Classify>>,
    ) -> Self {
        let guard = EntryGuard { queue: queue.clone(), id: Some(batch.entry) };
        let slot = ReservedSlot(Arc::new(Mutex::new(Some(guard))));
        Self { slot, members: batch.members, priority, pool: queue.pool.clone(), classifier }
    }
}

impl ReservedSlot {
    /// The slot, the first time that the queue which granted it asks.
    pub(super) fn take(&self, queue: &QueueHandle) -> Option<EntryGuard> {
        let guard = self.0.lock().take();
        guard.filter(|guard| std::ptr::eq(&*guard.queue, queue))
    }
}
