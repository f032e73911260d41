//! Finds out whether a request had been sent when a layer above the queue timed it out.
//!
//! The error of tower's `Timeout` says nothing of that. So a layer of ours that has a foreign layer
//! below it puts a watch in the request, on which admission notes each send.

use crate::{Delivery, Error, ErrorKind};
use http::Extensions;
use parking_lot::Mutex;
use std::{any::TypeId, sync::Arc};
use tower::BoxError;

/// A request extension.
#[derive(Clone, Debug, Default)]
pub(crate) struct SendWatch(Arc<Mutex<Sends>>);

#[derive(Debug, Default)]
struct Sends {
    has_reached_queue: bool,
    /// The attempts that are in flight, or may have run.
    count: u32,
    /// The caller has been told that it was not sent, so it must not be.
    is_closed: bool,
}

impl SendWatch {
    pub(crate) fn note_queued(&self) {
        self.0.lock().has_reached_queue = true;
    }

    /// Counts an attempt. Returns false if it must not be sent.
    pub(crate) fn try_send(&self) -> bool {
        let mut sends = self.0.lock();
        sends.count += u32::from(!sends.is_closed);
        !sends.is_closed
    }

    /// An attempt that was counted did not run.
    pub(crate) fn note_not_run(&self) {
        let mut sends = self.0.lock();
        sends.count = sends.count.saturating_sub(1);
    }

    /// Returns whether nothing has run, and if so makes sure that nothing will.
    fn close_if_unsent(&self) -> bool {
        let mut sends = self.0.lock();
        sends.is_closed = sends.has_reached_queue && sends.count == 0;
        sends.is_closed
    }
}

/// Turns the error of an inner service into ours, for one request.
#[derive(Debug, Default)]
pub(crate) struct InnerErrors(Option<SendWatch>);

impl InnerErrors {
    /// For a request that is about to go to a service whose errors are `E`.
    pub(crate) fn watch<E: 'static>(extensions: &mut Extensions) -> Self {
        let is_foreign = TypeId::of::<E>() != TypeId::of::<Error>();
        Self(is_foreign.then(|| extensions.get_or_insert_default::<SendWatch>().clone()))
    }

    pub(crate) fn convert(&self, error: impl Into<BoxError>) -> Error {
        let error = Error::from_inner(error);
        let is_foreign_timeout = error.kind() == ErrorKind::TimedOut && error.receipt().is_none();
        if is_foreign_timeout && self.0.as_ref().is_some_and(SendWatch::close_if_unsent) {
            return error
                .with_delivery(Delivery::NotSent)
                .with_message("it timed out while waiting");
        }
        error
    }
}
