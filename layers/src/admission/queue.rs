use super::{GateSet, Strategy, lanes::Lanes};
use crate::{WaitLimit, classify::Classify};
use std::{sync::Arc, time::Duration};

pub(crate) type QueueKey = usize;

/// The waiting requests of one balancer, and the gates that they must pass.
pub(super) struct Queue {
    pub(super) strategy: Box<dyn Strategy>,
    pub(super) is_ranked: bool,
    pub(super) settings: Settings,
    pub(super) gates: GateSet,
    pub(super) lanes: Lanes,
    /// A long wait has been logged, and no new request has found the queue empty since.
    pub(super) has_logged_stall: bool,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) when_unavailable: WhenUnavailable,
    pub(crate) wait_limit: Option<WaitLimit>,
    pub(crate) max_waiting: usize,
    pub(crate) pause_cap: Option<Duration>,
    pub(crate) attempt_timeout: Duration,
    pub(crate) classifier: Option<Arc<dyn Classify>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            when_unavailable: WhenUnavailable::Wait,
            wait_limit: None,
            max_waiting: usize::MAX,
            pause_cap: None,
            attempt_timeout: Duration::from_secs(4 * 60),
            classifier: None,
        }
    }
}

/// What to do with a request when every identity is paused or full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenUnavailable {
    /// Wait, for as long as its [`WaitLimit`] allows.
    #[default]
    Wait,
    /// Fail as not sent. It still waits for a token that is on its way.
    FailFast,
    /// Send it anyway, as the identity that is nearest to being available. Replays still wait, and
    /// an identity that is quarantined or has no token is never used.
    ///
    /// Sending during a pause can lengthen it. It never gets past a shared budget, or past a gate
    /// of your own that does not [allow it](super::Closed::may_fail_open).
    FailOpen,
}
