//! Arithmetic on time.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use tokio::time::{Instant, Sleep, sleep_until};

/// Stands in for any longer duration, as it does in tokio's own timers.
pub(crate) const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

pub(crate) fn after(start: Instant, delay: Duration) -> Instant {
    start + delay.min(FOREVER)
}

/// Sets `deadline` to `at` unless it is as early already. Returns whether it moved.
#[inline]
pub(crate) fn bring_forward(deadline: &mut Option<Instant>, at: Instant) -> bool {
    let is_sooner = deadline.is_none_or(|deadline| at < deadline);
    if is_sooner {
        *deadline = Some(at);
    }
    is_sooner
}

/// A timer that costs nothing until a future has to wait.
#[derive(Debug, Default)]
pub(crate) struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    /// Resolves at `at`, which may differ from one poll to the next.
    pub(crate) fn poll(&mut self, at: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let sleep = self.0.get_or_insert_with(|| Box::pin(sleep_until(at)));
        if sleep.deadline() != at {
            sleep.as_mut().reset(at);
        }
        sleep.as_mut().poll(cx)
    }
}
