//! Takes the rows of one call through as many further calls as their outcomes need.

mod check;
mod compare;
mod locate;
mod pending;
mod recover;
mod send;

pub(super) use pending::Event;

use super::{
    Change, Mode, Status,
    compare::Likeness,
    entry::{Entry, Stage},
    plan::Plan,
};
use crate::{Backoff, OnAdmit, api::Error, batch::multipart::MOST_OPERATIONS};
use check::Finding;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use pending::PendingRow;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{sync::mpsc::UnboundedSender, time::sleep};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(140));

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    /// Reads the rows, to find which need to be written.
    Compare,
    /// Finds the rows that cannot simply be named.
    Locate,
    /// Sends the rows in whichever way is best.
    Send,
    /// Sends them one by one, in a `$batch`.
    Isolate,
    /// Reads them back.
    Check,
}

/// The rows that need another step, by the step and the wait before it.
#[derive(Default)]
struct Next(BTreeMap<(Step, Duration), Vec<PendingRow>>);

impl Next {
    fn add(&mut self, step: Step, row: PendingRow) {
        self.add_after(Duration::ZERO, step, row);
    }

    fn add_after(&mut self, wait: Duration, step: Step, row: PendingRow) {
        self.0.entry((step, wait)).or_default().push(row);
    }
}

/// The work on the rows of one call.
struct Task {
    plan: Arc<Plan>,
    on_admit: OnAdmit,
    /// Spreads this task's waits from those of others.
    jitter: f64,
}

pub(super) fn write(
    plan: Arc<Plan>,
    stage: Stage,
    entries: Vec<Entry>,
    events: &UnboundedSender<Event>,
) -> impl Future<Output = ()> + use<> {
    let first = match plan.mode {
        _ if stage == Stage::Compare => Step::Compare,
        Mode::Create if plan.pace.lock().is_resuming => Step::Check,
        _ => Step::Send,
    };
    let mut next = Next::default();
    for entry in entries {
        next.add(first, PendingRow::new(entry, &plan, events));
    }
    let waiting = Mutex::new(Some(pending::Waiting(events.clone())));
    let on_admit = OnAdmit::new(move || drop(waiting.lock().take()));
    let task = Task { plan, on_admit, jitter: fastrand::f64() };

    async move {
        let mut running = FuturesUnordered::new();
        loop {
            for ((step, wait), rows) in next.0 {
                let calls = task.split(step, rows).into_iter();
                running.extend(calls.map(|(step, rows)| task.run(step, wait, rows)));
            }
            let Some(more) = running.next().await else { break };
            next = more;
        }
    }
}

impl Task {
    /// Divides rows into calls. A [`Step::Send`] that remains is a `*Multiple` call.
    fn split(&self, step: Step, rows: Vec<PendingRow>) -> Vec<(Step, Vec<PendingRow>)> {
        if let Step::Compare | Step::Locate | Step::Check = step {
            return vec![(step, rows)];
        }
        let (mut unplaced, mut singly, total) = (Vec::new(), Vec::new(), rows.len());
        let mut by_mode = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            match &row.write {
                None => unplaced.push(row),
                Some(write) if step == Step::Send && write.suits_multiple(&row, &self.plan) => {
                    by_mode.entry(write.mode as u8).or_default().push(row)
                }
                Some(_) => singly.push(row),
            }
        }
        let mut pace = self.plan.pace.lock();
        if step == Step::Send {
            pace.rows_suit_multiple = 2 * singly.len() <= total;
        }
        let mut calls = Vec::from_iter((!unplaced.is_empty()).then_some((Step::Locate, unplaced)));
        for mut together in by_mode.into_values() {
            if pace.sends_together(together.len()) {
                calls.extend(pieces(Step::Send, together, pace.together.rows()));
            } else {
                singly.append(&mut together);
            }
        }
        let size = singly.iter().map(|row| row.max_call_rows).fold(pace.singly.rows(), usize::min);
        calls.extend(pieces(Step::Isolate, singly, size));
        calls
    }

    async fn run(&self, step: Step, wait: Duration, rows: Vec<PendingRow>) -> Next {
        if !wait.is_zero() {
            sleep(wait).await;
        }
        match (step, self.plan.stopped_by()) {
            (Step::Check, _) => self.check(rows).await,
            (Step::Compare, None) => self.compare(rows).await,
            (Step::Locate, None) => self.locate(rows).await,
            (Step::Send, None) => {
                let first = rows.first().and_then(|row| row.write.as_ref());
                self.send_together(first.map_or(self.plan.mode, |write| write.mode), rows).await
            }
            (Step::Isolate, None) => self.send_singly(rows).await,
            (_, Some(cause)) => {
                for row in rows {
                    row.give_up(&cause);
                }
                Next::default()
            }
        }
    }

    fn written(&self, row: PendingRow, change: Option<Change>) {
        self.plan.pace.lock().row_ended(false);
        row.end(Status::Written { already: false }, change);
    }

    fn written_already(&self, row: PendingRow) {
        self.plan.pace.lock().row_ended(false);
        row.end(Status::Written { already: true }, None);
    }

    /// For a row to delete that does not exist. A lost call may be what deleted it.
    fn was_not_there(&self, row: PendingRow) {
        if row.doubt.is_some() { self.written(row, None) } else { self.written_already(row) }
    }

    /// For a refusal of the row's latest write, which says nothing of an earlier one that is in doubt.
    fn refused(&self, mut row: PendingRow, error: Error, next: &mut Next) {
        match (&row.doubt, &row.finding) {
            (Some(_), None) => {
                row.refusal = Some(error);
                next.add(Step::Check, row);
            }
            (Some(_), Some(Finding::Hidden | Finding::Stored(Likeness::Plausible, _))) => {
                row.give_up(&error)
            }
            _ => self.rejected(row, error.into_refusal()),
        }
    }

    fn rejected(&self, row: PendingRow, error: Error) {
        // A duplicate id is settled by a read, so it does not count against `*Multiple` calls.
        self.plan.pace.lock().row_ended(!error.is_duplicate_id());
        row.end(Status::Rejected(error), None);
    }

    fn back_off(&self, repeats: u32) -> Duration {
        BACKOFF.delay_with_jitter(repeats, self.jitter)
    }
}

/// Equal pieces of about `size`, so that none is left with only a few rows.
fn pieces(
    step: Step,
    rows: Vec<PendingRow>,
    size: usize,
) -> impl Iterator<Item = (Step, Vec<PendingRow>)> {
    let count = (rows.len() as f64 / size as f64 - 0.2).ceil().max(1.0) as usize;
    let widest = rows.iter().map(PendingRow::operations).fold(1, usize::max);
    let size = rows.len().div_ceil(count).min(MOST_OPERATIONS / widest);
    let mut rows = rows.into_iter();
    std::iter::from_fn(move || {
        let piece: Vec<_> = rows.by_ref().take(size).collect();
        (!piece.is_empty()).then_some((step, piece))
    })
}
