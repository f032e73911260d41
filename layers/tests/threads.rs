//! The queue's wake-ups and cancellation, under thread schedules that shuttle chooses.
//!
//! Threads switch between polls, while a call is in flight, and between the pool's unlocking and
//! its wake-up. No timer runs, so a lost wake-up is a deadlock.

use dataverse_tower_layers::{Body, ConcurrencyLimitLayer, Pool};
use http::{Request, Response};
use shuttle::{Runner, future::block_on, scheduler::RandomScheduler, thread};
use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};
use tower::{BoxError, ServiceBuilder, ServiceExt};

struct LateWaker(Waker);

impl Wake for LateWaker {
    fn wake(self: Arc<Self>) {
        thread::yield_now();
        self.0.wake_by_ref();
    }
}

/// Runs `future`, and drops it instead of waiting if it `gives_up`.
fn run<F: Future>(future: F, gives_up: bool) -> Option<F::Output> {
    let mut future = pin!(future);
    block_on(poll_fn(|cx| {
        let waker = Waker::from(Arc::new(LateWaker(cx.waker().clone())));
        let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
        thread::yield_now();
        if gives_up && poll.is_pending() { Poll::Ready(None) } else { poll.map(Some) }
    }))
}

fn five_callers_share_one_slot() {
    let (pool, in_flight) = (Pool::new(["a"]).unwrap(), Arc::new(()));
    let calls = Arc::downgrade(&in_flight);
    let serve = move |_: Request<()>| {
        let call = calls.upgrade().unwrap();
        async move {
            thread::yield_now();
            assert_eq!(Arc::strong_count(&call), 2, "another call is in flight");
            Ok::<_, BoxError>(Response::new(Body::empty()))
        }
    };
    let limit = ConcurrencyLimitLayer::new(&pool, 1);
    let client = ServiceBuilder::new().layer(limit).service_fn(serve);

    let callers = [false, true, false, true, false].map(|gives_up| {
        let call = client.clone().oneshot(Request::new(()));
        thread::spawn(move || run(call, gives_up).transpose().unwrap())
    });
    callers.into_iter().for_each(|caller| drop(caller.join().unwrap()));

    let pool = pool.snapshot();
    assert_eq!((pool.waiting, pool.identities[0].in_flight), (0, 0));
}

#[test]
fn no_wake_up_is_lost_and_no_cancellation_keeps_a_slot() {
    let idle = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _entered = idle.enter();
    Runner::new(RandomScheduler::new_from_seed(1, 3000), Default::default())
        .run(five_callers_share_one_slot);
}
