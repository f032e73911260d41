use super::{
    Handle, Worker,
    discovery::is_outdated_by,
    link::{Call, Grant, Link},
    sizing::SharedSizing,
};
use crate::{
    Priority,
    admission::{
        Attempt, AttemptOutcome, Closed, Confirmation, GateContext, Identities, Identity,
        IdentityId, PerIdentity, PoolGate, Report, RequestHead, SlotUse,
    },
    budget::Charge,
    pool::IdentitySnapshot,
    receipt::REQUEST_ID,
    shared::{
        SharedBudget,
        record::{End, Slot, Write, clip},
    },
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, task::Waker, time::Duration};
use tokio::{sync::oneshot, time::Instant};
use uuid::Uuid;

/// A worker that was suspended after asking may have lost its slot, or missed a pause.
const OLDEST_GRANT: Duration = Duration::from_secs(5);

pub(in crate::shared) struct SharedGate(Handle);

impl SharedGate {
    pub(in crate::shared) fn new(settings: SharedBudget) -> Self {
        Self(Arc::new(Mutex::new(Worker {
            id: Uuid::new_v4().as_u64_pair().1,
            settings,
            joined: 0,
            identities: PerIdentity::new(),
            links: BTreeMap::new(),
            sizing: SharedSizing::default(),
            exchanges: 0,
        })))
    }

    pub(in crate::shared) fn resize(&mut self, limit: Option<usize>) {
        let mut worker = self.0.lock();
        worker.settings.concurrency = limit;
        worker.links.values_mut().for_each(|link| link.is_outdated = true);
    }
}

impl Worker {
    fn link_of(&mut self, identity: IdentityId) -> Option<&mut Link> {
        self.links.get_mut(&self.identities.get(identity)?.scope?)
    }

    /// Not by the identity, whose scope may have changed since.
    fn link_with(&mut self, attempt: &Attempt) -> Option<&mut Link> {
        self.links.values_mut().find(|link| link.calls.contains_key(&attempt.serial.0))
    }
}

impl PoolGate for SharedGate {
    fn check(
        &mut self,
        identity: &mut Identity,
        priority: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        let mut worker = self.0.lock();
        let scope = worker.poll_scope(&self.0, identity, cx)?;
        worker.sizing.hint = identity.signals.hint.or(worker.sizing.hint);
        let link = worker.links.entry(scope).or_insert_with(|| Link::new(cx.now));
        link.note_pause(identity.pause_end(), cx.now);
        if let Some(failure) = &link.failure {
            identity.last_failure = Some(failure.cause.clone());
        }
        link.poll(priority, cx.now).inspect_err(|_| worker.schedule(&self.0, cx))
    }

    fn on_admit(&mut self, attempt: &Attempt) {
        if let Some(link) = self.0.lock().link_of(attempt.identity) {
            link.calls.insert(attempt.serial.0, Call::Offered);
        }
    }

    fn confirm(
        &mut self,
        attempt: &Attempt,
        request: &RequestHead<'_>,
        waker: &Waker,
        cx: &mut GateContext,
    ) -> Confirmation {
        let mut worker = self.0.lock();
        let Some(link) = worker.link_with(attempt) else { return Confirmation::Denied };
        let is_failing = link.failure.is_some();
        let is_closed =
            is_failing || link.heard.as_ref().is_some_and(|heard| heard.is_closed(cx.now));
        match link.calls.get_mut(&attempt.serial.0) {
            Some(Call::Granted(grant)) => {
                let is_valid = !is_closed && cx.now < grant.asked + OLDEST_GRANT;
                return if is_valid { Confirmation::Granted(None) } else { Confirmation::Denied };
            }
            Some(Call::Asking { waker: stored, .. }) => stored.clone_from(waker),
            Some(call @ Call::Offered) if !is_failing => {
                let request_id = request.headers.get(&REQUEST_ID).and_then(|id| id.to_str().ok());
                let write = (!request.method.is_safe()).then(|| Write {
                    request_id: request_id.map(clip),
                    operation: clip(request.operation()),
                    requests: 1,
                    sent: 0,
                });
                let slot = Slot {
                    id: attempt.serial.0,
                    serial: 0,
                    priority: attempt.priority,
                    write,
                    is_draining: false,
                };
                *call = Call::Asking { slot, waker: waker.clone() };
                worker.schedule(&self.0, cx);
            }
            _ => return Confirmation::Denied,
        }
        Confirmation::Pending
    }

    fn on_finish(
        &mut self,
        identity: &mut Identity,
        attempt: &Attempt,
        outcome: &AttemptOutcome,
        cx: &mut GateContext,
    ) {
        let worker = &mut *self.0.lock();
        let is_last = worker.links.values().map(|link| link.calls.len()).sum::<usize>() == 1;
        let Some(link) = worker.link_with(attempt) else { return };
        link.last_active = cx.now;
        link.note_pause(identity.pause_end(), cx.now);
        if let Some(Call::Granted(grant)) = link.calls.remove(&attempt.serial.0) {
            if outcome.slot_use == SlotUse::Draining {
                let slot = Slot { write: None, is_draining: true, ..grant.slot };
                link.calls.insert(attempt.serial.0, Call::Granted(Grant { slot, ..grant }));
            }
            link.ended.push(End {
                slot: grant.slot,
                charge: Charge::of(attempt, outcome, grant.spent_before),
                parts: attempt.parts,
                weight: attempt.weight,
                in_use_before: grant.in_use_before,
            });
            // The process may exit as soon as it has its last response.
            if is_last && outcome.verdict.is_some() && link.failure.is_none() {
                let (listener, told) = oneshot::channel();
                link.listeners.push(listener);
                cx.effects.reply_delay = Some(told);
            }
        }
        worker.schedule(&self.0, cx);
    }

    fn on_release(&mut self, attempt: &Attempt, cx: &mut GateContext) {
        let mut worker = self.0.lock();
        if let Some(link) = worker.link_with(attempt) {
            link.calls.remove(&attempt.serial.0);
            link.is_outdated = true;
            worker.schedule(&self.0, cx);
        }
    }

    fn on_report(&mut self, identity: &mut Identity, report: Report, _: &mut GateContext) {
        if is_outdated_by(report) {
            self.0.lock().identities.remove(identity.id);
        }
    }

    fn on_alarm(&mut self, identities: &mut Identities, cx: &mut GateContext) {
        let mut worker = self.0.lock();
        for identity in identities.iter() {
            if let Some(link) = worker.link_of(identity.id) {
                link.note_pause(identity.pause_end(), cx.now);
            }
        }
        worker.schedule(&self.0, cx);
    }

    fn is_flushed(&self) -> bool {
        self.0.lock().links.values().all(Link::is_flushed)
    }

    fn limit(&self, identity: &Identity, _: Instant) -> Option<usize> {
        Some(self.0.lock().link_of(identity.id)?.heard.as_ref()?.limit)
    }

    fn describe(&self, identity: IdentityId, snapshot: &mut IdentitySnapshot, now: Instant) {
        let mut worker = self.0.lock();
        let Some(link) = worker.link_of(identity) else { return };
        let pause_end = link.heard.as_ref().and_then(|heard| heard.pause_end());
        snapshot.paused_for =
            snapshot.paused_for.max(pause_end.filter(|&end| now < end).map(|end| end - now));
        snapshot.store_is_down = link.failure.is_some();
        snapshot.trouble =
            link.failure.as_ref().map(|failure| failure.cause.clone()).or(snapshot.trouble.take());
    }
}
