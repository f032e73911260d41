//! The order in which the requests of one queue are served.

use super::{CallId, GateSet, IdentityId, entry::EntryKey, wait_policy::WaitTerms};
use crate::{FairnessKey, Priority};
use smallvec::SmallVec;
use std::collections::{HashMap, VecDeque};

/// How often a priority may be passed over before it is served first.
const MAX_PASSES: u8 = 16;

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

/// The requests of one lane face the same identities and gates. So only its first needs a look, and
/// no request waits behind one that something else holds back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LaneKey {
    pub(super) priority: Priority,
    pub(super) route: Route,
    /// The gates of the queue that do not apply.
    pub(super) skipped: GateSet,
}

/// Each fairness key has one request in a round. Within a round, arrival decides.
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

pub(super) struct Lane {
    pub(super) key: LaneKey,
    /// At least as strict as the terms of each of its requests.
    pub(super) strictest: WaitTerms,
    /// Sorted. Nearly all changes are at its ends.
    entries: VecDeque<(Place, EntryKey)>,
}

impl Lane {
    pub(super) fn entries(&self) -> impl ExactSizeIterator<Item = EntryKey> {
        self.entries.iter().map(|&(_, entry)| entry)
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    /// None of them is empty.
    lanes: SmallVec<[Lane; 1]>,
    classes: [Class; Priority::ALL.len()],
}

/// The requests of one priority.
#[derive(Default)]
struct Class {
    waiting: usize,
    passed_over: u8,
    round: u64,
    unkeyed: Backlog,
    /// Only the fairness keys that have requests waiting.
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

impl Lanes {
    pub(super) fn len(&self) -> usize {
        self.classes.iter().map(|class| class.waiting).sum()
    }

    pub(super) fn count(&self, priority: Priority) -> usize {
        self.classes[priority as usize].waiting
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter()
    }

    pub(super) fn get(&self, key: &LaneKey) -> Option<&Lane> {
        self.lanes.iter().find(|lane| lane.key == *key)
    }

    pub(super) fn get_mut(&mut self, key: &LaneKey) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.key == *key)
    }

    /// The first request of each lane, in the order in which to serve them.
    pub(super) fn heads(&self) -> SmallVec<[EntryKey; 4]> {
        if let [only] = &self.lanes[..] {
            return SmallVec::from_slice(only.entries().next().as_slice());
        }
        let mut lanes: SmallVec<[&Lane; 4]> = self.lanes.iter().collect();
        lanes.sort_unstable_by_key(|lane| {
            let is_starved = self.classes[lane.key.priority as usize].passed_over >= MAX_PASSES;
            (!is_starved, lane.key.priority, lane.entries.front())
        });
        lanes.into_iter().filter_map(|lane| lane.entries().next()).collect()
    }

    /// The place behind the other requests of this priority and fairness key.
    pub(super) fn next_place(
        &mut self,
        priority: Priority,
        fairness: Option<FairnessKey>,
        call: CallId,
    ) -> Place {
        let class = &mut self.classes[priority as usize];
        Place { round: class.backlog(fairness).last_round.max(class.round) + 1, call }
    }

    pub(super) fn insert(
        &mut self,
        key: &LaneKey,
        fairness: Option<FairnessKey>,
        terms: WaitTerms,
        item: (Place, EntryKey),
    ) {
        match self.get_mut(key) {
            Some(Lane { entries, strictest, .. }) => {
                *strictest = strictest.and(terms);
                if entries.back().is_some_and(|&last| last > item) {
                    entries.insert(entries.partition_point(|&other| other < item), item);
                } else {
                    entries.push_back(item);
                }
            }
            None => {
                self.lanes.push(Lane { key: key.clone(), strictest: terms, entries: [item].into() })
            }
        }
        let class = &mut self.classes[key.priority as usize];
        class.waiting += 1;
        let backlog = class.backlog(fairness);
        backlog.waiting += 1;
        backlog.last_round = backlog.last_round.max(item.0.round);
    }

    pub(super) fn remove(
        &mut self,
        key: &LaneKey,
        fairness: Option<FairnessKey>,
        item: (Place, EntryKey),
    ) {
        let Some(index) = self.lanes.iter().position(|lane| lane.key == *key) else { return };
        let entries = &mut self.lanes[index].entries;
        if entries.pop_front_if(|first| *first == item).is_none()
            && let Ok(at) = entries.binary_search(&item)
        {
            entries.remove(at);
        }
        if entries.is_empty() {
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
            if let Some(key) = fairness {
                class.keyed.remove(&key);
            }
        }
    }

    /// Notes that the request at `place` is being served. Call it before removing the request.
    pub(super) fn note_served(&mut self, priority: Priority, place: Place) {
        let (served, lower) = self.classes[priority as usize..].split_at_mut(1);
        served[0].passed_over = 0;
        served[0].round = served[0].round.max(place.round);
        for class in lower.iter_mut().filter(|class| class.waiting > 0) {
            class.passed_over = class.passed_over.saturating_add(1);
        }
    }
}
