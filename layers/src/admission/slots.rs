//! Takes slots and gives them back, and tells the gates of each step.

use super::{
    Attempt, AttemptOutcome, GateSet, IdentityId, SlotUse, State,
    entry::{EntryKey, Phase, Slot, Stage},
};
use crate::clock::after;
use std::{mem, time::Duration};

/// How often a caller that must poll its own attempt is asked to show that it still does.
pub(super) const POLL_CHECK_PERIOD: Duration = Duration::from_secs(1);

impl State {
    /// Offers the entry a slot of `identity`.
    pub(super) fn admit(&mut self, key: EntryKey, identity: IdentityId, is_forced: bool) {
        let was_waiting = self.leave_lane(key);
        let (entry, identity) = (&mut self.entries[key], &mut self.identities[identity]);
        let priority = entry.options.priority;
        let attempt = Attempt {
            call: entry.call(),
            parts: entry.options.parts,
            weight: entry.options.weight,
            is_forced,
            ..identity.next_attempt(priority, &mut self.cx)
        };
        identity.begin(&attempt);
        let mut gates = GateSet::from_slice(&self.queues[entry.queue].gates);
        if !entry.skipped.is_empty() {
            gates.retain(|key| !entry.skipped.contains(key));
        }
        for &key in &gates {
            self.gates[key].gate.on_admit(&attempt);
        }
        if let Some(lease) = &entry.options.lease {
            lease.begin_attempt(&identity.name);
        }
        let serial = attempt.serial;
        entry.stage = Stage::Admitted(Slot { attempt, gates }, Phase::Offered);
        entry.was_polled = false;
        if was_waiting {
            self.wake(key);
            self.time_offer(key, serial);
        }
    }

    /// Takes back a slot that was not used, and parks the entry.
    pub(super) fn take_slot_back(&mut self, key: EntryKey) {
        self.publish(key, &AttemptOutcome::default());
        self.release(key);
        self.entries[key].keep_place();
    }

    /// Tells the identity, the gates and the lease how the entry's attempt has ended.
    pub(super) fn publish(&mut self, key: EntryKey, outcome: &AttemptOutcome) {
        let entry = &self.entries[key];
        let Stage::Admitted(Slot { attempt, gates }, _) = &entry.stage else { return };
        let identity = &mut self.identities[attempt.identity];
        identity.finish(attempt, outcome.verdict, &self.cx);
        for &key in gates {
            self.gates[key].gate.on_finish(identity, attempt, outcome, &mut self.cx);
        }
        let lease = entry.options.lease.as_ref();
        if lease.is_some_and(|lease| lease.end_attempt(outcome.may_have_run())) {
            self.reroute_leases(attempt.identity);
        }
    }

    /// Frees the entry's slot, if it has one, and parks the entry.
    pub(super) fn release(&mut self, key: EntryKey) {
        self.set_slot_timer(key, None);
        let stage = &mut self.entries[key].stage;
        let Stage::Admitted(Slot { attempt, gates }, _) = stage else { return };
        self.identities[attempt.identity].in_flight -= 1;
        for &key in gates.iter() {
            self.gates[key].gate.on_release(attempt, &mut self.cx);
            if let Some(slots) = &mut self.gates[key].slots_until_dropped {
                *slots -= 1;
                if *slots == 0 {
                    self.cx.effects.discard(self.gates.remove(key));
                }
            }
        }
        *stage = Stage::Parked;
        if self.cx.is_shut_down {
            self.cx.effects.has_changed = true;
        }
    }

    /// Keeps the slot of a finished attempt for `slot_use`, for at most this long.
    pub(super) fn keep_slot(&mut self, key: EntryKey, slot_use: SlotUse, time: Duration) {
        if let Stage::Admitted(_, phase) = &mut self.entries[key].stage {
            *phase = Phase::Finished(slot_use);
            self.set_slot_timer(key, Some(time));
        }
        if self.cx.is_shut_down {
            self.cx.effects.has_changed = true;
        }
    }

    /// Ends an attempt whose reply nobody will hear in time. The server's time must be estimated.
    pub(super) fn abandon(&mut self, key: EntryKey) {
        let Stage::Admitted(Slot { attempt, .. }, Phase::Sent) = &self.entries[key].stage else {
            return;
        };
        let (latency, slot_use) = (self.cx.now - attempt.admitted, SlotUse::Abandoned);
        let signals = self.identities[attempt.identity].signals;
        self.latencies.record_abandoned(latency);
        self.publish(key, &AttemptOutcome { latency, signals, slot_use, ..Default::default() });
        self.keep_slot(key, slot_use, self.latencies.run_on().unwrap_or(super::DEFAULT_RUN_ON));
    }

    pub(super) fn set_slot_timer(&mut self, key: EntryKey, delay: Option<Duration>) {
        let timer = &mut self.entries[key].slot_timer;
        if let Some(at) = timer.take() {
            self.slot_timers.remove(&(at, key));
        }
        if let Some(delay) = delay {
            let at = *timer.insert(after(self.cx.now, delay));
            self.slot_timers.insert((at, key));
            self.cx.wake_at(at);
            self.cx.effects.needs_timer = true;
        }
    }

    pub(super) fn run_slot_timers(&mut self) {
        while let Some(&(at, key)) = self.slot_timers.first() {
            if self.cx.now < at {
                return self.cx.wake_at(at);
            }
            self.set_slot_timer(key, None);
            let entry = &mut self.entries[key];
            match &entry.stage {
                Stage::Admitted(_, Phase::Sent) if mem::take(&mut entry.was_polled) => {
                    self.wake(key);
                    self.set_slot_timer(key, Some(POLL_CHECK_PERIOD));
                }
                Stage::Admitted(_, Phase::Sent) => self.abandon(key),
                _ if entry.is_orphan => self.remove_entry(key),
                Stage::Admitted(slot, _) => {
                    let attempt = slot.attempt.clone();
                    self.release(key);
                    self.entries[key].stage = Stage::Released(attempt);
                }
                _ => {}
            }
        }
    }
}
