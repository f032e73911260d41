//! Keeps as many pages under way as the stack will admit, and gives their rows.

use super::{
    plan::Plan,
    range::IdRange,
    read::{RangePage, Source},
};
use crate::{
    OnAdmit,
    api::{
        Error,
        call::json,
        pages::{Page, raw_rows},
    },
};
use futures_util::{
    FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
    vec,
};

/// The pages that wait for a slot. They show the concurrency limit that more would be used.
const QUEUED_PAGES: usize = 3;

/// With this many pages waiting for the consumer, no more are asked for.
const READY_PAGES: usize = 2;

pub(super) struct Parallel<T> {
    source: Arc<Source>,
    plan: Plan,
    reads: FuturesUnordered<BoxFuture<'static, (u64, Result<RangePage, Error>)>>,
    /// The range of each read and the bytes that it may bring, by its number.
    reading: BTreeMap<u64, (IdRange, usize)>,
    started: u64,
    queue: Arc<Queue>,
    /// The first is the one whose rows are being given.
    ready: VecDeque<RangePage>,
    rows: Option<vec::IntoIter<T>>,
}

/// Counts the reads that have not been admitted.
#[derive(Default)]
struct Queue {
    length: AtomicUsize,
    waker: AtomicWaker,
}

/// One read's place in that count.
struct Queued(Arc<Queue>);

impl Drop for Queued {
    fn drop(&mut self) {
        self.0.length.fetch_sub(1, SeqCst);
        self.0.waker.wake();
    }
}

impl<T> Parallel<T> {
    pub(super) fn new(source: Arc<Source>, plan: Plan, first: Option<RangePage>) -> Self {
        let (reads, reading, queue, ready) = Default::default();
        let mut parallel =
            Self { source, plan, reads, reading, started: 0, queue, ready, rows: None };
        if let Some(page) = first {
            parallel.accept(page);
        }
        parallel
    }

    /// The ranges whose rows have not been given.
    pub(super) fn remaining(&self) -> Vec<IdRange> {
        let mut ranges: Vec<_> = self.ready.iter().map(|page| page.covered.clone()).collect();
        if let Some((page, left)) = self.ready.front().zip(self.rows.as_ref())
            && let Some(given) = raw_rows(page.response.body()).iter().nth_back(left.len())
            && let Some(id) = self.source.id_of(given)
        {
            ranges[0] = page.covered.after(id);
        }
        let reading = self.reading.values().map(|(range, _)| range);
        ranges.extend(reading.chain(self.plan.idle()).cloned());
        ranges
    }

    fn accept(&mut self, mut page: RangePage) {
        self.plan.note(page.rows, page.response.body().len(), page.rest.take());
        if page.rows > 0 {
            self.ready.push_back(page);
        }
    }

    /// Returns whether there was one to start.
    fn start_read(&mut self) -> bool {
        if self.queue.length.load(SeqCst) >= QUEUED_PAGES || self.ready.len() > READY_PAGES {
            return false;
        }
        let ready = self.ready.iter().map(|page| page.response.body().len());
        let held = ready.chain(self.reading.values().map(|(_, bytes)| *bytes)).sum();
        let Some((range, rows)) = self.plan.next(self.reading.len(), held) else { return false };

        self.queue.length.fetch_add(1, SeqCst);
        let place = Arc::new(Mutex::new(Some(Queued(self.queue.clone()))));
        let admitted = place.clone();
        let on_admit = OnAdmit::new(move || drop(admitted.lock().take()));
        let (number, source) = (self.started, self.source.clone());
        self.started += 1;
        self.reading.insert(number, (range.clone(), self.plan.bytes(rows)));
        let read = async move {
            let page = source.page(&range, rows, on_admit).await;
            // A stack without a balancer admits nothing.
            drop(place.lock().take());
            (number, page)
        };
        self.reads.push(read.boxed());
        true
    }
}

impl<T: DeserializeOwned> Parallel<T> {
    pub(super) fn poll_row(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, Error>>> {
        if self.rows.is_none() {
            self.drive(cx)?;
            let Some(page) = self.ready.front() else {
                return if self.reading.is_empty() { Poll::Ready(None) } else { Poll::Pending };
            };
            self.rows = Some(json::<Page<T>>(&page.response)?.value.into_iter());
        }
        let row = self.rows.as_mut().and_then(Iterator::next);
        if self.rows.take_if(|rows| rows.len() == 0).is_some() {
            self.ready.pop_front();
        }
        Poll::Ready(row.map(Ok))
    }

    /// Takes in the pages that have come, and starts more.
    fn drive(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        self.queue.waker.register(cx.waker());
        loop {
            match self.reads.poll_next_unpin(cx) {
                Poll::Ready(Some((number, page))) => {
                    // A range whose read has failed stays listed, for the checkpoint.
                    self.accept(page?);
                    self.reading.remove(&number);
                }
                _ if self.start_read() => {}
                _ => return Ok(()),
            }
        }
    }
}
