//! A request's two links to its entry in the pool: the claim that owns the entry, and the ticket
//! that travels down the stack.

use super::{
    CallId, GateHandle, Intent, QueueHandle, State,
    call::{CallKey, Phase, Terms},
    gates::GateSet,
    lifecycle::{Account, Asker, Ending, Pass, SENT_TWICE, Standing},
};
use crate::{Error, Pool, classify::Verdict, handle::Handle, pool::PoolId};
use http::{HeaderValue, Request, header};
use smol_str::SmolStr;
use std::{
    fmt,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, Waker, ready},
};
use tokio::time::{Instant, Sleep};

/// Owns a call's place in line, and then its slot. Dropping it gives up either.
pub(crate) struct Claim {
    pub(super) queue: Handle<QueueHandle>,
    entry: Option<(CallKey, CallId)>,
    /// What to report if the claim is dropped before the real verdict is in.
    pub(super) provisional: Option<Box<Verdict>>,
}

impl Claim {
    pub(super) fn new(queue: Handle<QueueHandle>) -> Self {
        Self { queue, entry: None, provisional: None }
    }

    pub(super) fn of(queue: Handle<QueueHandle>, entry: (CallKey, CallId)) -> Self {
        Self { queue, entry: Some(entry), provisional: None }
    }

    /// Enters the queue on the first poll, and puts a ticket in `request` once it is admitted.
    /// Returns the attempt's span, and the means to time it out.
    #[inline]
    pub(super) fn poll_admitted<B>(
        &mut self,
        request: &mut Request<B>,
        alarm: &mut Alarm,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(tracing::Span, Watch), Error>> {
        let mut terms = self.entry.is_none().then(|| Terms::of(request.extensions()));
        let (queue, entry) = (&self.queue, &mut self.entry);
        let asker = Asker { intent: Intent::of(request), queue: Some(queue) };
        let pass = ready!(poll_pass(&queue.pool, &asker, alarm, cx, |state| {
            let enter = || state.enter(queue.key, terms.take().unwrap_or_default());
            Some(entry.get_or_insert_with(enter).0)
        }))?;
        let span = tracing::debug_span!("dataverse.attempt", identity = &*pass.identity);
        request.extensions_mut().insert(Ticket {
            pool: queue.pool.0.id,
            entry: entry.unwrap_or_default(),
            identity: pass.identity,
            gates: pass.gates,
            token: pass.token,
            authorized: false,
            is_read: AtomicBool::new(false),
        });
        Poll::Ready(Ok((span, Watch { not_before: pass.timeout, waker: None })))
    }

    /// Resolves when the attempt has timed out. Time spent queued again at a gate does not count.
    #[inline]
    pub(super) fn poll_timeout(&mut self, watch: &mut Watch, cx: &mut Context<'_>) -> Poll<()> {
        let Some(waker) = &mut watch.waker else {
            // This is the poll that admitted the call, so the pool has its waker.
            watch.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        if waker.will_wake(cx.waker())
            && Instant::now() < watch.not_before
            && !self.queue.pool.0.has_lost_timer()
        {
            return Poll::Pending;
        }
        waker.clone_from(cx.waker());
        let Some((key, _)) = self.entry else { return Poll::Pending };
        self.queue.pool.0.with(|state| {
            state.calls[key].owner = Some(waker.clone());
            match state.timeout_of(key) {
                Some(at) if at <= state.cx.now => return Poll::Ready(()),
                Some(at) => watch.not_before = at,
                None => {}
            }
            Poll::Pending
        })
    }

    /// Ends the attempt. The claim still owns the slot if that is kept for the body.
    #[inline]
    pub(super) fn finish(&mut self, ending: Ending) -> Option<Account> {
        let entry = self.entry.take()?;
        let draining = ending.keep == Some(Phase::Draining);
        let account = self.queue.pool.0.with(|state| state.finish(entry.0, ending));
        self.entry = (draining && account.attempt.is_some()).then_some(entry);
        Some(account)
    }

    /// Moves whatever the claim owns to a new one.
    #[inline]
    pub(super) fn take(&mut self) -> Option<Self> {
        let entry = self.entry.take()?;
        Some(Self::of(self.queue.clone(), entry))
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        if let Some((key, _)) = self.entry {
            self.queue.pool.0.with(|state| state.leave(key, self.provisional.as_deref().copied()));
        }
    }
}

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
    entry: (CallKey, CallId),
    identity: SmolStr,
    gates: GateSet,
    token: Option<HeaderValue>,
    /// The token is in the request's headers, and must be replaced if the identity changes.
    authorized: bool,
    /// Some layer has read the identity, and acts on it, so it can no longer change.
    is_read: AtomicBool,
}

impl Ticket {
    /// The name of the identity that the request must be sent as.
    pub fn identity(&self) -> &str {
        self.is_read.store(true, Relaxed);
        &self.identity
    }

    /// The identity's token, to be put in the request's headers.
    #[inline]
    pub(super) fn take_token(&mut self) -> Option<HeaderValue> {
        self.authorized = true;
        self.token.take()
    }

    #[inline]
    pub(super) fn covers(&self, gate: &GateHandle) -> bool {
        self.is_for_pool_of(gate) && self.gates.contains(&gate.key)
    }

    #[inline]
    fn is_for_pool_of(&self, gate: &GateHandle) -> bool {
        self.pool == gate.pool.0.id
    }

    /// Has the ticket's queue heed `gate` from now on, and waits for a ticket that covers it.
    pub(super) async fn extend<B>(
        &mut self,
        gate: &GateHandle,
        request: &mut Request<B>,
    ) -> Result<(), Error> {
        if !self.is_for_pool_of(gate) {
            return Err(Error::misconfigured(
                "the layers of this stack were built on different pools; give them the same one",
            ));
        }
        let (key, id) = self.entry;
        let mut keep_identity = Some(*self.is_read.get_mut());
        let mut alarm = Alarm::default();
        let asker = Asker { intent: Intent::of(request), queue: None };
        let pass = std::future::poll_fn(|cx| {
            poll_pass(&gate.pool, &asker, &mut alarm, cx, |state| {
                state.is_awaited(key, id).then(|| {
                    keep_identity.take().inspect(|&keep| state.enlist(key, gate.key, keep));
                    key
                })
            })
        });
        Pass { identity: self.identity, gates: self.gates, token: self.token, .. } = pass.await?;
        if let Some(token) = self.token.take_if(|_| self.authorized) {
            request.headers_mut().insert(header::AUTHORIZATION, token);
        }
        Ok(())
    }
}

impl Clone for Ticket {
    fn clone(&self) -> Self {
        // Whoever has the copy may read the identity there.
        self.identity();
        Self {
            pool: self.pool,
            entry: self.entry,
            identity: self.identity.clone(),
            gates: self.gates.clone(),
            token: self.token.clone(),
            authorized: self.authorized,
            is_read: AtomicBool::new(true),
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("identity", &self.identity).finish_non_exhaustive()
    }
}

fn poll_pass(
    pool: &Pool,
    asker: &Asker<'_>,
    alarm: &mut Alarm,
    cx: &mut Context<'_>,
    mut find: impl FnMut(&mut State) -> Option<CallKey>,
) -> Poll<Result<Pass, Error>> {
    loop {
        match pool.0.with(|state| find(state).map(|key| state.standing(key, cx.waker(), asker))) {
            None => return Poll::Ready(Err(Error::misconfigured(SENT_TWICE))),
            Some(Standing::Admitted(pass)) => return Poll::Ready(Ok(pass)),
            Some(Standing::Refused(error)) => return Poll::Ready(Err(error)),
            Some(Standing::Waiting { deadline: None }) => return Poll::Pending,
            Some(Standing::Waiting { deadline: Some(at) }) => ready!(alarm.poll(at, cx)),
        }
    }
}

/// What lets a future tell, without the lock, that its attempt has not timed out.
pub(super) struct Watch {
    not_before: Instant,
    waker: Option<Waker>,
}

/// A timer that costs nothing until a future has to wait.
#[derive(Default)]
pub(super) struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    /// Sets the alarm unless it is set. Going off clears it.
    fn poll(&mut self, at: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let sleep = self.0.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at)));
        ready!(sleep.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(())
    }
}
