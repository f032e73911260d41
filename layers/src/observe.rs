//! How the metrics layer, at the top of a stack, hears of the attempts made below it.

use crate::{Pool, verdict::Verdict};
use std::{sync::Arc, time::Duration};

/// A request extension.
#[derive(Clone)]
pub(crate) struct Observer(pub(crate) Arc<dyn Observe>);

pub(crate) trait Observe: Send + Sync {
    /// The request is about to enter a queue of `pool`.
    fn entering(&self, pool: &Pool);

    fn attempted(&self, observation: Observation<'_>);
}

#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(crate) struct Observation<'a> {
    pub(crate) identity: Option<&'a str>,
    /// `None` if the stack has no queue.
    pub(crate) waited: Option<Duration>,
    /// `None` if the request was refused before sending.
    pub(crate) attempt: Option<(Verdict, Duration)>,
}
