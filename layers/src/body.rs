use crate::{
    Error, ErrorKind,
    clock::{Alarm, after},
};
use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use parking_lot::Mutex;
use std::{
    any::Any,
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};
use tokio::time::Instant;
use tower::BoxError;

/// The body type of layers that replay requests or peek at responses: a buffered prefix, then
/// the rest.
///
/// ```
/// # use dataverse_tower_layers::Body;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let body = Body::from(r#"{"name":"Contoso"}"#);
/// assert_eq!(body.bytes().await?.len(), 18);
/// # Ok(()) }
/// ```
#[derive(Default)]
pub struct Body {
    prefix: Bytes,
    rest: Option<Box<Rest>>,
}

/// What follows the prefix, in the order it is yielded.
#[derive(Default)]
struct Rest {
    /// A trailers frame or an error that was met while buffering.
    met: Option<Result<HeaderMap, Error>>,
    /// The mutex makes `Body` `Sync`, as reqwest requires. Polling does not lock it.
    stream: Option<Mutex<UnsyncBoxBody<Bytes, BoxError>>>,
    slot: Option<Box<dyn HeldSlot>>,
    timeouts: Option<Timeouts>,
}

/// A slot that a response body keeps until it is dropped.
pub(crate) trait HeldSlot: Send + Sync {
    /// The body has moved.
    fn renew(&self);
}

struct Timeouts {
    idle: Duration,
    deadline: Option<Instant>,
    /// When the reader began to wait for the next frame.
    waiting_since: Option<Instant>,
    alarm: Alarm,
}

impl Timeouts {
    fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let idle_at = after(*self.waiting_since.get_or_insert_with(Instant::now), self.idle);
        let deadline = self.deadline.filter(|&deadline| deadline < idle_at);
        ready!(self.alarm.poll(deadline.unwrap_or(idle_at), cx));
        Poll::Ready(match deadline {
            Some(_) => Error::past_deadline(crate::Delivery::Unknown),
            None => {
                let message = format!("the body stood still for {:?}", self.idle);
                Error::unknown(ErrorKind::TimedOut, message)
            }
        })
    }
}

impl Body {
    /// Wraps any body of [`Bytes`].
    #[inline]
    pub fn new<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let mut body = Some(body);
        if let Some(ours) = (&mut body as &mut dyn Any).downcast_mut::<Option<Self>>() {
            return ours.take().unwrap_or_default();
        }
        let rest = body.filter(|body| !body.is_end_stream()).map(|body| {
            let stream = Some(Mutex::new(body.map_err(Into::into).boxed_unsync()));
            Box::new(Rest { stream, ..Rest::default() })
        });
        Self { prefix: Bytes::new(), rest }
    }

    /// A body of no bytes.
    #[inline]
    pub fn empty() -> Self {
        Self::default()
    }

    /// Reads the whole body into memory.
    pub async fn bytes(self) -> Result<Bytes, Error> {
        Ok(self.collect().await?.to_bytes())
    }

    /// The bytes, if all of them are in memory and there are no trailers.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        self.rest.is_none().then_some(&self.prefix)
    }

    /// Takes the next piece of data. Trailers and errors are left for the real reader.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        use http_body::Body as _;
        let end = match ready!(Pin::new(&mut *self).poll_frame(cx)) {
            None => return Poll::Ready(None),
            Some(Err(error)) => Err(error),
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => return Poll::Ready(Some(data)),
                Err(frame) => Ok(frame.into_trailers().unwrap_or_default()),
            },
        };
        self.end_with(end);
        Poll::Ready(None)
    }

    pub(crate) async fn next_data(&mut self) -> Option<Bytes> {
        std::future::poll_fn(|cx| self.poll_data(cx)).await
    }

    /// Reads until `limit` bytes are in the prefix or the data ends, and returns the prefix. What
    /// has been read stays in the body, even if this is cancelled.
    pub(crate) async fn buffer(&mut self, limit: usize) -> Bytes {
        struct Reading<'a>(&'a mut Body, BytesMut);
        impl Drop for Reading<'_> {
            fn drop(&mut self) {
                self.0.unread(mem::take(&mut self.1).freeze());
            }
        }
        self.buffer_if_ready();
        if self.is_streaming() && self.prefix.len() < limit {
            let mut reading = Reading(self, BytesMut::new());
            while reading.1.len() < limit {
                let Some(data) = reading.0.next_data().await else { break };
                reading.1.extend_from_slice(&data);
            }
        }
        self.prefix.clone()
    }

    /// Takes in the first piece if it is there already. For most bodies that is all there is.
    pub(crate) fn buffer_if_ready(&mut self) {
        if self.is_streaming()
            && let Poll::Ready(Some(data)) = self.poll_data(&mut Context::from_waker(Waker::noop()))
        {
            self.unread(data);
        }
    }

    /// Has reading fail if it waits for `idle`, or past `deadline`.
    pub(crate) fn set_timeouts(&mut self, idle: Duration, deadline: Option<Instant>) {
        if let Some(rest) = &mut self.rest {
            let alarm = Alarm::default();
            rest.timeouts = Some(Timeouts { idle, deadline, waiting_since: None, alarm });
        }
    }

    /// Whether some of the body has yet to be read from its source.
    #[inline]
    pub(crate) fn is_streaming(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| rest.stream.is_some())
    }

    /// Whether all of it has been read, with no error and no trailers.
    pub(crate) fn is_whole(&self) -> bool {
        self.rest.as_ref().is_none_or(|rest| rest.stream.is_none() && rest.met.is_none())
    }

    /// Takes the error that [`poll_data`](Self::poll_data) met.
    pub(crate) fn take_error(&mut self) -> Option<Error> {
        self.rest.as_mut()?.met.take_if(|met| met.is_err())?.err()
    }

    /// Puts bytes that were read from this body back in front of it.
    pub(crate) fn unread(&mut self, bytes: Bytes) {
        let rest = mem::take(&mut self.prefix);
        self.prefix = if rest.is_empty() { bytes } else { [bytes, rest].concat().into() };
    }

    fn end_with(&mut self, end: Result<HeaderMap, Error>) {
        let rest = self.rest_mut();
        rest.met = Some(end);
        rest.stream = None;
    }

    /// Keeps `slot` taken until the body ends or is dropped.
    pub(crate) fn hold(&mut self, slot: impl HeldSlot + 'static) {
        self.rest_mut().slot = Some(Box::new(slot));
    }

    /// A copy, if the whole body is in memory.
    #[inline]
    pub(crate) fn try_clone(&self) -> Option<Self> {
        let mut copy = Self::from(self.prefix.clone());
        if let Some(rest) = &self.rest {
            let trailers = rest.met.as_ref()?.as_ref().ok()?;
            copy.end_with(Ok(trailers.clone()));
        }
        Some(copy)
    }

    fn rest_mut(&mut self) -> &mut Rest {
        self.rest.get_or_insert_default()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if !self.prefix.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.prefix)))));
        }
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let frame = ready!(rest.poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) || rest.is_over() {
            self.rest = None;
        }
        Poll::Ready(frame)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.prefix.is_empty() && self.rest.as_deref().is_none_or(Rest::is_over)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match self.rest.as_deref() {
            Some(Rest { stream: Some(stream), .. }) => stream.lock().size_hint(),
            // An exact size would let the receiver stop short of the trailers or the error.
            Some(Rest { met: Some(_), .. }) => SizeHint::new(),
            _ => SizeHint::with_exact(0),
        };
        let prefix = self.prefix.len() as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(prefix));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(prefix));
        }
        hint
    }
}

impl Rest {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        use http_body::Body as _;
        let Some(stream) = &mut self.stream else {
            return Poll::Ready(self.met.take().map(|met| met.map(Frame::trailers)));
        };
        let poll = Pin::new(stream.get_mut()).poll_frame(cx);
        match (&poll, &mut self.timeouts) {
            (Poll::Pending, Some(timeouts)) => {
                return timeouts.poll_expired(cx).map(|e| Some(Err(e)));
            }
            (Poll::Ready(_), Some(timeouts)) => timeouts.waiting_since = None,
            (_, None) => {}
        }
        let frame = ready!(poll);
        if let Some(slot) = &self.slot {
            slot.renew();
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Error::from_body)))
    }

    fn is_over(&self) -> bool {
        use http_body::Body as _;
        self.met.is_none() && (self.stream.as_ref()).is_none_or(|body| body.lock().is_end_stream())
    }
}

impl From<Bytes> for Body {
    fn from(prefix: Bytes) -> Self {
        Self { prefix, rest: None }
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<&'static str> for Body {
    fn from(text: &'static str) -> Self {
        Bytes::from(text).into()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
