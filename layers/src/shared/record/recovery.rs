//! What a worker can put right: a store that has lost data, a clock that has jumped, and heartbeats
//! that an outage kept from coming.

use super::{Draft, HEARTBEAT, OperatorSettings, Orphan, Record, Worker};
use crate::budget::Millis;
use uuid::Uuid;

/// The time in which every worker that is running reaches a store that is up.
pub(super) const RECOVERY: Millis = 3 * HEARTBEAT;

/// After this, a copy from before a loss would only bring back what has been dealt with.
const RESTORING: Millis = 30_000;

impl Draft {
    /// If nobody has written for a while, it may be the store that was away and not the workers.
    /// Unless the writer `was_cut_off` itself, that is assumed only once, or rare writers would spare
    /// a dead worker for ever.
    pub(super) fn allow_for_outage(&mut self, was_cut_off: bool) {
        let record = &mut self.record;
        let holds_slots = record.workers.iter().any(|worker| !worker.slots.is_empty());
        if holds_slots
            && self.last_change.saturating_add(RECOVERY) < record.now
            && (was_cut_off || record.sparing_until <= self.last_change)
        {
            record.sparing_until = record.now + RECOVERY;
        }
    }

    /// `copy` is what the worker `own` saw at most `age` ago.
    pub(super) fn recover(&mut self, own: u64, copy: &Record, age: Millis) {
        let (record, latest) = (&mut self.record, copy.now.saturating_add(age));
        if record.epoch == copy.epoch && record.revision >= copy.revision {
            // The store's clock has jumped ahead, which would end pauses early.
            if record.now > latest.saturating_add(HEARTBEAT) {
                record.now = self.last_change.max(latest);
                record.revision += 1;
            }
            return;
        }
        if record.epoch == copy.epoch {
            (record.epoch, record.epoch_began) = (Uuid::new_v4().as_u64_pair().1, record.now);
            record.workers.clear();
        }
        if record.epoch_began == record.now {
            record.recovering_until = record.now + RECOVERY;
        }
        let is_recent = record.now < record.epoch_began.saturating_add(RESTORING);
        for worker in copy.workers.iter().filter(|worker| is_recent || worker.id == own) {
            record.workers.retain(|known| known.id != own || worker.id != own);
            if record.workers.iter().all(|known| known.id != worker.id) {
                record.workers.push(Worker {
                    seen: record.now,
                    waiting: [None; _],
                    ..worker.clone()
                });
            }
        }
        if is_recent {
            // The new record may run on another clock.
            let offset =
                record.now.checked_signed_diff(latest).filter(|by| by.unsigned_abs() > HEARTBEAT);
            record.restore(copy, |at| at.saturating_add_signed(offset.unwrap_or(0)));
        }
    }
}

impl Record {
    /// Keeps the stricter of the two in everything. `time` converts from the copy's clock.
    fn restore(&mut self, copy: &Self, time: impl Fn(Millis) -> Millis) {
        self.paused_until = self.paused_until.max(time(copy.paused_until));
        self.serial = self.serial.max(copy.serial);
        for (own, theirs) in self.last_request.iter_mut().zip(copy.last_request) {
            *own = theirs.map(&time).max(*own);
        }
        if copy.orders.at > 0 && time(copy.orders.at) > self.orders.at {
            self.orders = OperatorSettings { at: time(copy.orders.at), ..copy.orders };
        }
        let refusal = copy.concurrency_refusal.map(|(level, at)| (level, time(at)));
        self.concurrency_refusal = self.concurrency_refusal.or(refusal);
        self.account.restore(&copy.account, &time);
        for orphan in &copy.orphans {
            if self.orphans.iter().all(|known| known.slot != orphan.slot) {
                self.orphans.push(Orphan { until: orphan.until.map(&time), ..*orphan });
            }
        }
        self.unconfirmed_dropped = self.unconfirmed_dropped.max(copy.unconfirmed_dropped);
        for entry in &copy.unconfirmed {
            if self.unconfirmed.iter().all(|known| known.slot != entry.slot) {
                self.list_unconfirmed(entry.clone());
            }
        }
    }
}
