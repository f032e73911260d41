//! What the server makes of a write's values: it drops some without a word, and adds its own.

use super::{Column, Refusal, Table, cell::Cell, row::Values};
use std::time::Duration;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

/// The emulator's clock starts at the beginning of 2027.
const EPOCH: Duration = Duration::from_secs(1_798_761_600);

/// The places of `statecode` and `statuscode`. Each state has one status, which is one more.
#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    pub(super) code: usize,
    pub(super) status: usize,
}

/// The places of `createdon` and `overriddencreatedon`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Creation {
    pub(super) time: usize,
    pub(super) overridden: usize,
}

impl Table {
    /// `now` is the time since the emulator was made.
    pub(super) fn prepare_create(&self, values: &mut Values, now: Duration) -> Result<(), Refusal> {
        values.retain(|column| self.fields[column].is_valid_for_create);
        if let Some(Creation { time, overridden }) = self.creation {
            let now = (OffsetDateTime::UNIX_EPOCH + EPOCH + now).format(&Rfc3339).ok();
            let now = now.and_then(|now| Cell::parse(&now, Column::DateTime)).unwrap_or(Cell::Null);
            match values.get(overridden).clone() {
                Cell::Null => values.set(time, now),
                given => {
                    values.set(time, given);
                    values.set(overridden, now);
                }
            }
        }
        if let Some(state) = self.state {
            values.set(state.code, Cell::Integer(0));
        }
        self.settle_status(values)
    }

    pub(super) fn prepare_update(&self, values: &mut Values) -> Result<(), Refusal> {
        values.retain(|column| self.fields[column].is_valid_for_update);
        self.settle_status(values)
    }

    /// A state that is given brings its status, and refuses any other.
    fn settle_status(&self, values: &mut Values) -> Result<(), Refusal> {
        let Some(State { code, status }) = self.state else { return Ok(()) };
        let &Cell::Integer(state) = values.get(code) else { return Ok(()) };
        match values.get(status) {
            &Cell::Integer(given) if Some(given) != state.checked_add(1) => {
                Err(Refusal::invalid_status(given, state))
            }
            _ => {
                values.set(status, Cell::Integer(state.saturating_add(1)));
                Ok(())
            }
        }
    }
}
