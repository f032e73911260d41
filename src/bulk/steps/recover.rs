//! Decides what is next for a row whose write has failed.

use super::{Next, Step, Task, check::MAX_OUTAGE_WAITS, pending::PendingRow};
use crate::{
    api::{Error, ErrorKind},
    bulk::{
        Mode,
        failure::FailureKind,
        write::{Address, Write},
    },
    classify::SqlFailure,
};
use std::time::Duration;
use tokio::time::Instant;

const MAX_ROLLBACKS: u32 = 6;

/// After this many, rows go one by one, which takes fewer locks.
const ROLLBACKS_TOGETHER: u32 = 2;

/// Against a row that is refused for ever; a wait in the queue does not count.
const MAX_THROTTLES: u32 = 64;

/// How many calls with only this row in them may be lost before it ends as unknown.
const MAX_LOSSES_ALONE: u32 = 3;

/// For an upsert whose row comes or goes between the query for it and the write.
const MAX_WRONG_GUESSES: u32 = 3;

/// How long a lost call is taken to run on. Dataverse has been seen to work for 8 minutes.
const RUNS_ON: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(600));

/// A call that has failed, for some rows or all.
#[derive(Clone, Copy)]
pub(super) struct Ended {
    pub(super) at: Instant,
    /// Its wait for admission included, which errs on the safe side.
    took: Duration,
    pub(super) rows: usize,
}

impl Ended {
    pub(super) fn now(started: Instant, rows: usize) -> Self {
        Self { at: Instant::now(), took: started.elapsed(), rows }
    }
}

impl Task {
    /// `step` is how to go on if nothing was written.
    pub(super) fn try_again(
        &self,
        mut row: PendingRow,
        step: Step,
        error: &Error,
        call: Ended,
        next: &mut Next,
    ) {
        let asked_wait = error.retry_after().map(|wait| Duration::from_secs(wait.as_secs() + 1));
        match FailureKind::of(error) {
            FailureKind::Lost { timed_out } => {
                self.note_loss(&mut row, error, timed_out, call);
                let wait = self.back_off(0).max(asked_wait.unwrap_or_default());
                match self.settling_step(Step::Send) {
                    Step::Check => next.add_after(wait, Step::Check, row),
                    _ => self.send_again(row, wait, next),
                }
            }
            FailureKind::Busy if row.waits < MAX_THROTTLES || error.of_stack().is_some() => {
                let wait = asked_wait.unwrap_or_else(|| self.back_off(row.waits.min(4)));
                row.waits = row.waits.saturating_add(1);
                next.add_after(wait, step, row);
            }
            FailureKind::Busy => row.give_up(error),
            // It says nothing about the row, so the row is not rejected for it.
            FailureKind::Interrupted(SqlFailure::Unavailable)
                if row.rollbacks < MAX_OUTAGE_WAITS =>
            {
                self.repeat(row, step, error, call, next)
            }
            FailureKind::Interrupted(SqlFailure::Unavailable) | FailureKind::Fatal => {
                self.plan.stop(error);
                if error.kind() == ErrorKind::Unknown {
                    row.doubt(error, call.at);
                }
                row.give_up(error);
            }
            FailureKind::Interrupted(_) | FailureKind::TooLarge
                if row.rollbacks < MAX_ROLLBACKS =>
            {
                let is_alone = step == Step::Send && row.rollbacks >= ROLLBACKS_TOGETHER;
                self.repeat(row, if is_alone { Step::Isolate } else { step }, error, call, next)
            }
            FailureKind::Interrupted(_) | FailureKind::RefusedLate
                if error.kind() == ErrorKind::Unknown =>
            {
                row.doubt(error, call.at);
                self.refused(row, error.clone(), next);
            }
            _ => self.refused(row, error.clone(), next),
        }
    }

    /// The step for a row that may have been written: a read, or else `resend`. A read cannot prove
    /// a delete, since a query misses a row that the user may not see. Nor can it prove an update of
    /// an elastic table, since it may be stale. Both writes are safe to repeat.
    pub(super) fn settling_step(&self, resend: Step) -> Step {
        match self.plan.mode {
            Mode::Create => Step::Check,
            Mode::Update | Mode::Upsert if !self.plan.table.is_elastic() => Step::Check,
            _ => resend,
        }
    }

    /// For a row that no call is known to have written.
    pub(super) fn send_again(&self, row: PendingRow, wait: Duration, next: &mut Next) {
        match &row.doubt {
            Some(doubt) if row.losses_alone >= MAX_LOSSES_ALONE => {
                let cause = doubt.error.clone();
                row.give_up(&cause);
            }
            // The call was refused in part, or some row may be what makes calls fail.
            Some(_) if row.losses != 1 => next.add_after(wait, Step::Isolate, row),
            _ => next.add_after(wait, Step::Send, row),
        }
    }

    /// For an upsert that was sent as a create of a row that exists, or an update of one that does not.
    pub(super) fn guess_again(&self, mut row: PendingRow, error: Error, next: &mut Next) {
        row.wrong_guesses += 1;
        match (row.identity.id, error.is_duplicate_key()) {
            _ if row.wrong_guesses > MAX_WRONG_GUESSES => return self.refused(row, error, next),
            // Some other unique column clashes.
            (Some(_), true) if !error.is_duplicate_id() => return self.refused(row, error, next),
            // The query was stale, and another could be too.
            (Some(_), exists) => {
                let existing = if self.plan.replaces { Mode::Upsert } else { Mode::Update };
                let mode = if exists { existing } else { Mode::Create };
                row.write = Some(Write { mode, address: Address::Own });
            }
            (None, exists) => (row.write, row.refusal) = (None, exists.then_some(error)),
        }
        next.add(Step::Send, row);
    }

    /// After a failure that the server has reported, so that the call is not running on.
    fn repeat(
        &self,
        mut row: PendingRow,
        mut step: Step,
        error: &Error,
        call: Ended,
        next: &mut Next,
    ) {
        if error.kind() == ErrorKind::Unknown {
            row.doubt(error, call.at);
            step = self.settling_step(step);
        }
        row.rollbacks += 1;
        next.add_after(self.back_off(row.rollbacks - 1), step, row);
    }

    fn note_loss(&self, row: &mut PendingRow, error: &Error, timed_out: bool, call: Ended) {
        let longest = self.plan.pace.lock().longest_call.max(call.took);
        let runs_on = if timed_out { RUNS_ON.1 } else { (3 * longest).clamp(RUNS_ON.0, RUNS_ON.1) };
        row.doubt(error, call.at + runs_on);
        row.losses += 1;
        row.losses_alone += u32::from(call.rows == 1);
        if row.losses > 1 {
            row.max_call_rows = call.rows.div_ceil(2);
        }
    }
}
