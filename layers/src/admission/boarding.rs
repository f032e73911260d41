//! Lets a request that has been offered a slot share it with others from its lane.
//!
//! The slot moves to a new call, the batch. Its passengers keep their entries, so that any that
//! turn out not to have run can go back to their places.

use super::{
    CallId, Claim, QueueHandle, State,
    call::{CallKey, Stage, Terms},
    line::{LaneKey, Place},
};
use crate::{
    Error, ErrorKind, Pool, Priority, WaitLimit, batch::Seat, classify::Classify, handle::Handle,
};
use parking_lot::Mutex;
use std::{mem, sync::Arc, time::Duration};

/// How far down a lane to look for passengers, since this runs under the lock.
const FARTHEST: usize = 2048;

/// A batch that has a slot, and is yet to be sent.
pub(crate) struct Departure {
    pub(crate) slot: Reserved,
    pub(crate) passengers: Vec<Passenger>,
    pub(crate) priority: Priority,
    pub(crate) pool: Pool,
    pub(crate) classifier: Arc<dyn Classify>,
}

/// A request extension that carries a slot, for the admitter to use in place of a new one.
#[derive(Clone)]
pub(crate) struct Reserved(Arc<Mutex<Option<Claim>>>);

/// A request in a batch. Dropping it sends it back to its place, or else fails it as unknown.
pub(crate) struct Passenger {
    pub(crate) seat: Arc<Seat>,
    pub(crate) call: CallId,
    pub(crate) wait_limit: WaitLimit,
    pub(crate) waited: Duration,
    pub(crate) may_have_run: bool,
    pool: Pool,
    entry: (CallKey, CallId),
    goes_alone: bool,
}

impl State {
    /// Starts a batch with the slot that the call is offered, if others wait that can share it.
    /// Returns whether it did.
    pub(super) fn board(&mut self, key: CallKey, seat: &Seat, queue: &Handle<QueueHandle>) -> bool {
        let priority = self.calls[key].terms.priority;
        let Ok(route) = self.route(key) else { return false };
        let lane = self.queues[queue.key].line.calls_in(LaneKey { priority, route });
        // What is left for the other slots, when they come free, is about as much.
        let slots: usize = self.identities.iter().map(|identity| identity.in_flight).sum();
        let most = (2 * lane.len()).div_ceil(slots.max(1));
        let seated = |key: CallKey| Some((key, self.calls[key].terms.seat.as_deref()?));
        let others = seat.choose(lane.take(FARTHEST).filter_map(seated), most, priority);
        if others.is_empty() {
            return false;
        }

        let parts = u16::try_from(others.len() + 1).unwrap_or(u16::MAX);
        let mut terms = Terms::default();
        terms.parts = parts;
        terms.priority = priority;
        // With no time to wait, a batch that loses its slot lets its passengers go back.
        terms.wait_limit = Some(WaitLimit::Total(Duration::ZERO));
        terms.pinned = self.calls[key].terms.pinned.clone();
        let batch = self.insert_call(queue.key, terms);
        self.calls[batch.0].stage = mem::replace(&mut self.calls[key].stage, Stage::Idle);
        if let Stage::Admitted(slot, _) = &mut self.calls[batch.0].stage {
            slot.attempt.parts = parts;
        }
        let passengers = [key].into_iter().chain(others);
        let departure = Departure {
            slot: Reserved(Arc::new(Mutex::new(Some(Claim::of(queue.clone(), batch))))),
            passengers: passengers.filter_map(|key| self.take_aboard(key, &queue.pool)).collect(),
            priority,
            pool: queue.pool.clone(),
            classifier: queue.settings.classifier.clone(),
        };
        self.cx.effects.jobs.push(seat.depart(departure));
        true
    }

    fn take_aboard(&mut self, key: CallKey, pool: &Pool) -> Option<Passenger> {
        let seat = self.calls[key].terms.seat.clone()?;
        let waker = self.leave_line(key);
        let call = &mut self.calls[key];
        call.stage = Stage::Carried { waker };
        Some(Passenger {
            seat,
            call: call.id(),
            wait_limit: call.wait_limit(&self.queues[call.queue].settings),
            waited: self.cx.now - call.entered,
            may_have_run: false,
            pool: pool.clone(),
            entry: (key, call.entry),
            goes_alone: true,
        })
    }

    fn put_back(&mut self, key: CallKey, alone: bool) {
        let call = &mut self.calls[key];
        if let Stage::Carried { waker } = mem::replace(&mut call.stage, Stage::Idle) {
            self.cx.effects.wakers.extend(waker);
        }
        self.cx.effects.discard(call.terms.seat.take_if(|_| alone));
        call.place = call.place.or(Some(Place::front(call.id())));
        self.seek_admission(key, false);
    }
}

impl Reserved {
    /// The claim, the first time that the queue which granted it asks.
    pub(super) fn take(&self, queue: &QueueHandle) -> Option<Claim> {
        let claim = self.0.lock().take();
        claim.filter(|claim| std::ptr::eq(&*claim.queue, queue))
    }
}

impl Passenger {
    /// The request did not run. It waits again, from the place that it had.
    pub(crate) fn go_back(mut self, alone: bool) {
        (self.may_have_run, self.goes_alone) = (false, alone);
    }
}

impl Drop for Passenger {
    fn drop(&mut self) {
        if self.may_have_run {
            let message = "the task that sent its batch was stopped";
            return self.seat.answer(|| Err(Error::unknown(ErrorKind::Transport, message)));
        }
        let (key, id) = self.entry;
        self.pool.0.with(|state| {
            if state.is_current(key, id) {
                state.put_back(key, self.goes_alone);
            }
        });
    }
}
