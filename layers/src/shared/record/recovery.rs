//! What a worker can put right from its own copy of a record: a store that has lost data, a clock
//! that has jumped, and heartbeats that an outage kept from coming.

use super::{DEAD_AFTER, Draft, HEARTBEAT, MOST_UNCONFIRMED, Millis, Record};
use uuid::Uuid;

/// The time in which every worker that is running reaches a store that is up.
pub(super) const RECOVERY: Millis = 3 * HEARTBEAT;

/// After this, a copy from before a loss would only bring back what has been dealt with.
const RESTORING: Millis = 30_000;

impl Draft {
    /// `copy` is from at most `age` ago.
    pub(super) fn recover(&mut self, copy: &Record, age: Millis, had_outage: bool) {
        let record = &mut self.record;
        if record.epoch == copy.epoch && record.revision < copy.revision {
            (record.epoch, record.epoch_began) = (Uuid::new_v4().as_u64_pair().1, record.now);
            record.recovering_until = record.now + RECOVERY;
        } else if self.is_new {
            record.recovering_until = record.now + RECOVERY;
        } else if record.epoch == copy.epoch {
            // The store's clock has jumped ahead, which would end pauses early.
            let latest = copy.now.saturating_add(age);
            if record.now > latest.saturating_add(HEARTBEAT) {
                record.now = self.last_change.max(latest);
                record.revision += 1;
            }
        }
        if record.epoch != copy.epoch && record.now < record.epoch_began.saturating_add(RESTORING) {
            record.restore(copy);
        }
        if had_outage {
            let least = (record.now + RECOVERY).saturating_sub(DEAD_AFTER);
            record.workers.iter_mut().for_each(|worker| worker.seen = worker.seen.max(least));
        }
    }
}

impl Record {
    /// Keeps the stricter of the two in everything.
    fn restore(&mut self, copy: &Self) {
        self.paused_until = self.paused_until.max(copy.paused_until);
        self.serial = self.serial.max(copy.serial);
        self.last_live = self.last_live.max(copy.last_live);
        if copy.orders.at > self.orders.at {
            self.orders = copy.orders;
        }
        self.crowded = self.crowded.or(copy.crowded);
        for which in 0..2 {
            self.lessons[which] = self.lessons[which].or(copy.lessons[which]);
            self.cost[which] = self.cost[which].or(copy.cost[which]);
        }
        for &(expires, theirs) in &copy.spent {
            match self.spent.binary_search_by_key(&expires, |&(expires, _)| expires) {
                Ok(at) => self.spent[at].1 = self.spent[at].1.max(theirs),
                Err(at) => self.spent.insert(at, (expires, theirs)),
            }
        }
        for worker in &copy.workers {
            if self.workers.iter().all(|known| known.id != worker.id) {
                self.workers.push(super::Worker {
                    seen: self.now,
                    waiting: [None; 2],
                    ..worker.clone()
                });
            }
        }
        add_missing(&mut self.orphans, &copy.orphans, |orphan| orphan.slot);
        add_missing(&mut self.unconfirmed, &copy.unconfirmed, |entry| entry.slot);
        self.unconfirmed.truncate(MOST_UNCONFIRMED);
    }
}

fn add_missing<T: Clone, K: PartialEq>(own: &mut Vec<T>, others: &[T], key: impl Fn(&T) -> K) {
    for other in others {
        if own.iter().all(|item| key(item) != key(other)) {
            own.push(other.clone());
        }
    }
}
