//! What one identity has spent, and the limits at which it has been refused.

use super::{
    ledger::{Ledger, REQUESTS, SECONDS, Spend},
    rules::{DOCUMENTED, confirms, disproves, headroom, shows_limit},
};
use crate::classify::Signals;
use std::time::Duration;
use tokio::time::Instant;

/// The share of its budget that the headers must show as left, or else it counts as nearly gone.
const NEARLY_GONE: f64 = 0.08;

pub(super) struct Account {
    /// What interactive calls have spent, and what the others have.
    pub(super) interactive: Ledger,
    pub(super) other: Ledger,
    pub(super) interactive_in_flight: usize,
    pub(super) other_in_flight: usize,
    pub(super) last_other: Option<Instant>,
    /// When it was last seen in service and not paused. Cleared by a refusal.
    pub(super) last_open: Option<Instant>,
    pub(super) observed_limits: [Option<ObservedLimit>; 2],
    /// The most that the headers have shown as left, and whether they now show little of it.
    max_left: Spend,
    nearly_gone: bool,
}

/// The level at which the server last refused.
#[derive(Clone, Copy)]
pub(super) struct ObservedLimit {
    pub(super) level: f64,
    pub(super) at: Instant,
    /// It was refused at this level before, so it is not tried again for a while.
    confirmed: bool,
}

impl Account {
    pub(super) fn new(window: Duration) -> Self {
        Self {
            interactive: Ledger::new(window),
            other: Ledger::new(window),
            interactive_in_flight: 0,
            other_in_flight: 0,
            last_other: None,
            last_open: None,
            observed_limits: [None; 2],
            max_left: [0.0; 2],
            nearly_gone: false,
        }
    }

    /// While the headers warn, other work is slowed to a trickle. It is not stopped: they may lie.
    pub(super) fn next_slowed_call(&self, window: Duration) -> Option<Instant> {
        self.last_other.filter(|_| self.nearly_gone).map(|at| at + window / 20)
    }

    /// Returns the level that was learned. The refusals of one burst count once.
    pub(super) fn refused(
        &mut self,
        which: usize,
        spent: f64,
        sent: Instant,
        now: Instant,
    ) -> Option<f64> {
        self.last_open = None;
        let earlier = self.observed_limits[which];
        if earlier.is_some_and(|observed| sent <= observed.at)
            || !shows_limit(spent, DOCUMENTED[which])
        {
            return None;
        }
        let confirmed = earlier.is_some_and(|observed| confirms(observed.level, spent));
        self.observed_limits[which] = Some(ObservedLimit { level: spent, at: now, confirmed });
        Some(spent)
    }

    pub(super) fn answered(&mut self, spent: Spend, signals: Signals) {
        for (observed, spent) in self.observed_limits.iter_mut().zip(spent) {
            observed.take_if(|observed| disproves(observed.level, spent));
        }
        let mut left = [None; 2];
        left[REQUESTS] = signals.requests_left.map(|left| left as f64);
        left[SECONDS] = signals.time_left.map(|left| left.as_secs_f64());
        self.nearly_gone = false;
        for ((most, left), documented) in self.max_left.iter_mut().zip(left).zip(DOCUMENTED) {
            // One absurd reading must not make all later ones look low.
            *most = left.map_or(*most, |left| left.max(*most)).min(2.0 * documented);
            self.nearly_gone |= left.is_some_and(|left| left < *most * NEARLY_GONE);
        }
    }
}

impl ObservedLimit {
    /// When the level may be tried again.
    pub(super) fn rests_until(self, window: Duration) -> Option<Instant> {
        self.confirmed.then(|| self.at + window / 10)
    }

    pub(super) fn allows(self, spent: f64, reserved: f64, window: Duration, now: Instant) -> bool {
        reserved
            < headroom(self.level, spent, self.rests_until(window).is_some_and(|until| now < until))
    }
}
