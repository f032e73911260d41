//! What one identity has spent, and what its calls have shown of the server's limits.
//!
//! The local budget keeps an account in memory, and the shared one keeps it in a store. Its JSON is
//! therefore part of the shared record's format.

use super::{
    WINDOW,
    evidence::{Evidence, Refusal},
    ledger::{Amounts, ByPriority, Ledger, Millis, REQUESTS, TIME, millis},
};
use crate::{
    Priority,
    classify::{Signals, ThrottleKind, Verdict},
};
use serde::{Deserialize, Serialize};

/// Dataverse's documented limits, for one user on one web server.
const DOCUMENTED: Amounts = [6000, 1_200_000];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) spent: Ledger,
    /// The smoothed latency of each priority.
    cost: ByPriority<Option<Millis>>,
    pub(super) evidence: [Evidence; 2],
}

/// The settings by which an account is kept, and the present.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) now: Millis,
    pub(crate) window: Millis,
    /// Calls that end this close together share a bucket, which bounds the account's size.
    pub(crate) grain: Millis,
    /// What the user has set.
    pub(crate) caps: [Option<u64>; 2],
}

/// A call that has ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    pub(crate) priority: Priority,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) may_have_run: bool,
    /// The server may still be working on it.
    pub(crate) runs_on: bool,
    pub(crate) took: Millis,
    pub(crate) signals: Signals,
    /// What had been spent when it was admitted.
    pub(crate) spent_before: Amounts,
}

impl Terms {
    /// The documented limit, over a window that may be longer than the server's.
    pub(super) fn documented(&self, which: usize) -> f64 {
        DOCUMENTED[which] as f64 * (self.window as f64 / millis(WINDOW) as f64).max(1.0)
    }
}

impl Account {
    /// Does what has come due.
    pub(crate) fn expire(&mut self, terms: &Terms) {
        self.spent.expire(terms.now);
        for (which, evidence) in self.evidence.iter_mut().enumerate() {
            evidence.expire(terms.documented(which), terms.window, terms.now);
        }
    }

    /// The latency of recent calls of this priority.
    pub(crate) fn latency(&self, priority: Priority) -> Option<Millis> {
        self.cost[priority as usize]
    }

    /// What a call is expected to spend.
    pub(crate) fn cost_of(&self, priority: Priority) -> Amounts {
        [1, self.latency(priority).unwrap_or(1000).max(1)]
    }

    pub(crate) fn refusal(&self, which: usize) -> Option<Refusal> {
        self.evidence[which].refusal
    }

    /// Counts a call that took at least this long. One that `runs_on` is taken to be a usual one.
    pub(crate) fn spend(&mut self, priority: Priority, took: Millis, runs_on: bool, terms: &Terms) {
        let took = if runs_on { took.max(self.cost_of(priority)[TIME]) } else { took };
        let expires = (terms.now + terms.window).next_multiple_of(terms.grain.max(1));
        self.spent.add(expires, priority, [1, took]);
    }

    pub(crate) fn charge(&mut self, call: &Charge, terms: &Terms) {
        if call.may_have_run {
            self.spend(call.priority, call.took, call.runs_on, terms);
        }
        let (now, sent) = (terms.now, terms.now.saturating_sub(call.took));
        match call.verdict {
            Some(Verdict::Answered) => {
                let cost = &mut self.cost[call.priority as usize];
                *cost = Some(cost.map_or(call.took, |mean| (7 * mean + call.took + 4) / 8));
                let spent = self.spent.total();
                let left = [call.signals.requests_left, call.signals.time_left.map(millis)];
                for (which, evidence) in self.evidence.iter_mut().enumerate() {
                    evidence.answered(call.spent_before[which], sent);
                    // The headers are about five minutes, and say nothing of a longer window.
                    if terms.window <= millis(WINDOW) {
                        evidence.observe(spent[which], left[which], terms.documented(which), now);
                    }
                }
            }
            Some(Verdict::Throttled(throttle)) => {
                let which = match throttle.kind {
                    ThrottleKind::Requests => REQUESTS,
                    ThrottleKind::ExecutionTime => TIME,
                    _ => return,
                };
                let level = call.spent_before[which];
                self.evidence[which].refused(level, terms.documented(which), sent, now);
            }
            _ => {}
        }
    }

    /// Takes back what a store has lost from a `copy`. `time` converts from the copy's clock.
    pub(crate) fn restore(&mut self, copy: &Self, time: impl Fn(Millis) -> Millis) {
        self.spent.merge(&copy.spent, &time);
        for (own, theirs) in self.cost.iter_mut().zip(copy.cost) {
            *own = own.or(theirs);
        }
        for (own, theirs) in self.evidence.iter_mut().zip(copy.evidence) {
            let refusal = theirs.refusal.map(|refusal| Refusal { at: time(refusal.at), ..refusal });
            own.refusal = own.refusal.or(refusal);
        }
    }
}
