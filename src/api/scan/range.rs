//! Ranges of the primary id.
//!
//! Only the server compares ids. A range keeps every bound that it was ever given, until the server
//! has returned a row that makes them needless. So the halves of a range make up that range under
//! any order of ids, and a wrong guess at the order costs only speed.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A range with this many bounds is not split again. A query may have 500 conditions.
const MAX_BOUNDS: usize = 40;

/// The ids that are above each of `above`, and at most each of `up_to`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::api) struct IdRange {
    above: Vec<Uuid>,
    up_to: Vec<Uuid>,
    /// A guess at how many rows it has. 0 until a page of it has been read.
    #[serde(skip)]
    pub(super) rows: f64,
    /// Whether the server has said that its last bound is its last row.
    #[serde(skip)]
    pub(super) has_exact_end: bool,
}

impl IdRange {
    pub(super) fn conditions(&self, id_column: &str) -> impl Iterator<Item = String> {
        let above = self.above.iter().map(move |id| format!("{id_column} gt {id}"));
        above.chain(self.up_to.iter().map(move |id| format!("{id_column} le {id}")))
    }

    pub(super) fn is_above(&self, id: Uuid) -> bool {
        self.above.contains(&id)
    }

    /// The part after `row`, which the server has returned from this range.
    pub(super) fn after(&self, row: Uuid) -> Self {
        Self { above: vec![row], ..self.clone() }
    }

    /// The part up to `row`, which the server has returned from this range.
    pub(super) fn through(&self, row: Uuid) -> Self {
        Self { up_to: vec![row], has_exact_end: true, ..self.clone() }
    }

    /// Guesses its rows, given that the `rows` before it spanned the ids from `first` on.
    pub(super) fn estimate(&mut self, first: Uuid, rows: usize) {
        self.rows = self.ends().map_or(0.0, |(start, end)| {
            let spanned = start.saturating_sub(rank(first)).max(1);
            rows as f64 * (end - start) as f64 / spanned as f64
        });
    }

    /// Keeps the lower half and returns the upper, unless it cannot be split.
    pub(super) fn split(&mut self) -> Option<Self> {
        let (start, end) = self.ends().filter(|(start, end)| end - start > 1)?;
        if self.above.len() + self.up_to.len() >= MAX_BOUNDS {
            return None;
        }
        let middle = id_at(start.midpoint(end));
        self.rows /= 2.0;
        let mut upper = self.clone();
        upper.above.push(middle);
        self.up_to.push(middle);
        self.has_exact_end = false;
        Some(upper)
    }

    /// The ranks of its latest bounds, if SQL Server's order makes sense of them.
    fn ends(&self) -> Option<(u128, u128)> {
        let (start, end) = (rank(*self.above.last()?), rank(*self.up_to.last()?));
        (start < end).then_some((start, end))
    }
}

/// A number that sorts as SQL Server sorts the id: by its fifth group, then its fourth, and then
/// the first three with their bytes reversed.
fn rank(id: Uuid) -> u128 {
    let (first_groups, last_groups) = id.as_u64_pair();
    u128::from(last_groups.rotate_left(16)) << 64 | u128::from(first_groups.swap_bytes())
}

fn id_at(rank: u128) -> Uuid {
    Uuid::from_u64_pair((rank as u64).swap_bytes(), ((rank >> 64) as u64).rotate_right(16))
}
