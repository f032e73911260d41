//! What a request's futures tell the pool and ask of it, from entering a queue to the end.

use super::{
    AttemptOutcome, CallId, Confirmation, EntryId, FormedBatch, GateKey, GateSet, QueueKey,
    RequestHead, RequestOptions, SlotUse, State,
    entry::{Entry, EntryKey, Phase, Slot, Stage},
    lanes::Place,
    slots::POLL_CHECK_PERIOD,
};
use crate::{Delivery, Error, Incidental, clock::after, verdict::Verdict};
use http::HeaderValue;
use smol_str::SmolStr;
use std::{mem, task::Waker, time::Duration};
use tokio::time::Instant;

const SENT_TWICE: &str = "a layer between the balancer and a gate sent one admission twice, or \
    after its caller had left; move that layer outside IdentityBalancerLayer";

/// Where an entry stands, as its future sees it.
pub(crate) enum AdmissionStatus {
    Admitted(Admission),
    /// Its slot has gone to a batch of it and others, which the future must have sent.
    Batched(FormedBatch),
    Waiting {
        expires: Option<Instant>,
    },
    Refused(Error),
}

#[derive(Clone)]
pub(crate) struct Admission {
    pub(crate) identity: SmolStr,
    pub(crate) passed: GateSet,
    /// The gates of its queue that do not apply to it.
    pub(crate) skipped: GateSet,
    /// What a gate gave with its [`Confirmation`].
    pub(crate) grant: Option<HeaderValue>,
}

/// What the pool knew of an entry when it ended.
pub(crate) struct EntrySummary {
    pub(crate) call: CallId,
    pub(crate) waited: Duration,
    /// The identity and the latency, if it was sent.
    pub(crate) attempt: Option<(SmolStr, Duration)>,
    /// No identity has had an answer yet, so the pool's settings may be wrong.
    pub(crate) is_unproven: bool,
}

impl State {
    /// Makes an entry. It joins its queue at the first [`poll_entry`](Self::poll_entry).
    pub(crate) fn add_entry(&mut self, queue: QueueKey, options: Box<RequestOptions>) -> EntryId {
        self.last_arrival.0 += 1;
        if let Some(watch) = &options.send_watch {
            watch.note_queued();
        }
        let replay = options.replay.as_ref().filter(|replay| replay.keeps_place);
        let key = self.entries.insert(Entry {
            arrival: self.last_arrival,
            queue,
            entered: self.cx.now,
            skipped: GateSet::new(),
            place: replay.map(|replay| Place::front(replay.call)),
            options,
            resumed: None,
            stage: Stage::Parked,
            waker: None,
            was_polled: false,
            has_lapsed: false,
            is_cancelled: false,
            is_orphan: false,
            slot_timer: None,
        });
        EntryId { key, arrival: self.last_arrival }
    }

    /// Takes the entry as far as it can go now. A slot that this returns counts as used.
    ///
    /// Only a request that has not been handed to any inner layer `may_batch`.
    pub(crate) fn poll_entry(
        &mut self,
        id: EntryId,
        request: &RequestHead<'_>,
        may_batch: bool,
        waker: &Waker,
    ) -> AdmissionStatus {
        let Some(key) = self.key_of(id).filter(|&key| !self.entries[key].is_cancelled) else {
            return AdmissionStatus::Refused(Error::misconfigured(SENT_TWICE));
        };
        let status = loop {
            let entry = &mut self.entries[key];
            match &entry.stage {
                Stage::Parked => self.join_queue(key, request),
                Stage::Waiting(..) => match entry.wait_terms().expires {
                    Some(at) if at <= self.cx.now => self.expire(key),
                    expires => break AdmissionStatus::Waiting { expires },
                },
                Stage::InBatch => match entry.options.limits.deadline {
                    Some(at) if at <= self.cx.now => {
                        return AdmissionStatus::Refused(Error::past_deadline(Delivery::Unknown));
                    }
                    expires => break AdmissionStatus::Waiting { expires },
                },
                Stage::Admitted(_, Phase::Offered | Phase::Confirming) => {
                    if let Some(status) = self.take_offer(key, request, may_batch, waker) {
                        break status;
                    }
                }
                Stage::Refused(_) => {
                    if let Stage::Refused(error) = mem::replace(&mut entry.stage, Stage::Parked) {
                        return AdmissionStatus::Refused(error);
                    }
                }
                _ => return AdmissionStatus::Refused(Error::misconfigured(SENT_TWICE)),
            }
        };
        if !matches!(status, AdmissionStatus::Admitted(_)) {
            self.note_poll(id, waker);
        }
        status
    }

    fn join_queue(&mut self, key: EntryKey, request: &RequestHead<'_>) {
        let entry = &mut self.entries[key];
        // A batch keeps the gates of its members.
        if entry.options.parts == 1 {
            if request.extensions.get::<Incidental>().is_none() {
                self.cx.note_request(entry.options.priority);
            }
            entry.skipped.clear();
            for &gate in &self.queues[entry.queue].gates {
                if !entry.options.required.contains(&gate)
                    && !self.gates[gate].gate.applies_to(request)
                {
                    entry.skipped.push(gate);
                }
            }
        }
        let is_new = entry.place.is_none() && entry.options.replay.is_none();
        if !is_new {
            entry.resumed = Some(self.cx.now).filter(|&now| entry.entered < now);
        }
        let has_reopened = mem::take(&mut entry.has_lapsed) && self.reopen_oldest_offer();
        self.seek_admission(key, is_new);
        if has_reopened {
            self.dispatch();
        }
    }

    /// `None` if the entry has had to give the slot up.
    fn take_offer(
        &mut self,
        key: EntryKey,
        request: &RequestHead<'_>,
        may_batch: bool,
        waker: &Waker,
    ) -> Option<AdmissionStatus> {
        set_if_changed(&mut self.offers.lapses, 0);
        if self.entries[key].options.limits.deadline.is_some_and(|at| at <= self.cx.now) {
            return self.refuse_offer(key);
        }
        let grant = match self.confirm(key, request, waker) {
            Confirmation::Granted(grant) => grant,
            Confirmation::Pending => return Some(AdmissionStatus::Waiting { expires: None }),
            Confirmation::Denied => {
                self.take_slot_back(key);
                return None;
            }
        };
        if may_batch && let Some(batch) = self.form_batch(key) {
            return Some(AdmissionStatus::Batched(batch));
        }
        let entry = &mut self.entries[key];
        if entry.options.send_watch.as_ref().is_some_and(|watch| !watch.try_send()) {
            return self.refuse_offer(key);
        }
        let Stage::Admitted(Slot { attempt, gates }, phase) = &mut entry.stage else { return None };
        (*phase, attempt.admitted) = (Phase::Sent, self.cx.now);
        let identity = &mut self.identities[attempt.identity];
        if entry.options.limits.attempt_timeout > self.queues[entry.queue].settings.attempt_timeout
        {
            let due = after(self.cx.now, entry.options.limits.attempt_timeout);
            identity.long_call_due = identity.long_call_due.max(Some(due));
        }
        let (passed, skipped) = (GateSet::from_slice(gates), GateSet::from_slice(&entry.skipped));
        let admission = Admission { identity: identity.name.clone(), passed, skipped, grant };
        if entry.options.limits.is_caller_driven {
            self.set_slot_timer(key, Some(POLL_CHECK_PERIOD));
        }
        Some(AdmissionStatus::Admitted(admission))
    }

    /// Ends a call whose time ran out before its caller came for the slot.
    fn refuse_offer(&mut self, key: EntryKey) -> Option<AdmissionStatus> {
        self.take_slot_back(key);
        self.refuse(key, Error::past_deadline(Delivery::NotSent), None);
        None
    }

    /// Checks that nothing has closed since the offer was made, and asks each gate.
    fn confirm(&mut self, key: EntryKey, request: &RequestHead<'_>, waker: &Waker) -> Confirmation {
        let Stage::Admitted(Slot { attempt, gates }, phase) = &mut self.entries[key].stage else {
            return Confirmation::Denied;
        };
        let identity = &self.identities[attempt.identity];
        if self.cx.is_shut_down || identity.has_closed_since(attempt, self.cx.now) {
            return Confirmation::Denied;
        }
        let mut grant = None;
        for &gate in gates.iter() {
            match self.gates[gate].gate.confirm(attempt, request, waker, &mut self.cx) {
                Confirmation::Granted(value) => grant = grant.or(value),
                Confirmation::Denied => return Confirmation::Denied,
                Confirmation::Pending => {
                    if mem::replace(phase, Phase::Confirming) == Phase::Offered {
                        let serial = attempt.serial;
                        self.ensure_offer_is_timed(key, serial);
                    }
                    return Confirmation::Pending;
                }
            }
        }
        Confirmation::Granted(grant)
    }

    /// Notes that the entry's caller is still polling, and how to wake it.
    pub(crate) fn note_poll(&mut self, id: EntryId, waker: &Waker) {
        let Some(entry) = self.key_of(id).map(|key| &mut self.entries[key]) else { return };
        entry.was_polled = true;
        match &mut entry.waker {
            Some(stored) => stored.clone_from(waker),
            None => entry.waker = Some(waker.clone()),
        }
    }

    /// Whether a gate that was skipped applies after all, since a layer has changed the request.
    pub(crate) fn applies_now(
        &self,
        id: EntryId,
        gate: GateKey,
        request: &RequestHead<'_>,
    ) -> bool {
        let is_batch = self.key_of(id).is_some_and(|key| self.entries[key].options.parts > 1);
        !is_batch && self.gates[gate].gate.applies_to(request)
    }

    /// Adds a gate to the queue of an entry that was admitted without it, and parks the entry.
    pub(crate) fn add_gate_to_queue(&mut self, id: EntryId, gate: GateKey, keeps_identity: bool) {
        let Some(key) = self.key_of(id) else { return };
        let entry = &mut self.entries[key];
        let Stage::Admitted(slot, Phase::Sent) = &entry.stage else { return };
        if keeps_identity {
            entry.options.pinned = Some(slot.attempt.identity_name.clone());
        }
        entry.options.required = slot.gates.to_vec();
        let queue = &mut self.queues[entry.queue];
        if !queue.gates.contains(&gate) {
            queue.gates.push(gate);
            // Only their own futures can ask whether the gate applies to the waiting requests.
            for other in queue.lanes.iter().flat_map(|lane| lane.entries()).collect::<Vec<_>>() {
                self.leave_lane(other);
                self.wake(other);
            }
        }
        self.undo_send(key);
    }

    /// For an entry that has had to wait for its inner service. Parks it if its identity has closed
    /// or its caller has gone meanwhile, and returns whether it may still be sent.
    pub(crate) fn may_still_send(&mut self, id: EntryId) -> bool {
        let Some(key) = self.key_of(id) else { return false };
        let entry = &self.entries[key];
        let Stage::Admitted(Slot { attempt, .. }, Phase::Sent) = &entry.stage else { return true };
        let has_closed = self.identities[attempt.identity].has_closed_since(attempt, self.cx.now);
        let may_send = !(has_closed || entry.is_cancelled || self.cx.is_shut_down);
        if !may_send {
            self.undo_send(key);
        }
        may_send
    }

    /// Takes back a slot that was given out for sending, when nothing was sent.
    fn undo_send(&mut self, key: EntryKey) {
        if let Some(watch) = &self.entries[key].options.send_watch {
            watch.note_not_run();
        }
        self.take_slot_back(key);
    }

    /// When the entry was sent, unless a gate has put it back in the queue.
    pub(crate) fn sent_at(&self, id: EntryId) -> Option<Instant> {
        match &self.entries[self.key_of(id)?].stage {
            Stage::Admitted(Slot { attempt, .. }, Phase::Sent | Phase::Finished(_))
            | Stage::Released(attempt) => Some(attempt.admitted),
            _ => None,
        }
    }

    /// The entry's caller has gone, while its attempt runs in a task. Returns whether it may have
    /// been sent. If not, it never will be.
    pub(crate) fn cancel(&mut self, id: EntryId) -> bool {
        let Some(key) = self.key_of(id) else { return true };
        self.entries[key].is_cancelled = true;
        self.wake(key);
        self.sent_at(id).is_some()
    }

    /// Publishes what an attempt showed and frees its slot, in one step, so that no request slips
    /// in between a throttle and its pause. The entry stays only if its body is to be drained.
    pub(crate) fn finish(&mut self, id: EntryId, mut outcome: AttemptOutcome) -> EntrySummary {
        let (key, now, sent_at) = (id.key, self.cx.now, self.sent_at(id));
        let entry = &mut self.entries[key];
        let mut summary = EntrySummary {
            call: entry.call(),
            waited: sent_at.unwrap_or(now) - entry.entered,
            attempt: None,
            is_unproven: !self.has_worked,
        };
        let (Stage::Admitted(Slot { attempt, .. }, Phase::Sent | Phase::Finished(_))
        | Stage::Released(attempt)) = &entry.stage
        else {
            self.leave(id);
            return summary;
        };
        let identity = &mut self.identities[attempt.identity];
        identity.observe(outcome.signals);
        (outcome.latency, outcome.signals) = (now - attempt.admitted, identity.signals);
        summary.attempt = Some((identity.name.clone(), outcome.latency));
        if outcome.failure.is_some() {
            identity.last_failure.clone_from(&outcome.failure);
        }
        if let Some(watch) = entry.options.send_watch.as_ref().filter(|_| !outcome.may_have_run()) {
            watch.note_not_run();
        }

        entry.is_orphan = outcome.slot_use != SlotUse::Draining;
        let (idle_timeout, phase) = (entry.options.limits.idle_timeout, entry.phase());
        if phase == Some(Phase::Sent) {
            self.publish(key, &outcome);
        } else {
            // The gates have been told that it was abandoned, but a pause must still be kept.
            identity.finish(attempt, outcome.verdict, &self.cx);
        }
        match outcome.slot_use {
            SlotUse::Draining => self.keep_slot(key, SlotUse::Draining, idle_timeout),
            SlotUse::Abandoned if phase.is_some() => {
                let run_on = self.latencies.run_on().unwrap_or(super::DEFAULT_RUN_ON);
                self.keep_slot(key, SlotUse::Abandoned, run_on);
            }
            _ => self.remove_entry(key),
        }

        if outcome.verdict == Some(Verdict::Answered) {
            set_if_changed(&mut self.has_worked, true);
            self.latencies.record_answer(outcome.latency, now);
        }
        self.dispatch();
        if outcome.verdict.is_some_and(|verdict| verdict != Verdict::Answered) {
            self.review();
        }
        summary
    }

    /// The response body has moved, so its slot is kept for another idle timeout.
    pub(crate) fn renew_drain(&mut self, id: EntryId) {
        if let Some(key) = self.key_of(id) {
            self.keep_slot(key, SlotUse::Draining, self.entries[key].options.limits.idle_timeout);
        }
    }

    /// The entry's guard has gone.
    pub(crate) fn leave(&mut self, id: EntryId) {
        let Some(key) = self.key_of(id) else { return };
        self.abandon(key);
        if self.entries[key].phase() == Some(Phase::Finished(SlotUse::Abandoned)) {
            self.entries[key].is_orphan = true;
        } else {
            self.remove_entry(key);
        }
        self.dispatch();
    }

    pub(super) fn remove_entry(&mut self, key: EntryKey) {
        self.leave_lane(key);
        if let Some(Phase::Offered | Phase::Confirming) = self.entries[key].phase() {
            self.publish(key, &AttemptOutcome::default());
        }
        self.release(key);
        // A batchable request owns a stack, whose last owner must not drop it under the lock.
        if let Some(batchable) = self.entries[key].options.batchable.take() {
            self.cx.effects.discard(batchable);
        }
        self.entries.remove(key);
    }

    pub(super) fn key_of(&self, id: EntryId) -> Option<EntryKey> {
        self.entries.get(id.key).is_some_and(|entry| entry.arrival == id.arrival).then_some(id.key)
    }
}

/// A write makes the other cores fetch its cache line again, even if it changes nothing.
pub(super) fn set_if_changed<T: PartialEq>(place: &mut T, value: T) {
    if *place != value {
        *place = value;
    }
}
