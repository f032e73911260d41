//! Gates that users write.

use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{
    balance::{Headroom, LeastLoaded, Strategy, WhenUnavailable},
    classify::{Throttle, ThrottleKind, Verdict},
    gate::*,
    limit::{Aimd, Load, Sample, Sizing},
    testing::TestPool,
    *,
};
use std::{
    sync::{Arc, Mutex},
    task::Waker,
};
use tokio::time::Instant;
use tower::ServiceBuilder;

/// Lets this many requests with the tag `scarce` be in flight.
struct AtMost(usize);

impl Gate for AtMost {
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        request.headers.get("x-tag").is_some_and(|tag| tag == "scarce")
    }

    fn check(
        &mut self,
        _: IdentityView<'_>,
        _: Priority,
        _: &mut GateContext,
    ) -> Result<(), Closed> {
        if self.0 > 0 { Ok(()) } else { Err(Closed::new(Severity::Full, "no room for more")) }
    }

    fn on_admit(&mut self, _: &Attempt) {
        self.0 -= 1;
    }

    fn on_release(&mut self, _: &Attempt) {
        self.0 += 1;
    }
}

/// Applies to writes, and answers as a closure does.
struct Writes<F>(F);

impl<F: FnMut(&mut GateContext) -> Result<(), Closed> + Send + 'static> Gate for Writes<F> {
    fn applies_to(&self, request: &RequestHead<'_>) -> bool {
        !request.method.is_safe()
    }

    fn check(
        &mut self,
        _: IdentityView<'_>,
        _: Priority,
        cx: &mut GateContext,
    ) -> Result<(), Closed> {
        (self.0)(cx)
    }
}

fn held_until(end: Instant) -> impl Gate {
    Writes(move |cx: &mut GateContext| {
        if cx.now() < end {
            Err(Closed::new(Severity::Held, "it is daytime").until(end))
        } else {
            Ok(())
        }
    })
}

/// The gate is the first or the last that the balancer learns of.
fn stack(rig: &Rig, gate: impl Gate, is_first: bool) -> Transport {
    let gate = GateLayer::new(&rig.pool, gate);
    let layers = ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new())
        .layer(BatchLayer::new())
        .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
        .option_layer(is_first.then(|| gate.clone()))
        .layer(rig.limit(8))
        .layer(BearerAuthLayer::new(&rig.pool))
        .option_layer((!is_first).then_some(gate))
        .map_err(|error| Error::from(tower::BoxError::from(error)))
        .map_response(|response: http::Response<_>| response.map(Body::new));
    Transport::new(layers.service(rig.emulator.clone()))
}

#[tokio::test(start_paused = true)]
async fn a_gate_limits_its_own_requests_and_delays_no_others() {
    for is_first in [true, false] {
        let rig = Rig::new(&["a"]);
        let client = stack(&rig, AtMost(2), is_first);
        rig.emulator.inject(Fault::slow(secs(100)).when(|call| tag(call) == "scarce").always());
        let scarce = spawn_all(&client, 10, || tagged("scarce").with(batch::Alone));
        let started = Instant::now();
        assert_all_succeed(spawn_all(&client, 50, read)).await;
        assert_between(started.elapsed(), 0.0, 1.0);

        assert_all_succeed(scarce).await;
        assert_between(started.elapsed(), 500.0, 502.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_of_eight_hours_ends_on_time_and_fails_no_request() {
    for is_first in [true, false] {
        let rig = Rig::new(&["a", "b"]);
        let client = stack(&rig, held_until(Instant::now() + secs(8 * 3600)), is_first);
        let writes = spawn_all(&client, 300, create);
        assert_eq!(status(&client, read()).await, 200);
        let error = client.send(create().with(Priority::Interactive)).await;
        let error = assert_not_sent(error, ErrorKind::Busy);
        assert!(
            error.message().contains("it is daytime") && error.retry_after() > Some(secs(28_000))
        );

        rig.emulator.inject(Fault::throttle(Limit::Requests, 60).times(16));
        assert_all_succeed(writes).await;
        assert_between(rig.calls()[1].arrived, 28_800.0, 28_800.1);
        assert_eq!(rig.emulator.rows("accounts").len(), 300);
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_is_woken_by_an_outside_event() {
    let rig = Rig::new(&["a"]);
    let switch = Arc::new(Mutex::new((false, None::<Waker>)));
    let seen = switch.clone();
    let gate = Writes(move |cx: &mut GateContext| {
        let mut switch = seen.lock().unwrap();
        switch.1 = Some(cx.waker());
        if switch.0 { Ok(()) } else { Err(Closed::new(Severity::Held, "it is switched off")) }
    });
    let writes = spawn_all(&stack(&rig, gate, true), 3, create);
    pass(100.0).await;
    {
        let mut switch = switch.lock().unwrap();
        switch.0 = true;
        switch.1.take().unwrap().wake();
    }
    assert_all_succeed(writes).await;
    assert_between(rig.calls()[0].arrived, 100.0, 100.1);
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_refuses_or_panics_fails_only_its_own_requests() {
    let refuses = Writes(|_: &mut GateContext| Err(Closed::new(Severity::Refused, "read-only")));
    let panics = Writes(|_: &mut GateContext| panic!("a bug in the user's gate"));
    let gates: [(Box<dyn Gate>, _); 2] =
        [(Box::new(refuses), "read-only"), (Box::new(panics), "a gate panicked")];
    for (gate, reason) in gates {
        let rig = Rig::new(&["a"]);
        let client = stack(&rig, gate, false);
        assert_eq!(assert_not_sent(client.send(create()).await, ErrorKind::Busy).message(), reason);
        assert_eq!(status(&client, read()).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn failing_open_does_not_pass_a_users_gate() {
    let rig = Rig::new(&["a"]);
    let layers = ServiceBuilder::new()
        .layer(balancer().when_unavailable(WhenUnavailable::FailOpen).build(&rig.pool))
        .layer(GateLayer::new(&rig.pool, held_until(Instant::now() + secs(60))))
        .layer(BearerAuthLayer::new(&rig.pool));
    status(&Transport::new(layers.service(rig.emulator.clone())), create()).await;
    assert_between(rig.calls()[0].arrived, 60.0, 60.1);
}

#[test]
fn gates_strategies_and_sizings_can_be_tested_with_no_runtime() {
    let (mut pool, mut gate) = (TestPool::new(["a", "b"]).unwrap(), AtMost(1));
    let first = pool.admit(&mut gate, "a", &tagged("scarce")).unwrap();
    let other = pool.admit(&mut gate, "a", &read()).unwrap();
    pool.finish(&mut gate, other, Some(Verdict::Answered));
    assert_eq!(
        pool.admit(&mut gate, "b", &tagged("scarce")).unwrap_err().severity(),
        Severity::Full
    );

    let mut strategy: Box<dyn Strategy> = Box::new(Headroom);
    assert_eq!(pool.pick(&mut strategy), Some("b"));
    pool.set_limit("a", 50);
    assert_eq!(pool.pick(&mut strategy), Some("a"));
    pool.finish(&mut gate, first, Some(Verdict::Answered));
    assert!(pool.admit(&mut gate, "b", &tagged("scarce")).is_ok());

    let (mut sizing, load) = (Aimd::new(40), Load::new(40, pool.now()));
    let refusal = Verdict::Throttled(Throttle::new(ThrottleKind::Concurrency, None));
    let mut sample = Sample::new(1, pool.now(), secs(1), refusal);
    sample.in_flight_when_sent = 40;
    sizing.ended(&load, &sample);
    assert_eq!(sizing.limit(&load), 30);
}

#[tokio::test(start_paused = true)]
async fn a_gate_applies_to_a_request_that_a_layer_above_it_has_changed() {
    let rig = Rig::new(&["a"]);
    let layers = ServiceBuilder::new()
        .layer(IdentityBalancerLayer::new(&rig.pool, LeastLoaded))
        .map_request(|mut request: http::Request<Body>| {
            request.headers_mut().insert("x-tag", "scarce".parse().unwrap());
            request
        })
        .layer(GateLayer::new(&rig.pool, AtMost(1)))
        .layer(BearerAuthLayer::new(&rig.pool));
    let client = Transport::new(layers.service(rig.emulator.clone()));
    assert_all_succeed(spawn_all(&client, 10, read)).await;
    assert_eq!(rig.emulator.usage().peak_in_flight, 1);
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_stays_closed_past_its_own_time_does_not_spin_the_pool() {
    let (rig, start, mut checks) = (Rig::new(&["a"]), Instant::now(), 0);
    let overruns = Writes(move |cx: &mut GateContext| {
        checks += 1;
        assert!(checks < 1000);
        let closed = Closed::new(Severity::Held, "maintenance overruns").until(start + secs(1));
        if cx.now() < start + secs(10) { Err(closed) } else { Ok(()) }
    });
    assert_eq!(status(&stack(&rig, overruns, false), create()).await, 204);
    assert_between(rig.calls()[0].arrived, 10.0, 10.3);
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_begins_to_refuse_fails_the_requests_that_wait() {
    let (rig, start) = (Rig::new(&["a"]), Instant::now());
    let gate = Writes(move |cx: &mut GateContext| {
        Err(if cx.now() < start + secs(5) {
            Closed::new(Severity::Full, "not yet").recheck_at(start + secs(5))
        } else {
            Closed::new(Severity::Refused, "never")
        })
    });
    assert_not_sent(stack(&rig, gate, false).send(create()).await, ErrorKind::Busy);
    assert_between(start.elapsed(), 5.0, 5.2);
}
