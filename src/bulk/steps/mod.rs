//! Takes the rows of one call through as many further calls as their outcomes need.

mod check;
mod held;
mod send;

pub(super) use held::Event;

use super::{Mode, entry::Entry, plan::Plan};
use crate::{
    OnAdmit,
    api::{BatchResults, Call, Error, ErrorKind},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use held::Held;
use http::Response;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::{sync::mpsc::UnboundedSender, time::sleep};

const ROWS_A_CHECK: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    /// Sends the rows in whichever way is best.
    Send,
    /// Sends them one by one, in a `$batch`.
    Isolate,
    /// Reads them back.
    Check,
}

/// The rows that need another step, by the step and the wait before it.
#[derive(Default)]
struct Next(BTreeMap<(Step, Duration), Vec<Held>>);

impl Next {
    fn add(&mut self, step: Step, row: Held) {
        self.add_after(Duration::ZERO, step, row);
    }

    fn add_after(&mut self, wait: Duration, step: Step, row: Held) {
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
    entries: Vec<Entry>,
    events: &UnboundedSender<Event>,
) -> impl Future<Output = ()> + use<> {
    let first = match plan.mode {
        Mode::Create if plan.pace.lock().is_resuming => Step::Check,
        _ => Step::Send,
    };
    let mut next = Next::default();
    entries.into_iter().for_each(|entry| next.add(first, Held::new(entry, events)));
    let waiting = Mutex::new(Some(held::Waiting(events.clone())));
    let on_admit = OnAdmit::new(move || drop(waiting.lock().take()));
    let task = Task { plan, on_admit, jitter: 0.5 + fastrand::f64() };

    async move {
        let mut running = FuturesUnordered::new();
        loop {
            for ((step, wait), rows) in next.0 {
                running
                    .extend(task.split(step, rows).map(|(step, rows)| task.run(step, wait, rows)));
            }
            let Some(more) = running.next().await else { break };
            next = more;
        }
    }
}

impl Task {
    /// Divides rows into calls. A [`Step::Send`] that remains is a `*Multiple` call.
    fn split(&self, step: Step, rows: Vec<Held>) -> impl Iterator<Item = (Step, Vec<Held>)> {
        let suits =
            |row: &Held| step == Step::Send && !row.overwrites && self.plan.suits_multiple(row);
        let (mut together, mut others): (Vec<_>, Vec<_>) = rows.into_iter().partition(suits);
        let mut pace = self.plan.pace.lock();
        if step == Step::Send {
            pace.rows_suit_multiple = together.len() >= others.len();
        }
        if !pace.sends_together(together.len()) {
            others.append(&mut together);
        }
        let (other_step, size) = match step {
            Step::Check => (Step::Check, ROWS_A_CHECK),
            _ => (
                Step::Isolate,
                others.iter().map(|row| row.company).fold(pace.singly.rows(), usize::min),
            ),
        };
        pieces(Step::Send, together, pace.together.rows()).chain(pieces(other_step, others, size))
    }

    async fn run(&self, step: Step, wait: Duration, rows: Vec<Held>) -> Next {
        if !wait.is_zero() {
            sleep(wait).await;
        }
        match (step, self.plan.stopped_by()) {
            (Step::Check, _) => self.check(rows).await,
            (Step::Send, None) => self.send_together(rows).await,
            (Step::Isolate, None) => self.send_singly(rows).await,
            (_, Some(cause)) => {
                rows.into_iter().for_each(|row| row.give_up(&cause));
                Next::default()
            }
        }
    }

    async fn batch(
        &self,
        calls: impl Iterator<Item = Call<Response<Bytes>>>,
    ) -> Result<BatchResults, Error> {
        let mut batch = self.plan.client.batch();
        batch.options = self.plan.options.clone();
        let mut batch = batch.continue_on_error().extension(self.on_admit.clone());
        let sent = calls.map(|call| batch.add(call)).count();
        let results = batch.send().await;
        self.count(match &results {
            Ok(results) => results.results.iter().filter(|result| has_run(result)).count(),
            Err(error) if error.kind() == ErrorKind::Unknown => sent,
            Err(_) => 0,
        });
        results
    }

    fn count(&self, operations: usize) {
        self.plan.pace.lock().operations += operations as u64;
    }

    /// From about a second to about two minutes.
    fn back_off(&self, repeats: u32) -> Duration {
        Duration::from_secs(1 << repeats.min(7)).mul_f64(self.jitter)
    }

    fn mode_of(&self, row: &Held) -> Mode {
        if row.overwrites { Mode::Update } else { self.plan.mode }
    }
}

fn has_run<T>(result: &Result<T, Error>) -> bool {
    let was_turned_away = |error: &Error| {
        matches!(error.kind(), ErrorKind::NotRun | ErrorKind::Invalid)
            || error.status().is_some_and(|status| status == 429 || status == 401)
    };
    !result.as_ref().is_err_and(was_turned_away)
}

/// Equal pieces of about `size`, so that none is left with only a few rows.
fn pieces(step: Step, rows: Vec<Held>, size: usize) -> impl Iterator<Item = (Step, Vec<Held>)> {
    let count = (rows.len() as f64 / size as f64 - 0.2).ceil().max(1.0) as usize;
    let size = rows.len().div_ceil(count).min(crate::batch::multipart::MOST_OPERATIONS);
    let mut rows = rows.into_iter();
    std::iter::from_fn(move || {
        let piece: Vec<_> = rows.by_ref().take(size).collect();
        (!piece.is_empty()).then_some((step, piece))
    })
}
