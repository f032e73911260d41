//! How many more calls an account has room for. The local budget and the shared one both ask here.

use super::{
    WINDOW,
    account::{Account, Terms},
    ledger::{ByPriority, Millis, REQUESTS, TIME, millis},
    outlook::{Outlook, Role},
};
use crate::Priority;

/// The share of a limit that each priority leaves unspent for the more urgent ones, beyond what they
/// are seen to need. It covers their peaks, and the error in the limit.
const MARGIN: ByPriority<f64> = [0.0, 0.03, 0.05];
const MAX_RESERVE: f64 = 0.75;

/// Traffic above `Background` that spends less than this share of a limit is light.
const LIGHT: f64 = 0.15;

/// A call is long if fewer than this many of them fit in a window, one after the other.
const LONG_CALLS_IN_A_WINDOW: u64 = 40;

/// The longest pause that an even spender risks by looking for a higher limit.
const TOLERABLE_PAUSE: Millis = 10_000;

/// A request that wants to go, and the calls that have gone before it.
pub(crate) struct Demand {
    pub(crate) priority: Priority,
    /// The most urgent priority that has been seen lately.
    pub(crate) most_urgent: Priority,
    pub(crate) in_flight: ByPriority<usize>,
}

impl Account {
    /// The calls that fit in the budget that the user has set.
    pub(crate) fn room_in_caps(&self, demand: &Demand, terms: &Terms) -> usize {
        self.calls_in(demand, |which| {
            let Some(cap) = terms.caps[which] else { return f64::INFINITY };
            self.left_of(cap as f64, which, demand, terms)
        })
    }

    /// The calls that fit in the server's limits, as far as those are known.
    pub(crate) fn room_in_limits(
        &self,
        demand: &Demand,
        terms: &Terms,
        outlook: impl FnOnce() -> Outlook,
    ) -> usize {
        if demand.priority == Priority::Interactive {
            usize::MAX
        } else if demand.priority <= demand.most_urgent {
            self.calls_in(demand, |which| self.near_refusal(which, demand.priority, terms))
        } else {
            let outlook = outlook();
            let room =
                self.calls_in(demand, |which| match self.role(demand.priority, terms, &outlook) {
                    Role::Explorer => self.near_refusal(which, demand.priority, terms),
                    role => self.short_of_limit(which, role, demand, terms, &outlook),
                });
            if room > 0 { room } else { self.is_starved(demand, terms).into() }
        }
    }

    /// A reserve slows work to a trickle, but never stops it: the limit may be wrong, and more urgent
    /// work may fill it for ever.
    fn is_starved(&self, demand: &Demand, terms: &Terms) -> bool {
        let gap = (20 * self.cost_of(demand.priority)[TIME]).max(millis(WINDOW) / 20);
        let is_old = |expires| expires + gap <= terms.now + terms.window;
        demand.in_flight[demand.priority as usize] == 0
            && self.spent.last_expiry(demand.priority).is_none_or(is_old)
    }

    /// The calls that can be added, when those in flight may cost up to `allowed` of each amount.
    fn calls_in(&self, demand: &Demand, allowed: impl Fn(usize) -> f64) -> usize {
        let calls = |which: usize| {
            let cost = |priority: Priority| self.cost_of(priority)[which] as f64;
            let reserved = Priority::ALL.map(|of| demand.in_flight[of as usize] as f64 * cost(of));
            ((allowed(which) - reserved.iter().sum::<f64>()) / cost(demand.priority)).ceil()
                as usize
        };
        calls(REQUESTS).min(calls(TIME))
    }

    /// With nothing to protect, calls pass the level of the last refusal one at a time, and widen
    /// again beyond it. A level that has held twice is left alone for half a window.
    fn near_refusal(&self, which: usize, priority: Priority, terms: &Terms) -> f64 {
        let evidence = &self.evidence[which];
        let Some(refusal) = evidence.refusal else { return f64::INFINITY };
        let (level, spent) = (refusal.level as f64, self.spent.total()[which] as f64);
        // Time is charged when a call ends, so each window's budget comes back one call late. The
        // calls that are sent under the level make up for some of that by passing it.
        let lag = self.cost_of(priority)[TIME] as f64 / terms.window as f64;
        let late = if which == TIME && spent < 0.99 * level { level * lag / 2.0 } else { 0.0 };
        if refusal.confirmed && terms.now < refusal.at + terms.window / 2 {
            return 0.99 * level - spent + late;
        }
        // Past the level only what an answer has shown counts, since calls in flight overshoot it.
        (spent.min(level.max(evidence.proven as f64)) - level).abs() + late + 1e-9
    }

    /// A burst of long calls is over before its effects can be seen, so none is sent.
    fn role(&self, priority: Priority, terms: &Terms, outlook: &Outlook) -> Role {
        let is_long = self.cost_of(priority)[TIME] > terms.window / LONG_CALLS_IN_A_WINDOW;
        if is_long && self.evidence[TIME].ran_low.is_some() {
            Role::EvenSpender
        } else {
            outlook.role
        }
    }

    /// A refusal would pause the more urgent requests too, so the limit must not be met.
    fn short_of_limit(
        &self,
        which: usize,
        role: Role,
        demand: &Demand,
        terms: &Terms,
        outlook: &Outlook,
    ) -> f64 {
        let (evidence, spent) = (&self.evidence[which], self.spent.total()[which] as f64);
        let known = evidence.limit().or(outlook.limits[which]).map(|limit| limit as f64);
        if known.is_none() && terms.caps[which].is_some() {
            return f64::INFINITY;
        }
        let limit = known.unwrap_or(terms.documented(which).max(outlook.proven[which] as f64));
        let doubt = evidence.doubt() as f64;
        // Less urgent work may have overshot its share, which must not hold up a few calls.
        if self.is_light(demand.priority, which, limit)
            && known.is_none_or(|_| spent < limit + doubt)
        {
            return f64::INFINITY;
        }
        if role == Role::Keeper {
            return self.left_of(limit, which, demand, terms);
        }
        // No other identity may be there to step in, so it keeps further from the fullest server.
        let limit = limit - 0.1 * doubt.min(limit);
        let left = self.left_of(limit, which, demand, terms);
        if evidence.ran_low.is_none() {
            return left;
        }
        let pace = (1.0 - MARGIN[demand.priority as usize]) * limit;
        if known.is_some() || left > 0.05 * limit {
            return left.min(self.left_at_pace(pace, which, demand.priority, terms));
        }
        // The limit is only a guess, and has been reached. Go on at twice the pace, with no more in
        // flight than will soon leave the window, so that a refusal would end soon.
        let leaving = self.spent.leaving_by(terms.now + TOLERABLE_PAUSE)[which];
        let safe = leaving as f64 - self.cost_of(demand.priority)[which] as f64;
        left.max(safe).min(self.left_at_pace(2.0 * pace, which, demand.priority, terms))
    }

    /// What may be in flight, if `pace` is to be spent evenly over each window.
    fn left_at_pace(&self, pace: f64, which: usize, priority: Priority, terms: &Terms) -> f64 {
        let latency = self.cost_of(priority)[TIME];
        let period = terms.grain.max(1000).max(2 * latency).min(terms.window);
        let recent = self.spent.leaving_after(terms.now + terms.window - period)[which];
        pace * (period + terms.grain / 2 + latency) as f64 / terms.window as f64 - recent as f64
    }

    fn is_light(&self, priority: Priority, which: usize, limit: f64) -> bool {
        let spent = self.spent.total_above(Priority::Background)[which] as f64;
        priority == Priority::Interactive || priority == Priority::Normal && spent < LIGHT * limit
    }

    /// Whether a request of light traffic had better go as another identity, because this one keeps
    /// no reserve and may soon be refused.
    pub(crate) fn is_exploring(
        &self,
        demand: &Demand,
        terms: &Terms,
        outlook: impl FnOnce() -> Outlook,
    ) -> bool {
        let is_at_risk = |which: usize| {
            let limit =
                self.evidence[which].limit().map_or(terms.documented(which), |at| at as f64);
            let spent = self.spent.total()[which] as f64;
            self.is_light(demand.priority, which, limit) && spent > 0.75 * limit
        };
        (is_at_risk(REQUESTS) || is_at_risk(TIME))
            && self.role(Priority::Background, terms, &outlook()) == Role::Explorer
    }

    /// What is left of `limit` for the demand's priority, once the more urgent have their reserve.
    fn left_of(&self, limit: f64, which: usize, demand: &Demand, terms: &Terms) -> f64 {
        let spent = self.spent.total()[which] as f64;
        if demand.priority <= demand.most_urgent {
            return limit - spent;
        }
        // Traffic that has only just begun is taken to go on at the same rate.
        let to_first_expiry = self.spent.next_expiry().map_or(0, |at| at.saturating_sub(terms.now));
        let seen = (1.0 - to_first_expiry as f64 / terms.window as f64).max(0.1);
        let by_others = self.spent.total_above(demand.priority)[which] as f64;
        let reserve = MARGIN[demand.priority as usize] * limit + 1.25 * by_others / seen;
        // Time is charged when a call ends, and by then some of what has been spent has left.
        let soon = terms.now + self.cost_of(demand.priority)[TIME] * 7 / 10;
        let is_charged_late = which == TIME && spent < limit;
        let leaving = if is_charged_late { self.spent.leaving_by(soon)[TIME] as f64 } else { 0.0 };
        limit - spent + leaving - (reserve.min(MAX_RESERVE * limit) - by_others).max(0.0)
    }

    /// When a budget that the user has set, and that is spent, can first have room again.
    pub(crate) fn refills_at(&self, terms: &Terms) -> Option<Millis> {
        let mut spent = self.spent.total().into_iter().zip(terms.caps);
        let is_spent = spent.any(|(spent, cap)| cap.is_some_and(|cap| spent >= cap));
        self.spent.next_expiry().filter(|_| is_spent)
    }
}
