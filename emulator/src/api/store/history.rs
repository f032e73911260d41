//! What a table remembers of its writes: the latest ones for reads that lag, and deletions for
//! change tracking.

use super::{Place, Row, RowId, Store};
use crate::api::query::CHANGE_TOKEN_LIFETIME;
use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
};
use time::UtcDateTime;

#[derive(Default)]
pub(super) struct History {
    /// The writes that a read may still miss, oldest first.
    recent: VecDeque<Write>,
    /// The latest deletion at each place. The row may be there again.
    deletions: BTreeMap<Place, Write>,
}

#[derive(Clone)]
struct Write {
    at: UtcDateTime,
    version: u64,
    id: RowId,
    replaced: Option<Row>,
}

impl History {
    pub(super) fn reordered(&self, place: impl Fn(&RowId) -> Place) -> Self {
        let deletions = self.deletions.values().map(|write| (place(&write.id), write.clone()));
        Self { recent: self.recent.clone(), deletions: deletions.collect() }
    }
}

impl Store {
    /// What lets a read see every write so far, if reads lag.
    pub(crate) fn session_token(&self) -> Option<String> {
        (!self.table.read_lag.is_zero()).then(|| format!("0:1#{}", self.version))
    }

    /// The table as a read with this session token sees it, if that is not as it is now.
    pub(crate) fn lagging(&self, session_token: Option<&str>, now: UtcDateTime) -> Option<Self> {
        let seen = session_token.and_then(|token| token.rsplit_once('#')?.1.parse::<u64>().ok());
        let is_missed =
            |write: &&Write| now - write.at < self.table.read_lag && Some(write.version) > seen;
        let mut missed = self.history.recent.iter().rev().take_while(is_missed).peekable();
        missed.peek()?;
        let mut earlier = self.redefined(self.table.clone(), self.switches);
        for write in missed {
            earlier.replace(&write.id, write.replaced.clone());
        }
        Some(earlier)
    }

    /// The rows after `start` that were deleted since `version` and are still gone, in order.
    pub(crate) fn deleted_since(
        &self,
        version: u64,
        start: Bound<&Place>,
    ) -> impl Iterator<Item = &RowId> {
        let deletions = self.history.deletions.range((start, Bound::Unbounded));
        deletions
            .filter(move |(place, write)| write.version > version && !self.rows.contains_key(place))
            .map(|(_, write)| &write.id)
    }

    pub(super) fn remember(
        &mut self,
        id: &RowId,
        replaced: Option<&Row>,
        is_deletion: bool,
        now: UtcDateTime,
    ) {
        let (version, lag, place) = (self.version, self.table.read_lag, self.place(id));
        let write = |replaced| Write { at: now, version, id: id.clone(), replaced };
        let History { recent, deletions } = &mut self.history;
        if !lag.is_zero() {
            while recent.pop_front_if(|write| now - write.at >= lag).is_some() {}
            recent.push_back(write(replaced.cloned()));
        }
        if is_deletion && self.table.tracks_changes {
            deletions.insert(place, write(None));
            // Only when their number has doubled, so that the work for each deletion is constant.
            if deletions.len().is_power_of_two() {
                deletions.retain(|_, write| now - write.at <= CHANGE_TOKEN_LIFETIME);
            }
        }
    }
}
