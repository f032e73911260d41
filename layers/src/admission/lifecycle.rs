//! The life of a call in its pool: it enters, learns of its slot, and ends.

use super::{
    CallId, Fate, Intent, QueueHandle, State,
    call::{Call, CallKey, Phase, Slot, Stage, Terms},
    gates::{GateKey, GateSet},
    latency::UNINFORMED_HOLD,
    line::Place,
    queue::QueueKey,
};
use crate::{
    Error, WaitLimit,
    auth::Tokens,
    classify::{Signals, Verdict},
    clock::{after, bring_forward},
    handle::Handle,
};
use http::HeaderValue;
use smol_str::SmolStr;
use std::{
    mem,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};
use tokio::{sync::oneshot, time::Instant};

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
                        gates: gates.clone(),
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

    /// The same, and its caller has not left, so that its queue is still there.
    pub(super) fn is_awaited(&self, key: CallKey, entry: CallId) -> bool {
        self.is_current(key, entry)
            && !matches!(
                self.calls[key].stage,
                Stage::Admitted(_, Phase::Abandoned | Phase::Draining)
            )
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
        // Most calls have not waited, and subtracting instants is slow for code under the lock.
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
            for (orphan, slots) in &mut self.orphans {
                *slots -= usize::from(gates.contains(orphan));
            }
            *stage = Stage::Idle;
        }
        if !self.orphans.is_empty() {
            self.drop_unused_orphans();
        }
    }

    pub(super) fn remove_call(&mut self, key: CallKey) {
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
