//! What a job has learned about its calls: how large to make them, and of which kind.

use crate::{api::Error, batch::multipart::MOST_OPERATIONS};
use std::time::Duration;

/// Below this many rows, the fixed cost of a `*Multiple` call outweighs what it saves.
const FEWEST_TOGETHER: usize = 25;

/// With this many bad rows expected in a call, it is more likely than not to be wasted.
const TOO_MANY_BAD: f64 = 0.7;

/// The number of rows that the share of bad ones is averaged over.
const MEMORY: f64 = 2000.0;

pub(super) struct Pace {
    pub(super) together: Size,
    pub(super) singly: Size,
    pub(super) has_multiple: bool,
    /// Whether the latest rows could go in a `*Multiple` message.
    pub(super) rows_suit_multiple: bool,
    /// A bad row does not fail the others in its call.
    is_forgiving: bool,
    bad_share: f64,
    /// Rows to create have been found to exist, so an earlier run has been here.
    pub(super) is_resuming: bool,
    /// The longest of the recent calls.
    pub(super) longest_call: Duration,
    pub(super) stopped_by: Option<Error>,
}

/// The number of rows in one kind of call.
pub(super) struct Size {
    rows: f64,
    most: f64,
    target: f64,
    seconds_per_row: Option<f64>,
}

impl Pace {
    pub(super) fn new(call_time: Duration, has_multiple: bool, is_elastic: bool) -> Self {
        let target = call_time.as_secs_f64();
        let size = |rows: f64, most| Size { rows, most, target, seconds_per_row: None };
        Self {
            // Microsoft's advice for each kind of table.
            together: size(100.0, if is_elastic { 100.0 } else { 1000.0 }),
            singly: size(50.0, MOST_OPERATIONS as f64),
            has_multiple,
            rows_suit_multiple: true,
            is_forgiving: is_elastic,
            bad_share: 0.0,
            is_resuming: false,
            longest_call: Duration::ZERO,
            stopped_by: None,
        }
    }

    /// Whether this many rows are best sent in a `*Multiple` message.
    pub(super) fn sends_together(&self, rows: usize) -> bool {
        self.has_multiple
            && rows >= FEWEST_TOGETHER.min(self.together.rows())
            && (self.is_forgiving || self.bad_share * (rows as f64) < TOO_MANY_BAD)
    }

    /// How many rows the next call should have.
    pub(super) fn rows(&self) -> usize {
        let together = self.together.rows();
        if self.rows_suit_multiple && self.sends_together(together) {
            together
        } else {
            self.singly.rows()
        }
    }

    pub(super) fn row_ended(&mut self, was_refused: bool) {
        self.bad_share += (f64::from(was_refused) - self.bad_share) / MEMORY;
    }

    pub(super) fn call_ended(&mut self, took: Duration) {
        self.longest_call = self.longest_call.mul_f64(0.99).max(took);
    }
}

impl Size {
    pub(super) fn rows(&self) -> usize {
        self.rows as usize
    }

    /// It shrinks only when calls are well over the target. If it did so whenever the server
    /// queued, the concurrency limit would never see the queue.
    pub(super) fn took(&mut self, rows: usize, time: Duration) {
        let (rows, seconds) = (rows as f64, time.as_secs_f64());
        if rows < self.rows / 2.0 && seconds < self.target {
            return;
        }
        let mean =
            self.seconds_per_row.map_or(seconds / rows, |old| old + (seconds / rows - old) / 8.0);
        self.seconds_per_row = Some(mean);
        let wanted = self.target / mean.max(1e-9);
        if wanted > 1.1 * self.rows {
            self.rows = wanted.min(2.0 * rows).max(self.rows).min(self.most);
        } else if wanted < 0.6 * self.rows {
            self.rows = wanted.max(1.0);
        }
    }

    /// A call of this many rows timed out, or was too large.
    pub(super) fn overran(&mut self, rows: usize) {
        self.rows = self.rows.min(rows as f64 / 2.0).max(1.0);
        self.seconds_per_row = Some(self.target / self.rows);
    }
}
