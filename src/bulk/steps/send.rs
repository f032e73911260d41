//! Writes rows, and decides what follows from each answer.

use super::{
    Next, Step, Task, has_run,
    held::{Doubt, Held},
};
use crate::{
    Receipt,
    api::{Error, ErrorKind, codes},
    bulk::{
        Mode, Status,
        trouble::{Trouble, failed_targets},
    },
};
use std::time::Duration;
use tokio::time::Instant;

const MOST_DEADLOCKS: u32 = 6;

/// After this many, rows go one by one, which takes fewer locks.
const DEADLOCKS_TOGETHER: u32 = 2;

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

        let (trouble, now) = (Trouble::of(&error), Instant::now());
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
                    row.doubt = Some(Doubt { error: error.clone(), until: now, checks: 0 });
                    next.add(Step::Check, row);
                }
                (None, Trouble::Refused) if is_clash && !row.was_absent => {
                    next.add(Step::Check, row)
                }
                (None, Trouble::Refused | Trouble::TooLarge) => next.add(Step::Isolate, row),
                _ => self.try_again(row, Step::Send, &error, now, &mut next),
            }
        }
        next
    }

    pub(super) async fn send_singly(&self, rows: Vec<Held>) -> Next {
        let (plan, mut next) = (&self.plan, Next::default());
        let mode = |row: &Held| if row.overwrites { Mode::Update } else { plan.mode };
        let results = self.batch(rows.iter().map(|row| plan.write_one(row, mode(row)))).await;
        let now = Instant::now();
        let results = match results {
            Ok(results) => results,
            Err(error) => return self.batch_failed(rows, &error, now),
        };
        let mut pace = plan.pace.lock();
        pace.singly.took(rows.len(), results.took);
        pace.call_ended(results.took);
        drop(pace);

        for (mut row, result) in rows.into_iter().zip(results.results) {
            match result {
                Ok(_) => self.written(row, false),
                Err(error) if plan.mode == Mode::Delete && error.is_not_found() => {
                    let already = row.doubt.is_none();
                    self.written(row, already);
                }
                Err(error)
                    if mode(&row) == Mode::Create && error.code() == Some(codes::DUPLICATE_ID) =>
                {
                    row.clash = Some(error);
                    next.add(Step::Check, row);
                }
                Err(error) if Trouble::of(&error) == Trouble::Refused => self.rejected(row, error),
                Err(error) => self.try_again(row, Step::Isolate, &error, now, &mut next),
            }
        }
        next
    }

    fn batch_failed(&self, rows: Vec<Held>, error: &Error, now: Instant) -> Next {
        let (trouble, count, mut next) = (Trouble::of(error), rows.len(), Next::default());
        let is_too_large = trouble == Trouble::TooLarge
            && error.code().is_none_or(|code| code != codes::SQL_TIMEOUT);
        if is_too_large || trouble == (Trouble::Lost { timed_out: true }) {
            self.plan.pace.lock().singly.overran(count);
        }
        // Dataverse itself can fail a batch halfway, without saying which parts have run.
        let is_halfway = error.status().is_some_and(|status| status == 400 || status == 500);
        for row in rows {
            match trouble {
                _ if is_too_large && count > 1 => next.add(Step::Isolate, row),
                _ if is_too_large => self.rejected(row, error.clone()),
                _ if is_halfway => self.lost(row, error, false, now, &mut next),
                Trouble::Refused => {
                    self.stop(error);
                    row.give_up(error);
                }
                _ => self.try_again(row, Step::Isolate, error, now, &mut next),
            }
        }
        next
    }

    fn try_again(&self, mut row: Held, step: Step, error: &Error, now: Instant, next: &mut Next) {
        match Trouble::of(error) {
            Trouble::Lost { timed_out } => self.lost(row, error, timed_out, now, next),
            Trouble::Busy if row.waits < MOST_THROTTLES || error.of_stack().is_some() => {
                let wait = error.retry_after().map(|wait| Duration::from_secs(wait.as_secs() + 1));
                let wait = wait.unwrap_or_else(|| self.back_off(row.waits.min(4)));
                row.waits = row.waits.saturating_add(1);
                next.add_after(wait, step, row);
            }
            Trouble::Contended | Trouble::TooLarge if row.deadlocks < MOST_DEADLOCKS => {
                row.deadlocks += 1;
                let step = if row.deadlocks > DEADLOCKS_TOGETHER { Step::Isolate } else { step };
                next.add_after(self.back_off(row.deadlocks - 1), step, row);
            }
            Trouble::Fatal => {
                self.stop(error);
                row.give_up(error);
            }
            _ => self.rejected(row, error.clone()),
        }
    }

    fn lost(&self, mut row: Held, error: &Error, timed_out: bool, now: Instant, next: &mut Next) {
        let usual = self.plan.pace.lock().longest_call;
        let runs_on = if timed_out { RUNS_ON.1 } else { (3 * usual).clamp(RUNS_ON.0, RUNS_ON.1) };
        row.doubt = Some(Doubt { error: error.clone(), until: now + runs_on, checks: 0 });
        row.losses += 1;
        next.add_after(self.back_off(0), Step::Check, row);
    }

    pub(super) fn written(&self, row: Held, already: bool) {
        self.plan.pace.lock().row_ended(false);
        row.end(Status::Written { already });
    }

    pub(super) fn rejected(&self, row: Held, error: Error) {
        self.plan.pace.lock().row_ended(true);
        row.end(Status::Rejected(error));
    }
}
