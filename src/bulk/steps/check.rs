//! Reads rows back, to settle a lost call or an id that is taken.

use super::{Next, Step, Task, held::Held};
use crate::{
    api::Error,
    bulk::{
        Mode,
        readback::{Likeness, compare},
        trouble::Trouble,
    },
};
use std::time::Duration;
use tokio::time::Instant;

/// How many of a row's calls may be lost before it ends as unknown.
const MOST_LOSSES: u32 = 4;

/// How many reads of a row may fail, which takes about 20 minutes.
const MOST_FAILED_CHECKS: u32 = 16;

enum Finding {
    Stored(Likeness),
    Absent,
    /// The user may write the row and not read it.
    Hidden,
}

impl Task {
    pub(super) async fn check(&self, rows: Vec<Held>) -> Next {
        let (plan, mut next) = (&self.plan, Next::default());
        // A call that was over by then cannot have written anything that the reads missed.
        let asked = Instant::now();
        let results = match self.batch(rows.iter().map(|row| plan.read_one(row))).await {
            Ok(results) => results.results,
            Err(error) => vec![Err(error); rows.len()],
        };
        if plan.mode == Mode::Create && rows.iter().all(|row| row.doubt.is_none()) {
            let found = results.iter().filter(|result| result.is_ok()).count();
            plan.pace.lock().is_resuming = 2 * found > results.len() && found > 10;
        }
        for (row, result) in rows.into_iter().zip(results) {
            let finding = match result {
                Ok(stored) => Finding::Stored(compare(row.values(plan), stored.body())),
                Err(error) if error.is_not_found() => Finding::Absent,
                Err(error) if Trouble::of(&error) == Trouble::Refused => Finding::Hidden,
                Err(error) => {
                    self.check_failed(row, &error, &mut next);
                    continue;
                }
            };
            self.conclude(row, finding, asked, &mut next);
        }
        next
    }

    fn conclude(&self, mut row: Held, finding: Finding, asked: Instant, next: &mut Next) {
        let creates = self.plan.mode == Mode::Create && !row.overwrites;
        let is_derived = row.identity.is_derived;
        match (self.plan.mode, finding) {
            (Mode::Delete, Finding::Absent) => self.written(row, false),
            (Mode::Delete, _) => self.not_written(row, asked, next),
            // Should the call still be running, it can only fail now, so the key need not rest.
            (_, Finding::Stored(likeness))
                if creates
                    && (likeness == Likeness::Same
                        || (likeness == Likeness::Plausible && !is_derived)) =>
            {
                let already = row.doubt.take().is_none();
                self.written(row, already);
            }
            (_, Finding::Stored(_)) if creates && is_derived => {
                (row.overwrites, row.doubt, row.clash) = (true, None, None);
                next.add(Step::Isolate, row);
            }
            (_, Finding::Hidden) if creates && is_derived && row.clash.is_some() => {
                (row.overwrites, row.clash) = (true, None);
                next.add(Step::Isolate, row);
            }
            (_, Finding::Stored(Likeness::Same)) => self.written(row, false),
            // It is another's row, or ours as a plug-in has changed it.
            (_, finding @ (Finding::Stored(_) | Finding::Hidden))
                if creates && row.doubt.is_some() =>
            {
                match (&row.doubt, finding, &row.clash) {
                    (_, Finding::Hidden, None) | (None, ..) => self.not_written(row, asked, next),
                    (Some(doubt), ..) => {
                        let cause = doubt.error.clone();
                        row.give_up(&cause);
                    }
                }
            }
            (_, finding) => match row.clash.take() {
                Some(clash) => self.rejected(row, clash),
                // Sent, so that the server words the rejection.
                None if creates && matches!(finding, Finding::Stored(_)) => {
                    next.add(Step::Isolate, row)
                }
                None => self.not_written(row, asked, next),
            },
        }
    }

    fn not_written(&self, mut row: Held, asked: Instant, next: &mut Next) {
        row.was_absent = true;
        let losses = row.losses;
        match &mut row.doubt {
            None => next.add(Step::Send, row),
            Some(doubt) if asked < doubt.until => {
                doubt.checks += 1;
                let left = Duration::from_secs((doubt.until - asked).as_secs() + 1);
                next.add_after(self.back_off(doubt.checks).min(left), Step::Check, row);
            }
            Some(doubt) if losses >= MOST_LOSSES => {
                let cause = doubt.error.clone();
                row.give_up(&cause);
            }
            // The call was refused in part, or this row may be what makes calls fail.
            Some(_) if losses != 1 => next.add(Step::Isolate, row),
            Some(_) => next.add(Step::Send, row),
        }
    }

    fn check_failed(&self, mut row: Held, error: &Error, next: &mut Next) {
        let trouble = Trouble::of(error);
        row.waits = row.waits.saturating_add(1);
        if trouble == Trouble::Fatal || (trouble != Trouble::Busy && row.waits > MOST_FAILED_CHECKS)
        {
            self.stop(error);
            return row.give_up(error);
        }
        next.add_after(self.back_off(row.waits), Step::Check, row);
    }
}
