//! How many more calls a record has room for, and whose turn it is.

use super::{HEARTBEAT, Record, Worker};
use crate::{
    Priority,
    admission::TRAFFIC_MEMORY,
    budget::{ByPriority, Demand, Millis, Outlook, REQUESTS, TIME, Terms, WINDOW, millis},
    limit::{SAFE_LIMIT, leaving_room, limit_after_refusal},
};

const BUCKETS: u64 = 60;

/// For how long after an interactive request a fixed limit keeps slots free for more.
const INTERACTIVE_MEMORY: Millis = 60_000;

/// A worker keeps its slot from one that has as many for this long, since a handover is idle time.
const QUANTUM: Millis = 250;

/// A worker that has waited this long goes first however many slots it has, as they may be stuck.
const OVERDUE: Millis = 2000;

/// One that has waited this long goes before more urgent work too.
const STARVED: Millis = 10_000;

/// What keeps a priority from more slots.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::shared) enum Obstacle {
    Full,
    Budget,
    Paused,
    Held,
    Recovering,
}

/// Who has set the limit.
pub(in crate::shared) enum Source<'a> {
    Operator,
    Fixed(&'a Worker),
    Automatic(Option<&'a Worker>),
}

impl Record {
    pub(in crate::shared) fn in_use(&self) -> usize {
        self.orphans.len() + self.workers.iter().map(|worker| worker.slots.len()).sum::<usize>()
    }

    pub(in crate::shared) fn is_strict(&self) -> bool {
        self.workers.iter().any(|worker| worker.settings.is_strict)
    }

    /// The strictest of the workers' budgets, over the longest of their windows.
    pub(in crate::shared) fn terms(&self) -> Terms {
        let settings = || self.workers.iter().map(|worker| &worker.settings);
        let window = settings().map(|own| own.window).max().unwrap_or(millis(WINDOW));
        let caps = [REQUESTS, TIME].map(|which| settings().filter_map(|own| own.caps[which]).min());
        Terms { now: self.now, window, grain: window / BUCKETS, caps }
    }

    /// The most urgent priority that any worker has had lately.
    pub(in crate::shared) fn most_urgent(&self) -> Priority {
        let is_expected = |&priority: &Priority| self.has_had(priority, millis(TRAFFIC_MEMORY));
        Priority::ALL.into_iter().find(is_expected).unwrap_or(Priority::Background)
    }

    fn has_had(&self, priority: Priority, within: Millis) -> bool {
        self.last_request[priority as usize].is_some_and(|at| self.now < at.saturating_add(within))
    }

    /// The limit for each priority.
    pub(in crate::shared) fn limits(&self) -> (ByPriority<usize>, Source<'_>) {
        if let Some(limit) = self.orders.limit {
            return ([limit; _], Source::Operator);
        }
        let fixed = self.workers.iter().filter_map(|worker| Some((worker.settings.limit?, worker)));
        if let Some((limit, worker)) = fixed.min_by_key(|&(limit, _)| limit) {
            return ([limit; _], Source::Fixed(worker));
        }
        // Only a busy worker looks often enough to see what load does to latency.
        let busiest = self.workers.iter().map(|worker| worker.settings.load).max().unwrap_or(0);
        let busy = self.workers.iter().filter(|worker| worker.settings.load >= busiest / 2);
        let leader = busy.min_by_key(|worker| (worker.settings.joined, worker.id));
        let most = self.concurrency_refusal.map_or(usize::MAX, |(at, _)| limit_after_refusal(at));
        let suggested = leader.map_or([SAFE_LIMIT; _], |leader| leader.settings.suggested_limits);
        (suggested.map(|limit| limit.min(most)), Source::Automatic(leader))
    }

    /// How many more slots the worker at `index` may take for a priority, and what stops it there.
    pub(super) fn room_for(
        &self,
        index: usize,
        priority: Priority,
        outlook: Outlook,
    ) -> (usize, Obstacle) {
        let (room, obstacle) = self.room(priority, outlook);
        if room == 0 {
            return (0, obstacle);
        }
        let has_room =
            Priority::ALL.map(|other| other == priority || self.room(other, outlook).0 > 0);
        let own = self.rank(index, priority);
        let is_ahead = |other: usize| {
            let worker = &self.workers[other];
            let claims = |priority: Priority| {
                worker.waiting[priority as usize].is_some() && has_room[priority as usize]
            };
            worker.is_heard_from(self.now)
                && Priority::ALL
                    .into_iter()
                    .any(|priority| claims(priority) && self.rank(other, priority) < own)
        };
        let ahead = (0..self.workers.len()).filter(|&other| other != index && is_ahead(other));
        (room.saturating_sub(ahead.count()), obstacle)
    }

    pub(super) fn in_handover(&self, outlook: Outlook) -> Option<usize> {
        Priority::ALL.into_iter().rev().find_map(|priority| {
            let waiting = self.workers.iter().filter(|w| w.waiting[priority as usize].is_some());
            let waiting = Some(waiting.count()).filter(|&workers| workers > 0)?;
            let (room, obstacle) = self.room(priority, outlook);
            (obstacle == Obstacle::Full).then_some(room.min(waiting))
        })
    }

    /// The lower goes first.
    fn rank(&self, index: usize, priority: Priority) -> impl Ord + use<> {
        let worker = &self.workers[index];
        let waited =
            worker.waiting[priority as usize].map_or(0, |since| self.now.saturating_sub(since));
        let slots = (waited < OVERDUE).then_some(worker.slots.len());
        let seniority = (waited >= QUANTUM).then_some((waited, index));
        (waited < STARVED, priority, slots, std::cmp::Reverse(seniority))
    }

    fn room(&self, priority: Priority, outlook: Outlook) -> (usize, Obstacle) {
        if self.orders.is_held {
            return (0, Obstacle::Held);
        } else if self.now < self.paused_until {
            return (0, Obstacle::Paused);
        } else if self.now < self.recovering_until {
            return (0, Obstacle::Recovering);
        }
        let (slots, budget) = (
            self.limit_for(priority).saturating_sub(self.in_use()),
            self.budget_room(priority, outlook),
        );
        if slots <= budget { (slots, Obstacle::Full) } else { (budget, Obstacle::Budget) }
    }

    fn limit_for(&self, priority: Priority) -> usize {
        let (limits, source) = self.limits();
        let (most, own) = (limits[Priority::Interactive as usize], limits[priority as usize]);
        let leaves_room = match source {
            Source::Automatic(_) => priority > self.most_urgent(),
            _ => {
                priority > Priority::Interactive
                    && self.has_had(Priority::Interactive, INTERACTIVE_MEMORY)
            }
        };
        if !leaves_room {
            own
        } else if self.in_flight(priority) == 0 {
            // More urgent calls have a higher limit, so they could fill this one for ever.
            most.min(self.in_use() + 1)
        } else {
            own.min(leaving_room(most))
        }
    }

    fn in_flight(&self, priority: Priority) -> usize {
        let slots = self.workers.iter().flat_map(|worker| &worker.slots);
        slots.filter(|slot| slot.priority == priority).count()
    }

    fn budget_room(&self, priority: Priority, outlook: Outlook) -> usize {
        let (demand, terms) = (self.demand(priority), self.terms());
        let in_limits = self.account.room_in_limits(&demand, &terms, || outlook);
        self.account.room_in_caps(&demand, &terms).min(in_limits)
    }

    pub(super) fn demand(&self, priority: Priority) -> Demand {
        let in_flight = Priority::ALL.map(|priority| self.in_flight(priority));
        Demand { priority, most_urgent: self.most_urgent(), in_flight }
    }

    /// How long a worker that waits for this should leave the store alone.
    pub(super) fn next_look(&self, obstacle: Obstacle) -> Millis {
        let latencies = Priority::ALL.into_iter().filter_map(|of| self.account.latency(of));
        let soon = latencies.min().map_or(250, |latency| (latency / 4).clamp(20, 250));
        let until = match obstacle {
            Obstacle::Full => return soon,
            Obstacle::Budget
                if self.in_use() > 0
                    || self.workers.iter().any(|w| w.seen + QUANTUM > self.now) =>
            {
                return soon.max(100);
            }
            Obstacle::Budget => self.account.spent.next_expiry(),
            Obstacle::Paused => Some(self.paused_until),
            Obstacle::Recovering => Some(self.recovering_until),
            Obstacle::Held => None,
        };
        until.map_or(HEARTBEAT, |until| until.saturating_sub(self.now).clamp(1, HEARTBEAT))
    }
}
