//! The order in which waiting requests are served.

use super::call::{CallId, CallKey};
use crate::{FairnessKey, Priority, pool::IdentityId};
use smallvec::SmallVec;
use std::collections::{HashMap, VecDeque};

/// How often a priority may be passed over before it is served first.
const MOST_PASSES: u8 = 16;

/// The identities that may serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Any,
    Only(IdentityId),
    Except(IdentityId),
}

impl Route {
    pub(super) fn allows(self, identity: IdentityId) -> bool {
        match self {
            Self::Any => true,
            Self::Only(only) => identity == only,
            Self::Except(except) => identity != except,
        }
    }
}

/// Requests in one lane can be served by the same identities, so only its head needs a look, and
/// none waits behind a request that cannot go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaneKey {
    pub(super) priority: Priority,
    pub(super) route: Route,
}

/// Each fairness key has one request in a round; within a round, arrival decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    round: u64,
    call: CallId,
}

impl Place {
    /// Ahead of every request that has not been admitted before.
    pub(super) fn front(call: CallId) -> Self {
        Self { round: 0, call }
    }
}

/// Laid out so that a request which waits in the usual single lane writes two cache lines here.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Line {
    lanes: SmallVec<[(LaneKey, Lane); 1]>,
    classes: [Class; Priority::ALL.len()],
}

/// Sorted. Nearly all changes are at its ends.
type Lane = VecDeque<(Place, CallKey)>;

#[derive(Default)]
#[repr(C, align(64))]
struct Class {
    waiting: usize,
    passed_over: u8,
    round: u64,
    /// Of the requests without a fairness key, and of each key that has some waiting.
    unkeyed: Backlog,
    keyed: HashMap<FairnessKey, Backlog>,
}

#[derive(Default)]
struct Backlog {
    waiting: usize,
    last_round: u64,
}

impl Class {
    fn backlog(&mut self, key: Option<FairnessKey>) -> &mut Backlog {
        match key {
            Some(key) => self.keyed.entry(key).or_default(),
            None => &mut self.unkeyed,
        }
    }
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.classes.iter().map(|class| class.waiting).sum()
    }

    pub(super) fn count(&self, priority: Priority) -> usize {
        self.classes[priority as usize].waiting
    }

    /// The place behind the other requests of this priority and key.
    pub(super) fn next_place(
        &mut self,
        priority: Priority,
        key: Option<FairnessKey>,
        call: CallId,
    ) -> Place {
        let class = &mut self.classes[priority as usize];
        Place { round: class.backlog(key).last_round.max(class.round) + 1, call }
    }

    pub(super) fn insert(
        &mut self,
        key: LaneKey,
        fairness: Option<FairnessKey>,
        place: Place,
        call: CallKey,
    ) {
        let index = self.lane_index(key).unwrap_or_else(|| {
            self.lanes.push((key, VecDeque::new()));
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[index].1;
        match lane.back() {
            Some(&last) if last > (place, call) => {
                lane.insert(lane.partition_point(|&other| other < (place, call)), (place, call))
            }
            _ => lane.push_back((place, call)),
        }
        let class = &mut self.classes[key.priority as usize];
        class.waiting += 1;
        let backlog = class.backlog(fairness);
        *backlog = Backlog {
            waiting: backlog.waiting + 1,
            last_round: backlog.last_round.max(place.round),
        };
    }

    pub(super) fn remove(
        &mut self,
        key: LaneKey,
        fairness: Option<FairnessKey>,
        place: Place,
        call: CallKey,
    ) {
        let Some(index) = self.lane_index(key) else { return };
        let lane = &mut self.lanes[index].1;
        if lane.pop_front_if(|first| first.1 == call).is_none()
            && let Ok(at) = lane.binary_search(&(place, call))
        {
            lane.remove(at);
        }
        if lane.is_empty() {
            self.lanes.swap_remove(index);
        }
        let class = &mut self.classes[key.priority as usize];
        class.waiting -= 1;
        if class.waiting == 0 {
            class.passed_over = 0;
        }
        let backlog = class.backlog(fairness);
        backlog.waiting -= 1;
        if backlog.waiting == 0 {
            // Requests that were cancelled cost their key no turns.
            backlog.last_round = 0;
            fairness.map(|key| class.keyed.remove(&key));
        }
    }

    /// Notes that the request at `place` is being served. Call it before removing the request.
    pub(super) fn serve(&mut self, priority: Priority, place: Place) {
        let (served, lower) = self.classes[priority as usize..].split_at_mut(1);
        served[0].passed_over = 0;
        served[0].round = served[0].round.max(place.round);
        for class in lower.iter_mut().filter(|class| class.waiting > 0) {
            class.passed_over = class.passed_over.saturating_add(1);
        }
    }

    /// The priorities that have requests waiting, in the order to serve them.
    pub(super) fn priorities(&self) -> impl Iterator<Item = Priority> + use<> {
        let class = |priority: Priority| &self.classes[priority as usize];
        let mut order = Priority::ALL;
        order.sort_by_key(|&priority| class(priority).passed_over < MOST_PASSES);
        order
            .map(|priority| (class(priority).waiting > 0).then_some(priority))
            .into_iter()
            .flatten()
    }

    pub(super) fn has(&self, lane: LaneKey) -> bool {
        self.lane_index(lane).is_some()
    }

    /// Whether some request of this priority could be served by `identity`.
    pub(super) fn wants(&self, priority: Priority, identity: IdentityId) -> bool {
        self.lanes.iter().any(|(key, _)| key.priority == priority && key.route.allows(identity))
    }

    /// The first request of this priority whose route is `usable`.
    pub(super) fn first(
        &self,
        priority: Priority,
        usable: impl Fn(Route) -> bool,
    ) -> Option<(Place, CallKey, Route)> {
        (self.lanes.iter())
            .filter(|(key, _)| key.priority == priority && usable(key.route))
            .filter_map(|(key, lane)| lane.front().map(|&(place, call)| (place, call, key.route)))
            .min_by_key(|&(place, ..)| place)
    }

    pub(super) fn lanes(&self) -> impl Iterator<Item = (LaneKey, impl Iterator<Item = CallKey>)> {
        self.lanes.iter().map(|(key, lane)| (*key, lane.iter().map(|&(_, call)| call)))
    }

    pub(super) fn calls_in(&self, lane: LaneKey) -> impl ExactSizeIterator<Item = CallKey> {
        let calls = self.lane_index(lane).map(|index| self.lanes[index].1.iter());
        calls.unwrap_or_default().map(|&(_, call)| call)
    }

    fn lane_index(&self, key: LaneKey) -> Option<usize> {
        self.lanes.iter().position(|(lane, _)| *lane == key)
    }
}
