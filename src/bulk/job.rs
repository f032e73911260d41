use super::{
    Mode, Outcome, Progress, Row, Status,
    backlog::Backlog,
    entry::{Entry, Stage},
    plan::Plan,
    steps::{self, Event},
};
use crate::api::{Error, ErrorKind};
use futures_util::Stream;
use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    sync::mpsc,
    task::{JoinSet, coop},
    time::{Instant, Sleep, sleep_until},
};

/// Calls that wait for admission. More would be sized by what was known long before they go.
const MAX_WAITING: usize = 4;

/// How long rows wait for a slow input to fill their call.
const LINGER: Duration = Duration::from_millis(250);

/// How long changed rows wait for those that are still being compared.
const LINGER_FOR_COMPARISONS: Duration = Duration::from_secs(2);

/// The ids of this many rows fit in one query.
const ROWS_A_COMPARISON: usize = 400;

const FLOOD_WINDOW: u64 = 1000;

/// Rows read between two chances for other tasks to run.
const READS_A_TURN: usize = 64;

const MIXED_KEYS: &str = "a job that is split between workers must name all its rows by the same \
    columns, or two workers could write one row";

/// A running bulk job, as a stream with one [`Outcome`] for each row.
///
/// Dropping it abandons the calls in flight, whose rows may or may not be written. To get an
/// account of those too, [`stop`](Self::stop) it and read on.
#[must_use = "a job does nothing unless polled"]
pub struct Job<S> {
    plan: Arc<Plan>,
    /// `None` once it has ended.
    input: Option<Pin<Box<S>>>,
    next_index: u64,
    partition: (u64, u64),
    backlog: Backlog,
    /// The columns of the key that the rows in the backlog are named by. Empty for ids.
    key_columns: Option<Vec<String>>,
    /// A row that is named by other columns. It may be one of those rows, so it waits for them all.
    waiting_for_backlog: Option<Entry>,
    /// For each [`Stage`].
    lingers_until: [Option<Instant>; 2],
    alarm: Pin<Box<Sleep>>,
    tasks: JoinSet<()>,
    events: (mpsc::UnboundedSender<Event>, mpsc::UnboundedReceiver<Event>),
    waiting_calls: usize,
    bytes_in_calls: usize,
    rows_in_comparisons: usize,
    outcomes: VecDeque<Outcome>,
    progress: Progress,
    /// The value of [`Progress::done`] at each recent failure.
    failures: VecDeque<u64>,
    max_failures: usize,
}

impl<S> Job<S> {
    pub(super) fn new(plan: Plan, input: S, partition: (u64, u64), max_failures: usize) -> Self {
        Self {
            plan: Arc::new(plan),
            input: Some(Box::pin(input)),
            next_index: 0,
            partition,
            backlog: Backlog::default(),
            key_columns: None,
            waiting_for_backlog: None,
            lingers_until: [None; 2],
            alarm: Box::pin(sleep_until(Instant::now())),
            tasks: JoinSet::new(),
            events: mpsc::unbounded_channel(),
            waiting_calls: 0,
            bytes_in_calls: 0,
            rows_in_comparisons: 0,
            outcomes: VecDeque::new(),
            progress: Progress::default(),
            failures: VecDeque::new(),
            max_failures,
        }
    }

    /// The counts so far. They can run ahead of the outcomes that have been yielded.
    pub fn progress(&self) -> Progress {
        Progress { operations: self.plan.operations.load(Relaxed), ..self.progress }
    }

    /// The read-only columns that rows have had values for so far, such as `createdon`. Dataverse
    /// drops those values without a word, and they play no part in whether a row is written.
    pub fn ignored_columns(&self) -> Vec<String> {
        self.plan.ignored_columns.lock().iter().cloned().collect()
    }

    /// Starts no more calls. Those that have been started finish, and the rest of the input comes
    /// out as not attempted. The job ends when the input does, so close one that is a channel.
    pub fn stop(&mut self) {
        self.plan.stop(&Error::new(ErrorKind::NotRun, "the job was stopped"));
    }

    /// Why the job has stopped before the end of its input, if it has.
    pub fn stopped_by(&self) -> Option<Error> {
        self.plan.stopped_by()
    }

    fn take_in(&mut self, row: Row, stopped_by: Option<&Error>) {
        let index = self.next_index;
        self.next_index += 1;
        let entry = Entry::new(index, row, &self.plan);
        let is_named_alike = entry.as_ref().is_ok_and(|entry| self.is_named_alike(entry));
        // Hashed again, since sequential ids differ in few bits.
        let hash =
            |entry: &Entry| uuid::Uuid::new_v5(&entry.identity.fingerprint, &[]).as_u64_pair().1;
        let (worker, workers) = self.partition;
        if workers > 1 && entry.as_ref().map_or(index, hash) % workers != worker {
            return;
        }
        self.progress.read += 1;
        let outcome = match (entry, stopped_by) {
            (Ok(entry), None) if is_named_alike => return self.backlog.push(entry),
            (Ok(entry), None) if workers == 1 => return self.waiting_for_backlog = Some(entry),
            (Ok(entry), None) => entry.end(Status::Rejected(Error::invalid(MIXED_KEYS)), None),
            (Ok(entry), Some(cause)) => entry.end(Status::NotAttempted(cause.clone()), None),
            (Err((row, error)), _) => {
                let status = stopped_by
                    .map_or(Status::Rejected(error), |cause| Status::NotAttempted(cause.clone()));
                Outcome { index, row, id: None, status, change: None }
            }
        };
        self.report(outcome);
    }

    /// Whether keys alone can tell if the row is one of those before it. The order of deletes does
    /// not matter.
    fn is_named_alike(&mut self, entry: &Entry) -> bool {
        let columns = entry.identity.key_columns();
        let owned = || columns.iter().map(|&column| column.to_owned()).collect();
        self.plan.mode == Mode::Delete || *self.key_columns.get_or_insert_with(owned) == columns
    }

    fn admit_waiting_row(&mut self) {
        if let Some(entry) = self.waiting_for_backlog.take_if(|_| self.backlog.is_settled()) {
            self.key_columns =
                Some(entry.identity.key_columns().into_iter().map(String::from).collect());
            self.backlog.push(entry);
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Admitted => self.waiting_calls -= 1,
            Event::Compared(mut entry) => {
                self.note_return(&entry);
                entry.stage = Stage::Write;
                self.backlog.make_ready(entry);
            }
            Event::Ended { entry, status, change, key_rests_until } => {
                self.note_return(&entry);
                self.backlog.ended(&entry, key_rests_until);
                self.report(entry.end(status, change));
            }
        }
    }

    fn note_return(&mut self, entry: &Entry) {
        self.bytes_in_calls -= entry.bytes();
        self.rows_in_comparisons -= usize::from(entry.stage == Stage::Compare);
    }

    fn report(&mut self, outcome: Outcome) {
        self.progress.count(&outcome);
        // Ids that are taken must not keep a second run from reaching the rows that it has to add.
        if let Status::Rejected(error) | Status::Unknown(error) = &outcome.status
            && !error.is_duplicate_id()
        {
            let done = self.progress.done();
            while self.failures.pop_front_if(|at| *at + FLOOD_WINDOW <= done).is_some() {}
            self.failures.push_back(done);
            if self.failures.len() > self.max_failures {
                let (count, last) = (self.failures.len(), error.code().unwrap_or(error.summary()));
                let cause =
                    format!("stopped by {count} failures in {FLOOD_WINDOW} rows (last: {last})");
                self.plan.stop(&Error::new(ErrorKind::NotRun, cause));
            }
        }
        self.outcomes.push_back(outcome);
    }

    /// Starts a call if one is due. Returns whether it did.
    fn launch(&mut self, stage: Stage, rows: usize, now: Instant) -> bool {
        if !self.backlog.has_ready(stage) || self.waiting_calls >= MAX_WAITING {
            return false;
        }
        let awaits_input = self.input.is_some() && self.waiting_for_backlog.is_none();
        let awaits_comparisons = stage == Stage::Write
            && (self.rows_in_comparisons > 0 || self.backlog.has_ready(Stage::Compare));
        let linger = if awaits_comparisons { LINGER_FOR_COMPARISONS } else { LINGER };
        let lingers_until = &mut self.lingers_until[stage as usize];
        let is_due = self.backlog.fills(stage, rows)
            || !(awaits_input || awaits_comparisons)
            || self.backlog.is_clogged(self.bytes_in_calls)
            || (!self.backlog.is_full() && *lingers_until.get_or_insert(now + linger) <= now);
        if is_due {
            *lingers_until = None;
            let entries = self.backlog.take_call(stage, rows);
            self.rows_in_comparisons += if stage == Stage::Compare { entries.len() } else { 0 };
            self.bytes_in_calls += entries.iter().map(Entry::bytes).sum::<usize>();
            self.waiting_calls += 1;
            while self.tasks.try_join_next().is_some() {}
            self.tasks.spawn(steps::write(self.plan.clone(), stage, entries, &self.events.0));
        }
        is_due
    }
}

impl<S: Stream<Item = Row>> Job<S> {
    /// Returns whether the input had anything.
    fn read(&mut self, rows: usize, stopped_by: Option<&Error>, cx: &mut Context<'_>) -> bool {
        for read in 0..READS_A_TURN {
            let has_room = !self.backlog.is_full()
                && !self.backlog.fills(Stage::Write, rows)
                && !self.backlog.fills(Stage::Compare, ROWS_A_COMPARISON)
                && self.waiting_for_backlog.is_none();
            match self.input.as_mut().filter(|_| has_room).map(|input| input.as_mut().poll_next(cx))
            {
                Some(Poll::Ready(Some(row))) => self.take_in(row, stopped_by),
                Some(Poll::Ready(None)) => self.input = None,
                _ => return read > 0,
            }
        }
        true
    }
}

impl<S: Stream<Item = Row>> Stream for Job<S> {
    type Item = Outcome;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Outcome>> {
        let job = self.get_mut();
        while job.outcomes.is_empty() {
            ready!(coop::poll_proceed(cx)).made_progress();
            let mut events = Vec::new();
            let mut has_moved = job.events.1.poll_recv_many(cx, &mut events, 1024).is_ready();
            events.into_iter().for_each(|event| job.handle(event));

            let (now, stopped_by) = (Instant::now(), job.stopped_by());
            if let Some(cause) = &stopped_by {
                for entry in
                    job.backlog.take_unsent().into_iter().chain(job.waiting_for_backlog.take())
                {
                    job.report(entry.end(Status::NotAttempted(cause.clone()), None));
                }
            }
            let next_key = job.backlog.wake(now);
            job.admit_waiting_row();
            let rows = job.plan.pace.lock().rows();
            has_moved |= job.read(rows, stopped_by.as_ref(), cx);
            let has_launched = job.launch(Stage::Write, rows, now)
                || job.launch(Stage::Compare, ROWS_A_COMPARISON, now);
            if has_launched || has_moved || !job.outcomes.is_empty() {
                continue;
            }
            if job.input.is_none() && !job.backlog.is_busy() {
                return Poll::Ready(None);
            }
            let lingering = job.lingers_until.into_iter().flatten().filter(|&at| at > now);
            let alarms = next_key.into_iter().chain(lingering);
            let Some(at) = alarms.min() else { return Poll::Pending };
            job.alarm.as_mut().reset(at);
            ready!(job.alarm.as_mut().poll(cx));
        }
        Poll::Ready(job.outcomes.pop_front())
    }
}

impl<S> fmt::Debug for Job<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("progress", &self.progress()).finish_non_exhaustive()
    }
}
