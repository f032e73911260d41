//! What a job has learned about its calls: how large to make them, and of which kind.

use super::call_size::CallSize;
use crate::{api::Error, batch::multipart::MOST_OPERATIONS};
use std::time::Duration;

/// Below this many rows, the fixed cost of a `*Multiple` call outweighs what it saves.
const FEWEST_TOGETHER: usize = 25;

/// With this many bad rows expected in a call, it is more likely than not to be wasted.
const TOO_MANY_BAD: f64 = 0.7;

/// The number of rows that the share of bad ones is averaged over.
const MEMORY: f64 = 2000.0;

pub(super) struct Pace {
    pub(super) together: CallSize,
    pub(super) singly: CallSize,
    pub(super) has_multiple: bool,
    /// Whether the latest rows could go in a `*Multiple` message.
    pub(super) rows_suit_multiple: bool,
    /// A bad row does not fail the others in its call.
    is_forgiving: bool,
    /// Of the latest rows.
    bad_share: f64,
    /// Of the whole job.
    rows_ended: u64,
    rows_refused: u64,
    /// Rows to create have been found to exist, so an earlier run has been here.
    pub(super) is_resuming: bool,
    /// The longest of the recent calls.
    pub(super) longest_call: Duration,
    pub(super) stopped_by: Option<Error>,
}

impl Pace {
    pub(super) fn new(call_time: Option<Duration>, has_multiple: bool, is_elastic: bool) -> Self {
        Self {
            // Microsoft's advice for each kind of table.
            together: CallSize::new(100, if is_elastic { 100 } else { 1000 }, call_time),
            singly: CallSize::new(50, MOST_OPERATIONS, call_time),
            has_multiple,
            rows_suit_multiple: true,
            is_forgiving: is_elastic,
            bad_share: 0.0,
            rows_ended: 0,
            rows_refused: 0,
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
        self.rows_ended += 1;
        self.rows_refused += u64::from(was_refused);
    }

    pub(super) fn message_ended(&mut self, rows: usize, took: Duration, waited: Duration) {
        let bad_share = self.rows_refused as f64 / self.rows_ended.max(1) as f64;
        self.together.took(rows, took, waited, bad_share);
        self.call_ended(took);
    }

    /// A bad row in a batch fails no other.
    pub(super) fn batch_ended(&mut self, rows: usize, took: Duration, waited: Duration) {
        self.singly.took(rows, took, waited, 0.0);
        self.call_ended(took);
    }

    fn call_ended(&mut self, took: Duration) {
        self.longest_call = self.longest_call.mul_f64(0.99).max(took);
    }
}
