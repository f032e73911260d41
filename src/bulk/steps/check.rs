//! Reads rows back, to settle a lost call or an id that is taken.

use super::{Next, Step, Task, held::Held};
use crate::{
    api::Error,
    bulk::{
        Mode, Status,
        readback::{Likeness, compare},
        trouble::Trouble,
    },
};
use std::time::Duration;
use tokio::time::Instant;

/// How many calls with only this row in them may be lost before it ends as unknown.
const MOST_LOSSES_ALONE: u32 = 3;

/// How many reads of a row may fail, which takes about 20 minutes.
const MOST_FAILED_CHECKS: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    Stored(Likeness),
    Absent,
    /// The read was refused, as for a user who may only write.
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
        for (mut row, result) in rows.into_iter().zip(results) {
            let finding = match result {
                Ok(stored) => Finding::Stored(compare(row.values(plan), stored.body())),
                Err(error) if error.says_missing(&row.identity.key) => Finding::Absent,
                Err(error) if Trouble::of(&error) == Trouble::Refused => Finding::Hidden,
                Err(error) => {
                    self.check_failed(row, &error, &mut next);
                    continue;
                }
            };
            row.finding = Some(finding);
            match (self.mode_of(&row), finding) {
                (Mode::Create, _) => self.conclude_create(row, finding, asked, &mut next),
                (Mode::Delete, Finding::Absent) => self.written(row, false),
                (Mode::Update | Mode::Upsert, Finding::Stored(Likeness::Same)) => {
                    self.written(row, false)
                }
                _ => self.not_written(row, asked, &mut next),
            }
        }
        next
    }

    fn conclude_create(&self, mut row: Held, finding: Finding, asked: Instant, next: &mut Next) {
        let likeness = match (finding, row.clash.take()) {
            (Finding::Stored(likeness), clash) => {
                row.clash = clash;
                likeness
            }
            // Some other unique column has clashed.
            (Finding::Absent, Some(clash)) => return self.rejected(row, clash),
            (Finding::Hidden, clash @ Some(_)) => {
                row.clash = clash;
                Likeness::Differs
            }
            (Finding::Absent | Finding::Hidden, None) => return self.not_written(row, asked, next),
        };
        // The id is taken, so a call that is still running can only fail, and the key need not rest.
        row.doubt.iter_mut().for_each(|doubt| doubt.until = asked);
        let doubt = row.doubt.as_ref().map(|doubt| doubt.error.clone());
        match (likeness, row.identity.is_derived, doubt) {
            (Likeness::Same, _, doubt) | (Likeness::Plausible, false, doubt) => {
                self.written(row, doubt.is_none())
            }
            (_, true, _) => {
                row.overwrites = true;
                next.add(Step::Isolate, row);
            }
            // It is another's row, or ours as a plug-in has changed it.
            (Likeness::Differs, false, Some(doubt)) => row.end(Status::Unknown(doubt)),
            (Likeness::Differs, false, None) => match row.clash.take() {
                Some(clash) => self.rejected(row, clash),
                // Sent, so that the server words the rejection.
                None => next.add(Step::Isolate, row),
            },
        }
    }

    fn not_written(&self, mut row: Held, asked: Instant, next: &mut Next) {
        match &mut row.doubt {
            None => next.add(Step::Send, row),
            Some(doubt) if asked < doubt.until => {
                doubt.checks += 1;
                let left = Duration::from_secs((doubt.until - asked).as_secs() + 1);
                next.add_after(self.back_off(doubt.checks).min(left), Step::Check, row);
            }
            Some(doubt) if row.losses_alone >= MOST_LOSSES_ALONE => {
                let cause = doubt.error.clone();
                row.end(Status::Unknown(cause));
            }
            // The call was refused in part, or some row may be what makes calls fail.
            Some(_) if row.losses != 1 => next.add(Step::Isolate, row),
            Some(_) => next.add(Step::Send, row),
        }
    }

    fn check_failed(&self, mut row: Held, error: &Error, next: &mut Next) {
        let trouble = Trouble::of(error);
        row.failed_checks += u32::from(trouble != Trouble::Busy);
        if trouble == Trouble::Fatal || row.failed_checks > MOST_FAILED_CHECKS {
            self.plan.stop(error);
            return row.give_up(error);
        }
        if let Some(cause) = self.plan.stopped_by().filter(|_| trouble == Trouble::Busy) {
            return row.give_up(&cause);
        }
        next.add_after(self.back_off(row.failed_checks + 1), Step::Check, row);
    }
}
