//! How many more calls a record has room for, and whose turn it is.

use super::{
    Amounts, CLASSES, Class, HEARTBEAT, Millis, ObservedLimit, REQUESTS, Record, TIME, Worker,
};
use crate::{
    budget::rules::{
        DOCUMENTED, MEMORY_WINDOWS, WINDOW, confirms, disproves, headroom, reserve, shows_limit,
    },
    limit::{SAFE_LIMIT, limit_after_refusal},
};

const DEFAULT_WINDOW: Millis = WINDOW.as_millis() as Millis;
const BUCKETS: u64 = 60;

/// For how long after an interactive call slots are kept free for more.
const INTERACTIVE_MEMORY: Millis = 60_000;
const CONCURRENCY_REFUSAL_MEMORY: Millis = 3_600_000;

/// A worker keeps its slot from one that has as many for this long, since a handover is idle time.
const QUANTUM: Millis = 250;

/// A worker that has waited this long goes first however many slots it has, as they may be stuck.
const OVERDUE: Millis = 2000;

/// One that has waited this long goes before interactive work too.
const STARVED: Millis = 10_000;

/// What keeps a class from more slots.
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

/// What the worker that asks knows of the environment, from all its identities.
#[derive(Clone, Copy)]
pub(in crate::shared) struct Outlook {
    /// The best evidence of what one identity can spend.
    pub(in crate::shared) budgets: Amounts,
    /// This identity may go without a reserve, to find that out, as another keeps one.
    pub(in crate::shared) explores: bool,
}

impl Record {
    pub(in crate::shared) fn in_use(&self) -> usize {
        self.orphans.len() + self.workers.iter().map(|worker| worker.slots.len()).sum::<usize>()
    }

    pub(in crate::shared) fn is_strict(&self) -> bool {
        self.workers.iter().any(|worker| worker.settings.is_strict)
    }

    pub(in crate::shared) fn window(&self) -> Millis {
        self.workers.iter().map(|worker| worker.settings.window).max().unwrap_or(DEFAULT_WINDOW)
    }

    pub(in crate::shared) fn cap(&self, which: usize) -> Option<u64> {
        self.workers.iter().filter_map(|worker| worker.settings.caps[which]).min()
    }

    /// The limit for each class, before any reserve.
    pub(in crate::shared) fn limits(&self) -> ([usize; 2], Source<'_>) {
        if let Some(limit) = self.orders.limit {
            return ([limit; 2], Source::Operator);
        }
        let fixed = self.workers.iter().filter_map(|worker| Some((worker.settings.limit?, worker)));
        if let Some((limit, worker)) = fixed.min_by_key(|&(limit, _)| limit) {
            return ([limit; 2], Source::Fixed(worker));
        }
        // Only a busy worker looks often enough to see what load does to latency.
        let busiest = self.workers.iter().map(|worker| worker.settings.load).max().unwrap_or(0);
        let busy = self.workers.iter().filter(|worker| worker.settings.load >= busiest / 2);
        let leader = busy.min_by_key(|worker| worker.settings.joined);
        let most = self
            .concurrency_refusal
            .map_or(usize::MAX, |observed| limit_after_refusal(observed.level as usize));
        let suggested_limits =
            leader.map_or([SAFE_LIMIT; 2], |leader| leader.settings.suggested_limits);
        (suggested_limits.map(|limit| limit.min(most)), Source::Automatic(leader))
    }

    /// What each class has spent in the window.
    pub(in crate::shared) fn spent(&self) -> [Amounts; 2] {
        CLASSES.map(|class| {
            let of = |which: usize| {
                self.spent.iter().map(|(_, spent)| spent[class as usize][which]).sum()
            };
            [of(REQUESTS), of(TIME)]
        })
    }

    pub(in crate::shared) fn total_spent(&self) -> Amounts {
        let [interactive, other] = self.spent();
        [REQUESTS, TIME].map(|which| interactive[which] + other[which])
    }

    /// The documented limit over this record's window, in requests or in milliseconds.
    fn documented(&self, which: usize) -> f64 {
        let windows = (self.window() as f64 / DEFAULT_WINDOW as f64).max(1.0);
        DOCUMENTED[which] * [1.0, 1000.0][which] * windows
    }

    /// The best evidence here of what the identity can spend.
    pub(in crate::shared) fn budgets(&self) -> Amounts {
        let unrefused = |which: usize| self.documented(which) as u64;
        [REQUESTS, TIME].map(|which| {
            self.observed_limits[which]
                .map_or(unrefused(which), |l| l.level)
                .max(self.proven[which])
        })
    }

    pub(in crate::shared) fn observed(&self, which: usize) -> Option<ObservedLimit> {
        self.observed_limits[which]
    }

    pub(super) fn cost_of(&self, class: Class) -> Millis {
        self.cost[class as usize].unwrap_or(1000).max(1)
    }

    pub(super) fn charge(&mut self, class: Class, took: Millis) {
        let window = self.window();
        let grain = (window / BUCKETS).max(1);
        let expires = self.epoch_began
            + (self.now + window).saturating_sub(self.epoch_began).next_multiple_of(grain);
        let spent = &mut self.bucket(expires)[class as usize];
        *spent = [spent[REQUESTS] + 1, spent[TIME].saturating_add(took)];
    }

    pub(super) fn bucket(&mut self, expires: Millis) -> &mut [Amounts; 2] {
        let found = self.spent.binary_search_by_key(&expires, |&(expires, _)| expires);
        let at = found.unwrap_or_else(|at| {
            self.spent.insert(at, (expires, Default::default()));
            at
        });
        &mut self.spent[at].1
    }

    pub(super) fn refills_in(&self) -> Option<Millis> {
        let spent = self.total_spent();
        let is_spent = |which: usize| self.cap(which).is_some_and(|cap| spent[which] >= cap);
        let first = self.spent.first().filter(|_| is_spent(REQUESTS) || is_spent(TIME));
        first.map(|&(expires, _)| expires.saturating_sub(self.now))
    }

    /// The refusals of one burst count once.
    pub(super) fn learn(&mut self, which: usize, sent: Millis) {
        let (level, earlier) = (self.total_spent()[which], self.observed_limits[which]);
        if earlier.is_none_or(|observed| observed.at < sent)
            && shows_limit(level as f64, self.documented(which))
        {
            let confirmed =
                earlier.is_some_and(|observed| confirms(observed.level as f64, level as f64));
            (self.observed_limits[which], self.proven[which]) =
                (Some(ObservedLimit { level, at: self.now, confirmed }), 0);
        }
    }

    pub(super) fn forget_old_observed_limits(&mut self) {
        let (now, spent, window) = (self.now, self.total_spent(), self.window());
        for (observed, spent) in self.observed_limits.iter_mut().zip(spent) {
            let is_old = |observed: &mut ObservedLimit| {
                observed.at + u64::from(MEMORY_WINDOWS) * window <= now
            };
            observed.take_if(|observed| {
                is_old(observed) || disproves(observed.level as f64, spent as f64)
            });
        }
        self.concurrency_refusal
            .take_if(|observed| observed.at + CONCURRENCY_REFUSAL_MEMORY <= now);
    }

    /// How many more slots the worker at `index` may take for a class, and what stops it there.
    pub(super) fn room_for(
        &self,
        index: usize,
        class: Class,
        outlook: Outlook,
    ) -> (usize, Obstacle) {
        let (room, obstacle) = self.room(class, outlook);
        if room == 0 {
            return (0, obstacle);
        }
        let has_room = CLASSES.map(|other| other == class || self.room(other, outlook).0 > 0);
        let own = self.rank(index, class);
        let is_ahead = |other: usize| {
            let worker = &self.workers[other];
            let claims =
                |class: Class| worker.waiting[class as usize].is_some() && has_room[class as usize];
            worker.is_heard_from(self.now)
                && CLASSES.into_iter().any(|class| claims(class) && self.rank(other, class) < own)
        };
        let ahead = (0..self.workers.len()).filter(|&other| other != index && is_ahead(other));
        (room.saturating_sub(ahead.count()), obstacle)
    }

    /// The lower goes first.
    fn rank(&self, index: usize, class: Class) -> impl Ord + use<> {
        let worker = &self.workers[index];
        let waited =
            worker.waiting[class as usize].map_or(0, |since| self.now.saturating_sub(since));
        let slots = (waited < OVERDUE).then_some(worker.slots.len());
        let seniority = (waited >= QUANTUM).then_some((waited, index));
        (waited < STARVED, class, slots, std::cmp::Reverse(seniority))
    }

    fn room(&self, class: Class, outlook: Outlook) -> (usize, Obstacle) {
        if self.orders.is_held {
            return (0, Obstacle::Held);
        } else if self.now < self.paused_until {
            return (0, Obstacle::Paused);
        } else if self.now < self.recovering_until {
            return (0, Obstacle::Recovering);
        }
        let (slots, budget) =
            (self.limit_for(class).saturating_sub(self.in_use()), self.budget_room(class, outlook));
        if slots <= budget { (slots, Obstacle::Full) } else { (budget, Obstacle::Budget) }
    }

    fn limit_for(&self, class: Class) -> usize {
        let ([most, paced], _) = self.limits();
        let expects_interactive = self.had_interactive_within(INTERACTIVE_MEMORY);
        match class {
            Class::Interactive => most,
            Class::Other if !expects_interactive => paced,
            // Interactive calls are not held to the rest, so they could fill it for ever.
            Class::Other if self.in_flight(Class::Other) == 0 => most.min(self.in_use() + 1),
            Class::Other => paced.min(most - most.div_ceil(8)),
        }
    }

    fn in_flight(&self, class: Class) -> usize {
        self.workers
            .iter()
            .flat_map(|worker| &worker.slots)
            .filter(|slot| slot.class == class)
            .count()
    }

    pub(in crate::shared) fn had_interactive_within(&self, time: Millis) -> bool {
        self.last_interactive.is_some_and(|at| self.now < at.saturating_add(time))
    }

    fn budget_room(&self, class: Class, outlook: Outlook) -> usize {
        let (spent, calls) = (self.spent(), CLASSES.map(|class| self.in_flight(class) as f64));
        let room = |which: usize| {
            let cost =
                CLASSES.map(|class| if which == TIME { self.cost_of(class) as f64 } else { 1.0 });
            let [interactive, other] = spent.map(|spent| spent[which] as f64);
            let [interactive_reserved, other_reserved] =
                CLASSES.map(|class| calls[class as usize] * cost[class as usize]);
            let reserved = interactive_reserved + other_reserved;
            let mut left = self
                .cap(which)
                .map_or(f64::INFINITY, |cap| cap as f64 - interactive - other - reserved);
            if class == Class::Other {
                left = left.min(self.headroom(which, interactive + other) - reserved);
                left =
                    left.min(self.unreserved(which, interactive, outlook) - other - other_reserved);
            }
            (left / cost[class as usize]).ceil() as usize
        };
        room(REQUESTS).min(room(TIME))
    }

    /// What may be in flight, so near to the level at which the server refused.
    fn headroom(&self, which: usize, spent: f64) -> f64 {
        let Some(observed) = self.observed_limits[which] else { return f64::INFINITY };
        // A refusal stops every worker, so a level that has held is left alone for longer.
        let is_resting = observed.confirmed && self.now < observed.at + self.window() / 2;
        // Past the level, only what an answer has shown counts: a refusal overshoots it too.
        headroom(observed.level as f64, spent.min(self.budgets()[which] as f64), is_resting)
    }

    /// The part of the budget that is not kept for interactive work.
    fn unreserved(&self, which: usize, interactive_spent: f64, outlook: Outlook) -> f64 {
        let own = self.observed_limits[which].map_or(u64::MAX, |_| self.budgets()[which]);
        let budget =
            self.cap(which).or((!outlook.explores).then_some(own.min(outlook.budgets[which])));
        match budget
            .filter(|_| self.had_interactive_within(self.window()))
            .map(|budget| budget as f64)
        {
            Some(budget) => budget - reserve(budget, interactive_spent),
            None => f64::INFINITY,
        }
    }

    /// How long a worker that waits for this should leave the store alone.
    pub(super) fn next_look(&self, obstacle: Obstacle) -> Millis {
        let soon = (self
            .cost_of(Class::Other)
            .min(self.cost[Class::Interactive as usize].unwrap_or(u64::MAX))
            / 4)
        .clamp(20, 250);
        let until = match obstacle {
            Obstacle::Full => return soon,
            Obstacle::Budget
                if self.in_use() > 0
                    || self.workers.iter().any(|w| w.seen + QUANTUM > self.now) =>
            {
                return soon.max(100);
            }
            Obstacle::Budget => self.spent.first().map(|&(expires, _)| expires),
            Obstacle::Paused => Some(self.paused_until),
            Obstacle::Recovering => Some(self.recovering_until),
            Obstacle::Held => None,
        };
        until.map_or(HEARTBEAT, |until| until.saturating_sub(self.now).clamp(1, HEARTBEAT))
    }
}
