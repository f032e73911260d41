//! Keeps other work short of the load at which interactive calls start to queue behind it.

use super::{Load, Sample};
use crate::clock::smooth;
use std::time::Duration;
use tokio::time::Instant;

/// How long after an interactive call more of them are expected.
const MEMORY: Duration = Duration::from_secs(60);

/// How long the room stays as it is after a cut. It doubles, up to eight times this, each time
/// that growing again leads straight to another.
const HOLD: Duration = Duration::from_secs(120);

/// The share of the knee that other work is left with.
const MARGIN: f64 = 0.8;

/// A delay that no person notices, in seconds.
const SLACK: f64 = 0.04;

#[derive(Clone, Debug)]
pub(super) struct InteractiveGuard {
    /// The calls that all identities together may have in flight when other work is admitted.
    room: f64,
    last_interactive: Instant,
    last_cut: Option<Instant>,
    hold: Duration,
    usual: Option<Usual>,
    /// The smoothed latency of other calls, in seconds.
    others: Option<f64>,
}

impl InteractiveGuard {
    /// `served` is the load that the backend has been seen to take, which may be its knee.
    pub(super) fn new(served: f64, now: Instant) -> Self {
        Self {
            room: served * MARGIN,
            last_interactive: now,
            last_cut: None,
            hold: HOLD,
            usual: None,
            others: None,
        }
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        now < self.last_interactive + MEMORY
    }

    pub(super) fn room(&self) -> usize {
        (self.room as usize).max(1)
    }

    pub(super) fn interactive_sent(&mut self, now: Instant) {
        self.last_interactive = now;
    }

    pub(super) fn interactive_ended(&mut self, load: &Load, sample: &Sample) {
        let Some(latency) = sample.per_part() else { return };
        let delay = self.usual.get_or_insert_with(|| Usual::new(latency)).delay_in(latency);
        let is_news = self.last_cut.is_none_or(|cut| sample.sent > cut);
        let is_crowded = load.total_in_flight as f64 >= 0.9 * self.room;
        if let Some((delay, others)) = delay.zip(self.others).filter(|_| is_news && is_crowded) {
            self.cut(self.room * (1.0 - delay / others).max(0.7), load.now);
        }
    }

    pub(super) fn other_ended(&mut self, load: &Load, sample: &Sample) {
        let Some(latency) = sample.answered_in() else { return };
        smooth(&mut self.others, latency);
        let is_smooth = self.usual.as_ref().is_some_and(|usual| usual.chance == 1.0);
        if is_smooth && load.total_in_flight >= self.room() {
            // Over one round trip, a half at first; one call after the knee has been met.
            self.room += match self.last_cut {
                None => 0.5,
                Some(cut) if load.now < cut + self.hold => 0.0,
                Some(_) => 1.0 / self.room,
            };
        }
    }

    pub(super) fn cut(&mut self, knee: f64, now: Instant) {
        self.room = self.room.min(knee * MARGIN).max(1.0);
        self.hold = match self.last_cut.map(|cut| now - cut) {
            Some(gap) if gap < self.hold => self.hold,
            Some(gap) if gap < self.hold + HOLD => (self.hold * 2).min(HOLD * 8),
            _ => HOLD,
        };
        self.last_cut = Some(now);
    }
}

/// What interactive calls usually take. It adapts slowly, or a queue that builds up bit by bit
/// would pass for usual.
#[derive(Clone, Debug)]
struct Usual {
    /// The latency of the quick ones, in seconds.
    quick: f64,
    /// The share that are slower than that, and how many calls it rests on.
    slow_share: f64,
    weight: f64,
    /// The chance that this share explains the current run of slow calls.
    chance: f64,
}

impl Usual {
    const MAX_WEIGHT: f64 = 512.0;

    fn new(latency: f64) -> Self {
        Self { quick: latency, slow_share: 0.01, weight: 20.0, chance: 1.0 }
    }

    /// The time that a call spent queueing, if it did. Some calls are just costly, but a queue
    /// delays them all, so it takes a run of slow ones that chance cannot explain.
    fn delay_in(&mut self, latency: f64) -> Option<f64> {
        let delay = latency - self.quick;
        let is_slow = delay > SLACK.max(self.quick / 2.0);
        self.chance = if is_slow { self.chance * self.slow_share } else { 1.0 };
        self.weight = (self.weight + 1.0).min(Self::MAX_WEIGHT);
        self.slow_share += (f64::from(is_slow) - self.slow_share) / self.weight;
        self.slow_share = self.slow_share.max(0.002);
        // It falls fast, since the first calls may have met a queue.
        self.quick += delay / if delay < 0.0 { 4.0 } else { Self::MAX_WEIGHT };
        (self.chance < 2e-4).then_some(delay)
    }
}
