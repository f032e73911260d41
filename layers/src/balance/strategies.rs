use super::{Candidate, Candidates, Strategy};
use std::time::Duration;

/// Takes the identities in turn, skipping those that are unavailable.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoundRobin;

impl Strategy for RoundRobin {
    fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
        free.min_by_key(Candidate::last_turn)
    }

    fn is_ranking(&self) -> bool {
        true
    }
}

/// Takes the identity with the largest free share of its capacity: the smaller of its limit and
/// the server's hint.
///
/// After a pause an identity's capacity counts for a tenth, and ramps back up over 10 seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Headroom;

impl Strategy for Headroom {
    fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
        const RAMP: Duration = Duration::from_secs(10);
        /// What Microsoft's SDK assumes until the server sends a hint.
        const UNKNOWN_CAPACITY: usize = 5;

        let headroom = |identity: &Candidate<'_>| {
            let capacity = identity.limit().into_iter().chain(identity.signals().hint).min();
            let ramp = (identity.since_pause())
                .map_or(1.0, |rested| rested.div_duration_f64(RAMP).clamp(0.1, 1.0));
            // Counts the request itself, so that idle identities differ by capacity too.
            let used = identity.in_flight() as f64 + 1.0;
            1.0 - used / (capacity.unwrap_or(UNKNOWN_CAPACITY) as f64 * ramp)
        };
        free.map(|identity| (headroom(&identity), identity))
            .max_by(|(a, one), (b, other)| {
                a.total_cmp(b).then(other.last_turn().cmp(&one.last_turn()))
            })
            .map(|(_, identity)| identity)
    }

    fn is_ranking(&self) -> bool {
        true
    }
}
