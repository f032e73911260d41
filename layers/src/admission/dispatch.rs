//! Matches waiting requests with identities that can take them.

use super::{
    Candidates, Closed, Identity, IdentityId, QueueKey, Severity, State,
    entry::{EntryKey, Stage},
    lanes::{LaneKey, Place, Route},
    lifecycle::set_if_changed,
    wait_policy::REVIEW_SPACING,
};
use crate::{Error, ErrorKind};
use smallvec::SmallVec;
use std::{
    ops::ControlFlow,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

/// The identities that can take a request.
type Open = SmallVec<[IdentityId; 12]>;

impl State {
    /// Admits a parked entry, or refuses it, or puts it in its queue.
    pub(super) fn seek_admission(&mut self, key: EntryKey, is_new: bool) {
        let route = match self.route(key) {
            Ok(route) => route,
            Err(error) => return self.refuse(key, error, None),
        };
        let entry = &self.entries[key];
        let (queue, priority) = (entry.queue, entry.options.priority);
        let lane = LaneKey { priority, route, skipped: entry.skipped.clone() };
        let is_nobody_ahead = self.turns.is_empty();
        if is_nobody_ahead {
            if let Some(identity) = self.first_choice(queue, &lane) {
                return self.admit(key, identity, false);
            }
            let open = self.find_open(queue, &lane);
            if !open.is_empty() {
                return self.admit_by_strategy(key, &open);
            }
        }

        let (entry, queue) = (&mut self.entries[key], &mut self.queues[queue]);
        let (call, fairness) = (entry.call(), entry.options.fairness);
        let place =
            *entry.place.get_or_insert_with(|| queue.lanes.next_place(priority, fairness, call));
        if is_new && queue.lanes.len() == 0 {
            queue.has_logged_stall = false;
        }
        // Whatever stops the rest of a lane stops a new request too. A request that has been in
        // the queue before may have just given a slot back.
        let must_wait = is_nobody_ahead || (is_new && queue.lanes.get(&lane).is_some());
        self.join_lane(key, lane, place);
        if !must_wait {
            self.dispatch();
        }
        self.review_newcomer(key, is_new);
    }

    /// Admits waiting requests until none can be. Queues take turns.
    pub(crate) fn dispatch(&mut self) {
        let (mut unserved, mut last) = (0, None);
        while unserved < self.turns.len() && !self.cx.is_shut_down {
            let queue = self.turns[0];
            if self.turns.len() > 1 {
                self.turns.rotate_left(1);
            }
            unserved = if self.serve_one(queue, &mut last) { 0 } else { unserved + 1 };
        }
    }

    /// `last` is the lane that was last served, and the identities that were open to it. An admission
    /// opens no gate, so only those need another look.
    fn serve_one(&mut self, queue: QueueKey, last: &mut Option<(QueueKey, LaneKey, Open)>) -> bool {
        for key in self.queues[queue].lanes.heads() {
            let Stage::Waiting(lane, place) = &self.entries[key].stage else { continue };
            let (lane, place) = (lane.clone(), *place);
            let open = match last.take_if(|last| last.0 == queue && last.1 == lane) {
                Some((.., mut open)) => {
                    open.retain(|id| self.is_open(queue, &lane, *id));
                    open
                }
                None => self.find_open(queue, &lane),
            };
            if open.is_empty() {
                continue;
            }
            if !self.follow_lease(key) {
                self.queues[queue].lanes.note_served(lane.priority, place);
                self.admit_by_strategy(key, &open);
            }
            *last = Some((queue, lane, open));
            return true;
        }
        false
    }

    /// Moves a waiting entry whose lease has gained or lost an identity. Returns whether it did.
    fn follow_lease(&mut self, key: EntryKey) -> bool {
        let entry = &self.entries[key];
        let (Some(_), Stage::Waiting(lane, place)) = (&entry.options.lease, &entry.stage) else {
            return false;
        };
        match self.route(key) {
            Ok(route) if route == lane.route => return false,
            Ok(route) => {
                let (lane, place) = (LaneKey { route, ..lane.clone() }, *place);
                self.leave_lane(key);
                self.join_lane(key, lane, place);
            }
            Err(error) => self.refuse(key, error, None),
        }
        true
    }

    /// Frees the entries that wait for `identity` because of a lease that has left it.
    pub(super) fn reroute_leases(&mut self, identity: IdentityId) {
        let lanes = self.turns.iter().flat_map(|&queue| self.queues[queue].lanes.iter());
        let pinned = lanes.filter(|lane| lane.key.route == Route::Only(identity));
        for key in pinned.flat_map(|lane| lane.entries()).collect::<Vec<_>>() {
            self.follow_lease(key);
        }
    }

    pub(super) fn route(&self, key: EntryKey) -> Result<Route, Error> {
        if self.cx.is_shut_down {
            return Err(Error::shut_down());
        }
        let options = &self.entries[key].options;
        let leased = options.lease.as_ref().and_then(|lease| lease.name());
        let avoid = options.replay.as_ref().and_then(|replay| replay.avoid.as_ref());
        let no_identity = |message| Error::not_sent(ErrorKind::NoIdentity, message);
        match (options.pinned.as_ref().or(leased.as_ref()), avoid) {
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

    /// The best of all identities, if it is open. That spares checking the gates of the others.
    fn first_choice(&mut self, queue: QueueKey, lane: &LaneKey) -> Option<IdentityId> {
        // Until the first answer every identity is checked, so that they sign in together.
        if !self.has_worked || lane.route != Route::Any || !self.queues[queue].is_ranked {
            return None;
        }
        let best = self.choose(queue, None).ok()??;
        (self.is_open(queue, lane, best) && !self.identities[best].is_last_resort).then_some(best)
    }

    fn find_open(&mut self, queue: QueueKey, lane: &LaneKey) -> Open {
        let allowed = self.identities.ids().filter(|&id| lane.route.allows(id));
        allowed.filter(|&id| self.is_open(queue, lane, id)).collect()
    }

    /// Stops at the first obstacle, and sets the alarm if time will remove it.
    fn is_open(&mut self, queue: QueueKey, lane: &LaneKey, id: IdentityId) -> bool {
        let first = self.visit_obstacles(queue, lane, id, |closed| {
            ControlFlow::Break((closed.severity, closed.recheck))
        });
        let ControlFlow::Break((severity, recheck)) = first else { return true };
        match recheck {
            Some(at) if self.cx.now < at => self.cx.wake_at(at),
            // A gate that is still closed at the time that it gave must not make the pool spin.
            Some(_) => self.cx.wake_at(self.cx.now + REVIEW_SPACING),
            None => {}
        }
        if severity == Severity::Refused {
            self.review_at(self.cx.now);
        }
        false
    }

    /// All that keeps an identity from serving a lane, as one obstacle.
    pub(super) fn obstacle(
        &mut self,
        queue: QueueKey,
        lane: &LaneKey,
        id: IdentityId,
    ) -> Option<Closed> {
        let mut all: Option<Closed> = None;
        let _ = self.visit_obstacles::<()>(queue, lane, id, |&closed| {
            all = Some(all.map_or(closed, |all| all.and(closed)));
            ControlFlow::Continue(())
        });
        all
    }

    /// Shows `visit` each obstacle. No gate is checked once it has stopped.
    #[inline]
    fn visit_obstacles<B>(
        &mut self,
        queue: QueueKey,
        lane: &LaneKey,
        id: IdentityId,
        mut visit: impl FnMut(&Closed) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let Self { queues, identities, gates, cx, .. } = self;
        let (queue, service) = (&queues[queue], identities.check_in_service(id, cx.now));
        let identity = &mut identities[id];
        if let Err(closed) = &service {
            visit(closed)?;
        }
        if let Err(closed) = &identity.check_pause(queue.settings.pause_cap, cx.now) {
            visit(closed)?;
        }
        set_if_changed(&mut identity.is_last_resort, false);
        // Checking the gates of an identity that is out of service would sign it in.
        let keys = if service.is_ok() { &queue.gates[..] } else { &[] };
        for &key in keys.iter().filter(|key| !lane.skipped.contains(key)) {
            let held = &mut gates[key];
            if let Err(closed) = &held.gate.check(identity, lane.priority, cx) {
                if closed.is_soft {
                    identity.is_last_resort = true;
                    continue;
                }
                if matches!(closed.severity, Severity::Held | Severity::OverBudget) {
                    let held_until = &mut held.held_until[lane.priority as usize];
                    *held_until = closed.not_before.or(*held_until);
                }
                visit(closed)?;
            }
        }
        ControlFlow::Continue(())
    }

    fn admit_by_strategy(&mut self, key: EntryKey, open: &[IdentityId]) {
        let mut preferred = Open::from_slice(open);
        preferred.retain(|id| !self.identities[*id].is_last_resort);
        let open = if preferred.is_empty() { open } else { &preferred };
        match self.choose(self.entries[key].queue, Some(open)) {
            Ok(Some(identity)) => self.admit(key, identity, false),
            _ => self.refuse(key, Error::misconfigured("the balancing strategy panicked"), None),
        }
    }

    /// Asks the strategy about the `open` identities, or else about all.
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
            gates.filter_map(|&key| self.gates[key].gate.limit(identity, self.cx.now)).min()
        };
        let candidates = Candidates::new(among, &self.identities, &limit, self.cx.now);
        // This may be running in another request's future, or in its destructor.
        catch_unwind(AssertUnwindSafe(|| queue.strategy.pick(candidates).map(|c| c.id()).or(first)))
    }

    pub(super) fn join_lane(&mut self, key: EntryKey, lane: LaneKey, place: Place) {
        let entry = &mut self.entries[key];
        let lanes = &mut self.queues[entry.queue].lanes;
        if lanes.len() == 0 {
            self.turns.push_back(entry.queue);
        }
        lanes.insert(&lane, entry.options.fairness, entry.wait_terms(), (place, key));
        entry.stage = Stage::Waiting(lane, place);
    }

    /// Parks an entry that is waiting. Returns whether it was.
    pub(super) fn leave_lane(&mut self, key: EntryKey) -> bool {
        let entry = &mut self.entries[key];
        let Stage::Waiting(lane, place) = &entry.stage else { return false };
        let lanes = &mut self.queues[entry.queue].lanes;
        lanes.remove(lane, entry.options.fairness, (*place, key));
        if lanes.len() == 0 {
            self.turns.retain(|&other| other != entry.queue);
        }
        entry.stage = Stage::Parked;
        true
    }

    /// Has the entry's caller poll it.
    pub(super) fn wake(&mut self, key: EntryKey) {
        self.cx.effects.wakers.extend(self.entries[key].waker.take());
    }
}
