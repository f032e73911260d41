//! How many rows to put in one kind of call.
//!
//! A call costs a fixed time, plus a time for each row, and the server charges for both. Short calls
//! suit a short job. A job that is long enough to run out of execution time gets more rows through
//! with calls that spread the fixed part thinly.

use crate::Weight;
use std::time::Duration;

/// How long a call should take, in seconds: in a short job, and at most. The latter is a sixth of the
/// two minutes after which some gateways give up.
const CALL_TIME: (f64, f64) = (5.0, 20.0);

/// Execution time is taken to be a job's limit once its calls have taken this long in all, which is
/// half the documented budget, and one has then been kept waiting for this many times its length.
const MUCH_TIME: f64 = 600.0;
const LONG_WAIT: u32 = 3;

/// What published measurements give as the fixed cost of a `*Multiple` call, in seconds.
const USUAL_FIXED_COST: f64 = 1.3;

/// The share of a call that its fixed cost should be.
const FIXED_SHARE: f64 = 0.05;

/// A call with a bad row costs about this many times as much again, as its rows go one by one.
const COST_OF_REFUSAL: f64 = 4.0;

/// The calls that each of the two means is taken over.
const SAMPLE: f64 = 16.0;

pub(super) struct CallSize {
    rows: f64,
    max_rows: f64,
    /// What the user has asked for, in seconds.
    call_time: Option<f64>,
    /// The job's first calls and its latest. They differ in size, which tells the two costs apart.
    first: Mean,
    latest: Mean,
    /// The fixed cost, as the number of rows that cost as much.
    fixed_rows: Option<f64>,
    spent: f64,
    is_time_limited: bool,
}

#[derive(Clone, Copy, Default)]
struct Mean {
    calls: f64,
    rows: f64,
    seconds: f64,
}

impl CallSize {
    pub(super) fn new(rows: usize, max_rows: usize, call_time: Option<Duration>) -> Self {
        Self {
            rows: rows as f64,
            max_rows: max_rows as f64,
            call_time: call_time.map(|time| time.as_secs_f64()),
            first: Mean::default(),
            latest: Mean::default(),
            fixed_rows: None,
            spent: 0.0,
            is_time_limited: false,
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.rows as usize
    }

    /// What a call of this many rows should take, in hundredths of the job's first calls.
    pub(super) fn weight(&self, rows: usize) -> Weight {
        let fixed_share = (USUAL_FIXED_COST / self.first.seconds).min(0.5);
        let first_rows = if self.first.calls > 0.0 { self.first.rows } else { self.rows };
        Weight((100.0 * (fixed_share + (1.0 - fixed_share) * rows as f64 / first_rows)) as u16)
    }

    /// `bad_share` is the share of rows that would fail a whole call.
    ///
    /// It shrinks only when calls are well over their time. If it did so whenever the server queued,
    /// the concurrency limit would never see the queue.
    pub(super) fn took(&mut self, rows: usize, time: Duration, waited: Duration, bad_share: f64) {
        let (rows, seconds) = (rows as f64, time.as_secs_f64());
        let call_time = self.call_time.unwrap_or(CALL_TIME.0);
        self.spent += seconds;
        self.is_time_limited |= self.spent > MUCH_TIME && waited > LONG_WAIT * time;
        if rows < self.rows / 2.0 && seconds < call_time {
            return;
        }
        if self.first.calls == 0.0 || self.first.calls < SAMPLE && rows == self.first.rows {
            self.first.add(rows, seconds);
        }
        self.latest.add(rows, seconds);
        let per_second = self.latest.rows / self.latest.seconds.max(1e-9);
        let mut wanted = call_time * per_second;
        if self.call_time.is_none() && self.is_time_limited {
            wanted = wanted.max(self.cheapest(bad_share).min(CALL_TIME.1 * per_second));
        }
        if wanted > 1.1 * self.rows || wanted >= self.max_rows {
            self.rows = wanted.min(2.0 * rows).max(self.rows).min(self.max_rows);
        } else if wanted < 0.6 * self.rows {
            self.rows = wanted.max(1.0);
        }
    }

    /// The size that weighs the fixed cost against the calls that bad rows waste.
    fn cheapest(&mut self, bad_share: f64) -> f64 {
        let (first, latest) = (self.first, self.latest);
        if (latest.rows / first.rows).ln().abs() > 0.5 {
            let per_row = (latest.seconds - first.seconds) / (latest.rows - first.rows);
            let fixed_rows = first.seconds / per_row.max(1e-9) - first.rows;
            // A server that slows down later would pass for one with no fixed cost.
            self.fixed_rows = Some(self.fixed_rows.unwrap_or(0.0).max(fixed_rows));
        }
        // Until the sizes differ, it takes larger calls to find out.
        let fixed_rows = self.fixed_rows.unwrap_or(first.rows);
        (fixed_rows / FIXED_SHARE).min((fixed_rows / (COST_OF_REFUSAL * bad_share)).sqrt())
    }

    /// A call of this many rows timed out, or was too large.
    pub(super) fn overran(&mut self, rows: usize) {
        self.rows = self.rows.min(rows as f64 / 2.0).max(1.0);
        // From now on calls are no longer than they are in a short job.
        let seconds = *self.call_time.get_or_insert(CALL_TIME.0);
        self.latest = Mean { calls: SAMPLE, rows: self.rows, seconds };
    }
}

impl Mean {
    fn add(&mut self, rows: f64, seconds: f64) {
        self.calls = (self.calls + 1.0).min(SAMPLE);
        self.rows += (rows - self.rows) / self.calls;
        self.seconds += (seconds - self.seconds) / self.calls;
    }
}
