//! Reads streamed request bodies into memory, so that they can be sent again.

use crate::{Body, Delivery, Error, ErrorKind, WaitLimit, clock::after};
use bytes::BytesMut;
use http_body::Body as _;
use std::sync::Arc;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

/// Memory is reserved in units of this many bytes.
const UNIT: usize = 1024;

#[derive(Clone, Debug)]
pub(super) struct Buffers {
    per_request: usize,
    units: Arc<Semaphore>,
    /// Lets one body finish past the total, or bodies that each hold a part would wait for each
    /// other for ever.
    overdraft: Arc<Semaphore>,
}

/// The memory that one body holds.
#[derive(Default)]
pub(super) struct Reservation {
    units: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Buffers {
    pub(super) fn new(per_request: usize, total: usize) -> Self {
        Self {
            per_request,
            units: Arc::new(Semaphore::new(total / UNIT)),
            overdraft: Arc::new(Semaphore::new(1)),
        }
    }

    /// Returns whether there is no more to do for `body`: it is too large to buffer, or it is one
    /// piece that the caller had in memory already, which costs nothing to keep.
    pub(super) fn is_settled(&self, body: &mut Body) -> bool {
        if body.size_hint().lower() > self.per_request as u64 {
            return true;
        }
        body.buffer_if_ready();
        body.as_bytes().is_some()
    }

    /// Buffers `body` to its end, or until it proves too large.
    pub(super) async fn fill(
        self,
        mut body: Body,
        limit: WaitLimit,
    ) -> Result<(Body, Reservation), Error> {
        let started = Instant::now();
        let mut read = BytesMut::new();
        let mut reservation = Reservation::default();
        while read.len() <= self.per_request {
            let Some(data) = body.next_data().await else { break };
            let reserving = self.reserve(&mut reservation, read.len() + data.len());
            match limit {
                WaitLimit::Total(limit) => {
                    timeout_at(after(started, limit), reserving).await.map_err(|_| {
                        Error::not_sent(ErrorKind::Busy, "the replay buffers stayed full")
                    })?
                }
                // The requests that hold the memory have their own limits.
                WaitLimit::WithoutProgress(_) => reserving.await,
            }
            read.extend_from_slice(&data);
        }
        if let Some(error) = body.take_error() {
            return Err(error.with_delivery(Delivery::NotSent));
        }
        body.unread(read.freeze());
        Ok((body, reservation))
    }

    async fn reserve(&self, reservation: &mut Reservation, bytes: usize) {
        let held = reservation.units.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let missing = u32::try_from(bytes.div_ceil(UNIT).saturating_sub(held)).unwrap_or(u32::MAX);
        if missing == 0 || reservation.overdraft.is_some() {
            return;
        }
        tokio::select! {
            biased;
            Ok(more) = self.units.clone().acquire_many_owned(missing) => match &mut reservation.units {
                Some(units) => units.merge(more),
                None => reservation.units = Some(more),
            },
            overdraft = self.overdraft.clone().acquire_owned() => reservation.overdraft = overdraft.ok(),
        }
    }
}
