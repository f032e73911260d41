use super::{ThrottleRetry, buffer::Buffers};
use crate::{Backoff, classify::Classify, retry_budget::RetryBudget};
use std::{fmt, sync::Arc, time::Duration};
use tower::Layer;

const MIB: usize = 1024 * 1024;

/// Applies [`ThrottleRetry`]. See the [module docs](super).
///
/// It goes outside the balancer, so that each attempt is admitted anew. With no balancer or gate
/// below it, it sleeps through each `Retry-After` by itself.
#[derive(Clone, Debug)]
pub struct ThrottleRetryLayer {
    settings: Arc<Settings>,
}

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) max_failures: u32,
    pub(super) max_throttles: u32,
    pub(super) buffers: Buffers,
    pub(super) backoff: Backoff,
    pub(super) classifier: Option<Arc<dyn Classify>>,
    /// For when no layer below has a pool.
    pub(super) budget: Arc<RetryBudget>,
}

impl ThrottleRetryLayer {
    /// A layer with the default settings.
    pub fn new() -> Self {
        let settings = Settings {
            max_failures: 3,
            max_throttles: 64,
            buffers: Buffers::new(32 * MIB, 256 * MIB),
            backoff: Backoff::new(Duration::from_millis(250), Duration::from_secs(10)),
            classifier: None,
            budget: Arc::new(RetryBudget::new()),
        };
        Self { settings: Arc::new(settings) }
    }

    /// How many attempts of one request may fail. The default is 3.
    #[must_use]
    pub fn max_failures(mut self, attempts: u32) -> Self {
        Arc::make_mut(&mut self.settings).max_failures = attempts;
        self
    }

    /// How many attempts of one request may be throttled. The default is 64.
    #[must_use]
    pub fn max_throttles(mut self, attempts: u32) -> Self {
        Arc::make_mut(&mut self.settings).max_throttles = attempts;
        self
    }

    /// The wait after the first failed attempt, and the longest that it doubles to. The defaults are
    /// 250 ms and 10 s. A longer `Retry-After` wins.
    #[must_use]
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        Arc::make_mut(&mut self.settings).backoff = Backoff::new(first, longest);
        self
    }

    /// How many bytes of streamed bodies to buffer, for one request and for all. The defaults are
    /// 32 MiB and 256 MiB.
    ///
    /// When the total is reached, one more body is read and the others wait. A body that is in
    /// memory in one piece is shared and not copied, so it does not count.
    #[must_use]
    pub fn replay_buffer(mut self, per_request: usize, total: usize) -> Self {
        Arc::make_mut(&mut self.settings).buffers = Buffers::new(per_request, total);
        self
    }

    /// Reads replies with `classifier`, and not as Dataverse's. One that is set on a balancer wins.
    #[must_use]
    pub fn classifier(mut self, classifier: impl Classify) -> Self {
        Arc::make_mut(&mut self.settings).classifier = Some(Arc::new(classifier));
        self
    }
}

impl Default for ThrottleRetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: Clone> Layer<S> for ThrottleRetryLayer {
    type Service = ThrottleRetry<S>;

    fn layer(&self, inner: S) -> Self::Service {
        ThrottleRetry::new(inner, self.settings.clone())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("max_failures", &self.max_failures)
            .field("max_throttles", &self.max_throttles)
            .finish_non_exhaustive()
    }
}
