//! Learns what each kind of request costs, and so how many fit in a batch.
//!
//! A cost includes its share of the round trip, so it falls as batches grow, until they take the
//! target time. It then stays put unless they take four times that: if batches shrank whenever the
//! server queued, the concurrency limit would never see the queue.

use super::shape::Kind;
use crate::Priority;
use std::{collections::HashMap, time::Duration};
use tokio::time::Instant;

const MAX_BYTES: f64 = 4.0 * 1024.0 * 1024.0;
const MAX_KINDS: usize = 1024;

/// What the time taken may be, as a share of the prediction and of the target, without a change.
const DEAD_BAND: (f64, f64) = (0.75, 4.0);
const FASTEST_GROWTH: f64 = 8.0;

/// No network takes longer than this, in seconds.
const LONGEST_ROUND_TRIP: f64 = 0.3;

/// For how long batches do not grow after one was too slow, and after one was refused.
const AFTER_SLOW: Duration = Duration::from_secs(10);
const AFTER_REFUSAL: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub(super) struct Costs {
    pub(super) target: Duration,
    pub(super) max_parts: usize,
    round_trip: f64,
    kinds: HashMap<Kind, Cost>,
}

#[derive(Clone, Copy, Debug)]
struct Cost {
    seconds: f64,
    response_bytes: f64,
    held_until: Instant,
}

/// What a request was expected to cost when it was sent.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    kind: Kind,
    seconds: f64,
}

impl Costs {
    pub(super) fn new(target: Duration, max_parts: usize) -> Self {
        Self { target, max_parts, round_trip: LONGEST_ROUND_TRIP, kinds: HashMap::new() }
    }

    /// The share of a batch that a request takes up. `None` if it has to go alone.
    pub(super) fn share(&self, kind: Kind, bytes: usize, priority: Priority) -> Option<f64> {
        let cost = self.kinds.get(&kind)?;
        let by_time = cost.seconds / self.time_for(priority);
        let by_bytes = (bytes as f64 + cost.response_bytes) / MAX_BYTES;
        Some(by_time.max(by_bytes)).filter(|&share| share <= 0.5)
    }

    pub(super) fn estimate(&self, kind: Kind) -> Estimate {
        Estimate { kind, seconds: self.kinds.get(&kind).map_or(f64::NAN, |cost| cost.seconds) }
    }

    /// A request that went alone has succeeded.
    pub(super) fn succeeded(&mut self, kind: Kind, took: Duration, bytes: usize, now: Instant) {
        if self.kinds.len() >= MAX_KINDS && !self.kinds.contains_key(&kind) {
            self.kinds.clear();
        }
        let seconds = took.as_secs_f64().max(1e-6);
        self.kinds.entry(kind).or_insert(Cost { seconds, response_bytes: 0.0, held_until: now });
        self.round_trip = self.round_trip.min(seconds);
        self.returned(kind, bytes);
        self.took(&[self.estimate(kind)], took, true, now);
    }

    /// A response had this many bytes. One large one counts at once, and is forgotten slowly.
    pub(super) fn returned(&mut self, kind: Kind, bytes: usize) {
        if let Some(cost) = self.kinds.get_mut(&kind) {
            cost.response_bytes = (0.99 * cost.response_bytes).max(bytes as f64);
        }
    }

    /// A call has ended. One that did not do all its work can only show that costs are higher.
    pub(super) fn took(&mut self, parts: &[Estimate], took: Duration, did_all: bool, now: Instant) {
        let ratio = took.as_secs_f64() / predicted(parts);
        if took.as_secs_f64() > DEAD_BAND.1 * self.time_for(Priority::Normal) && ratio > 1.0 {
            self.raise(parts, ratio, now + AFTER_SLOW);
        } else if did_all && ratio < DEAD_BAND.0 {
            for part in parts {
                let lower = (part.seconds * ratio.max(1.0 / FASTEST_GROWTH)).max(1e-6);
                if let Some(cost) = self.kinds.get_mut(&part.kind).filter(|c| c.held_until <= now) {
                    cost.seconds = cost.seconds.min(lower);
                }
            }
        }
    }

    /// The server would not take a batch, so the next ones are half its size.
    pub(super) fn refused(&mut self, parts: &[Estimate], now: Instant) {
        let ratio = 2.0 * self.time_for(Priority::Normal) / predicted(parts);
        self.raise(parts, ratio, now + AFTER_REFUSAL);
    }

    fn raise(&mut self, parts: &[Estimate], ratio: f64, until: Instant) {
        for part in parts {
            if let Some(cost) = self.kinds.get_mut(&part.kind) {
                cost.seconds = cost.seconds.max(part.seconds * ratio);
                cost.held_until = cost.held_until.max(until);
            }
        }
    }

    fn time_for(&self, priority: Priority) -> f64 {
        let share = if priority == Priority::Interactive { 0.25 } else { 1.0 };
        self.target.as_secs_f64() * share + self.round_trip
    }
}

fn predicted(parts: &[Estimate]) -> f64 {
    parts.iter().map(|part| part.seconds).sum()
}
