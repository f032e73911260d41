use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The pool shares 100 retry tokens, and every five answers add one back.
const PRICE: u32 = 5;
const FULL: u32 = 100 * PRICE;

/// Bounds the load that replays of failed requests add to a server in trouble.
///
/// While it is full, a deposit only reads it, so healthy traffic does not contend on it as it
/// would on tower's `TpsBudget`.
#[derive(Debug)]
pub(crate) struct RetryBudget(AtomicU32);

impl RetryBudget {
    pub(crate) fn new() -> Self {
        Self(AtomicU32::new(FULL))
    }

    #[inline]
    pub(crate) fn deposit(&self) {
        let _ = self.0.fetch_update(Relaxed, Relaxed, |left| (left < FULL).then_some(left + 1));
    }

    pub(crate) fn withdraw(&self) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(PRICE)).is_ok()
    }
}
