//! One pool on several runtimes and threads.

use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{balance::LeastLoaded, *};
use http::Response;
use std::sync::atomic::Ordering;
use tokio::{
    runtime::{Builder, Runtime},
    time::timeout,
};
use tower::{BoxError, ServiceBuilder};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn a_pause_ends_whether_the_first_runtime_is_gone_or_idle() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let throttled_call = |runtime: &Runtime| {
        rig.emulator.inject(Fault::throttle(Limit::Requests, 5));
        let call = async { timeout(secs(60), tokio::spawn(client.send(read()))).await };
        assert_eq!(runtime.block_on(call).unwrap().unwrap().unwrap().status(), 200);
    };
    throttled_call(&runtime());
    let idle = runtime();
    throttled_call(&idle);
    throttled_call(&runtime());
}

#[test]
fn an_attempt_times_out_after_the_first_runtime_has_gone() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let (first, second) = (runtime(), runtime());
    first.block_on(status(&client, read()));
    rig.emulator.inject(Fault::hang());
    let call = second.spawn(client.send(create()));
    second.block_on(pass(1.0));
    drop(first);
    let outcome = second.block_on(async { timeout(secs(300), call).await }).unwrap();
    assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn an_attempt_times_out_while_the_first_runtime_stands_idle() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let (idle, second) = (runtime(), runtime());
    idle.block_on(status(&client, read()));
    rig.emulator.inject(Fault::hang());
    let outcome = second.block_on(async { timeout(secs(300), client.send(create())).await });
    assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn real_threads_never_exceed_the_limit_or_lose_a_wake_up() {
    use std::sync::atomic::AtomicUsize;
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    let pool = Pool::new(["a", "b"]).unwrap();
    let client = Transport::new(
        ServiceBuilder::new()
            .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
            .layer(CircuitBreakerLayer::new(&pool))
            .layer(ConcurrencyLimitLayer::new(&pool, 2))
            .service_fn(async |_| {
                assert!(RUNNING.fetch_add(1, Ordering::SeqCst) < 4);
                tokio::task::yield_now().await;
                RUNNING.fetch_sub(1, Ordering::SeqCst);
                Ok::<_, BoxError>(Response::new(Body::empty()))
            }),
    );
    assert_all_succeed(spawn_all(&client, 5000, read)).await;
    assert!(pool.snapshot().identities.iter().all(|identity| identity.in_flight == 0));
}
