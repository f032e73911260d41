use super::{Identities, Identity, IdentityId};
use crate::verdict::Signals;
use std::{fmt, slice, time::Duration};
use tokio::time::Instant;

/// Chooses among the identities that can take a request right now.
///
/// `pick` runs under the pool's lock, so it must be quick and must not call the pool. If it
/// panics, that one request fails as not sent.
///
/// ```
/// use dataverse_tower_layers::balance::{Candidate, Candidates, Strategy};
///
/// /// Uses the identity called `spare` only when no other is free.
/// struct SpareLast;
///
/// impl Strategy for SpareLast {
///     fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
///         free.min_by_key(|identity| (identity.name() == "spare", identity.in_flight()))
///     }
/// }
/// ```
pub trait Strategy: Send + 'static {
    /// Picks one of at least two candidates. `None` stands for the first.
    fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>>;

    /// Whether `pick` only takes the best by some order, and changes nothing. It may then be asked
    /// first about identities that are not all free, which saves looking at each one's gates.
    fn is_ranking(&self) -> bool {
        false
    }
}

impl<S: Strategy + ?Sized> Strategy for Box<S> {
    fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
        (**self).pick(free)
    }

    fn is_ranking(&self) -> bool {
        (**self).is_ranking()
    }
}

/// Takes the identity with the fewest calls in flight; equals take turns.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeastLoaded;

impl Strategy for LeastLoaded {
    fn pick<'a>(&mut self, free: Candidates<'a>) -> Option<Candidate<'a>> {
        free.min_by_key(|identity| (identity.in_flight(), identity.last_turn()))
    }

    fn is_ranking(&self) -> bool {
        true
    }
}

/// The identities that can take a request, in the order in which they were added.
#[derive(Clone)]
pub struct Candidates<'a> {
    open: slice::Iter<'a, IdentityId>,
    identities: &'a Identities,
    limit: LimitOf<'a>,
    now: Instant,
}

type LimitOf<'a> = &'a dyn Fn(&Identity) -> Option<usize>;

impl<'a> Candidates<'a> {
    pub(crate) fn new(
        open: &'a [IdentityId],
        identities: &'a Identities,
        limit: LimitOf<'a>,
        now: Instant,
    ) -> Self {
        Self { open: open.iter(), identities, limit, now }
    }
}

impl<'a> Iterator for Candidates<'a> {
    type Item = Candidate<'a>;

    fn next(&mut self) -> Option<Candidate<'a>> {
        let identity = &self.identities[*self.open.next()?];
        Some(Candidate { identity, limit: self.limit, now: self.now })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.open.size_hint()
    }
}

impl ExactSizeIterator for Candidates<'_> {}

impl fmt::Debug for Candidates<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// An identity that can take a request.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    identity: &'a Identity,
    limit: LimitOf<'a>,
    now: Instant,
}

impl<'a> Candidate<'a> {
    /// Its name.
    pub fn name(&self) -> &'a str {
        &self.identity.name
    }

    /// Its calls in flight, in all stacks of the pool.
    pub fn in_flight(&self) -> usize {
        self.identity.in_flight
    }

    /// Its concurrency limit in this stack.
    pub fn limit(&self) -> Option<usize> {
        (self.limit)(self.identity)
    }

    /// What the server last said about its capacity.
    pub fn signals(&self) -> Signals {
        self.identity.signals
    }

    /// The time since its last pause ended, if it has had one.
    pub fn since_pause(&self) -> Option<Duration> {
        self.identity.pause_end().map(|end| self.now - end)
    }

    /// A number that is larger the more recently it was used.
    pub fn last_turn(&self) -> u64 {
        self.identity.last_used.0
    }

    pub(crate) fn id(&self) -> IdentityId {
        self.identity.id
    }
}

impl fmt::Debug for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Candidate")
            .field("name", &self.name())
            .field("in_flight", &self.in_flight())
            .finish_non_exhaustive()
    }
}
