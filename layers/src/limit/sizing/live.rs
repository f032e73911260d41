//! Keeps other work short of the load at which interactive calls start to queue behind it.

use super::{Load, Sample};
use std::time::Duration;
use tokio::time::Instant;

/// How long after an interactive call more of them are expected.
const MEMORY: Duration = Duration::from_secs(60);

/// How long the room stays as it is after a cut.
const HOLD: Duration = Duration::from_secs(120);

/// The share of the knee that other work is left with.
const MARGIN: f64 = 0.8;

/// A delay that no person notices, in seconds.
const SLACK: f64 = 0.05;

#[derive(Clone, Debug)]
pub(super) struct LiveGuard {
    /// The calls that all identities together may have in flight when other work is admitted.
    room: f64,
    last_live: Instant,
    last_cut: Option<Instant>,
    /// Smoothed latencies in seconds: of interactive calls, their deviation, and of the others.
    usual: Option<(f64, f64)>,
    others: Option<f64>,
}

impl LiveGuard {
    /// `served` is the load that the backend has been seen to take, which may be its knee.
    pub(super) fn new(served: f64, now: Instant) -> Self {
        Self { room: served * MARGIN, last_live: now, last_cut: None, usual: None, others: None }
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        now < self.last_live + MEMORY
    }

    pub(super) fn room(&self) -> usize {
        (self.room as usize).max(1)
    }

    pub(super) fn live_sent(&mut self, now: Instant) {
        self.last_live = now;
    }

    pub(super) fn live_ended(&mut self, load: &Load, sample: &Sample) {
        let Some(latency) = sample.answered_in() else { return };
        let (mean, deviation) = *self.usual.get_or_insert((latency, 0.0));
        let delay = latency - mean;
        // It falls fast, since the first calls may have met a queue.
        let mean = mean + delay / if delay < 0.0 { 2.0 } else { 32.0 };
        self.usual = Some((mean, deviation + (delay.max(0.0) - deviation) / 32.0));

        // Interactive calls differ in cost, so only one that is unusual for them counts.
        let is_news = self.last_cut.is_none_or(|cut| sample.sent > cut);
        if let Some(others) = self.others.filter(|_| is_news && delay > SLACK + 4.0 * deviation) {
            let serving = (1.0 - delay / others).max(0.5);
            self.cut((load.total_in_flight as f64).min(self.room) * serving, load.now);
        }
    }

    pub(super) fn other_ended(&mut self, load: &Load, sample: &Sample) {
        let Some(latency) = sample.answered_in() else { return };
        self.others = Some(self.others.map_or(latency, |mean| mean + (latency - mean) / 8.0));
        if load.total_in_flight >= self.room() {
            // Over one round trip, a half at first; one call after the knee has been met.
            self.room += match self.last_cut {
                None => 0.5,
                Some(cut) if load.now < cut + HOLD => 0.0,
                Some(_) => 1.0 / self.room,
            };
        }
    }

    pub(super) fn cut(&mut self, knee: f64, now: Instant) {
        self.room = self.room.min(knee * MARGIN).max(1.0);
        self.last_cut = Some(now);
    }
}
