//! Counts the calls that the server works on at once, without waiting for a round to end.

use std::collections::VecDeque;
use tokio::time::Instant;

/// By Little's law, that is the number of answers in one base latency.
#[derive(Clone, Debug, Default)]
pub(super) struct Throughput {
    answers: VecDeque<Instant>,
    /// The count when it last rose by a quarter, and when that was.
    last_rise: Option<(f64, Instant)>,
}

impl Throughput {
    /// Takes in an answer, and returns the count. More than `most` would mean a stale base.
    pub(super) fn answered(&mut self, base: f64, most: f64, now: Instant) -> f64 {
        self.answers.push_back(now);
        while self.answers.pop_front_if(|at| (now - *at).as_secs_f64() > base).is_some() {}
        self.answers.drain(..self.answers.len().saturating_sub(most as usize));
        let count = self.answers.len() as f64;
        if self.last_rise.is_none_or(|(before, _)| count > before * 1.25) {
            self.last_rise = Some((count, now));
        }
        count
    }

    /// Whether calls that were added since the last rise have had time to show, and have not.
    pub(super) fn has_levelled(&self, base: f64, now: Instant) -> bool {
        self.last_rise.is_some_and(|(_, at)| (now - at).as_secs_f64() > 1.5 * base)
    }
}
