use super::{
    Aimd, DOCUMENTED_LIMIT, Gradient, Load, MIN_LIMIT, Sample, Sizing,
    interactive::InteractiveGuard,
};
use crate::Priority;
use tokio::time::Instant;

/// Finds what the server can use, and keeps interactive requests out of its queue.
///
/// - An identity gets at most 32 calls in flight, or the server's hint up to 52 if that is higher.
///   Past 40, the lowest limit reported, only once the backend has shown a use for that load.
///   A concurrency refusal lowers that, as in [`Aimd`].
/// - Within that, the total follows [`Gradient`].
/// - [`Interactive`](Priority::Interactive) requests are not held to the total. For a minute after
///   each, other work leaves an eighth of every identity's slots free, and is kept short of the
///   load at which their latency rises.
#[derive(Clone, Debug)]
pub struct Auto {
    refusals: Aimd,
    gradient: Gradient,
    guard: Option<InteractiveGuard>,
    others_in_flight: usize,
    /// Earlier attempts were admitted by the strategy that this one replaced.
    first_attempt: u64,
}

impl Auto {
    /// The strategy. It has no settings.
    pub fn new() -> Self {
        let refusals = Aimd::new(DOCUMENTED_LIMIT);
        Self {
            refusals,
            gradient: Gradient::new(),
            guard: None,
            others_in_flight: 0,
            first_attempt: u64::MAX,
        }
    }

    /// The most for one identity, and the total for work that is not interactive. `load` is that of
    /// all identities as one.
    pub(crate) fn sizes(&mut self, load: &Load) -> (usize, usize) {
        let room =
            self.guard.as_ref().filter(|guard| guard.is_on(load.now)).map(InteractiveGuard::room);
        (
            self.gradient.max_each(load),
            self.gradient.total_for(load).min(room.unwrap_or(usize::MAX)),
        )
    }

    /// Execution time has run out, as another worker has seen.
    pub(crate) fn note_time_limit(&mut self, now: Instant) {
        self.gradient.note_time_limit(now);
    }
}

impl Default for Auto {
    fn default() -> Self {
        Self::new()
    }
}

impl Sizing for Auto {
    fn limit(&self, load: &Load) -> usize {
        let most = self.gradient.max_each(load).min(self.refusals.limit(load));
        if load.priority == Priority::Interactive {
            return most;
        }
        let limit = most.min(self.gradient.limit(load));
        match self.guard.as_ref().filter(|guard| guard.is_on(load.now)) {
            None => limit,
            // Interactive calls are not held to the total, so they could fill it for ever.
            Some(_) if self.others_in_flight == 0 => most,
            Some(guard) => limit.min(most - most.div_ceil(8)).min(load.share_of(guard.room())),
        }
    }

    fn sent(&mut self, load: &Load, attempt: u64) {
        self.first_attempt = self.first_attempt.min(attempt);
        if load.priority != Priority::Interactive {
            self.others_in_flight += 1;
            return self.gradient.sent(load, attempt);
        }
        self.guard.take_if(|guard| !guard.is_on(load.now));
        let new = || {
            let mut guard = InteractiveGuard::new(self.gradient.served(), load.now);
            if self.gradient.has_met_knee() {
                guard.cut(self.gradient.served(), load.now);
            }
            guard
        };
        self.guard.get_or_insert_with(new).interactive_sent(load.now);
    }

    fn ended(&mut self, load: &Load, sample: &Sample) {
        if sample.in_flight_when_sent > MIN_LIMIT {
            self.refusals.ended(load, sample);
        }
        if sample.attempt < self.first_attempt {
            return;
        }
        let is_interactive = load.priority == Priority::Interactive;
        if !is_interactive {
            self.others_in_flight -= 1;
            self.gradient.ended(load, sample);
        }
        let knee = self.gradient.found_knee.take();
        match &mut self.guard {
            Some(guard) if is_interactive => guard.interactive_ended(load, sample),
            Some(guard) => {
                guard.other_ended(load, sample);
                if let Some(knee) = knee {
                    guard.cut(knee, load.now);
                }
            }
            None => {}
        }
    }

    fn forget(&mut self, identity: usize) {
        self.refusals.forget(identity);
    }
}
