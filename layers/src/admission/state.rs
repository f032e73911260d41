//! A pool's state, and the life of a call in it.

use super::{
    CallId, Cx, Fate, Intent, QueueHandle, Report,
    call::{Call, CallKey, Phase, Slot, Stage, Terms},
    gate::{GateKey, GateSet, Gates},
    latency::{Latencies, UNINFORMED_HOLD},
    line::Place,
    queue::{Queue, QueueKey},
};
use crate::{
    ConfigError, Error, WaitLimit,
    auth::Tokens,
    classify::{Signals, Verdict},
    clock::{after, bring_forward},
    handle::Handle,
    pool::{Identities, Identity, IdentityId, IdentitySnapshot, PoolSnapshot},
};
use http::HeaderValue;
use slab::Slab;
use smol_str::SmolStr;
use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};
use tokio::{sync::oneshot, time::Instant};

/// What every request writes comes first, so that threads pass few cache lines between them.
#[repr(C)]
pub(crate) struct State {
    pub(super) calls: Slab<Call>,
    last_entry: CallId,
    pub(crate) cx: Cx,
    /// Some identity has had an answer, so the settings are right.
    pub(super) has_worked: bool,
    latencies: Latencies,
    /// The queues that have requests waiting, next to be served first.
    pub(super) turns: VecDeque<QueueKey>,
    pub(crate) name: Arc<str>,
    pub(crate) identities: Identities,
    pub(super) gates: Gates,
    pub(super) queues: Slab<Queue>,
    pub(super) next_review: Option<Instant>,
    pub(super) recent_snapshot: Option<(Instant, Arc<PoolSnapshot>)>,
    pub(super) shut_down: bool,
    abandoned: BTreeSet<(Instant, CallKey)>,
    /// Gates whose layers have gone, kept until their last calls have ended.
    orphans: Vec<GateKey>,
    /// No attempt times out before this.
    next_timeout: Option<Instant>,
}

/// Where a call stands, as its future sees it.
pub(super) enum Standing {
    Admitted(Pass),
    Refused(Error),
    Waiting { deadline: Option<Instant> },
}

/// The future that asks where its call stands.
pub(super) struct Asker<'a> {
    pub(super) intent: Intent<'a>,
    /// Given if the request has yet to leave its admitter, and so can go in a batch.
    pub(super) queue: Option<&'a Handle<QueueHandle>>,
}

pub(super) struct Pass {
    pub(super) identity: SmolStr,
    pub(super) gates: GateSet,
    pub(super) token: Option<HeaderValue>,
    pub(super) timeout: Instant,
}

/// How an attempt ended.
pub(super) struct Ending {
    pub(super) verdict: Option<Verdict>,
    pub(super) signals: Signals,
    pub(super) failure: Option<Arc<str>>,
    /// The slot is freed unless it is to be kept in this phase.
    pub(super) keep: Option<Phase>,
}

/// What the pool knew of a call when it ended.
pub(super) struct Account {
    pub(super) call: CallId,
    pub(super) wait_limit: WaitLimit,
    pub(super) waited: Duration,
    /// The identity and the time it took, if the call held a slot.
    pub(super) attempt: Option<(SmolStr, Duration)>,
    pub(super) unproven: bool,
    pub(super) hold_reply_for: Option<oneshot::Receiver<()>>,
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
        self.orphans.push(key);
        self.drop_unused_orphans();
        self.dispatch();
    }

    #[cold]
    fn drop_unused_orphans(&mut self) {
        let is_held = |gate: &GateKey| {
            self.calls.iter().any(|(_, call)| match &call.stage {
                Stage::Admitted(slot, _) => slot.gates.contains(gate),
                _ => false,
            })
        };
        for gate in self.orphans.extract_if(.., |gate| !is_held(gate)) {
            self.cx.effects.discard(self.gates.remove(gate));
        }
    }

    pub(super) fn enter(&mut self, queue: QueueKey, terms: Terms) -> (CallKey, CallId) {
        let is_new = terms.replay.is_none();
        let entry = self.insert_call(queue, terms);
        self.seek_admission(entry.0, is_new);
        entry
    }

    #[inline]
    pub(super) fn insert_call(&mut self, queue: QueueKey, terms: Terms) -> (CallKey, CallId) {
        self.last_entry.0 += 1;

        let place = terms.replay.as_ref().filter(|r| r.keeps_place).map(|r| Place::front(r.call));
        let key = self.calls.insert(Call {
            entry: self.last_entry,
            queue,
            entered: self.cx.now,
            terms,
            place,
            stage: Stage::Idle,
            owner: None,
        });
        (key, self.last_entry)
    }

    /// Tells a call's future where it stands. A slot that it learns of counts as used from now on.
    pub(super) fn standing(&mut self, key: CallKey, waker: &Waker, asker: &Asker<'_>) -> Standing {
        let mut may_board = true;
        loop {
            let call = &mut self.calls[key];
            let settings = &self.queues[call.queue].settings;
            let is_waiting = matches!(call.stage, Stage::Waiting { .. });
            let deadline = is_waiting.then(|| call.deadline(settings)).flatten();
            match &mut call.stage {
                Stage::Waiting { .. } if deadline.is_some_and(|at| at <= self.cx.now) => {
                    self.expire(key);
                }
                Stage::Waiting { waker: stored, .. } | Stage::Carried { waker: stored } => {
                    match stored {
                        Some(stored) => stored.clone_from(waker),
                        None => *stored = Some(waker.clone()),
                    }
                    return Standing::Waiting { deadline };
                }
                Stage::Admitted(Slot { attempt, gates }, phase @ Phase::Offered) => {
                    let identity = &self.identities[attempt.identity];
                    if self.shut_down || identity.has_closed_since(attempt, self.cx.now) {
                        self.requeue(key);
                        continue;
                    }
                    if attempt.is_provisional {
                        let mut answers = gates.iter().map(|&gate| {
                            self.gates[gate].confirm(attempt, &asker.intent, waker, &mut self.cx)
                        });
                        match answers.find(|answer| *answer != Poll::Ready(true)) {
                            None => attempt.is_provisional = false,
                            Some(Poll::Pending) => return Standing::Waiting { deadline: None },
                            Some(Poll::Ready(_)) => self.requeue(key),
                        }
                        continue;
                    }
                    if let Some((seat, queue)) =
                        call.terms.seat.as_ref().zip(asker.queue.filter(|_| may_board))
                    {
                        let seat = seat.clone();
                        may_board = self.board(key, &seat, queue);
                        continue;
                    }
                    *phase = Phase::Sent;
                    attempt.admitted = self.cx.now;
                    call.owner.get_or_insert_with(|| waker.clone());
                    let timeout = after(self.cx.now, settings.attempt_timeout);
                    if bring_forward(&mut self.next_timeout, timeout) {
                        self.cx.wake_at(timeout);
                    }
                    return Standing::Admitted(Pass {
                        identity: identity.name.clone(),
                        gates: GateSet::from_slice(gates),
                        token: identity
                            .tokens
                            .as_ref()
                            .filter(|_| attempt.is_signed)
                            .and_then(Tokens::header),
                        timeout,
                    });
                }
                stage => {
                    return Standing::Refused(match mem::replace(stage, Stage::Idle) {
                        Stage::Refused(error) => error,
                        other => {
                            *stage = other;
                            Error::misconfigured(SENT_TWICE)
                        }
                    });
                }
            }
        }
    }

    /// Adds a gate to a call's queue, and has the call admitted anew with it.
    pub(super) fn enlist(&mut self, key: CallKey, gate: GateKey, keep_identity: bool) {
        let call = &mut self.calls[key];
        let gates = &mut self.queues[call.queue].gates;
        if !gates.contains(&gate) {
            gates.push(gate);
        }
        if let Stage::Admitted(slot, Phase::Sent) = &call.stage {
            if keep_identity {
                call.terms.pinned = Some(self.identities[slot.attempt.identity].name.clone());
            }
            self.requeue(key);
        }
    }

    /// Whether `key` still refers to the call that entered as `entry`.
    pub(super) fn is_current(&self, key: CallKey, entry: CallId) -> bool {
        self.calls.get(key).is_some_and(|call| call.entry == entry)
    }

    /// When the call's attempt times out, unless a gate has queued it again.
    pub(super) fn timeout_of(&self, key: CallKey) -> Option<Instant> {
        let call = &self.calls[key];
        let Stage::Admitted(slot, Phase::Sent) = &call.stage else { return None };
        Some(after(slot.attempt.admitted, self.queues[call.queue].settings.attempt_timeout))
    }

    /// Publishes what a call showed and frees its slot, in one step.
    pub(super) fn finish(&mut self, key: CallKey, ending: Ending) -> Account {
        let now = self.cx.now;
        let call = &self.calls[key];
        let mut account = Account {
            call: call.id(),
            wait_limit: call.wait_limit(&self.queues[call.queue].settings),
            waited: Duration::ZERO,
            attempt: None,
            unproven: false,
            hold_reply_for: None,
        };
        let Stage::Admitted(Slot { attempt, .. }, Phase::Sent) = &call.stage else {
            account.waited = now - call.entered;
            self.remove_call(key);
            self.dispatch();
            return account;
        };
        let (id, latency) = (attempt.identity, now - attempt.admitted);
        let identity = &mut self.identities[id];
        if attempt.admitted > call.entered {
            account.waited = attempt.admitted - call.entered;
        }
        account.attempt = Some((identity.name.clone(), latency));
        identity.observe(ending.signals);
        if ending.failure.is_some() {
            identity.last_failure = ending.failure;
        }

        let may_have_run = ending.verdict.map_or(ending.keep.is_some(), Verdict::may_have_run);
        let (runs_on, drains) =
            (ending.keep == Some(Phase::Abandoned), ending.keep == Some(Phase::Draining));
        self.settle(key, Fate { verdict: ending.verdict, may_have_run, runs_on, drains, latency });
        if self.cx.hold_reply_for.is_some() {
            account.hold_reply_for = self.cx.hold_reply_for.take();
        }
        match (&mut self.calls[key].stage, ending.keep) {
            (Stage::Admitted(_, phase), Some(keep)) => *phase = keep,
            _ => self.remove_call(key),
        }
        if runs_on {
            let until = now + self.abandoned_hold().unwrap_or(UNINFORMED_HOLD);
            self.abandoned.insert((until, key));
            self.cx.wake_at(until);
            self.cx.effects.depends_on_timer = true;
        }
        self.cx.effects.changed |= self.shut_down;

        self.dispatch();
        match ending.verdict {
            Some(Verdict::Answered) => {
                if !self.has_worked {
                    self.has_worked = true;
                }
                self.latencies.record(latency, now);
            }
            Some(_) => {
                self.review();
                account.unproven = !self.has_worked;
            }
            None => {}
        }
        account
    }

    /// The call's owner has gone.
    pub(super) fn leave(&mut self, key: CallKey, verdict: Option<Verdict>) {
        let ending = Ending {
            verdict,
            signals: Signals::default(),
            failure: None,
            keep: verdict.is_none().then_some(Phase::Abandoned),
        };
        self.cx.effects.changed |= self.shut_down;
        self.finish(key, ending);
    }

    /// Takes back a slot that was not used, and puts the call back in its place.
    fn requeue(&mut self, key: CallKey) {
        self.settle(key, Fate::UNUSED);
        self.release(key);
        self.cx.effects.changed |= self.shut_down;
        let call = &mut self.calls[key];
        call.place = call.place.or(Some(Place::front(call.id())));
        self.seek_admission(key, false);
    }

    fn settle(&mut self, key: CallKey, fate: Fate) {
        let call = &self.calls[key];
        let Stage::Admitted(Slot { attempt, gates }, _) = &call.stage else { return };
        let identity = &mut self.identities[attempt.identity];
        identity.settle(attempt, fate.verdict, &self.cx);
        for &gate in gates {
            self.gates[gate].settle(identity, attempt, fate, &mut self.cx);
        }
        if call.terms.lease.as_ref().is_some_and(|lease| lease.end_attempt(fate.may_have_run)) {
            self.reroute_leases(attempt.identity);
        }
    }

    fn release(&mut self, key: CallKey) {
        let stage = &mut self.calls[key].stage;
        if let Stage::Admitted(Slot { attempt, gates }, _) = stage {
            self.identities[attempt.identity].in_flight -= 1;
            gates.iter().for_each(|&gate| self.gates[gate].release(attempt, &mut self.cx));
            *stage = Stage::Idle;
        }
        if !self.orphans.is_empty() {
            self.drop_unused_orphans();
        }
    }

    fn remove_call(&mut self, key: CallKey) {
        match self.calls[key].stage {
            Stage::Waiting { .. } => drop(self.leave_line(key)),
            Stage::Admitted(_, Phase::Offered) => self.settle(key, Fate::UNUSED),
            _ => {}
        }
        self.release(key);
        let seat = self.calls.remove(key).terms.into_seat().and_then(Arc::into_inner);
        // A seat owns a stack, whose last owner must not drop it under the lock.
        seat.into_iter().for_each(|seat| self.cx.effects.discard(seat));
    }
}

pub(super) const SENT_TWICE: &str = "a layer between the balancer and a gate sent one admission \
    twice, or after its caller had left; move that layer outside IdentityBalancerLayer";
