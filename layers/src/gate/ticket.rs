use super::{admit::poll_status, handles::GateHandle};
use crate::{
    Error, Pool,
    admission::{Admission, EntryId, RequestHead, State},
    clock::Alarm,
    pool::PoolId,
};
use http::{HeaderValue, Request, header};
use std::{
    fmt,
    future::poll_fn,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

/// Shows that a request has been admitted, and as which identity.
///
/// Layers below the balancer find it in the request's extensions.
///
/// ```
/// # use dataverse_tower_layers::{Body, Ticket};
/// # fn key_of(_: &str) -> http::HeaderValue { http::HeaderValue::from_static("key") }
/// let own_auth = tower::util::MapRequestLayer::new(|mut request: http::Request<Body>| {
///     if let Some(ticket) = request.extensions().get::<Ticket>() {
///         let key = key_of(ticket.identity());
///         request.headers_mut().insert("authorization", key);
///     }
///     request
/// });
/// ```
pub struct Ticket {
    pool: PoolId,
    entry: EntryId,
    admission: Admission,
    /// The token is in the request's headers, and must be replaced if the identity changes.
    is_authorized: bool,
    /// Some layer has read the identity and may have acted on it, so it can no longer change.
    is_read: AtomicBool,
}

impl Ticket {
    /// The name of the identity that the request must be sent as.
    pub fn identity(&self) -> &str {
        self.is_read.store(true, Relaxed);
        &self.admission.identity
    }

    pub(super) fn new(pool: PoolId, entry: EntryId, admission: Admission) -> Self {
        Self { pool, entry, admission, is_authorized: false, is_read: AtomicBool::new(false) }
    }

    /// The identity's token, to be put in the request's headers.
    pub(crate) fn take_token(&mut self) -> Option<HeaderValue> {
        self.is_authorized = true;
        self.admission.grant.take()
    }

    /// Whether `request` has passed `gate`, or need not.
    #[inline]
    pub(super) fn covers<B>(&self, gate: &GateHandle, request: &Request<B>) -> bool {
        let Admission { passed, skipped, .. } = &self.admission;
        let applies =
            |state: &mut State| state.applies_now(self.entry, gate.key, &RequestHead::of(request));
        self.pool == gate.pool.id()
            && (passed.contains(&gate.key)
                || skipped.contains(&gate.key) && !gate.pool.with(applies))
    }

    /// Has the ticket's queue heed `gate` from now on, and waits to be admitted with it. That is how
    /// a balancer learns of the gates below it.
    pub(super) async fn extend<B>(
        &mut self,
        gate: &GateHandle,
        request: &mut Request<B>,
    ) -> Result<(), Error> {
        if self.pool != gate.pool.id() {
            return Err(Error::misconfigured(
                "the layers of this stack were built on different pools; give them the same one",
            ));
        }
        let keeps_identity = *self.is_read.get_mut();
        gate.pool.with(|state| state.add_gate_to_queue(self.entry, gate.key, keeps_identity));
        self.renew(&gate.pool, request).await
    }

    /// Waits for the ticket's entry, which has given its slot back, to be admitted again.
    pub(super) async fn renew<B>(
        &mut self,
        pool: &Pool,
        request: &mut Request<B>,
    ) -> Result<(), Error> {
        let (entry, head, mut alarm) = (self.entry, RequestHead::of(request), Alarm::default());
        let admitted = poll_fn(|cx| {
            let waker = cx.waker();
            let status = |state: &mut State| state.poll_entry(entry, &head, false, waker);
            poll_status(pool, &mut alarm, cx, status, drop)
        });
        self.admission = admitted.await?;
        if let Some(token) = self.admission.grant.take_if(|_| self.is_authorized) {
            request.headers_mut().insert(header::AUTHORIZATION, token);
        }
        Ok(())
    }
}

impl Clone for Ticket {
    fn clone(&self) -> Self {
        // Whoever has the copy may read the identity there.
        self.identity();
        Self { admission: self.admission.clone(), is_read: AtomicBool::new(true), ..*self }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("identity", &self.admission.identity).finish_non_exhaustive()
    }
}
