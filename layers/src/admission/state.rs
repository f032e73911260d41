//! A pool's state, its clock, and the changes that come from outside any call.

use super::{
    CallId, GateContext, GateKey, Identities, Identity, IdentityId, PoolGate, QueueKey, Report,
    Settings, SlotUse, Strategy,
    entry::{Entry, EntryKey, Phase, Stage},
    lanes::Lanes,
    latency::Latencies,
    offers::Offers,
    pool_gate::Gates,
    queue::Queue,
};
use crate::snapshot::{IdentitySnapshot, PoolSnapshot};
use slab::Slab;
use std::{
    any::Any,
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    task::Waker,
    time::Duration,
};
use tokio::time::Instant;

/// The oldest request is among this many at the front of some lane, unless more fairness keys wait.
const OLDEST_AMONG: usize = 64;

/// What every request writes comes first.
#[repr(C)]
pub(crate) struct State {
    pub(super) entries: Slab<Entry>,
    pub(super) last_arrival: CallId,
    pub(crate) cx: GateContext,
    pub(super) offers: Offers,
    pub(crate) name: Arc<str>,
    pub(crate) identities: Identities,
    pub(super) gates: Gates,
    pub(super) queues: Slab<Queue>,
    /// The queues that have requests waiting, the next to be served first.
    pub(super) turns: VecDeque<QueueKey>,
    pub(super) slot_timers: BTreeSet<(Instant, EntryKey)>,
    pub(super) next_review: Option<Instant>,
    /// Some identity has had an answer, so the settings are right.
    pub(super) has_worked: bool,
    pub(super) latencies: Latencies,
}

impl State {
    pub(super) fn new(cx: GateContext) -> Self {
        Self {
            cx,
            name: "default".into(),
            identities: Identities::default(),
            entries: Slab::new(),
            last_arrival: CallId::default(),
            gates: Gates::default(),
            queues: Slab::new(),
            turns: VecDeque::new(),
            offers: Offers::default(),
            slot_timers: BTreeSet::new(),
            next_review: None,
            has_worked: false,
            latencies: Latencies::default(),
        }
    }

    /// Moves the clock, and does whatever has come due.
    #[inline]
    pub(super) fn advance(&mut self, now: Instant) {
        // `now` was read before the lock was taken, so another thread may have brought a later time.
        self.cx.now = self.cx.now.max(now);
        if self.cx.take_due_alarm() {
            self.on_alarm();
        }
    }

    fn on_alarm(&mut self) {
        self.run_slot_timers();
        self.withdraw_lapsed_offers();
        for gate in self.gates.iter_mut() {
            gate.on_alarm(&mut self.identities, &mut self.cx);
        }
        self.dispatch();
        match self.next_review {
            Some(at) if at <= self.cx.now => self.review(),
            Some(at) => self.cx.wake_at(at),
            None => {}
        }
    }

    /// Admits or fails waiting requests after a change to an identity or a gate.
    pub(crate) fn reconsider(&mut self) {
        self.dispatch();
        self.review();
    }

    pub(crate) fn report(&mut self, id: IdentityId, report: Report) {
        let identity = &mut self.identities[id];
        identity.note_report(report, self.cx.now);
        for gate in self.gates.iter_mut() {
            gate.on_report(identity, report, &mut self.cx);
        }
        self.cx.effects.has_changed = true;
        self.reconsider();
    }

    pub(crate) fn shut_down(&mut self) {
        self.cx.is_shut_down = true;
        self.cx.effects.has_changed = true;
        self.review();
    }

    pub(crate) fn is_drained(&self) -> bool {
        let is_in_flight = |entry: &Entry| {
            matches!(entry.phase(), Some(Phase::Sent | Phase::Finished(SlotUse::Draining)))
        };
        !self.entries.iter().any(|(_, entry)| is_in_flight(entry))
            && self.gates.iter().all(|(_, gate)| gate.is_flushed())
    }

    /// How long an abandoned call is taken to run on. `None` before the first answer.
    pub(crate) fn run_on(&self) -> Option<Duration> {
        self.latencies.run_on()
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = &Waker> {
        self.entries.iter().filter_map(|(_, entry)| entry.waker.as_ref())
    }

    pub(crate) fn add_queue(
        &mut self,
        strategy: Box<dyn Strategy>,
        settings: Settings,
        gate: Option<GateKey>,
    ) -> QueueKey {
        self.queues.insert(Queue {
            is_ranked: strategy.is_ranking(),
            strategy,
            settings,
            gates: gate.into_iter().collect(),
            lanes: Lanes::default(),
            has_logged_stall: false,
        })
    }

    pub(crate) fn remove_queue(&mut self, key: QueueKey) {
        self.cx.effects.discard(self.queues.remove(key));
    }

    /// Adds a gate. No queue heeds it until a request has reached its layer.
    pub(crate) fn add_gate(&mut self, gate: Box<dyn PoolGate>) -> GateKey {
        self.gates.insert(gate)
    }

    /// The gate, if it is a `G`, and what it works on.
    pub(crate) fn gate<G: PoolGate>(
        &mut self,
        key: GateKey,
    ) -> Option<(&mut G, &mut Identities, &mut GateContext)> {
        let gate: &mut dyn Any = &mut *self.gates[key].gate;
        Some((gate.downcast_mut()?, &mut self.identities, &mut self.cx))
    }

    pub(crate) fn remove_gate(&mut self, key: GateKey) {
        for (_, queue) in &mut self.queues {
            queue.gates.retain(|gate| *gate != key);
        }
        let holders = self.entries.iter().filter(|(_, entry)| match &entry.stage {
            Stage::Admitted(slot, _) => slot.gates.contains(&key),
            _ => false,
        });
        match holders.count() {
            0 => self.cx.effects.discard(self.gates.remove(key)),
            slots => self.gates[key].slots_until_dropped = Some(slots),
        }
        self.dispatch();
    }

    pub(crate) fn snapshot(&self) -> PoolSnapshot {
        let now = self.cx.now;
        let is_in_use = |key| self.queues.iter().any(|(_, queue)| queue.gates.contains(&key));
        let gates = || self.gates.iter().filter(|&(key, _)| is_in_use(key)).map(|(_, gate)| gate);
        let describe = |identity: &Identity| {
            let mut snapshot = IdentitySnapshot {
                name: identity.name.clone().into(),
                in_flight: identity.in_flight,
                limit: gates().filter_map(|gate| gate.limit(identity, now)).min(),
                signals: identity.signals,
                paused_for: identity.pause_end().filter(|&end| end > now).map(|end| end - now),
                breaker: None,
                quarantined: identity.quarantine_cause(now).is_some(),
                store_is_down: false,
                trouble: identity.trouble(now).cloned(),
            };
            for gate in gates() {
                gate.describe(identity.id, &mut snapshot, now);
            }
            snapshot
        };
        let queues = || self.turns.iter().map(|&queue| &self.queues[queue].lanes);
        let fronts =
            queues().flat_map(Lanes::iter).flat_map(|lane| lane.entries().take(OLDEST_AMONG));
        PoolSnapshot {
            name: self.name.clone(),
            identities: self.identities.iter().map(describe).collect(),
            waiting: queues().map(Lanes::len).sum(),
            oldest_wait: fronts.map(|key| self.entries[key].entered).min().map(|at| now - at),
        }
    }
}
