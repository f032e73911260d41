//! Matches waiting requests with identities that can take them.

use super::{
    Attempt, Closed, State,
    call::{CallKey, Phase, Slot, Stage},
    line::{LaneKey, Line, Place, Route},
    queue::QueueKey,
};
use crate::{
    Error, ErrorKind, Priority,
    balance::Candidates,
    pool::{Identity, IdentityId},
};
use smallvec::SmallVec;
use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
    thread,
};

/// The identities that can take a request.
type Open = SmallVec<[IdentityId; 12]>;

impl State {
    /// Admits an idle call, or refuses it, or puts it in line.
    pub(super) fn seek_admission(&mut self, key: CallKey, is_new: bool) {
        let route = match self.route(key) {
            Ok(route) => route,
            Err(error) => return self.refuse(key, error, None),
        };
        let call = &self.calls[key];
        let (queue, priority) = (call.queue, call.terms.priority);
        let nobody_ahead = self.turns.is_empty();
        if nobody_ahead {
            if let Some(identity) = self.first_choice(queue, priority, route) {
                return self.admit(key, identity, false);
            }
            let open = self.find_open(queue, priority, |_, id| route.allows(id));
            if !open.is_empty() {
                return self.admit_by_strategy(key, &open);
            }
        }

        let (call, queue) = (&mut self.calls[key], &mut self.queues[queue]);
        let (id, fairness) = (call.id(), call.terms.fairness);
        let place =
            *call.place.get_or_insert_with(|| queue.line.next_place(priority, fairness, id));
        if is_new && queue.line.len() == 0 {
            queue.stall_logged = false;
        }
        let lane = LaneKey { priority, route };
        // Whatever stops the rest of a lane stops a new request too. One that is back may have
        // freed a slot.
        let is_stuck = nobody_ahead || (is_new && queue.line.has(lane));
        self.join_line(key, lane, place, None);
        if !is_stuck {
            self.dispatch();
        }
        self.review_newcomer(key, is_new);
    }

    /// Admits waiting requests until none can be. Queues take turns.
    #[inline]
    pub(crate) fn dispatch(&mut self) {
        let mut unserved = 0;
        while unserved < self.turns.len() && !self.shut_down {
            let queue = self.turns[0];
            // Rotating one queue would still write to memory that the threads share.
            if self.turns.len() > 1 {
                self.turns.rotate_left(1);
            }
            unserved = if self.serve_one(queue) { 0 } else { unserved + 1 };
        }
    }

    fn serve_one(&mut self, queue: QueueKey) -> bool {
        for priority in self.queues[queue].line.priorities() {
            let mut open = self.find_open(queue, priority, |line, id| line.wants(priority, id));
            let line = &mut self.queues[queue].line;
            let usable = |route: Route| open.iter().any(|&id| route.allows(id));
            let Some((place, key, route)) = line.first(priority, usable) else { continue };

            if !self.follow_lease(key) {
                self.queues[queue].line.serve(priority, place);
                open.retain(|id| route.allows(*id));
                self.admit_by_strategy(key, &open);
            }
            return true;
        }
        false
    }

    /// Moves a waiting call whose lease has gained or lost an identity. Returns whether it did.
    fn follow_lease(&mut self, key: CallKey) -> bool {
        let call = &self.calls[key];
        let (Some(_), &Stage::Waiting { lane, place, .. }) = (&call.terms.lease, &call.stage)
        else {
            return false;
        };
        match self.route(key) {
            Ok(route) if route == lane.route => return false,
            Ok(route) => {
                let waker = self.leave_line(key);
                self.join_line(key, LaneKey { route, ..lane }, place, waker);
            }
            Err(error) => self.refuse(key, error, None),
        }
        true
    }

    /// Frees the calls that wait for `identity` because of a lease that has left it.
    pub(super) fn reroute_leases(&mut self, identity: IdentityId) {
        let lanes = self.turns.iter().flat_map(|&queue| self.queues[queue].line.lanes());
        let pinned = lanes.filter(|(lane, _)| lane.route == Route::Only(identity));
        for key in pinned.flat_map(|(_, calls)| calls).collect::<Vec<_>>() {
            self.follow_lease(key);
        }
    }

    pub(super) fn route(&self, key: CallKey) -> Result<Route, Error> {
        if self.shut_down {
            return Err(super::patience::shut_down());
        }
        let terms = &self.calls[key].terms;
        let leased = terms.lease.as_ref().and_then(|lease| lease.name());
        let avoid = terms.replay.as_ref().and_then(|replay| replay.avoid.as_ref());
        let no_identity = |message| Error::not_sent(ErrorKind::NoIdentity, message);
        match (terms.pinned.as_ref().or(leased.as_ref()), avoid) {
            (Some(name), Some(avoid)) if name == avoid => {
                Err(no_identity(format!("identity `{name}` was rejected")))
            }
            (Some(name), _) => {
                self.identities.named(name).map(Route::Only).map_err(|e| no_identity(e.to_string()))
            }
            (None, Some(name)) => Ok(self.identities.named(name).map_or(Route::Any, Route::Except)),
            (None, None) => Ok(Route::Any),
        }
    }

    /// The best of all identities, if it can take a request now: it is then the best of those that can.
    fn first_choice(
        &mut self,
        queue: QueueKey,
        priority: Priority,
        route: Route,
    ) -> Option<IdentityId> {
        // Until the first answer every identity is polled, so that they sign in together.
        if !self.has_worked || route != Route::Any || !self.queues[queue].is_ranked {
            return None;
        }
        let best = self.choose(queue, None).ok()??;
        self.poll_open(queue, best, priority).then_some(best)
    }

    /// The identities that can take a request now. One that is not `wanted` is not polled, since that
    /// would sign it in.
    fn find_open(
        &mut self,
        queue: QueueKey,
        priority: Priority,
        wanted: impl Fn(&Line, IdentityId) -> bool,
    ) -> Open {
        let mut open = Open::new();
        for id in self.identities.ids() {
            if wanted(&self.queues[queue].line, id) && self.poll_open(queue, id, priority) {
                open.push(id);
            }
        }
        open
    }

    /// Sets the alarm if time will open the identity. The first obstacle is enough: the others are
    /// looked at when it has gone.
    #[inline]
    fn poll_open(&mut self, queue: QueueKey, id: IdentityId, priority: Priority) -> bool {
        let (queue, now) = (&self.queues[queue], self.cx.now);
        let state = self.identities.poll_in_service(id, now).and_then(|()| {
            let identity = &mut self.identities[id];
            identity.poll_pause(queue.settings.pause_cap, now)?;
            let mut gates = queue.gates.iter();
            gates.try_for_each(|&gate| self.gates[gate].poll(identity, priority, &mut self.cx))
        });
        if let Err(Closed { recheck: Some(at), .. }) = state {
            self.cx.wake_at(at);
        }
        state.is_ok()
    }

    /// All that keeps an identity from taking a request.
    pub(super) fn poll_identity(
        &mut self,
        queue: QueueKey,
        id: IdentityId,
        priority: Priority,
    ) -> Result<(), Closed> {
        self.identities.poll_in_service(id, self.cx.now)?;
        let (queue, identity) = (&self.queues[queue], &mut self.identities[id]);
        let pause = identity.poll_pause(queue.settings.pause_cap, self.cx.now);
        let gates =
            queue.gates.iter().map(|&gate| self.gates[gate].poll(identity, priority, &mut self.cx));
        gates.chain([pause]).filter_map(Result::err).reduce(Closed::and).map_or(Ok(()), Err)
    }

    fn admit_by_strategy(&mut self, key: CallKey, open: &[IdentityId]) {
        match self.choose(self.calls[key].queue, Some(open)) {
            Ok(Some(identity)) => self.admit(key, identity, false),
            _ => self.refuse(key, Error::misconfigured("the balancing strategy panicked"), None),
        }
    }

    /// Asks the strategy, about the `open` identities or else about all.
    fn choose(
        &mut self,
        queue: QueueKey,
        open: Option<&[IdentityId]>,
    ) -> thread::Result<Option<IdentityId>> {
        let among = open.unwrap_or(self.identities.members());
        let (queue, first) = (&mut self.queues[queue], among.first().copied());
        if among.len() < 2 {
            return Ok(first);
        }
        let limit = |identity: &Identity| {
            let gates = queue.gates.iter();
            gates.filter_map(|&gate| self.gates[gate].limit(identity, self.cx.now)).min()
        };
        let candidates = Candidates::new(among, &self.identities, &limit, self.cx.now);
        // This may be running in another request's future, or in its destructor.
        catch_unwind(AssertUnwindSafe(|| queue.strategy.pick(candidates).map(|c| c.id()).or(first)))
    }

    /// Takes every gate of the call's queue for `identity`.
    pub(super) fn admit(&mut self, key: CallKey, identity: IdentityId, forced: bool) {
        self.wake(key);
        let call = &mut self.calls[key];
        let mut attempt = Attempt {
            identity,
            serial: self.cx.take_serial(),
            admitted: self.cx.now,
            call: call.id(),
            priority: call.terms.priority,
            in_flight: self.identities[identity].in_flight + 1,
            parts: call.terms.parts,
            forced,
            is_provisional: false,
            is_signed: false,
        };
        let identity = &mut self.identities[identity];
        identity.begin(&attempt);
        let gates = self.queues[call.queue].gates.clone();
        for &gate in &gates {
            self.gates[gate].take(identity, &mut attempt);
        }
        if let Some(lease) = &call.terms.lease {
            lease.begin_attempt(&identity.name);
        }
        call.stage = Stage::Admitted(Slot { attempt, gates }, Phase::Offered);
    }

    /// Takes a call out of line, if it is in one, and has its future polled.
    pub(super) fn wake(&mut self, key: CallKey) {
        if let Some(waker) = self.leave_line(key) {
            self.cx.effects.wakers.push(waker);
        }
    }

    fn join_line(&mut self, key: CallKey, lane: LaneKey, place: Place, waker: Option<Waker>) {
        let call = &mut self.calls[key];
        let line = &mut self.queues[call.queue].line;
        if line.len() == 0 {
            self.turns.push_back(call.queue);
        }
        line.insert(lane, call.terms.fairness, place, key);
        call.stage = Stage::Waiting { lane, place, waker };
    }

    #[inline]
    pub(super) fn leave_line(&mut self, key: CallKey) -> Option<Waker> {
        let call = &mut self.calls[key];
        let Stage::Waiting { lane, place, waker } = &mut call.stage else { return None };
        let queue = &mut self.queues[call.queue];
        queue.line.remove(*lane, call.terms.fairness, *place, key);
        if queue.line.len() == 0 {
            self.turns.retain(|&other| other != call.queue);
        }
        let waker = mem::take(waker);
        call.stage = Stage::Idle;
        waker
    }
}
