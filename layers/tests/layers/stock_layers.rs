//! Tower's own layers above, between and below ours.

use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{balance::LeastLoaded, pool::BreakerState, *};
use futures_util::future::join_all;
use http::Request;
use tokio::time::timeout;
use tower::{Layer, ServiceBuilder};
use tower_http::trace::TraceLayer;

/// Ours, outermost first: ids, retry, batch, balancer, breaker, limit and auth.
const OURS: &str = "irpbcla";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stock {
    Timeout,
    LoadShed,
    ConcurrencyLimit,
    RateLimit,
    Buffer,
    Trace,
}

/// Puts `layer` right over `inner`, with no `Transport` to turn its errors and readiness into ours.
macro_rules! over {
    ($rig:expr, $layer:expr, $inner:expr) => {{
        let (pool, inner) = (&$rig.pool, $inner);
        match $layer {
            Some('i') => Transport::new(RequestIdLayer::new().layer(inner)),
            Some('r') => Transport::new(ThrottleRetryLayer::new().layer(inner)),
            Some('p') => Transport::new(BatchLayer::new().layer(inner)),
            Some('b') => Transport::new(IdentityBalancerLayer::new(pool, LeastLoaded).layer(inner)),
            Some('c') => Transport::new(CircuitBreakerLayer::new(pool).layer(inner)),
            Some('l') => Transport::new($rig.limit(2).layer(inner)),
            Some(_) => Transport::new(BearerAuthLayer::new(pool).layer(inner)),
            None => Transport::new(inner),
        }
    }};
}

/// Our layers, with `stock` below the first `place` of them.
fn stack(rig: &Rig, stock: Stock, place: usize) -> Transport {
    let add = |inner: Transport, layer: char| over!(rig, Some(layer), inner);
    let below = OURS[place..].chars().rfold(Transport::new(rig.emulator.clone()), add);
    let mut above = OURS[..place].chars();
    let (next, layers) = (above.next_back(), ServiceBuilder::new());
    let joined = match stock {
        Stock::Timeout => over!(rig, next, layers.timeout(secs(10)).service(below)),
        Stock::LoadShed => over!(rig, next, layers.load_shed().concurrency_limit(1).service(below)),
        Stock::ConcurrencyLimit => over!(rig, next, layers.concurrency_limit(4).service(below)),
        Stock::RateLimit => {
            over!(rig, next, layers.buffer(4).rate_limit(50, secs(1)).service(below))
        }
        Stock::Buffer => over!(rig, next, layers.buffer::<Request<Body>>(4).service(below)),
        Stock::Trace => over!(rig, next, layers.layer(TraceLayer::new_for_http()).service(below)),
    };
    above.rfold(joined, add)
}

#[tokio::test(start_paused = true)]
async fn each_works_in_every_place() {
    use Stock::*;
    for stock in [Timeout, LoadShed, ConcurrencyLimit, RateLimit, Buffer, Trace] {
        for place in 0..=OURS.len() {
            let (rig, case) = (Rig::new(&["a"]), format!("{stock:?} at {place}"));
            let client = stack(&rig, stock, place);
            assert_eq!(status(&client, create()).await, 204, "{case}");
            let calls = timeout(secs(60), join_all(spawn_all(&client, 100, create)));
            let outcomes = calls.await.expect(&case).into_iter().map(Result::unwrap);

            let (done, failed): (Vec<_>, Vec<_>) = outcomes.partition(Result::is_ok);
            assert!(failed.is_empty() || stock == LoadShed, "{case}: {:?}", failed[0]);
            for outcome in failed {
                assert_not_sent(outcome, ErrorKind::Busy);
            }
            assert_eq!(rig.emulator.rows("accounts").len(), 1 + done.len(), "{case}");
            assert!(rig.emulator.usage().peak_in_flight <= 2, "{case}");
            let identity = rig.identity("a");
            assert_eq!((identity.in_flight, identity.breaker), (0, Some(BreakerState::Closed)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_above_the_queue_tells_a_request_that_waited_from_one_that_was_sent() {
    for place in 0..=3 {
        let rig = Rig::new(&["a"]);
        let client = stack(&rig, Stock::Timeout, place);
        rig.slow_down(100);
        let errors = join_all(spawn_all(&client, 10, create)).await;
        let errors: Vec<_> = errors.into_iter().map(|e| e.unwrap().unwrap_err()).collect();
        pass(600.0).await;

        assert!(errors.iter().all(|error| error.kind() == ErrorKind::TimedOut), "{errors:?}");
        let unknown = errors.iter().filter(|error| error.delivery() == Delivery::Unknown).count();
        assert_eq!((unknown, rig.calls().len()), (2, 2), "at {place}");
        assert_eq!(rig.identity("a").breaker, Some(BreakerState::Closed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_holds_no_permit_of_a_layer_below() {
    let rig = Rig::new(&["a", "b"]);
    let layers = ServiceBuilder::new()
        .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
        .layer(BearerAuthLayer::new(&rig.pool))
        .concurrency_limit(1);
    let client = Transport::new(layers.service(rig.emulator.clone()));
    rig.pool.report_throttled("a", secs(600)).unwrap();
    let _waiting = spawn_all(&client, 3, || read().with(Pinned::to("a")));
    pass(1.0).await;
    assert_eq!(timeout(secs(1), status(&client, read())).await, Ok(200));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_for_a_layer_below_keeps_a_pause_that_begins_meanwhile() {
    let rig = Rig::new(&["a"]);
    let layers = ServiceBuilder::new()
        .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
        .layer(rig.limit(8))
        .layer(BearerAuthLayer::new(&rig.pool))
        .concurrency_limit(1);
    let client = Transport::new(layers.service(rig.emulator.clone()));
    status(&client, read()).await;
    rig.pool.report_throttled("a", secs(1)).unwrap();
    rig.emulator.inject(Fault::throttle(Limit::Requests, 300));
    join_all(spawn_all(&client, 12, create)).await;

    assert_between(rig.gaps()[1], 300.0, 300.1);
    assert_eq!(rig.emulator.rows("accounts").len(), 11);
}
