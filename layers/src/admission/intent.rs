use crate::{Operation, request_id::REQUEST_ID};
use http::{Extensions, HeaderMap, Method, Request};

/// What a gate may know of a request that it confirms. It holds nothing of any row.
pub(crate) struct Intent<'a> {
    method: &'a Method,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
}

impl<'a> Intent<'a> {
    #[inline]
    pub(super) fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }

    pub(crate) fn is_write(&self) -> bool {
        !self.method.is_safe()
    }

    pub(crate) fn request_id(&self) -> Option<&str> {
        self.headers.get(&REQUEST_ID)?.to_str().ok()
    }

    pub(crate) fn operation(&self) -> &str {
        self.extensions.get().map_or(self.method.as_str(), |Operation(name)| name)
    }
}
