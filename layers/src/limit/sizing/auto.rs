use super::{
    Aimd, DOCUMENTED_LIMIT, Gradient, LOWEST_SEEN, Load, MIN_LIMIT, SAFE_LIMIT, Sample, Sizing,
};
use crate::Priority;
use tokio::time::Instant;

/// What `Normal` calls may add to a total that `Background` ones have filled.
const NORMAL_EXCESS: f64 = 1.25;

/// Finds what the server can use, and keeps room for the more urgent requests.
///
/// - An identity gets at most 32 calls in flight, or the server's hint up to 52 if that is higher.
///   Past 40, the lowest limit reported, only once the backend has shown a use for that load.
///   A concurrency refusal lowers that, as in [`Aimd`].
/// - Within that, the total follows [`Gradient`], which watches only the least urgent calls in
///   flight, so that it compares like with like.
/// - [`Interactive`](Priority::Interactive) requests are not held to the total, and `Normal` ones
///   may pass it by a quarter when `Background` ones are in flight.
/// - While more urgent requests are [expected](Load::most_urgent), other work leaves an eighth of
///   every identity's slots free.
#[derive(Clone, Debug)]
pub struct Auto {
    refusals: Aimd,
    gradient: Gradient,
    /// The priority that the gradient is shown.
    watched: Priority,
    /// By priority.
    in_flight: [usize; 3],
    /// Earlier attempts were admitted by the strategy that this one replaced.
    first_attempt: u64,
}

impl Auto {
    /// The strategy. It has no settings.
    pub fn new() -> Self {
        Self {
            refusals: Aimd::new(DOCUMENTED_LIMIT),
            gradient: Gradient::new(),
            watched: Priority::Normal,
            in_flight: [0; 3],
            first_attempt: u64::MAX,
        }
    }

    /// The most for one identity. The hint can be wrong, so the risk of passing the lowest limit seen
    /// is taken only once the backend has shown a use for it.
    pub(crate) fn max_each(&self, load: &Load) -> usize {
        let hint = load.hint.unwrap_or(0).clamp(SAFE_LIMIT, DOCUMENTED_LIMIT);
        let leaves_room = load.most_urgent < self.watched;
        let reachable = if leaves_room { leaving_room(LOWEST_SEEN) } else { LOWEST_SEEN };
        let is_of_use = self.gradient.proven_load() >= 0.9 * (reachable * load.identities) as f64;
        if is_of_use { hint } else { hint.min(LOWEST_SEEN) }
    }

    /// The most for all identities together, as a request of this priority sees it.
    pub(crate) fn max_total(&self, load: &Load) -> usize {
        let factor = match load.priority {
            Priority::Interactive => return usize::MAX,
            priority if priority < self.watched => NORMAL_EXCESS,
            _ => 1.0,
        };
        (self.gradient.total(load) * factor).round().max(1.0) as usize
    }

    /// The load without the interactive calls, which the total does not cover.
    fn held_load(&self, load: &Load) -> Load {
        let interactive = self.in_flight[Priority::Interactive as usize];
        let held = load.total_in_flight.saturating_sub(interactive);
        Load { total_in_flight: held.max(1), ..*load }
    }

    /// Execution time has run out, as another worker has seen.
    pub(crate) fn note_time_limit(&mut self, now: Instant) {
        self.gradient.note_time_limit(now);
    }
}

/// The slots that are left of `slots` when some are kept for more urgent requests.
pub(crate) fn leaving_room(slots: usize) -> usize {
    slots - slots.div_ceil(8)
}

impl Default for Auto {
    fn default() -> Self {
        Self::new()
    }
}

impl Sizing for Auto {
    fn limit(&self, load: &Load) -> usize {
        let most = self.max_each(load).min(self.refusals.limit(load));
        let each = if load.priority > load.most_urgent { leaving_room(most) } else { most };
        let room = self.max_total(load).saturating_sub(self.held_load(load).total_in_flight);
        let limit = each.min(load.in_flight.saturating_add(room));
        // More urgent calls may pass the total, so they could fill it for ever.
        let is_shut_out = self.in_flight[load.priority as usize] == 0;
        if is_shut_out { limit.max(load.in_flight + 1).min(most) } else { limit }
    }

    fn sent(&mut self, load: &Load, attempt: u64) {
        self.first_attempt = self.first_attempt.min(attempt);
        self.in_flight[load.priority as usize] += 1;
        let is_least_urgent =
            load.priority > self.watched || self.in_flight[self.watched as usize] == 0;
        if is_least_urgent && ![Priority::Interactive, self.watched].contains(&load.priority) {
            self.watched = load.priority;
            self.gradient.begin_anew(load.priority);
        }
        if load.priority == self.watched {
            self.gradient.sent(&self.held_load(load), attempt);
        }
    }

    fn ended(&mut self, load: &Load, sample: &Sample) {
        if sample.in_flight_when_sent > MIN_LIMIT {
            self.refusals.ended(load, sample);
        }
        if sample.attempt >= self.first_attempt {
            if load.priority == self.watched {
                self.gradient.ended(&self.held_load(load), sample);
            }
            self.in_flight[load.priority as usize] -= 1;
        }
    }

    fn forget(&mut self, identity: usize) {
        self.refusals.forget(identity);
    }
}
