//! Writes rows, and decides what follows from each answer.

use super::{
    Next, Step, Task,
    check::Finding,
    has_run,
    held::{Doubt, Held},
};
use crate::{
    Receipt,
    api::{Error, ErrorKind, codes},
    bulk::{
        Mode, Status,
        readback::Likeness,
        trouble::{Trouble, failed_targets},
    },
};
use std::time::Duration;
use tokio::time::Instant;

const MOST_ROLLBACKS: u32 = 6;

/// After this many, rows go one by one, which takes fewer locks.
const ROLLBACKS_TOGETHER: u32 = 2;

/// Against a row that is refused for ever; a wait in the queue does not count.
const MOST_THROTTLES: u32 = 64;

/// How long a lost call is taken to run on. Dataverse has been seen to work for 8 minutes.
const RUNS_ON: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(600));

impl Task {
    pub(super) async fn send_together(&self, rows: Vec<Held>) -> Next {
        let (plan, started, mut next) = (&self.plan, Instant::now(), Next::default());
        let call = plan.write_all(rows.iter().map(|row| &**row)).extension(self.on_admit.clone());
        let result = call.await;
        self.count(if has_run(&result) { rows.len() } else { 0 });
        let error = match result {
            Ok(response) => {
                let waited = response.extensions().get().map(Receipt::waited).unwrap_or_default();
                let (took, mut pace) = (started.elapsed().saturating_sub(waited), plan.pace.lock());
                pace.together.took(rows.len(), took);
                pace.call_ended(took);
                drop(pace);
                rows.into_iter().for_each(|row| self.written(row, false));
                return next;
            }
            Err(error) => error,
        };

        let (trouble, call) = (Trouble::of(&error), Ended::now(started, rows.len()));
        if let Trouble::TooLarge | Trouble::Lost { timed_out: true } = trouble {
            plan.pace.lock().together.overran(rows.len());
        }
        if error.code() == Some(codes::NOT_SUPPORTED) {
            plan.pace.lock().has_multiple = false;
        }
        // The rows of such a table are written one by one, so any refusal can be partial.
        let is_partial = !plan.table.is_transactional() && error.kind() == ErrorKind::Refused;
        let failed = failed_targets(&error, rows.len()).filter(|_| is_partial);
        let is_clash = plan.mode == Mode::Create && error.code() == Some(codes::DUPLICATE_ID);
        for (index, mut row) in rows.into_iter().enumerate() {
            match (&failed, trouble) {
                (Some(failed), _) if failed.contains(&index) => next.add(Step::Isolate, row),
                (Some(_), _) => self.written(row, false),
                (None, Trouble::Refused | Trouble::TooLarge | Trouble::Contended) if is_partial => {
                    row.doubt = Some(Doubt { error: error.clone(), until: call.at, checks: 0 });
                    next.add(Step::Check, row);
                }
                (None, Trouble::Busy) if is_partial => {
                    row.doubt = Some(Doubt { error: error.clone(), until: call.at, checks: 0 });
                    self.try_again(row, Step::Check, &error, call, &mut next);
                }
                (None, Trouble::Refused) if is_clash && row.finding.is_none() => {
                    next.add(Step::Check, row)
                }
                (None, Trouble::Refused | Trouble::TooLarge) => next.add(Step::Isolate, row),
                _ => self.try_again(row, Step::Send, &error, call, &mut next),
            }
        }
        next
    }

    pub(super) async fn send_singly(&self, rows: Vec<Held>) -> Next {
        let (plan, started, mut next) = (&self.plan, Instant::now(), Next::default());
        let results =
            self.batch(rows.iter().map(|row| plan.write_one(row, self.mode_of(row)))).await;
        let call = Ended::now(started, rows.len());
        let results = match results {
            Ok(results) => results,
            Err(error) => return self.batch_failed(rows, &error, call),
        };
        let mut pace = plan.pace.lock();
        pace.singly.took(rows.len(), results.took);
        pace.call_ended(results.took);
        drop(pace);

        for (mut row, result) in rows.into_iter().zip(results.results) {
            match (result, self.mode_of(&row)) {
                (Ok(_), _) => self.written(row, false),
                (Err(error), Mode::Delete) if error.says_missing(&row.identity.key) => {
                    let already = row.doubt.is_none();
                    self.written(row, already);
                }
                (Err(error), Mode::Create) if error.code() == Some(codes::DUPLICATE_ID) => {
                    row.clash = Some(error);
                    next.add(Step::Check, row);
                }
                (Err(error), _) => self.try_again(row, Step::Isolate, &error, call, &mut next),
            }
        }
        next
    }

    fn batch_failed(&self, rows: Vec<Held>, error: &Error, call: Ended) -> Next {
        let (trouble, mut next) = (Trouble::of(error), Next::default());
        if let Trouble::TooLarge | Trouble::Lost { timed_out: true } = trouble {
            self.plan.pace.lock().singly.overran(call.rows);
        }
        for mut row in rows {
            match trouble {
                // A gateway can refuse a whole call for one row in it.
                Trouble::TooLarge | Trouble::Refused if call.rows > 1 => {
                    row.company = call.rows.div_ceil(2);
                    next.add(Step::Isolate, row);
                }
                _ => self.try_again(row, Step::Isolate, error, call, &mut next),
            }
        }
        next
    }

    fn try_again(&self, mut row: Held, step: Step, error: &Error, call: Ended, next: &mut Next) {
        match Trouble::of(error) {
            Trouble::Lost { timed_out } => self.lost(row, error, timed_out, call, next),
            Trouble::Busy if row.waits < MOST_THROTTLES || error.of_stack().is_some() => {
                let wait = error.retry_after().map(|wait| Duration::from_secs(wait.as_secs() + 1));
                let wait = wait.unwrap_or_else(|| self.back_off(row.waits.min(4)));
                row.waits = row.waits.saturating_add(1);
                next.add_after(wait, step, row);
            }
            Trouble::Busy => row.give_up(error),
            Trouble::Contended | Trouble::TooLarge if row.rollbacks < MOST_ROLLBACKS => {
                row.rollbacks += 1;
                let step = if row.rollbacks > ROLLBACKS_TOGETHER { Step::Isolate } else { step };
                next.add_after(self.back_off(row.rollbacks - 1), step, row);
            }
            Trouble::Fatal => {
                self.plan.stop(error);
                row.give_up(error);
            }
            _ => self.rejected(row, error.clone()),
        }
    }

    fn lost(&self, mut row: Held, error: &Error, timed_out: bool, call: Ended, next: &mut Next) {
        let longest = self.plan.pace.lock().longest_call.max(call.took);
        let runs_on = if timed_out { RUNS_ON.1 } else { (3 * longest).clamp(RUNS_ON.0, RUNS_ON.1) };
        row.doubt = Some(Doubt { error: error.clone(), until: call.at + runs_on, checks: 0 });
        row.losses += 1;
        row.losses_alone += u32::from(call.rows == 1);
        if row.losses > 1 {
            row.company = call.rows.div_ceil(2);
        }
        next.add_after(self.back_off(0), Step::Check, row);
    }

    pub(super) fn written(&self, row: Held, already: bool) {
        self.plan.pace.lock().row_ended(false);
        row.end(Status::Written { already });
    }

    pub(super) fn rejected(&self, row: Held, error: Error) {
        self.plan.pace.lock().row_ended(true);
        match row.finding {
            // A lost call may have written it, and so caused this refusal.
            Some(Finding::Hidden | Finding::Stored(Likeness::Plausible)) if row.losses > 0 => {
                row.give_up(&error)
            }
            _ => row.end(Status::Rejected(error)),
        }
    }
}

/// A call that has failed, for some rows or all.
#[derive(Clone, Copy)]
struct Ended {
    at: Instant,
    /// Its wait for admission included, which errs on the safe side.
    took: Duration,
    rows: usize,
}

impl Ended {
    fn now(started: Instant, rows: usize) -> Self {
        Self { at: Instant::now(), took: started.elapsed(), rows }
    }
}
