//! Classifies a `$batch` by its parts.

use super::{Classified, Classify, Reply, Verdict, peek::decode};
use crate::{
    Body,
    multipart::{self, LARGEST_REPLY, Part},
};
use bytes::Bytes;
use http::Response;

/// The verdict on one part, as if it had been a reply of its own.
pub(crate) fn part(response: &Response<Bytes>, path: &str, classifier: &dyn Classify) -> Verdict {
    let body = if response.status().as_u16() < 400 { &[][..] } else { response.body() };
    classifier.response(&Reply::new(path, response, body))
}

/// Reads a multipart reply to its end. The batch is throttled if a part is, and has failed if the
/// reply is cut off.
pub(crate) async fn by_parts(
    mut response: Response<Body>,
    classifier: &dyn Classify,
) -> Classified {
    let body = response.body_mut().buffer(LARGEST_REPLY).await;
    let body = decode(&body, response.headers(), LARGEST_REPLY);
    let parsed = multipart::parse_failures(response.headers(), &body);
    let outer_wait = super::retry_after(response.headers());
    let throttles = parsed.parts.iter().flat_map(Part::responses).filter_map(|response| {
        let Verdict::Throttled(mut throttle) = part(response, "", classifier) else {
            return None;
        };
        (throttle.partial, throttle.retry_after) = (true, throttle.retry_after.or(outer_wait));
        Some(throttle)
    });
    let verdict = match throttles.max_by_key(|t| (t.pauses_identity(), t.retry_after)) {
        Some(throttle) => Verdict::Throttled(throttle),
        None if parsed.is_complete => Verdict::Answered,
        None => Verdict::Failed,
    };
    (Ok(response), Some(verdict))
}
