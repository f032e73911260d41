use crate::{Call, Limit, Profile, wire};
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// Something to go wrong with the next request that matches. See [`Emulator::inject`].
///
/// ```
/// # use dataverse_emulator::{Fault, Limit};
/// # use std::time::Duration;
/// Fault::throttle(Limit::Requests, 30).for_user("a").times(2);
/// Fault::reset().after_commit().when(|call| call.method == "POST");
/// Fault::status(503).at_token_endpoint().lasting(Duration::from_secs(10));
/// ```
///
/// [`Emulator::inject`]: crate::Emulator::inject
#[derive(Clone)]
#[must_use]
pub struct Fault {
    pub(crate) effect: Effect,
    pub(crate) after_commit: bool,
    pub(crate) delay: Duration,
    scope: Scope,
    conditions: Vec<Condition>,
    times: Option<usize>,
    lasting: Option<Duration>,
}

type Condition = Arc<dyn Fn(&Call) -> bool + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Effect {
    None,
    Respond(Box<Response<Bytes>>),
    Reset,
    Refuse,
    Hang,
    CutOff,
}

/// What a fault strikes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Request,
    TokenRequest,
    Operation,
}

impl Fault {
    /// Answers with this response. The request does not run.
    pub fn respond(response: Response<impl Into<Bytes>>) -> Self {
        Self::new(Effect::Respond(Box::new(response.map(Into::into))))
    }

    /// Answers with this status and no body, as a gateway would.
    ///
    /// # Panics
    ///
    /// If `status` is not from 100 to 999.
    pub fn status(status: u16) -> Self {
        Self::respond(wire::empty(StatusCode::from_u16(status).expect("a valid status")))
    }

    /// Answers with a Dataverse error.
    ///
    /// # Panics
    ///
    /// If `status` is not from 100 to 999.
    pub fn error(status: u16, code: &str, message: &str) -> Self {
        let status = StatusCode::from_u16(status).expect("a valid status");
        Self::respond(wire::error(status, code, message))
    }

    /// Answers as `limit` does, with this `Retry-After`. No counter changes.
    pub fn throttle(limit: Limit, retry_after_seconds: u64) -> Self {
        Self::respond(wire::throttle(limit, retry_after_seconds, &Profile::production()))
    }

    /// Answers 200 with a sign-in page, as a proxy would, without any of Dataverse's headers.
    pub fn web_page() -> Self {
        let page = "<!DOCTYPE html><title>Sign in</title><p>Your session has expired.";
        Self::respond(foreign(wire::empty(StatusCode::OK))).body("text/html; charset=utf-8", page)
    }

    /// Redirects to `location`, as a proxy would.
    ///
    /// # Panics
    ///
    /// If `status` is not from 100 to 999, or `location` is not valid in a header.
    pub fn redirect(status: u16, location: &str) -> Self {
        let status = StatusCode::from_u16(status).expect("a valid status");
        Self::respond(foreign(wire::empty(status))).header("location", location)
    }

    /// Answers as when SQL Server picks the request as a deadlock's victim: 500 `0x80044150`.
    pub fn deadlock() -> Self {
        Self::sql_error(1205)
    }

    /// Answers as when the database fails with this error number, such as 40613 in a failover.
    pub fn sql_error(number: i32) -> Self {
        let message = format!(
            " Sql error: Generic SQL error. CRM ErrorCode: -2147204784 \
             Sql ErrorCode: -2146232060 Sql Number: {number}"
        );
        Self::error(500, "0x80044150", &message)
    }

    /// Lets the request run, and delivers only the first half of the response's body, counted
    /// after compression. The body ends early without a transport error.
    pub fn cut_off() -> Self {
        Self::new(Effect::CutOff).after_commit()
    }

    /// Drops the connection after reading the request.
    pub fn reset() -> Self {
        Self::new(Effect::Reset)
    }

    /// Fails as a refused connection, and records nothing. Over a socket the connection exists
    /// already, so the client sees a [`reset`](Self::reset).
    pub fn refuse_connection() -> Self {
        Self::new(Effect::Refuse)
    }

    /// Never answers.
    pub fn hang() -> Self {
        Self::new(Effect::Hang)
    }

    /// Serves the request as usual, but this much later.
    pub fn slow(delay: Duration) -> Self {
        Self::new(Effect::None).delayed(delay)
    }

    fn new(effect: Effect) -> Self {
        Self {
            effect,
            after_commit: false,
            delay: Duration::ZERO,
            scope: Scope::Request,
            conditions: Vec::new(),
            times: Some(1),
            lasting: None,
        }
    }

    /// Sets a header of the scripted response.
    ///
    /// # Panics
    ///
    /// If the name or the value is not valid in a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        if let Effect::Respond(response) = &mut self.effect {
            let name = HeaderName::try_from(name).expect("a valid header name");
            response
                .headers_mut()
                .insert(name, HeaderValue::try_from(value).expect("a valid value"));
        }
        self
    }

    /// Sets the body of the scripted response.
    pub fn body(mut self, content_type: &str, body: impl Into<Bytes>) -> Self {
        if let Effect::Respond(response) = &mut self.effect {
            *response.body_mut() = body.into();
        }
        self.header(header::CONTENT_TYPE.as_str(), content_type)
    }

    /// Lets the request run first, so that only its answer is lost.
    pub fn after_commit(mut self) -> Self {
        self.after_commit = true;
        self
    }

    /// Holds the request for this long on arrival.
    pub fn delayed(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Strikes token requests, and not Dataverse's.
    pub fn at_token_endpoint(mut self) -> Self {
        self.scope = Scope::TokenRequest;
        self
    }

    /// Makes a scripted response answer one operation inside a `$batch`, and no whole request.
    ///
    /// Conditions see the operation as a [`Call`]. It does not run, unless
    /// [`after_commit`](Self::after_commit), and the batch goes on as after any such answer. A
    /// [delay](Self::delayed) is ignored. A fault that has no response is left as it was.
    pub fn in_batch(mut self) -> Self {
        if let Effect::Respond(_) = self.effect {
            self.scope = Scope::Operation;
        }
        self
    }

    /// Strikes only requests of the user of this name.
    pub fn for_user(self, name: &str) -> Self {
        let name = name.to_owned();
        self.when(move |call| call.is_from(&name))
    }

    /// Strikes only requests that meet `condition`, which must not call the emulator.
    pub fn when(mut self, condition: impl Fn(&Call) -> bool + Send + Sync + 'static) -> Self {
        self.conditions.push(Arc::new(condition));
        self
    }

    /// Strikes this many requests. The default is one. Those without a token are passed over, so
    /// that a client's search for its tenant does not use the fault up.
    pub fn times(mut self, times: usize) -> Self {
        self.times = Some(times);
        self
    }

    /// Strikes every request, until the faults are cleared.
    pub fn always(mut self) -> Self {
        self.times = None;
        self
    }

    /// Strikes every request for this long after it is injected.
    pub fn lasting(mut self, duration: Duration) -> Self {
        self.lasting = Some(duration);
        self.always()
    }
}

/// Marks a scripted response that no web server of Dataverse's has touched.
#[derive(Clone)]
pub(crate) struct Foreign;

fn foreign(mut response: Response<Bytes>) -> Response<Bytes> {
    response.extensions_mut().insert(Foreign);
    response
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fault").field("times", &self.times).finish_non_exhaustive()
    }
}

/// The faults that have been injected, and when.
#[derive(Default)]
pub(crate) struct Script(pub(crate) Vec<(Fault, Instant)>);

impl Script {
    /// Uses up the first fault that strikes `call`.
    pub(crate) fn strike(&mut self, call: &Call, scope: Scope, now: Instant) -> Option<Fault> {
        self.0.retain(|(fault, since)| {
            fault.times != Some(0) && fault.lasting.is_none_or(|lasting| now - *since < lasting)
        });
        let is_anonymous = scope == Scope::Request && call.header("authorization").is_none();
        let (fault, _) = self.0.iter_mut().find(|(fault, _)| {
            fault.scope == scope
                && !(is_anonymous && fault.times.is_some())
                && fault.conditions.iter().all(|condition| condition(call))
        })?;
        fault.times = fault.times.map(|times| times - 1);
        Some(fault.clone())
    }
}
