//! One request's way through the proxy.

use super::{
    Proxy,
    body::rewrite,
    links::Origins,
    refusal::{of_error, refusal, too_late},
    reply::vet,
    spool::spool,
};
use crate::{Body, Error, HoldSlot, OnAdmit, Priority, WaitLimit, classify::Expected};
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri, Version, header,
    request::Parts,
    uri::{Authority, PathAndQuery},
};
use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::time::timeout;

static PRIORITY: HeaderName = HeaderName::from_static("x-dvtower-priority");
static LINK_HEADERS: [HeaderName; 3] =
    [header::LOCATION, header::CONTENT_LOCATION, HeaderName::from_static("odata-entityid")];

/// These are about one connection. The `Connection` header can name more.
static HOP_BY_HOP: [HeaderName; 9] = [
    header::CONNECTION,
    header::EXPECT,
    HeaderName::from_static("keep-alive"),
    header::PROXY_AUTHORIZATION,
    HeaderName::from_static("proxy-connection"),
    header::TE,
    header::TRAILER,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// Enough for the reply to a batch of 1,000 writes that return their rows.
const REPLY_IN_MEMORY: usize = 8 * 1024 * 1024;

/// A request up to this size gets its length back when the retry layer buffers it. A larger one may
/// not fit that buffer, so it is measured in a file.
const LARGEST_UNMEASURED: u64 = 4 * 1024 * 1024;

impl Proxy {
    /// Forwards a request. Dropping the future cancels one that is still waiting.
    pub async fn forward(&self, request: Request<Body>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        // Clients send a write again if its reply breaks off, and HTTP/1.0 cannot tell that it has.
        let spools = !head.method.is_safe() || head.version < Version::HTTP_11;
        let origins = match self.accept(&mut head) {
            Ok(origins) => origins,
            Err((status, cause)) => return refusal(status, cause),
        };
        if head.method.is_safe() {
            return self.exchange(head, body, &origins, spools).await;
        }
        let was_admitted = Arc::new(AtomicBool::new(false));
        let flag = was_admitted.clone();
        head.extensions.insert(OnAdmit::new(move || flag.store(true, SeqCst)));
        let limit = self.0.write_timeout;
        let answer = timeout(limit, self.exchange(head, body, &origins, spools)).await;
        answer.unwrap_or_else(|_| too_late(was_admitted.load(SeqCst), limit))
    }

    /// Makes the head fit to send on. Returns the origins for the links in the request.
    fn accept(&self, head: &mut Parts) -> Result<Origins, (StatusCode, &'static str)> {
        if !self.admits(&head.headers) {
            return Err((
                StatusCode::UNAUTHORIZED,
                "send the proxy's key as `Authorization: Bearer <key>`",
            ));
        }
        // A client whose base URL ends in a slash sends two.
        let target = head.uri.path_and_query().map_or("", PathAndQuery::as_str);
        let target =
            target.strip_prefix('/').filter(|rest| rest.starts_with('/')).unwrap_or(target);
        if !target.starts_with("/api/") {
            return Err((StatusCode::NOT_FOUND, "only paths under /api/ are forwarded"));
        }
        let host = head.headers.remove(header::HOST);
        let host = host
            .and_then(|host| Authority::from_maybe_shared(host).ok())
            .or(head.uri.authority().cloned());
        let host = host.ok_or((StatusCode::BAD_REQUEST, "the request has no valid Host header"))?;
        let origins = Origins {
            from: [self.0.scheme, "://", host.as_str(), "/"].concat().into(),
            to: self.0.environment.clone(),
        };
        let target = PathAndQuery::try_from(&*origins.in_url(target.as_bytes()));
        head.uri =
            Uri::from(target.map_err(|_| (StatusCode::URI_TOO_LONG, "the URL is too long"))?);

        let priority =
            head.headers.remove(&PRIORITY).map_or(Some(Priority::Normal), |name| priority(&name));
        let priority = priority.ok_or((
            StatusCode::BAD_REQUEST,
            "x-dvtower-priority must be interactive, normal or background",
        ))?;
        let mut wait = self.0.queue_timeout;
        if priority == Priority::Interactive {
            wait = wait.min(INTERACTIVE_TIMEOUT);
        }
        if !head.method.is_safe() {
            wait = wait.min(self.0.write_timeout);
        }
        head.version = Version::HTTP_11;
        head.extensions.clear();
        head.extensions.insert(priority);
        head.extensions.insert(WaitLimit::Total(wait));
        head.extensions.insert(HoldSlot);

        let headers = &mut head.headers;
        headers.remove(header::AUTHORIZATION);
        strip_hop_by_hop(headers);
        // The stack must be able to read what comes back, and a range must be of the plain bytes.
        let accepted = headers.get(header::ACCEPT_ENCODING).and_then(|list| list.to_str().ok());
        let may_compress = accepted.is_some_and(|list| list.contains("gzip"))
            && !headers.contains_key(header::RANGE);
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static(if may_compress { "gzip" } else { "identity" }),
        );
        Ok(origins)
    }

    async fn exchange(
        &self,
        mut head: Parts,
        body: Body,
        origins: &Origins,
        spools: bool,
    ) -> Response<Body> {
        // A file is the caller's data, whatever its type.
        let is_file = ["/$value", "/%24value"].iter().any(|end| head.uri.path().ends_with(end))
            || head.headers.contains_key("x-ms-file-name");
        let body = if is_file {
            Ok(body)
        } else {
            rewrite_request(&mut head.headers, body, origins).await
        };
        let Ok(body) = body else {
            return refusal(StatusCode::BAD_REQUEST, "its body could not be read");
        };
        let expected = Expected::of(&head.method, head.uri.path(), &head.headers);
        let write = (!head.method.is_safe()).then(|| head.uri.clone());
        let (mut head, body) = match self.0.dataverse.send(Request::from_parts(head, body)).await {
            Ok(response) => response.into_parts(),
            Err(error) => return of_error(&error),
        };

        let origins = origins.reversed();
        strip_hop_by_hop(&mut head.headers);
        for name in &LINK_HEADERS {
            if let Some(link) = head.headers.get_mut(name)
                && let Cow::Owned(rewritten) = origins.in_url(link.as_bytes())
                && let Ok(rewritten) = rewritten.try_into()
            {
                *link = rewritten;
            }
        }
        let body =
            if is_file { Ok(body) } else { rewrite(&mut head.headers, body, &origins).await };
        let body = match body {
            Ok(body) if spools => measure(&mut head.headers, body, REPLY_IN_MEMORY).await,
            body => body,
        };
        match (body, write) {
            (Ok(body), Some(uri)) => vet(Response::from_parts(head, body), uri.path(), expected),
            (Ok(body), None) => Response::from_parts(head, body),
            (Err(error), _) => of_error(&error),
        }
    }
}

/// A request that came with a length leaves with one, since not every gateway takes chunks.
async fn rewrite_request(
    headers: &mut HeaderMap,
    body: Body,
    origins: &Origins,
) -> Result<Body, Error> {
    let length =
        headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let body = rewrite(headers, body, origins).await?;
    if length > Some(LARGEST_UNMEASURED) && !headers.contains_key(header::CONTENT_LENGTH) {
        return measure(headers, body, 0).await;
    }
    Ok(body)
}

async fn measure(headers: &mut HeaderMap, body: Body, in_memory: usize) -> Result<Body, Error> {
    let (body, length) = spool(body, in_memory).await?;
    if length > 0 {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(body)
}

fn priority(name: &HeaderValue) -> Option<Priority> {
    let all = [
        ("interactive", Priority::Interactive),
        ("normal", Priority::Normal),
        ("background", Priority::Background),
    ];
    let is_named = |(known, _): &(&str, _)| name.as_bytes().eq_ignore_ascii_case(known.as_bytes());
    all.into_iter().find(is_named).map(|(_, priority)| priority)
}

/// Few messages have any, and a look at each name costs less than nine lookups.
fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named = lists.flat_map(|list| list.split(',')).filter_map(|name| name.trim().parse().ok());
    let present = headers.keys().filter(|name| HOP_BY_HOP.contains(name)).cloned();
    for name in present.chain(named).collect::<Vec<HeaderName>>() {
        headers.remove(name);
    }
}
