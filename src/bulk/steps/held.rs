//! A row in a task's hands. However the task ends, the job hears of it.

use super::check::Finding;
use crate::{
    api::{Error, ErrorKind},
    bulk::{Status, entry::Entry},
};
use std::ops::Deref;
use tokio::{sync::mpsc::UnboundedSender, time::Instant};

#[expect(clippy::large_enum_variant, reason = "nearly every event is the large one")]
pub(in crate::bulk) enum Event {
    /// A task's first call no longer waits.
    Admitted,
    Ended {
        entry: Entry,
        status: Status,
        key_rests_until: Option<Instant>,
        /// It was to be created, and an earlier run or call had done that.
        was_there: bool,
    },
}

pub(super) struct Held {
    /// `None` once the row has ended.
    entry: Option<Entry>,
    events: UnboundedSender<Event>,
    /// The latest call that may have written the row.
    pub(super) doubt: Option<Doubt>,
    /// The server's refusal of the row, for an id that is taken.
    pub(super) clash: Option<Error>,
    /// What it was last read back as.
    pub(super) finding: Option<Finding>,
    /// It was to be created, and is the job's own row with other values.
    pub(super) overwrites: bool,
    /// The most rows that it may share a call with, itself included.
    pub(super) company: usize,
    pub(super) losses: u32,
    pub(super) losses_alone: u32,
    pub(super) rollbacks: u32,
    pub(super) waits: u32,
    pub(super) failed_checks: u32,
}

pub(super) struct Doubt {
    pub(super) error: Error,
    /// The call is not running after this.
    pub(super) until: Instant,
    pub(super) checks: u32,
}

impl Held {
    pub(super) fn new(entry: Entry, events: &UnboundedSender<Event>) -> Self {
        Self {
            entry: Some(entry),
            events: events.clone(),
            doubt: None,
            clash: None,
            finding: None,
            overwrites: false,
            company: usize::MAX,
            losses: 0,
            losses_alone: 0,
            rollbacks: 0,
            waits: 0,
            failed_checks: 0,
        }
    }

    pub(super) fn end(mut self, status: Status) {
        self.report(status);
    }

    /// Ends a row that is not going to be sent again.
    pub(super) fn give_up(self, cause: &Error) {
        let status = match &self.doubt {
            Some(doubt) => Status::Unknown(doubt.error.clone()),
            None => Status::NotAttempted(cause.clone()),
        };
        self.end(status);
    }

    fn report(&mut self, status: Status) {
        let key_rests_until = self.doubt.as_ref().map(|doubt| doubt.until);
        if let Some(entry) = self.entry.take() {
            let _ = self.events.send(Event::Ended {
                entry,
                status,
                key_rests_until,
                was_there: self.overwrites,
            });
        }
    }
}

impl Deref for Held {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        self.entry.as_ref().expect("a row ends only as it is dropped")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.entry.is_some() {
            let cause = "outcome unknown: the task that held the row was stopped";
            self.report(Status::Unknown(Error::new(ErrorKind::Unknown, cause)));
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
