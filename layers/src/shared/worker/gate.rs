use super::{
    Handle, Worker,
    advice::Adviser,
    discovery::is_outdated_by,
    link::{Call, Grant, Link},
};
use crate::{
    Pool, Priority,
    admission::{Attempt, Closed, Cx, Fate, Gate, Intent, Report},
    pool::{Identity, IdentityId, IdentitySnapshot, PerIdentity},
    shared::{
        SharedBudget,
        record::{Class, End, Slot, Write, clip, millis},
    },
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};
use tokio::{sync::oneshot, time::Instant};
use uuid::Uuid;

/// A worker that was suspended after asking may have lost its slot, or missed a pause.
const OLDEST_GRANT: Duration = Duration::from_secs(5);

pub(in crate::shared) struct SharedGate(Handle);

impl SharedGate {
    pub(in crate::shared) fn new(pool: &Pool, settings: SharedBudget) -> Self {
        Self(Arc::new(Mutex::new(Worker {
            id: Uuid::new_v4().as_u64_pair().1,
            pool: Arc::downgrade(&pool.0),
            settings,
            joined: 0,
            identities: PerIdentity::new(),
            links: BTreeMap::new(),
            adviser: Adviser::default(),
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

fn class_of(priority: Priority) -> Class {
    if priority == Priority::Interactive { Class::Live } else { Class::Other }
}

impl Gate for SharedGate {
    fn poll(
        &mut self,
        identity: &mut Identity,
        priority: Priority,
        cx: &mut Cx,
    ) -> Result<(), Closed> {
        let mut worker = self.0.lock();
        let scope = worker.poll_scope(&self.0, identity, cx)?;
        worker.adviser.hint = identity.signals.hint.or(worker.adviser.hint);
        let link = worker.links.entry(scope).or_insert_with(|| Link::new(cx.now));
        link.note_pause(identity.pause_end(), cx.now);
        if let Some(failure) = &link.failure {
            identity.last_failure = Some(failure.cause.clone());
        }
        link.poll(class_of(priority), cx.now).inspect_err(|_| worker.schedule(&self.0, cx))
    }

    fn take(&mut self, identity: &Identity, attempt: &mut Attempt) {
        attempt.is_provisional = true;
        if let Some(link) = self.0.lock().link_of(identity.id) {
            link.calls.insert(attempt.serial.0, Call::Offered);
        }
    }

    fn confirm(
        &mut self,
        attempt: &Attempt,
        intent: &Intent<'_>,
        waker: &Waker,
        cx: &mut Cx,
    ) -> Poll<bool> {
        let mut worker = self.0.lock();
        let Some(link) = worker.link_with(attempt) else { return Poll::Ready(false) };
        let is_failing = link.failure.is_some();
        let is_closed =
            is_failing || link.heard.as_ref().is_some_and(|heard| heard.is_closed(cx.now));
        match link.calls.get_mut(&attempt.serial.0) {
            Some(Call::Granted(grant)) => {
                return Poll::Ready(!is_closed && cx.now < grant.asked + OLDEST_GRANT);
            }
            Some(Call::Asking { waker: stored, .. }) => stored.clone_from(waker),
            Some(call @ Call::Offered) if !is_failing => {
                let write = intent.is_write().then(|| Write {
                    request_id: intent.request_id().map(clip),
                    operation: clip(intent.operation()),
                    requests: 1,
                    sent: 0,
                });
                let slot = Slot {
                    id: attempt.serial.0,
                    serial: 0,
                    class: class_of(attempt.priority),
                    write,
                    is_draining: false,
                };
                *call = Call::Asking { slot, waker: waker.clone() };
                worker.schedule(&self.0, cx);
            }
            _ => return Poll::Ready(false),
        }
        Poll::Pending
    }

    fn settle(&mut self, identity: &mut Identity, attempt: &Attempt, fate: Fate, cx: &mut Cx) {
        let worker = &mut *self.0.lock();
        let is_last = worker.links.values().map(|link| link.calls.len()).sum::<usize>() == 1;
        let Some(link) = worker.link_with(attempt) else { return };
        link.last_active = cx.now;
        link.note_pause(identity.pause_end(), cx.now);
        if let Some(Call::Granted(grant)) = link.calls.remove(&attempt.serial.0) {
            if fate.drains {
                let slot = Slot { write: None, is_draining: true, ..grant.slot };
                link.calls.insert(attempt.serial.0, Call::Granted(Grant { slot, ..grant }));
            }
            link.ended.push(End {
                slot: grant.slot,
                verdict: fate.verdict,
                may_have_run: fate.may_have_run,
                runs_on: fate.runs_on,
                took: millis(fate.latency),
                parts: attempt.parts,
                spent_before: grant.spent_before,
                in_use_before: grant.in_use_before,
            });
            // The process may exit as soon as it has its last response.
            if is_last && fate.verdict.is_some() && link.failure.is_none() {
                let (listener, told) = oneshot::channel();
                link.listeners.push(listener);
                cx.hold_reply_for = Some(told);
            }
        }
        worker.schedule(&self.0, cx);
    }

    fn release(&mut self, attempt: &Attempt, cx: &mut Cx) {
        let mut worker = self.0.lock();
        if let Some(link) = worker.link_with(attempt) {
            link.calls.remove(&attempt.serial.0);
            link.is_outdated = true;
            worker.schedule(&self.0, cx);
        }
    }

    fn report(&mut self, id: IdentityId, report: Report, _: &mut Cx) {
        if is_outdated_by(report) {
            self.0.lock().identities.forget(id);
        }
    }

    fn tick(&mut self, identity: &mut Identity, cx: &mut Cx) {
        if let Some(link) = self.0.lock().link_of(identity.id) {
            link.note_pause(identity.pause_end(), cx.now);
        }
    }

    fn keep_alive(&mut self, cx: &mut Cx) {
        self.0.lock().schedule(&self.0, cx);
    }

    fn is_flushed(&self) -> bool {
        self.0.lock().links.values().all(Link::is_flushed)
    }

    fn limit(&self, identity: &Identity, _: Instant) -> Option<usize> {
        Some(self.0.lock().link_of(identity.id)?.heard.as_ref()?.limit)
    }

    fn describe(&self, identity: &Identity, snapshot: &mut IdentitySnapshot, now: Instant) {
        let mut worker = self.0.lock();
        let Some(link) = worker.link_of(identity.id) else { return };
        let pause_end = link.heard.as_ref().and_then(|heard| heard.pause_end());
        snapshot.paused_for =
            snapshot.paused_for.max(pause_end.filter(|&end| now < end).map(|end| end - now));
        snapshot.store_is_down = link.failure.is_some();
        snapshot.trouble =
            link.failure.as_ref().map(|failure| failure.cause.clone()).or(snapshot.trouble.take());
    }
}
