//! Lets a request that has been offered a slot share it with others from its lane.
//!
//! The slot moves to a new entry, the batch. Its members keep their entries, so that any that turn
//! out not to have run can go back to their places.

use super::{
    CallId, EntryId, Limits, RequestOptions, State,
    entry::{EntryKey, Stage},
    lanes::LaneKey,
};
use crate::{Priority, WaitLimit, send_watch::SendWatch};
use http::Extensions;
use std::{any::Any, mem, sync::Arc, time::Duration};

/// How far down a lane to look for members, since this runs under the lock.
const MAX_LOOKAHEAD: usize = 2048;

/// Waiting requests, each with a number that stands for it.
pub(crate) type Waiting<'a, 'b> = &'a mut dyn Iterator<Item = (usize, &'b dyn Batchable)>;

/// A request that can share a slot. It is a request extension, as an `Arc<dyn Batchable>`.
pub(crate) trait Batchable: Any + Send + Sync {
    /// Chooses up to `max` of the `waiting` requests to go with this one.
    fn choose(&self, waiting: Waiting<'_, '_>, max: usize, priority: Priority) -> Vec<usize>;
}

/// A batch that has been offered a slot.
pub(crate) struct FormedBatch {
    pub(crate) entry: EntryId,
    pub(crate) members: Vec<BatchMember>,
}

pub(crate) struct BatchMember {
    pub(crate) request: Arc<dyn Batchable>,
    pub(crate) entry: EntryId,
    pub(crate) call: CallId,
    pub(crate) limits: Limits,
    pub(crate) waited: Duration,
    pub(crate) send_watch: Option<SendWatch>,
}

impl State {
    /// Gives the slot that the entry is offered to a batch, if others wait that can share it.
    pub(super) fn form_batch(&mut self, key: EntryKey) -> Option<FormedBatch> {
        let entry = &self.entries[key];
        let (leader, priority) = (entry.options.batchable.as_ref()?, entry.options.priority);
        let (queue, skipped) = (entry.queue, entry.skipped.clone());
        let lane = LaneKey { priority, route: self.route(key).ok()?, skipped };
        let waiting = self.queues[queue].lanes.get(&lane)?.entries();
        // Take only this slot's share of the queue, so that other slots get batches of the same size.
        let slots: usize = self.identities.iter().map(|identity| identity.in_flight).sum();
        let max = (2 * waiting.len()).div_ceil(slots.max(1));
        let batchable =
            |key: EntryKey| Some((key, self.entries[key].options.batchable.as_deref()?));
        let others =
            leader.choose(&mut waiting.take(MAX_LOOKAHEAD).filter_map(batchable), max, priority);
        if others.is_empty() {
            return None;
        }

        let parts = u16::try_from(others.len() + 1).unwrap_or(u16::MAX);
        let mut options = RequestOptions::of(&Extensions::new(), &self.queues[queue].settings);
        (options.parts, options.weight, options.priority) = (parts, parts, priority);
        options.pinned.clone_from(&entry.options.pinned);
        // With no time to wait, a batch that loses its slot lets its members go back.
        options.limits.wait_limit = WaitLimit::Total(Duration::ZERO);
        let batch = self.add_entry(queue, options);
        let mut stage = mem::replace(&mut self.entries[key].stage, Stage::Parked);
        if let Stage::Admitted(slot, _) = &mut stage {
            (slot.attempt.parts, slot.attempt.weight) = (parts, parts);
        }
        (self.entries[batch.key].stage, self.entries[batch.key].skipped) = (stage, lane.skipped);
        let members = [key].into_iter().chain(others).filter_map(|key| self.join_batch(key));
        Some(FormedBatch { entry: batch, members: members.collect() })
    }

    fn join_batch(&mut self, key: EntryKey) -> Option<BatchMember> {
        self.leave_lane(key);
        let entry = &mut self.entries[key];
        let is_late = entry.options.limits.deadline.is_some_and(|at| at <= self.cx.now);
        if is_late || entry.options.send_watch.as_ref().is_some_and(|watch| !watch.try_send()) {
            self.wake(key);
            return None;
        }
        entry.stage = Stage::InBatch;
        Some(BatchMember {
            request: entry.options.batchable.clone()?,
            entry: EntryId { key, arrival: entry.arrival },
            call: entry.call(),
            limits: entry.options.limits,
            waited: self.cx.now - entry.entered,
            send_watch: entry.options.send_watch.clone(),
        })
    }

    /// Sends a member that did not run back to its place, to go `alone` or in another batch.
    pub(crate) fn leave_batch(&mut self, id: EntryId, alone: bool) {
        let Some(key) = self.key_of(id) else { return };
        let entry = &mut self.entries[key];
        if let Some(watch) = &entry.options.send_watch {
            watch.note_not_run();
        }
        self.cx.effects.discard(entry.options.batchable.take_if(|_| alone));
        entry.stage = Stage::Parked;
        entry.keep_place();
        self.wake(key);
    }
}
