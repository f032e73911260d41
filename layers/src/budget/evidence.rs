//! What the server has shown of one of its limits.
//!
//! Amounts are as the client counts them. They differ from the server's own by the number of web
//! servers, and by the share of a call's time that is charged.

use super::ledger::Millis;
use serde::{Deserialize, Serialize};

/// For how long a refusal is remembered, in windows. One that comes early may be another client's
/// doing, so it is doubted sooner.
const MEMORY: u64 = 12;
const MEMORY_OF_EARLY_REFUSAL: u64 = 3;

/// The headers may be this old, so the lowest of their readings counts for at least this long.
const HEADER_LAG: Millis = 30_000;

/// Headers that show less than this share as used tell nothing, as they can be falsely full.
const LEAST_USED: f64 = 0.02;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Evidence {
    pub(super) refusal: Option<Refusal>,
    /// The most that had been spent when an answered call was sent, since the last refusal.
    pub(super) proven: u64,
    /// The most that the headers have shown as left: the limit of one server.
    most_left: u64,
    last_left: Option<u64>,
    readings: Option<Readings>,
    /// When most of the limit was last seen spent, if that was within two windows.
    pub(super) ran_low: Option<Millis>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Refusal {
    /// What had been spent when the refused call was sent.
    pub(crate) level: u64,
    pub(crate) at: Millis,
    /// The server has refused at this level before.
    pub(crate) confirmed: bool,
}

/// The limits that the headers have implied, in the period that began `at` and the one before. They
/// differ as the servers do.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Readings {
    at: Millis,
    lowest: [u64; 2],
    highest: u64,
}

impl Evidence {
    /// The limit, if a refusal or the headers have shown it.
    pub(super) fn limit(&self) -> Option<u64> {
        // The level may include time that calls spent queueing, and that was not charged.
        let by_refusal = self.refusal.map(|refusal| refusal.level.max(self.proven) / 25 * 24);
        let by_headers = self.readings.into_iter().flat_map(|readings| readings.lowest);
        by_headers.chain(by_refusal).min()
    }

    pub(super) fn answered(&mut self, spent_before: u64, sent: Millis) {
        if self.refusal.is_none_or(|refusal| refusal.at < sent) {
            self.proven = self.proven.max(spent_before);
            self.refusal.take_if(|refusal| spent_before as f64 > 1.25 * refusal.level as f64);
        }
    }

    /// Takes in what has been spent after an answer, and what its headers say is `left`.
    pub(super) fn observe(&mut self, spent: u64, left: Option<u64>, documented: f64, now: Millis) {
        // A value that has not changed is no news: it lags, is stuck, or is from an earlier reply.
        if let Some(left) = left.filter(|&left| self.last_left.replace(left) != Some(left)) {
            self.read_header(left, spent, documented, now);
        }
        if spent as f64 > 0.75 * self.limit().map_or(documented, |limit| limit as f64) {
            self.ran_low = Some(now);
        }
    }

    /// The refusals of one burst count once.
    pub(super) fn refused(&mut self, level: u64, documented: f64, sent: Millis, now: Millis) {
        // So early a refusal says more about another client that uses the same identity.
        if (level as f64) < 0.1 * documented {
            return;
        }
        match &mut self.refusal {
            Some(refusal) if sent <= refusal.at => refusal.level = refusal.level.min(level),
            earlier => {
                // Calls in flight overshoot the limit, so only an answer can show it to be higher.
                let known =
                    earlier.map(|earlier| earlier.level).filter(|&known| self.proven <= known);
                let level = level.min(known.unwrap_or(level));
                let is_near = |earlier: Refusal| earlier.level.abs_diff(level) < level / 20;
                *earlier =
                    Some(Refusal { level, at: now, confirmed: earlier.is_some_and(is_near) });
                self.proven = 0;
            }
        }
    }

    /// A reply says that `left` is left on its server, when the client has `spent` on all of them.
    fn read_header(&mut self, left: u64, spent: u64, documented: f64, now: Millis) {
        // One absurd reading must not make all later ones look low.
        self.most_left = self.most_left.max(left).min(2 * documented as u64);
        let share_left = left as f64 / self.most_left.max(1) as f64;
        if share_left > 1.0 - LEAST_USED {
            return;
        }
        // Another client may have done the spending, so what is left is worth at least its face value.
        let whole = (spent as f64 / (1.0 - share_left)).max(self.most_left as f64);
        let limit = spent.saturating_add((share_left * whole) as u64);
        self.readings = Some(match self.readings {
            Some(Readings { at, lowest: [latest, before], highest }) if now < at + HEADER_LAG => {
                Readings { at, lowest: [latest.min(limit), before], highest: highest.max(limit) }
            }
            old => {
                let before = old.map_or(limit, |old| old.lowest[0]);
                Readings { at: now, lowest: [limit, before], highest: limit }
            }
        });
    }

    /// How much higher than [`limit`](Self::limit) the limit may be, going by the emptiest server.
    pub(super) fn doubt(&self) -> u64 {
        self.readings
            .zip(self.limit())
            .map_or(0, |(readings, limit)| readings.highest.saturating_sub(limit))
    }

    /// Work that is held under a limit never tests it, so no evidence may last for ever.
    pub(super) fn expire(&mut self, documented: f64, window: Millis, now: Millis) {
        self.ran_low.take_if(|at| *at + 2 * window <= now);
        self.readings.take_if(|readings| readings.at + window + HEADER_LAG <= now);
        self.refusal.take_if(|refusal| {
            let is_early = (refusal.level as f64) < 0.9 * documented;
            refusal.at + window * if is_early { MEMORY_OF_EARLY_REFUSAL } else { MEMORY } <= now
        });
    }
}
