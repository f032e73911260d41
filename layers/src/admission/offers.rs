//! Passes on a slot whose caller does not come for it.
//!
//! A future may sit unpolled for minutes: `buffer_unordered` does that whenever the body of its
//! loop awaits. Such a request is parked. It keeps its place, and comes back when it is polled.

use super::{
    Serial, State,
    entry::{EntryKey, Phase, Stage},
    lanes::LaneKey,
};
use std::{collections::VecDeque, mem, time::Duration};
use tokio::time::Instant;

/// How long a caller that has been woken has to poll. One that is only slow loses nothing.
const OFFER_TIMEOUT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Offers {
    /// The oldest first. Those that have been taken are dropped when they reach the front.
    open: VecDeque<Offer>,
    /// How many offers in a row have lapsed.
    pub(super) lapses: u32,
}

#[derive(Clone, Copy)]
struct Offer {
    key: EntryKey,
    attempt: Serial,
    lapses_at: Instant,
}

impl State {
    /// Starts the time in which the entry's caller must come for its slot.
    pub(super) fn time_offer(&mut self, key: EntryKey, attempt: Serial) {
        self.oldest_offer();
        let lapses_at = self.cx.now + OFFER_TIMEOUT;
        self.offers.open.push_back(Offer { key, attempt, lapses_at });
        self.cx.wake_at(lapses_at);
    }

    /// The same, unless that time is running already.
    pub(super) fn ensure_offer_is_timed(&mut self, key: EntryKey, attempt: Serial) {
        if !self.offers.open.iter().any(|offer| offer.attempt == attempt) {
            self.time_offer(key, attempt);
        }
    }

    fn oldest_offer(&mut self) -> Option<Offer> {
        let is_taken = |offer: &mut Offer| {
            !matches!(
                self.entries.get(offer.key).map(|entry| &entry.stage),
                Some(Stage::Admitted(slot, Phase::Offered | Phase::Confirming))
                    if slot.attempt.serial == offer.attempt
            )
        };
        while self.offers.open.pop_front_if(is_taken).is_some() {}
        self.offers.open.front().copied()
    }

    pub(super) fn withdraw_lapsed_offers(&mut self) {
        let mut last_lapsed = None;
        while let Some(Offer { key, attempt, lapses_at }) = self.oldest_offer() {
            if self.cx.now < lapses_at {
                self.cx.wake_at(lapses_at);
                break;
            }
            self.offers.open.pop_front();
            self.wake(key);
            // A caller that waits for a confirmation must keep showing that it is still polling.
            if mem::take(&mut self.entries[key].was_polled) {
                self.time_offer(key, attempt);
                continue;
            }
            self.take_slot_back(key);
            self.entries[key].has_lapsed = true;
            last_lapsed = Some(key);
        }
        if let Some(key) = last_lapsed {
            self.park_those_behind(key);
        }
    }

    /// Requests tend to be parked together, and trying each in turn would leave the slot idle for
    /// long. So each lapse in a row wakes and parks twice as many. Those that are polled come back.
    fn park_those_behind(&mut self, key: EntryKey) {
        let count = 2_usize.saturating_pow(self.offers.lapses) - 1;
        self.offers.lapses = self.offers.lapses.saturating_add(1);
        let (entry, Ok(route)) = (&self.entries[key], self.route(key)) else { return };
        let lane =
            LaneKey { priority: entry.options.priority, route, skipped: entry.skipped.clone() };
        let lane = self.queues[entry.queue].lanes.get(&lane);
        for key in lane.into_iter().flat_map(|lane| lane.entries().take(count)).collect::<Vec<_>>()
        {
            self.leave_lane(key);
            self.wake(key);
        }
    }

    /// Reopens the oldest offer, for a request that is back after a lapse and may be ahead of it.
    /// Otherwise a runtime that is slow to poll could miss every offer, one after the other. Returns
    /// whether there was one.
    pub(super) fn reopen_oldest_offer(&mut self) -> bool {
        let Some(Offer { key, .. }) = self.oldest_offer() else { return false };
        let is_untaken = self.entries[key].phase() == Some(Phase::Offered);
        if is_untaken {
            // Its caller has been woken already, and will bring it back.
            self.take_slot_back(key);
        }
        is_untaken
    }
}
