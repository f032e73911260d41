//! Unit-tests a [`Gate`] or a [`Strategy`] of your own, with no runtime and no stack.
//!
//! A [`Sizing`](crate::limit::Sizing) needs only a [`Load`](crate::limit::Load) and a
//! [`Sample`](crate::limit::Sample), and a [`Classify`](crate::classify::Classify) only a
//! [`Reply`](crate::classify::Reply). Each of those has a `new`.
//!
//! # Example
//!
//! ```
//! use dataverse_tower_layers::gate::{Closed, Gate, GateContext, IdentityView, Severity};
//! use dataverse_tower_layers::{balance::LeastLoaded, testing::TestPool, Priority};
//!
//! struct OneAtATime;
//!
//! impl Gate for OneAtATime {
//!     fn check(&mut self, identity: IdentityView<'_>, _: Priority, _: &mut GateContext) -> Result<(), Closed> {
//!         if identity.in_flight() == 0 { Ok(()) } else { Err(Closed::new(Severity::Full, "busy")) }
//!     }
//! }
//!
//! let (mut pool, request) = (TestPool::new(["a", "b"])?, http::Request::new(()));
//! let attempt = pool.admit(&mut OneAtATime, "a", &request).unwrap();
//! assert_eq!(pool.admit(&mut OneAtATime, "a", &request).unwrap_err().reason(), "busy");
//! assert_eq!(pool.pick(&mut LeastLoaded), Some("b"));
//!
//! pool.finish(&mut OneAtATime, attempt, None);
//! assert!(pool.admit(&mut OneAtATime, "a", &request).is_ok());
//! # Ok::<(), tower::BoxError>(())
//! ```

use crate::{
    ConfigError,
    admission::{
        Attempt, AttemptOutcome, Candidates, Closed, Gate, GateContext, Identities, RequestHead,
        Severity, Strategy,
    },
    verdict::{Signals, Verdict},
};
use http::Request;
use std::{collections::HashMap, fmt, sync::Weak, time::Duration};
use tokio::time::Instant;

/// Identities and a clock, which you move by hand. See the [module docs](self).
pub struct TestPool {
    identities: Identities,
    cx: GateContext,
    limits: HashMap<String, usize>,
    /// The attempts in flight that the gate did not apply to.
    skipped: Vec<u64>,
}

impl TestPool {
    /// A pool of identities with these names.
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let (mut identities, now) = (Identities::default(), Instant::now());
        for name in names {
            identities.add(name.as_ref(), now)?;
        }
        let cx = GateContext::new(now, Weak::new());
        Ok(Self { identities, cx, limits: HashMap::new(), skipped: Vec::new() })
    }

    /// The present, as gates see it.
    pub fn now(&self) -> Instant {
        self.cx.now
    }

    /// Moves the clock.
    pub fn advance(&mut self, time: Duration) {
        self.cx.now = crate::clock::after(self.cx.now, time);
    }

    /// Sets what the server has said about an identity's capacity.
    pub fn set_signals(&mut self, identity: &str, signals: Signals) -> Result<(), ConfigError> {
        let id = self.identities.named(identity)?;
        self.identities[id].signals = signals;
        Ok(())
    }

    /// Sets the limit that a strategy sees for an identity.
    pub fn set_limit(&mut self, identity: &str, limit: usize) {
        self.limits.insert(identity.to_owned(), limit);
    }

    /// Takes `request` through `gate` as a pool would, and counts it as in flight if it passes.
    pub fn admit<B>(
        &mut self,
        gate: &mut impl Gate,
        identity: &str,
        request: &Request<B>,
    ) -> Result<Attempt, Closed> {
        let unknown = |_| Closed::new(Severity::Refused, "the pool has no identity of this name");
        let id = self.identities.named(identity).map_err(unknown)?;
        let (identity, request) = (&mut self.identities[id], RequestHead::of(request));
        let attempt = identity.next_attempt(request.priority(), &mut self.cx);
        if gate.applies_to(&request) {
            gate.check(identity.view(), request.priority(), &mut self.cx)?;
            gate.on_admit(&attempt);
        } else {
            self.skipped.push(attempt.number());
        }
        identity.begin(&attempt);
        Ok(attempt)
    }

    /// Ends an attempt now, and releases its slot. With no verdict, it was given back unsent.
    pub fn finish(&mut self, gate: &mut impl Gate, attempt: Attempt, verdict: Option<Verdict>) {
        let identity = &mut self.identities[attempt.identity];
        identity.finish(&attempt, verdict, &self.cx);
        if !self.skipped.contains(&attempt.number()) {
            let (latency, signals) = (self.cx.now - attempt.admitted, identity.signals);
            let outcome = AttemptOutcome { verdict, latency, signals, ..Default::default() };
            gate.on_finish(&attempt, &outcome, &mut self.cx);
            gate.on_release(&attempt);
        }
        identity.in_flight = identity.in_flight.saturating_sub(1);
    }

    /// The name of the identity that `strategy` picks among all.
    pub fn pick(&self, strategy: &mut impl Strategy) -> Option<&str> {
        let limit =
            |identity: &crate::admission::Identity| self.limits.get(&*identity.name).copied();
        let all = self.identities.members();
        let picked = strategy.pick(Candidates::new(all, &self.identities, &limit, self.cx.now));
        Some(&self.identities[picked.map(|picked| picked.id()).or(all.first().copied())?].name)
    }
}

impl fmt::Debug for TestPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestPool").finish_non_exhaustive()
    }
}
