//! Follows a load that is rising for the first time, without waiting for a round to end.

use super::round::NEGLIGIBLE_DELAY;
use std::collections::VecDeque;
use tokio::time::Instant;

/// By Little's law, the server works on as many calls at once as it answers in one latency.
#[derive(Clone, Debug, Default)]
pub(super) struct Start {
    answers: VecDeque<Instant>,
    /// The count when it last rose by a fifth, and when that was.
    last_rise: Option<(f64, Instant)>,
}

impl Start {
    /// Takes in an answer, and raises `knee` to what the server is seen to work on. Returns whether
    /// calls are queueing: far more are in flight, and they have had time to show in the count.
    pub(super) fn answered(
        &mut self,
        knee: &mut f64,
        latency: f64,
        in_flight: usize,
        now: Instant,
    ) -> bool {
        let age = |at: Instant| (now - at).as_secs_f64();
        self.answers.push_back(now);
        while self.answers.pop_front_if(|at| age(*at) > latency).is_some() {}
        // More answers than calls would mean that the latency is out of date.
        self.answers.drain(..self.answers.len().saturating_sub(in_flight));
        let count = self.answers.len() as f64;
        if self.last_rise.is_none_or(|(before, _)| count > 1.2 * before) {
            self.last_rise = Some((count, now));
        }
        *knee = knee.max(count);

        // A count that has fallen shows costlier calls, not a queue.
        let is_level =
            count > 0.7 * *knee && self.last_rise.is_some_and(|(_, at)| age(at) > 1.3 * latency);
        is_level && in_flight as f64 > 1.4 * *knee && latency > NEGLIGIBLE_DELAY
    }
}
