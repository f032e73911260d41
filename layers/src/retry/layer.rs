use super::{RetryBudget, ThrottleRetry, buffer::Buffers};
use crate::classify::{Classify, DataverseClassifier};
use std::{fmt, sync::Arc};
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
    pub(super) most_failures: u32,
    pub(super) most_throttles: u32,
    pub(super) buffers: Buffers,
    /// These two serve when no layer below has a pool.
    pub(super) classifier: Arc<dyn Classify>,
    pub(super) budget: Arc<RetryBudget>,
}

impl ThrottleRetryLayer {
    /// A layer with the default settings.
    pub fn new() -> Self {
        let settings = Settings {
            most_failures: 3,
            most_throttles: 64,
            buffers: Buffers::new(32 * MIB, 256 * MIB),
            classifier: Arc::new(DataverseClassifier),
            budget: Arc::new(RetryBudget::new()),
        };
        Self { settings: Arc::new(settings) }
    }

    /// How many attempts of one request may fail. The default is 3.
    #[must_use]
    pub fn max_failures(mut self, attempts: u32) -> Self {
        Arc::make_mut(&mut self.settings).most_failures = attempts;
        self
    }

    /// How many attempts of one request may be throttled. The default is 64.
    #[must_use]
    pub fn max_throttles(mut self, attempts: u32) -> Self {
        Arc::make_mut(&mut self.settings).most_throttles = attempts;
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

    /// Reads replies that no balancer has read with `classifier`, and not as Dataverse's.
    #[must_use]
    pub fn classifier(mut self, classifier: impl Classify) -> Self {
        Arc::make_mut(&mut self.settings).classifier = Arc::new(classifier);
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
            .field("most_failures", &self.most_failures)
            .field("most_throttles", &self.most_throttles)
            .finish_non_exhaustive()
    }
}
