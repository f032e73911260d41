//! Takes one request through its queue, and sees its attempt off.

use super::{
    BatchSender, PendingBatch, Ticket,
    batching::ReservedSlot,
    call::{Call, Outcome},
    handles::{EntryGuard, QueueHandle},
    send::{run_attempt, send},
};
use crate::{
    Error, OnAdmit, Pool,
    admission::{Admission, AdmissionStatus, FormedBatch, RequestHead, RequestOptions, State},
    clock::Alarm,
    handle::Handle,
    transport::BoxFuture,
};
use bytes::Bytes;
use http::{Request, Response};
use std::{
    future::poll_fn,
    mem,
    task::{Context, Poll, ready},
};
use tower::{BoxError, Service};
use tracing::Instrument;

const ADMITTED_TWICE: &str = "the request was admitted before it reached IdentityBalancerLayer; \
    put one balancer outside the breaker, limit, budget and auth layers";

/// Waits for a slot, sends `request` through `service`, which is ready, and reports the verdict.
///
/// The request is boxed, since each future on the way would otherwise hold two copies of it.
pub(crate) async fn admit<S, B, ResBody>(
    queue: Handle<QueueHandle>,
    mut service: S,
    mut request: Box<Request<B>>,
) -> Outcome
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Send + 'static,
    ResBody: http_body::Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    let mut options = RequestOptions::of(request.extensions(), &queue.settings);
    let reserved = request.extensions().get().and_then(|slot: &ReservedSlot| slot.take(&queue));
    if reserved.is_some() {
        // A batch has a task of its own already, and its members keep their own deadlines.
        (options.limits.is_caller_driven, options.limits.deadline) = (true, None);
    }
    let mut call =
        Call::new(reserved.unwrap_or(EntryGuard { queue, id: None }), &request, options.limits);
    if request.extensions().get::<Ticket>().is_some() {
        return Err(call.refused(Error::misconfigured(ADMITTED_TWICE)));
    }

    let (mut options, mut alarm, mut is_ready) = (Some(options), Alarm::default(), true);
    let admitted = poll_fn(|cx| {
        let poll = call.poll_admitted(&mut options, &mut request, &mut alarm, cx);
        // Readiness can be a permit of an inner layer, which a request must not sit on in the queue.
        if poll.is_pending() && mem::take(&mut is_ready) {
            service = service.clone();
        }
        poll
    });
    let admission = match admitted.await {
        Ok(admission) => admission,
        Err(error) => return Err(call.refused(error)),
    };

    let (queue, id) = (call.guard.queue.hand_down(), call.guard.id.unwrap_or_default());
    let (identity, limits) = (admission.identity.clone(), call.limits);
    request.extensions_mut().insert(Ticket::new(queue.pool.id(), id, admission));
    if let Some(hook) = request.extensions().get::<OnAdmit>() {
        hook.call();
    }
    let span = tracing::debug_span!("dataverse.attempt", identity = &*identity).or_current();
    let attempt: BoxFuture<Outcome> = if span.is_none() {
        Box::pin(send(call, service, is_ready, request))
    } else {
        Box::pin(send(call, service, is_ready, request).instrument(span))
    };
    run_attempt(attempt, queue, id, identity, limits).await
}

impl Call {
    /// Makes the entry from `options` on the first poll, unless it has come with a slot.
    fn poll_admitted<B>(
        &mut self,
        options: &mut Option<Box<RequestOptions>>,
        request: &mut Request<B>,
        alarm: &mut Alarm,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Admission, Error>> {
        let (head, waker) = (RequestHead::of(request), cx.waker());
        let EntryGuard { queue, id } = &mut self.guard;
        let status = |state: &mut State| {
            if let Some(options) = options.take_if(|_| id.is_none()) {
                *id = Some(state.add_entry(queue.key, options));
            }
            state.poll_entry(id.unwrap_or_default(), &head, true, waker)
        };
        let send_batch = |batch| {
            if let Some(BatchSender(send)) = head.extensions.get() {
                send(PendingBatch::new(batch, queue, head.priority(), self.classifier.clone()));
            }
        };
        poll_status(&queue.pool, alarm, cx, status, send_batch)
    }
}

/// Asks for an entry's `status` until it is admitted or refused, or has to wait.
pub(super) fn poll_status(
    pool: &Pool,
    alarm: &mut Alarm,
    cx: &mut Context<'_>,
    mut status: impl FnMut(&mut State) -> AdmissionStatus,
    send_batch: impl Fn(FormedBatch),
) -> Poll<Result<Admission, Error>> {
    loop {
        match pool.with(&mut status) {
            AdmissionStatus::Admitted(admission) => return Poll::Ready(Ok(admission)),
            AdmissionStatus::Refused(error) => return Poll::Ready(Err(error)),
            AdmissionStatus::Batched(batch) => send_batch(batch),
            AdmissionStatus::Waiting { expires: None } => return Poll::Pending,
            AdmissionStatus::Waiting { expires: Some(at) } => ready!(alarm.poll(at, cx)),
        }
    }
}
