//! `$batch`: reads one, runs its operations in turn, and writes the reply.

mod multipart;
mod parse;
mod reply;
mod run;

use std::ops::Range;

/// How the [`parts`](crate::Call::parts) of a call are to be run.
#[derive(Default)]
pub(crate) struct Batch {
    groups: Vec<Group>,
    /// One for each part.
    envelopes: Vec<Envelope>,
}

/// One operation, or a change set.
struct Group {
    parts: Range<usize>,
    is_change_set: bool,
}

struct Envelope {
    content_id: Option<String>,
    /// Such a URL may not fit in a `Uri`, so the part has only that of the API's root.
    url_too_long: bool,
}
