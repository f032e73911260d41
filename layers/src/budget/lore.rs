//! What a refusal teaches, for the local budget and the shared one alike.

/// Dataverse's documented limits, for one user on one web server: requests, and seconds.
pub(crate) const DOCUMENTED: [f64; 2] = [6000.0, 1200.0];

/// The least and the most of a budget that is kept for interactive requests.
pub(crate) const RESERVE: (f64, f64) = (0.15, 0.75);

/// For how many windows a refusal is remembered.
pub(crate) const LESSON_WINDOWS: u32 = 3;

/// A refusal at under a tenth of the limit says more about another client than about the limit.
pub(crate) fn teaches(which: usize, spent: f64) -> bool {
    spent >= DOCUMENTED[which] * 0.1
}

pub(crate) fn is_repeat(level: f64, spent: f64) -> bool {
    (spent / level - 1.0).abs() < 0.05
}

/// What is in flight must stay below this: the distance to the level, from either side of it, or
/// only from below while the level rests.
pub(crate) fn headroom(level: f64, spent: f64, is_resting: bool) -> f64 {
    if is_resting { level * 0.99 - spent } else { (spent - level).abs() + 1e-9 }
}
