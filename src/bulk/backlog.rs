//! The rows that a job holds, in the order in which they may be sent.

use super::entry::{Entry, Stage};
use crate::api::Fingerprint;
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque, hash_map},
};
use tokio::time::Instant;

const MAX_BYTES: usize = 64 * 1024 * 1024;
const MAX_BYTES_A_CALL: usize = 2 * 1024 * 1024;

#[derive(Default)]
pub(super) struct Backlog {
    /// The rows that can go in a call, for each [`Stage`].
    ready: [Ready; 2],
    /// Each key that has a row ready or in a call, and the later rows of that key.
    taken: HashMap<Fingerprint, VecDeque<Entry>>,
    /// Keys whose row has its outcome, though a lost call for it may still be running.
    resting: BinaryHeap<Reverse<(Instant, Fingerprint)>>,
    /// The size of the rows that have no outcome yet, those in calls included.
    bytes: usize,
}

#[derive(Default)]
struct Ready {
    rows: VecDeque<Entry>,
    bytes: usize,
}

impl Backlog {
    pub(super) fn push(&mut self, entry: Entry) {
        self.bytes += entry.bytes();
        match self.taken.entry(entry.identity.fingerprint) {
            hash_map::Entry::Occupied(mut later) => later.get_mut().push_back(entry),
            hash_map::Entry::Vacant(free) => {
                free.insert(VecDeque::new());
                self.make_ready(entry);
            }
        }
    }

    /// Whether some row has no outcome yet.
    pub(super) fn is_busy(&self) -> bool {
        self.bytes > 0
    }

    /// Whether no write of any row that it has been given can still take effect.
    pub(super) fn is_settled(&self) -> bool {
        !self.is_busy() && self.resting.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub(super) fn has_ready(&self, stage: Stage) -> bool {
        !self.ready[stage as usize].rows.is_empty()
    }

    /// Whether the rows that are ready fill a call of this size.
    pub(super) fn fills(&self, stage: Stage, rows: usize) -> bool {
        let ready = &self.ready[stage as usize];
        ready.rows.len() >= rows || ready.bytes >= MAX_BYTES_A_CALL
    }

    /// Whether memory is taken up by rows that wait for their keys, which no call's end may free.
    pub(super) fn is_clogged(&self, bytes_in_calls: usize) -> bool {
        self.is_full() && bytes_in_calls < MAX_BYTES / 2
    }

    pub(super) fn take_call(&mut self, stage: Stage, rows: usize) -> Vec<Entry> {
        let ready = &mut self.ready[stage as usize];
        let limit = ready.bytes.saturating_sub(MAX_BYTES_A_CALL);
        let next = || {
            let has_room = ready.bytes > limit;
            let entry = ready.rows.pop_front_if(|_| has_room)?;
            ready.bytes -= entry.bytes();
            Some(entry)
        };
        std::iter::from_fn(next).take(rows).collect()
    }

    /// Takes out every row that is in no call.
    pub(super) fn take_unsent(&mut self) -> Vec<Entry> {
        let later = self.taken.drain().flat_map(|(_, later)| later);
        let ready = std::mem::take(&mut self.ready).into_iter().flat_map(|ready| ready.rows);
        let unsent: Vec<_> = ready.chain(later).collect();
        self.bytes -= unsent.iter().map(Entry::bytes).sum::<usize>();
        unsent
    }

    /// A row has its outcome. The next of its key may go, now or at `not_before`.
    pub(super) fn ended(&mut self, entry: &Entry, not_before: Option<Instant>) {
        self.bytes -= entry.bytes();
        match not_before {
            Some(at) => self.resting.push(Reverse((at, entry.identity.fingerprint))),
            None => self.free(entry.identity.fingerprint),
        }
    }

    /// Frees the keys whose lost calls can no longer be running, and returns when the next is due.
    pub(super) fn wake(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&Reverse((at, key))) = self.resting.peek() {
            if at > now {
                return Some(at);
            }
            self.resting.pop();
            self.free(key);
        }
        None
    }

    fn free(&mut self, key: Fingerprint) {
        match self.taken.get_mut(&key).and_then(VecDeque::pop_front) {
            Some(next) => self.make_ready(next),
            None => _ = self.taken.remove(&key),
        }
    }

    /// For a row that has its key to itself.
    pub(super) fn make_ready(&mut self, entry: Entry) {
        let ready = &mut self.ready[entry.stage as usize];
        ready.bytes += entry.bytes();
        ready.rows.push_back(entry);
    }
}
