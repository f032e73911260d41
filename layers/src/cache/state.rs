//! The replies that are kept, the reads under way, and the writes that outdate them.

use super::key::{Key, Tables, Urgency};
use crate::Error;
use bytes::Bytes;
use hashlink::LinkedHashMap;
use http::Response;
use parking_lot::Mutex;
use smol_str::SmolStr;
use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{sync::watch, time::Instant};

/// What an entry takes beside its key and its body, roughly.
const ENTRY_OVERHEAD: usize = 2048;

/// Past this many tables, as a client of the sidecar could make up, a write outdates all replies.
const MAX_TABLES: usize = 4096;

pub(super) struct Shared {
    capacity: usize,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The least recently used comes first.
    replies: LinkedHashMap<Key, Arc<Reply>>,
    size: usize,
    flights: HashMap<Key, Vec<Flight>>,
    /// Counts events, so that they can be ordered where the clock does not move.
    clock: u64,
    /// When a write last began or ended: any, one that can change any table, and by table.
    written: u64,
    written_anywhere: u64,
    written_in: HashMap<SmolStr, u64>,
}

/// A point in time, and in the order of events.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub(super) at: Instant,
    event: u64,
}

/// What a read will take.
pub(super) struct Need {
    pub(super) key: Key,
    pub(super) tables: Tables,
    pub(super) urgency: Urgency,
    pub(super) max_age: Option<Duration>,
    pub(super) made: Moment,
}

pub(super) struct Reply {
    pub(super) response: Response<Bytes>,
    /// Its request went out no earlier.
    pub(super) sent: Moment,
}

/// What those who share a request get. The channel closes without one if there is nothing to share.
pub(super) type Outcome = Option<Result<Arc<Reply>, Arc<Error>>>;

/// A request that others can share.
struct Flight {
    leader: Arc<Need>,
    admitted: Arc<OnceLock<Moment>>,
    outcome: watch::Sender<Outcome>,
}

pub(super) enum Step {
    Answer(Arc<Reply>),
    Follow(watch::Receiver<Outcome>),
    /// Send it, and set this when it is admitted. It comes with a reply that may be revalidated.
    Lead(Arc<OnceLock<Moment>>, Option<Arc<Reply>>),
}

impl Shared {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::default() }
    }

    pub(super) fn largest_reply(&self) -> usize {
        self.capacity / 4
    }

    pub(super) fn keep(&self, key: &Key, reply: Arc<Reply>) {
        let size =
            |key: &Key, reply: &Reply| ENTRY_OVERHEAD + key.size() + reply.response.body().len();
        let state = &mut *self.state.lock();
        if state.replies.get(key).is_some_and(|kept| kept.sent.event > reply.sent.event) {
            return;
        }
        state.size += size(key, &reply);
        state.size -= state.replies.insert(key.clone(), reply).map_or(0, |old| size(key, &old));
        while state.size > self.capacity
            && let Some((key, old)) = state.replies.pop_front()
        {
            state.size -= size(&key, &old);
        }
    }
}

impl State {
    pub(super) fn moment(&mut self, at: Instant) -> Moment {
        self.clock += 1;
        Moment { at, event: self.clock }
    }

    pub(super) fn note_write(&mut self, tables: &Tables) {
        self.clock += 1;
        self.written = self.clock;
        match tables {
            Tables::One(set) if self.written_in.len() < MAX_TABLES => {
                _ = self.written_in.insert(set.clone(), self.clock)
            }
            _ => self.written_anywhere = self.clock,
        }
    }

    /// Whether the reply to a request that went out at `sent` will do.
    pub(super) fn satisfies(&self, need: &Need, sent: Moment) -> bool {
        let last_write = match &need.tables {
            Tables::One(set) => {
                self.written_in.get(set).map_or(0, |at| *at).max(self.written_anywhere)
            }
            Tables::Any => self.written,
        };
        let is_young = need.max_age.is_some_and(|age| need.made.at.duration_since(sent.at) < age);
        sent.event > need.made.event || is_young && last_write < sent.event
    }

    pub(super) fn next_step(&mut self, need: &Arc<Need>, may_follow: bool) -> Step {
        let kept = need.max_age.and_then(|_| self.replies.to_back(&need.key).cloned());
        if let Some(reply) = kept.as_ref().filter(|reply| self.satisfies(need, reply.sent)) {
            return Step::Answer(reply.clone());
        }
        let suits = |flight: &&Flight| {
            flight.leader.urgency == need.urgency
                && flight.admitted.get().is_none_or(|sent| self.satisfies(need, *sent))
        };
        if let Some(flight) = self
            .flights
            .get(&need.key)
            .filter(|_| may_follow)
            .and_then(|all| all.iter().find(suits))
        {
            return Step::Follow(flight.outcome.subscribe());
        }
        let flight = Flight {
            leader: need.clone(),
            admitted: Arc::default(),
            outcome: watch::Sender::new(None),
        };
        let admitted = flight.admitted.clone();
        self.flights.entry(need.key.clone()).or_default().push(flight);
        Step::Lead(admitted, kept)
    }

    pub(super) fn has_followers(&self, leader: &Arc<Need>) -> bool {
        let mut flights = self.flights.get(&leader.key).into_iter().flatten();
        flights.any(|flight| Arc::ptr_eq(&flight.leader, leader) && !flight.outcome.is_closed())
    }

    /// Takes a flight off the list. Its followers hear what is sent on the channel, or that it closes.
    pub(super) fn land(&mut self, leader: &Arc<Need>) -> Option<watch::Sender<Outcome>> {
        let flights = self.flights.get_mut(&leader.key)?;
        let flight = flights
            .swap_remove(flights.iter().position(|flight| Arc::ptr_eq(&flight.leader, leader))?);
        if flights.is_empty() {
            self.flights.remove(&leader.key);
        }
        Some(flight.outcome)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
