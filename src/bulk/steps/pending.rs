//! A row that a task is working on. However the task ends, the job gets the row's outcome.

use super::check::Finding;
use crate::{
    api::{Error, ErrorKind},
    bulk::{
        Change, Status,
        entry::{Entry, Stored},
        plan::Plan,
        write::Write,
    },
};
use std::ops::Deref;
use tokio::{sync::mpsc::UnboundedSender, time::Instant};

pub(in crate::bulk) enum Event {
    /// A task's first call no longer waits.
    Admitted,
    /// A row has been compared with the table, and has to be written.
    Compared(Entry),
    Ended {
        entry: Entry,
        status: Status,
        change: Option<Change>,
        /// A lost call may still write the row until then, so later rows of its key must wait.
        key_rests_until: Option<Instant>,
    },
}

pub(super) struct PendingRow {
    /// `None` once the row has ended.
    entry: Option<Entry>,
    events: UnboundedSender<Event>,
    /// `None` until a query has looked for the row, where that is needed.
    pub(super) write: Option<Write>,
    /// The latest call that may have written the row.
    pub(super) doubt: Option<Doubt>,
    /// The server's refusal of the row, which stands unless a read finds the row.
    pub(super) refusal: Option<Error>,
    /// What it has been read back as, since the latest call that may have written it.
    pub(super) finding: Option<Finding>,
    /// The most rows that it may share a call with, itself included.
    pub(super) max_call_rows: usize,
    pub(super) losses: u32,
    pub(super) losses_alone: u32,
    pub(super) rollbacks: u32,
    pub(super) waits: u32,
    pub(super) failed_reads: u32,
    pub(super) rereads: u32,
    pub(super) wrong_guesses: u32,
}

pub(super) struct Doubt {
    pub(super) error: Error,
    /// The call is not running after this.
    pub(super) until: Instant,
    pub(super) checks: u32,
}

impl PendingRow {
    pub(super) fn new(entry: Entry, plan: &Plan, events: &UnboundedSender<Event>) -> Self {
        Self {
            write: Write::direct(&entry, plan),
            entry: Some(entry),
            events: events.clone(),
            doubt: None,
            refusal: None,
            finding: None,
            max_call_rows: usize::MAX,
            losses: 0,
            losses_alone: 0,
            rollbacks: 0,
            waits: 0,
            failed_reads: 0,
            rereads: 0,
            wrong_guesses: 0,
        }
    }

    pub(super) fn with_write(&self) -> Option<(&Entry, &Write)> {
        Some((self, self.write.as_ref()?))
    }

    /// How many operations it takes in a `$batch`.
    pub(super) fn operations(&self) -> usize {
        self.write.as_ref().map_or(0, |write| write.operations(self))
    }

    /// A call that failed with `error` may have written the row, or may do so up to `until`.
    pub(super) fn doubt(&mut self, error: &Error, until: Instant) {
        let until = self.doubt.as_ref().map_or(until, |earlier| earlier.until.max(until));
        self.doubt = Some(Doubt { error: error.clone(), until, checks: 0 });
        self.finding = None;
    }

    pub(super) fn end(mut self, status: Status, change: Option<Change>) {
        self.report(status, change);
    }

    /// Gives a row that has been compared back to the job.
    pub(super) fn hand_back(mut self, stored: Option<Stored>) {
        if let Some(mut entry) = self.entry.take() {
            entry.stored = stored.map(Box::new);
            let _ = self.events.send(Event::Compared(entry));
        }
    }

    /// Ends a row that is not going to be sent again.
    pub(super) fn give_up(self, cause: &Error) {
        let status = match &self.doubt {
            Some(doubt) => Status::Unknown(doubt.error.clone()),
            None => Status::NotAttempted(cause.clone()),
        };
        self.end(status, None);
    }

    fn report(&mut self, status: Status, change: Option<Change>) {
        let key_rests_until = self.doubt.as_ref().map(|doubt| doubt.until);
        if let Some(entry) = self.entry.take() {
            let _ = self.events.send(Event::Ended { entry, status, key_rests_until, change });
        }
    }
}

impl Deref for PendingRow {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        self.entry.as_ref().expect("a row ends only as it is dropped")
    }
}

impl Drop for PendingRow {
    fn drop(&mut self) {
        if self.entry.is_some() {
            let cause = "outcome unknown: the task that held the row was stopped";
            self.report(Status::Unknown(Error::new(ErrorKind::Unknown, cause)), None);
        }
    }
}

/// Reports [`Event::Admitted`] when it is dropped.
pub(super) struct Waiting(pub(super) UnboundedSender<Event>);

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.0.send(Event::Admitted);
    }
}
