//! The record of one scope, and every decision made on it. None of this does I/O.
//!
//! Users' stores hold this as JSON. A change that an older release would misread needs a new
//! [`FORMAT`], and a migration from the old one.

mod exchange;
mod migration;
mod recovery;
mod rules;
mod transaction;

pub(super) use exchange::{End, Report, View};
pub(super) use rules::{Obstacle, Source};
pub(super) use transaction::{Draft, STORE_TIMEOUT, transact};

use crate::{
    Priority,
    budget::{Account, ByPriority, Millis},
};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 2;

pub(super) const HEARTBEAT: Millis = 1000;
const DEAD_AFTER: Millis = 15_000;
const CONCURRENCY_REFUSAL_MEMORY: Millis = 3_600_000;
const MAX_UNCONFIRMED: usize = 200;

/// A priority as the record writes it.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Priority", rename_all = "lowercase")]
enum PriorityName {
    Interactive,
    Normal,
    Background,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    /// Changes when the store has lost the record, or some of its revisions.
    epoch: u64,
    epoch_began: Millis,
    revision: u64,
    /// The record's clock at its last change, and the store's then.
    pub(super) now: Millis,
    pub(super) store_time: Millis,

    /// Workers may yet report slots that the store has lost.
    recovering_until: Millis,
    /// No worker counts as dead before this.
    sparing_until: Millis,
    pub(super) paused_until: Millis,
    pub(super) orders: OperatorSettings,
    pub(super) workers: Vec<Worker>,
    pub(super) orphans: Vec<Orphan>,
    /// The oldest first.
    pub(super) unconfirmed: Vec<Unconfirmed>,
    pub(super) unconfirmed_dropped: u64,

    pub(super) account: Account,
    /// The last serial that a slot was given.
    pub(super) serial: u64,
    /// The latest answers, for sizing the limit.
    pub(super) answers: Vec<Answer>,
    /// When a worker last had a request of each priority, to within a heartbeat.
    last_request: ByPriority<Option<Millis>>,
    /// The calls in flight at the latest concurrency refusal, and when that was.
    concurrency_refusal: Option<(usize, Millis)>,
}

/// What an operator has set.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct OperatorSettings {
    pub(super) is_held: bool,
    pub(super) limit: Option<usize>,
    pub(super) at: Millis,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Worker {
    pub(super) id: u64,
    pub(super) settings: Settings,
    pub(super) seen: Millis,
    pub(super) slots: Vec<Slot>,
    /// Since when each priority has wanted a slot without getting one.
    pub(super) waiting: ByPriority<Option<Millis>>,
}

/// What a worker says of itself.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) name: String,
    pub(super) joined: Millis,
    pub(super) limit: Option<usize>,
    pub(super) caps: [Option<u64>; 2],
    pub(super) window: Millis,
    pub(super) is_strict: bool,
    /// How long its calls are taken to run on if it dies.
    pub(super) hold: Millis,
    /// Its mean calls in flight, in tenths.
    pub(super) load: u32,
    /// The limit that it would set for each priority.
    pub(super) suggested_limits: ByPriority<usize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Slot {
    /// Among those of its worker, and among those of the record.
    pub(super) id: u64,
    pub(super) serial: u64,
    #[serde(with = "PriorityName")]
    pub(super) priority: Priority,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) write: Option<Write>,
    /// It has been answered, and is kept for the response body.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_draining: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Write {
    pub(super) request_id: Option<String>,
    pub(super) operation: String,
    /// More than one for a batch.
    pub(super) requests: u16,
    /// By the store's clock.
    pub(super) sent: Millis,
}

/// A call that was answered: its serial, priority, latency and weight. It is a tuple, since a record
/// holds dozens.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Answer(
    pub(super) u64,
    #[serde(with = "PriorityName")] pub(super) Priority,
    pub(super) Millis,
    pub(super) u16,
);

/// A worker's id, and that of one of its slots.
pub(super) type SlotId = (u64, u64);

/// A slot whose call nobody waits for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Orphan {
    pub(super) slot: SlotId,
    /// `None` until an operator resolves it.
    pub(super) until: Option<Millis>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Unconfirmed {
    pub(super) slot: SlotId,
    pub(super) worker: String,
    pub(super) write: Write,
}

impl Record {
    /// Does what has come due.
    pub(super) fn expire(&mut self) {
        let now = self.now;
        // A process that exits with its last response has no time to give that slot back.
        for worker in self.workers.iter_mut().filter(|worker| !worker.is_heard_from(now)) {
            worker.slots.retain(|slot| !slot.is_draining);
        }
        let is_sparing = now < self.sparing_until;
        let is_dead =
            |worker: &mut Worker| !is_sparing && worker.seen.saturating_add(DEAD_AFTER) <= now;
        for Worker { id, settings, seen, slots, .. } in
            self.workers.extract_if(.., is_dead).collect::<Vec<_>>()
        {
            for slot in slots {
                self.account.spend(slot.priority, 0, true, &self.terms());
                self.abandon((id, slot.id), &settings, seen + DEAD_AFTER);
                self.doubt((id, slot.id), slot.write, &settings);
            }
        }
        self.orphans.retain(|orphan| orphan.until.is_none_or(|until| now < until));
        self.account.expire(&self.terms());
        self.concurrency_refusal.take_if(|(_, at)| *at + CONCURRENCY_REFUSAL_MEMORY <= now);
    }

    /// Forgets an orphan and its unconfirmed write. Returns whether there was either.
    pub(super) fn resolve(&mut self, is_meant: impl Fn(SlotId) -> bool) -> bool {
        let before = self.orphans.len() + self.unconfirmed.len();
        self.orphans.retain(|orphan| !is_meant(orphan.slot));
        self.unconfirmed.retain(|entry| !is_meant(entry.slot));
        self.orphans.len() + self.unconfirmed.len() < before
    }

    fn abandon(&mut self, slot: SlotId, owner: &Settings, since: Millis) {
        let is_strict = owner.is_strict || self.is_strict();
        self.orphans
            .push(Orphan { slot, until: (!is_strict).then(|| since.saturating_add(owner.hold)) });
    }

    fn doubt(&mut self, slot: SlotId, write: Option<Write>, owner: &Settings) {
        if let Some(write) = write {
            self.list_unconfirmed(Unconfirmed { slot, worker: owner.name.clone(), write });
        }
    }

    fn list_unconfirmed(&mut self, entry: Unconfirmed) {
        self.unconfirmed.push(entry);
        let excess = self.unconfirmed.len().saturating_sub(MAX_UNCONFIRMED);
        self.unconfirmed.drain(..excess);
        self.unconfirmed_dropped += excess as u64;
    }
}

impl Worker {
    /// Whether it has kept up its heartbeat. It counts as dead only much later.
    fn is_heard_from(&self, now: Millis) -> bool {
        now < self.seen.saturating_add(2 * HEARTBEAT)
    }
}

/// Keeps a record small, whatever callers name things.
pub(super) fn clip(text: &str) -> String {
    text.chars().take(64).collect()
}
