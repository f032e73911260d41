use super::{IdentityBalancer, Strategy, WhenUnavailable};
use crate::{
    Pool, WaitLimit, admission::Settings, classify::Classify, gate::QueueHandle, handle::Handle,
};
use std::{fmt, sync::Arc, time::Duration};
use tower::Layer;

/// Applies [`IdentityBalancer`]. See the [module docs](super).
///
/// Clones of the layer, and all services made from them, share one queue and its gates.
#[derive(Clone, Debug)]
pub struct IdentityBalancerLayer {
    queue: Handle<QueueHandle>,
}

impl IdentityBalancerLayer {
    /// A balancer with the default settings.
    pub fn new(pool: &Pool, strategy: impl Strategy) -> Self {
        Self::builder(strategy).build(pool)
    }

    /// A balancer with other settings.
    pub fn builder(strategy: impl Strategy) -> IdentityBalancerBuilder {
        IdentityBalancerBuilder { strategy: Box::new(strategy), settings: Settings::default() }
    }
}

impl<S> Layer<S> for IdentityBalancerLayer {
    type Service = IdentityBalancer<S>;

    fn layer(&self, inner: S) -> Self::Service {
        IdentityBalancer { inner, queue: self.queue.clone() }
    }
}

/// The settings of an [`IdentityBalancerLayer`].
#[must_use]
pub struct IdentityBalancerBuilder {
    strategy: Box<dyn Strategy>,
    settings: Settings,
}

impl IdentityBalancerBuilder {
    /// Replaces the strategy.
    pub fn strategy(mut self, strategy: impl Strategy) -> Self {
        self.strategy = Box::new(strategy);
        self
    }

    /// What to do when no identity is available. The default is to wait.
    pub fn when_unavailable(mut self, policy: WhenUnavailable) -> Self {
        self.settings.when_unavailable = policy;
        self
    }

    /// The limit for requests that carry none. The default depends on their priority.
    pub fn wait_limit(mut self, limit: WaitLimit) -> Self {
        self.settings.wait_limit = Some(limit);
        self
    }

    /// How many requests may wait before new ones are refused. By default there is no
    /// limit, since each waiting request is a future that its caller holds anyway.
    ///
    /// An interactive request is refused only when this many interactive ones are waiting.
    pub fn max_waiting(mut self, requests: usize) -> Self {
        self.settings.max_waiting = requests;
        self
    }

    /// Sends one probe this long into a pause, and ends the pause if it is answered.
    ///
    /// By default `Retry-After` is honoured in full, since sending early can lengthen it. A pause
    /// in a shared budget always is.
    pub fn pause_cap(mut self, cap: Duration) -> Self {
        self.settings.pause_cap = Some(cap);
        self
    }

    /// How long one attempt may take, up to the response head, and how long the body may then stand
    /// still. The default is 4 minutes, as in Microsoft's own client. A request can carry its own
    /// [`AttemptTimeout`](crate::AttemptTimeout).
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.attempt_timeout = timeout;
        self
    }

    /// Reads replies with `classifier` and not as Dataverse's.
    pub fn classifier(mut self, classifier: impl Classify) -> Self {
        self.settings.classifier = Some(Arc::new(classifier));
        self
    }

    /// The layer, for the identities of `pool`.
    pub fn build(self, pool: &Pool) -> IdentityBalancerLayer {
        IdentityBalancerLayer { queue: QueueHandle::new(pool, self.strategy, self.settings, None) }
    }
}

impl fmt::Debug for IdentityBalancerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdentityBalancerBuilder").finish_non_exhaustive()
    }
}
