//! Sends an attempt, and drives it to its end whatever its caller does.
//!
//! If the caller drove it, a caller that stopped polling would keep its slot, and one that left would
//! hang up on a server that goes on working. So an attempt that has to wait moves to a task.

use super::{
    Ticket,
    call::{Call, Outcome},
    handles::QueueHandle,
};
use crate::{
    Body, Delivery, Error, ErrorKind,
    admission::{EntryId, Limits},
    classify::{self, Classified},
    clock::{Alarm, after},
    handle::Handle,
    multipart::{LARGEST_REPLY, is_multipart},
    transport::BoxFuture,
    verdict::Verdict,
};
use bytes::Bytes;
use http::{Request, Response, uri::PathAndQuery};
use smol_str::SmolStr;
use std::{
    future::poll_fn,
    mem,
    panic::resume_unwind,
    pin::{Pin, pin},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};
use tokio::time::{Instant, timeout};
use tower::{BoxError, Service};

/// The longest that a gate can hold a reply back.
const MAX_REPLY_DELAY: Duration = Duration::from_millis(250);

/// One attempt, from the readiness of the inner service to the release of the slot.
pub(super) async fn send<S, B, ResBody>(
    mut call: Call,
    mut service: S,
    is_ready: bool,
    mut request: Box<Request<B>>,
) -> Outcome
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let target = request.uri().path_and_query().cloned();
    let at_once = if is_ready {
        Poll::Ready(Ok(()))
    } else {
        service.poll_ready(&mut idle_context()).map_err(Error::from_unready)
    };
    let has_waited = at_once.is_pending();
    let readiness = match at_once {
        Poll::Ready(readiness) => readiness,
        Poll::Pending => Box::pin(call.wait_until_ready(&mut service, &mut request)).await,
    };
    let mut result = match readiness {
        Ok(()) => {
            let mut response = pin!(service.call(*request));
            let poll = |cx: &mut Context<'_>| {
                response.as_mut().poll(cx).map_ok(|r| r.map(Body::new)).map_err(Error::from_inner)
            };
            call.within_timeout(!has_waited, poll).await
        }
        Err(error) => Err(error),
    };
    let path = target.as_ref().map_or("", PathAndQuery::path);
    let classified = match call.classify_head(&mut result, path) {
        Some(verdict) => (result, Some(verdict)),
        None => Box::pin(call.classify(result, path)).await,
    };
    let (outcome, reply_delay) = call.finish(classified);
    if let Some(delay) = reply_delay {
        let _ = Box::pin(timeout(MAX_REPLY_DELAY, delay)).await;
    }
    outcome
}

impl Call {
    /// A pause can begin during this wait, and then sends the request back to the queue.
    async fn wait_until_ready<S, B>(
        &self,
        service: &mut S,
        request: &mut Request<B>,
    ) -> Result<(), Error>
    where
        S: Service<Request<B>, Error: Into<BoxError>> + Clone,
    {
        loop {
            let poll_ready =
                |cx: &mut Context<'_>| service.poll_ready(cx).map_err(Error::from_unready);
            let readiness = self.within_timeout(false, poll_ready).await;
            readiness.map_err(|error| error.with_delivery(Delivery::NotSent))?;
            if self.pool().with(|state| state.may_still_send(self.entry())) {
                return Ok(());
            }
            *service = service.clone();
            if let Some(mut ticket) = request.extensions_mut().remove::<Ticket>() {
                ticket.renew(self.pool(), request).await?;
                request.extensions_mut().insert(ticket);
            }
        }
    }

    /// Polls until the attempt times out. Time that a gate keeps it in the queue does not count.
    fn within_timeout<T>(
        &self,
        mut is_first_poll: bool,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        let limit = self.limits.attempt_timeout;
        let (mut alarm, mut due) = (Alarm::default(), None);
        poll_fn(move |cx| {
            if let Poll::Ready(result) = poll(cx) {
                return Poll::Ready(result);
            }
            // The first poll has a waker that does nothing. The timer is set on the second, which
            // follows at once.
            if mem::take(&mut is_first_poll) {
                return Poll::Pending;
            }
            loop {
                ready!(alarm.poll(*due.get_or_insert_with(|| after(Instant::now(), limit)), cx));
                let (sent, now) = (self.pool().with(|s| s.sent_at(self.entry())), Instant::now());
                if sent.is_some_and(|sent| after(sent, limit) <= now) {
                    let message = format!("no response within {limit:?}");
                    return Poll::Ready(Err(Error::unknown(ErrorKind::TimedOut, message)));
                }
                due = Some(after(sent.unwrap_or(now + Duration::from_millis(1)), limit));
            }
        })
    }

    /// The verdict on a response that needs no reading of its body, which is nearly every one.
    fn classify_head(&self, result: &mut Outcome, path: &str) -> Option<Verdict> {
        let response = result.as_mut().ok()?;
        response.body_mut().set_timeouts(self.limits.idle_timeout, self.body_deadline);
        let must_read = self.reads_parts || self.reads_body && response.body().is_streaming();
        let classifier = classify::or_default(self.classifier.as_ref());
        if must_read { None } else { classify::by_head(response, path, classifier) }
    }

    async fn classify(&self, result: Outcome, path: &str) -> Classified {
        let classifier = classify::or_default(self.classifier.as_ref());
        let (mut result, verdict) = match result {
            Ok(response) if self.reads_parts && is_multipart(response.headers()) => {
                classify::by_parts(response, classifier).await
            }
            result => classify::in_full(result, path, classifier).await,
        };
        if let (Ok(response), Some(Verdict::Answered), true) =
            (&mut result, verdict, self.reads_body)
        {
            response.body_mut().buffer(LARGEST_REPLY).await;
        }
        (result, verdict)
    }
}

/// Polls `attempt` once, which is where it is sent, and has a task do the rest.
pub(super) async fn run_attempt(
    mut attempt: BoxFuture<Outcome>,
    queue: Handle<QueueHandle>,
    id: EntryId,
    identity: SmolStr,
    limits: Limits,
) -> Outcome {
    if let Poll::Ready(outcome) = attempt.as_mut().poll(&mut idle_context()) {
        return outcome;
    }
    let mut running = if limits.is_caller_driven {
        Running::ByCaller(attempt)
    } else {
        Running::InTask(tokio::spawn(attempt))
    };
    let (mut caller, mut alarm) = (Caller { queue, id, is_waiting: true }, Alarm::default());
    poll_fn(|cx| {
        if let Poll::Ready(outcome) = running.poll(&caller, cx) {
            caller.is_waiting = false;
            return Poll::Ready(outcome);
        }
        let Some(deadline) = limits.deadline else { return Poll::Pending };
        ready!(alarm.poll(deadline, cx));
        let delivery = if caller.leave() { Delivery::Unknown } else { Delivery::NotSent };
        let error = Error::past_deadline(delivery);
        Poll::Ready(Err(limits.give_up(error, &caller.queue.pool, Some(&identity))))
    })
    .await
}

/// For a poll that is followed by another, with the real waker, if it is pending.
fn idle_context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

enum Running {
    InTask(tokio::task::JoinHandle<Outcome>),
    /// The transport cannot outlive the caller. The pool checks that the caller keeps polling.
    ByCaller(BoxFuture<Outcome>),
}

impl Running {
    fn poll(&mut self, caller: &Caller, cx: &mut Context<'_>) -> Poll<Outcome> {
        match self {
            Self::InTask(task) => Pin::new(task).poll(cx).map(|joined| {
                joined.unwrap_or_else(|error| match error.try_into_panic() {
                    Ok(panic) => resume_unwind(panic),
                    Err(_) => {
                        Err(Error::transport("the runtime that was sending it has shut down"))
                    }
                })
            }),
            Self::ByCaller(attempt) => {
                caller.queue.pool.with(|state| state.note_poll(caller.id, cx.waker()));
                attempt.as_mut().poll(cx)
            }
        }
    }
}

/// Tells the pool when the caller goes, since an inner layer may not have sent the request yet.
struct Caller {
    queue: Handle<QueueHandle>,
    id: EntryId,
    is_waiting: bool,
}

impl Caller {
    /// Returns whether the request may have been sent.
    fn leave(&mut self) -> bool {
        !mem::take(&mut self.is_waiting) || self.queue.pool.with(|state| state.cancel(self.id))
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.leave();
    }
}
