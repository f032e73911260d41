//! Decides which range a scan reads next, and how much of it. It does no I/O.

use super::range::IdRange;
use crate::api::pages::LARGEST_PAGE;

/// The most bytes that the pages which have been asked for, and not yet given, may come to.
const MEMORY: usize = 64 * 1024 * 1024;
const LARGEST_PAGE_BYTES: usize = 4 * 1024 * 1024;

/// Until a page has shown how large the rows are.
const FIRST_PAGE_ROWS: usize = 200;

/// A range is not split into parts of fewer rows, which would spend mostly on the round trip.
const SMALLEST_PART: f64 = 1000.0;

pub(super) struct Plan {
    /// The ranges of which no page is being read.
    idle: Vec<IdRange>,
    largest_page: usize,
    row_bytes: Option<usize>,
}

impl Plan {
    pub(super) fn new(ranges: Vec<IdRange>, page_size: Option<usize>) -> Self {
        Self { idle: ranges, largest_page: page_size.unwrap_or(LARGEST_PAGE), row_bytes: None }
    }

    pub(super) fn idle(&self) -> &[IdRange] {
        &self.idle
    }

    /// The range to read next, and the rows to ask for. `reading` pages are under way, and they and
    /// those that wait for the consumer take `held` bytes.
    pub(super) fn next(&mut self, reading: usize, held: usize) -> Option<(IdRange, usize)> {
        let rows = self.page_rows(reading);
        let must_wait = self.row_bytes.is_none() || held + self.bytes(rows) > MEMORY;
        if reading > 0 && must_wait {
            return None;
        }
        // A range can be split only while it is idle, so some are kept for slots that may open.
        while self.idle.len() <= reading + 2 && self.split_largest(rows) {}
        let largest = self.largest()?;
        Some((self.idle.swap_remove(largest), rows))
    }

    /// Notes a page of `rows` in `bytes`, and what is left of its range.
    pub(super) fn note(&mut self, rows: usize, bytes: usize, rest: Option<IdRange>) {
        if let Some(each) = bytes.checked_div(rows) {
            // Up at once and down slowly, since a guess that is too low breaks the bound.
            let known = self.row_bytes.unwrap_or(each);
            self.row_bytes = Some(each.max((known * 7 + each) / 8).max(1));
        }
        self.idle.extend(rest);
    }

    pub(super) fn bytes(&self, rows: usize) -> usize {
        rows * self.row_bytes.unwrap_or(0)
    }

    /// Pages of wide rows shrink as more are read at once, so that memory does not limit the slots.
    fn page_rows(&self, reading: usize) -> usize {
        let bytes = (MEMORY * 3 / 4 / (reading + 1)).min(LARGEST_PAGE_BYTES);
        self.row_bytes.map_or(FIRST_PAGE_ROWS, |each| bytes / each).clamp(1, self.largest_page)
    }

    fn largest(&self) -> Option<usize> {
        (0..self.idle.len()).max_by(|&a, &b| self.idle[a].rows.total_cmp(&self.idle[b].rows))
    }

    fn split_largest(&mut self, page_rows: usize) -> bool {
        let Some(largest) = self.largest().map(|at| &mut self.idle[at]) else { return false };
        let is_worth_it = largest.rows >= 2.0 * SMALLEST_PART.min(page_rows as f64);
        let upper = is_worth_it.then(|| largest.split()).flatten();
        upper.map(|upper| self.idle.push(upper)).is_some()
    }
}
