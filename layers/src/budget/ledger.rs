//! Sums over a sliding window.

use std::{array, collections::VecDeque, time::Duration};
use tokio::time::Instant;

/// An amount of each of the two things that are budgeted.
pub(super) type Spend = [f64; 2];

pub(super) const REQUESTS: usize = 0;
pub(super) const SECONDS: usize = 1;

/// Entries this close together share a bucket, which bounds the memory.
const BUCKETS: u32 = 600;

pub(super) fn sum(a: Spend, b: Spend) -> Spend {
    array::from_fn(|which| a[which] + b[which])
}

pub(super) struct Ledger {
    window: Duration,
    /// When each bucket leaves the window, and what is in it.
    buckets: VecDeque<(Instant, Spend)>,
    total: Spend,
}

impl Ledger {
    pub(super) fn new(window: Duration) -> Self {
        Self { window, buckets: VecDeque::new(), total: [0.0; 2] }
    }

    pub(super) fn add(&mut self, spend: Spend, now: Instant) {
        let expires = now + self.window;
        match self.buckets.back_mut() {
            Some((at, bucket)) if *at >= expires => *bucket = sum(*bucket, spend),
            _ => self.buckets.push_back((expires + self.window / BUCKETS, spend)),
        }
        self.total = sum(self.total, spend);
    }

    pub(super) fn total(&mut self, now: Instant) -> Spend {
        while let Some((_, bucket)) = self.buckets.pop_front_if(|(expires, _)| *expires <= now) {
            // Starting afresh when empty keeps rounding errors from adding up.
            let left = sum(self.total, bucket.map(|amount| -amount));
            self.total = if self.buckets.is_empty() { [0.0; 2] } else { left };
        }
        self.total
    }

    /// What has been added since `then`, or a little more.
    pub(super) fn since(&self, then: Instant) -> Spend {
        let recent =
            self.buckets.iter().rev().take_while(|(expires, _)| *expires >= then + self.window);
        recent.map(|&(_, bucket)| bucket).fold([0.0; 2], sum)
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.buckets.front().map(|&(expires, _)| expires)
    }
}
