//! The rules of a budget, for the local one and the shared one alike.

use std::time::Duration;

/// Dataverse's window.
pub(crate) const WINDOW: Duration = Duration::from_secs(300);

/// Dataverse's documented limits, for one user on one web server: requests, and seconds.
pub(crate) const DOCUMENTED: [f64; 2] = [6000.0, 1200.0];

/// For how many windows a refusal is remembered.
pub(crate) const MEMORY_WINDOWS: u32 = 3;

/// The part of `budget` that is kept for interactive requests, which spend `demand` in a window.
pub(crate) fn reserve(budget: f64, demand: f64) -> f64 {
    (1.5 * demand).clamp(0.15 * budget, 0.75 * budget)
}

/// Whether a refusal shows the limit. One at under a tenth of the `documented` limit says more about
/// another client that uses the same identity.
pub(crate) fn shows_limit(spent: f64, documented: f64) -> bool {
    spent >= documented * 0.1
}

/// Whether a refusal confirms the `level` of an earlier one.
pub(crate) fn confirms(level: f64, spent: f64) -> bool {
    (spent / level - 1.0).abs() < 0.05
}

/// Whether so much has been answered that a refusal at `level` no longer counts.
pub(crate) fn disproves(level: f64, spent: f64) -> bool {
    spent > level * 1.25
}

/// What is in flight must cost less than this. It is the distance to the level of the last refusal,
/// from either side, so that calls pass that level one at a time. A level that `is_resting` is not
/// passed at all.
pub(crate) fn headroom(level: f64, spent: f64, is_resting: bool) -> f64 {
    if is_resting { level * 0.99 - spent } else { (spent - level).abs() + 1e-9 }
}
