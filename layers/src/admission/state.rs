//! A pool's state, its clock, and the changes that come from outside any call.

use super::{
    CallId, Cx, Report,
    call::{Call, CallKey, Phase, Stage},
    gates::{GateKey, Gates},
    latency::Latencies,
    queue::{Queue, QueueKey},
};
use crate::{
    ConfigError,
    auth::Tokens,
    clock::bring_forward,
    pool::{Identities, Identity, IdentityId, IdentitySnapshot, PoolSnapshot},
};
use slab::Slab;
use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    task::Waker,
    time::Duration,
};
use tokio::time::Instant;

/// What every request writes comes first, so that threads pass few cache lines between them.
#[repr(C)]
pub(crate) struct State {
    pub(super) calls: Slab<Call>,
    pub(super) last_entry: CallId,
    pub(crate) cx: Cx,
    /// Some identity has had an answer, so the settings are right.
    pub(super) has_worked: bool,
    pub(super) latencies: Latencies,
    /// The queues that have requests waiting, next to be served first.
    pub(super) turns: VecDeque<QueueKey>,
    pub(crate) name: Arc<str>,
    pub(crate) identities: Identities,
    pub(super) gates: Gates,
    pub(super) queues: Slab<Queue>,
    pub(super) next_review: Option<Instant>,
    pub(super) recent_snapshot: Option<(Instant, Arc<PoolSnapshot>)>,
    pub(super) shut_down: bool,
    pub(super) abandoned: BTreeSet<(Instant, CallKey)>,
    /// Gates whose layers have gone, each kept until this many more slots are released.
    pub(super) orphans: Vec<(GateKey, usize)>,
    /// No attempt times out before this.
    pub(super) next_timeout: Option<Instant>,
}

impl State {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            name: "default".into(),
            identities: Identities::default(),
            cx: Cx::new(now),
            gates: Gates::default(),
            queues: Slab::new(),
            calls: Slab::new(),
            turns: VecDeque::new(),
            next_review: None,
            recent_snapshot: None,
            shut_down: false,
            abandoned: BTreeSet::new(),
            next_timeout: None,
            has_worked: false,
            orphans: Vec::new(),
            latencies: Latencies::default(),
            last_entry: CallId::default(),
        }
    }

    /// Moves the clock, and does whatever has come due.
    #[inline]
    pub(crate) fn advance(&mut self, now: Instant) {
        // Read before the lock was taken, so another thread may have been here with a later one.
        self.cx.now = self.cx.now.max(now);
        if self.cx.take_due_alarm() {
            self.tick();
        }
    }

    #[cold]
    fn tick(&mut self) {
        while let Some(&(until, key)) = self.abandoned.first() {
            if until > self.cx.now {
                self.cx.wake_at(until);
                break;
            }
            self.abandoned.pop_first();
            self.remove_call(key);
        }
        if self.next_timeout.take_if(|at| *at <= self.cx.now).is_some() {
            self.wake_overdue();
        }
        self.next_timeout.inspect(|&at| self.cx.wake_at(at));
        if !self.shut_down {
            for gate in self.gates.iter_mut() {
                self.identities.iter_mut().for_each(|identity| gate.tick(identity, &mut self.cx));
            }
        }
        self.gates.iter_mut().for_each(|gate| gate.keep_alive(&mut self.cx));
        self.dispatch();
        match self.next_review {
            Some(at) if at <= self.cx.now => self.review(),
            Some(at) => self.cx.wake_at(at),
            None => {}
        }
    }

    /// Attempts time out on the pool's one alarm, which spares each of them a timer.
    fn wake_overdue(&mut self) {
        for (key, call) in &self.calls {
            match self.timeout_of(key) {
                Some(at) if at <= self.cx.now => self.cx.effects.wakers.extend(call.owner.clone()),
                Some(at) => _ = bring_forward(&mut self.next_timeout, at),
                None => {}
            }
        }
    }

    /// Admits or fails waiting requests after a change to an identity or a gate.
    pub(crate) fn reconsider(&mut self) {
        self.dispatch();
        self.review();
    }

    pub(crate) fn add_identity(
        &mut self,
        name: &str,
        tokens: &mut Option<Tokens>,
    ) -> Result<(), ConfigError> {
        let (id, is_new) = self.identities.add(name, tokens.as_ref(), self.cx.now)?;
        self.identities[id].tokens = tokens.take();
        self.report(id, if is_new { Report::Replaced } else { Report::Recovered });
        Ok(())
    }

    pub(crate) fn report(&mut self, id: IdentityId, report: Report) {
        if report == Report::Recovered {
            self.identities[id].end_quarantine();
            self.identities[id].last_failure = None;
            self.identities[id].tokens.as_mut().map(Tokens::forgive);
        }
        for gate in self.gates.iter_mut() {
            gate.report(id, report, &mut self.cx);
        }
        self.cx.effects.changed = true;
        self.reconsider();
    }

    pub(crate) fn shut_down(&mut self) {
        self.shut_down = true;
        self.cx.effects.changed = true;
        self.review();
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        self.shut_down
    }

    pub(crate) fn is_drained(&self) -> bool {
        let in_flight =
            |call: &Call| matches!(call.stage, Stage::Admitted(_, Phase::Sent | Phase::Draining));
        !self.calls.iter().any(|(_, call)| in_flight(call))
            && self.gates.iter().all(|(_, gate)| gate.is_flushed())
    }

    /// How long an abandoned call is taken to run on. `None` before the first answer.
    pub(crate) fn abandoned_hold(&self) -> Option<Duration> {
        self.latencies.abandoned_hold()
    }

    pub(crate) fn wakers(&self) -> impl Iterator<Item = &Waker> {
        self.calls.iter().filter_map(|(_, call)| match &call.stage {
            Stage::Waiting { waker, .. } => waker.as_ref(),
            _ => call.owner.as_ref(),
        })
    }

    pub(crate) fn snapshot(&self) -> PoolSnapshot {
        let now = self.cx.now;
        let in_use = |key| self.queues.iter().any(|(_, queue)| queue.gates.contains(&key));
        let gates: Vec<_> = self.gates.iter().filter(|&(key, _)| in_use(key)).collect();
        let describe = |identity: &Identity| {
            let mut snapshot = IdentitySnapshot {
                name: identity.name.clone().into(),
                in_flight: identity.in_flight,
                limit: gates.iter().filter_map(|(_, gate)| gate.limit(identity, now)).min(),
                signals: identity.signals,
                paused_for: identity.pause_end().filter(|&end| end > now).map(|end| end - now),
                breaker: None,
                quarantined: identity.quarantine_cause(now).is_some(),
                store_is_down: false,
                trouble: identity.trouble(now).cloned(),
            };
            gates.iter().for_each(|(_, gate)| gate.describe(identity, &mut snapshot, now));
            snapshot
        };
        let waiters =
            self.calls.iter().filter(|(_, call)| matches!(call.stage, Stage::Waiting { .. }));
        PoolSnapshot {
            name: self.name.clone(),
            identities: self.identities.iter().map(describe).collect(),
            waiting: self.waiting(),
            oldest_wait: waiters.map(|(_, call)| now - call.entered).max(),
        }
    }

    pub(super) fn waiting(&self) -> usize {
        self.turns.iter().map(|&queue| self.queues[queue].line.len()).sum()
    }

    pub(super) fn remove_gate(&mut self, key: GateKey) {
        for (_, queue) in &mut self.queues {
            queue.gates.retain(|gate| *gate != key);
        }
        let holders = self.calls.iter().filter(|(_, call)| match &call.stage {
            Stage::Admitted(slot, _) => slot.gates.contains(&key),
            _ => false,
        });
        self.orphans.push((key, holders.count()));
        self.drop_unused_orphans();
        self.dispatch();
    }

    #[cold]
    pub(super) fn drop_unused_orphans(&mut self) {
        for (gate, _) in self.orphans.extract_if(.., |&mut (_, slots)| slots == 0) {
            self.cx.effects.discard(self.gates.remove(gate));
        }
    }
}
