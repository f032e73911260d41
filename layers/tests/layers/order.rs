//! A wrong order works, or fails as not sent and names the fix.

use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{balance::LeastLoaded, *};
use futures_util::future::join_all;
use http::Request;
use tokio::time::Instant;
use tower::{Layer, ServiceBuilder};

/// Stacks layers named by letter, outermost first.
fn stack(rig: &Rig, order: &str) -> Transport {
    order.chars().rev().fold(Transport::new(rig.emulator.clone()), |inner, layer| match layer {
        'r' => Transport::new(ThrottleRetryLayer::new().layer(inner)),
        'b' => Transport::new(IdentityBalancerLayer::new(&rig.pool, LeastLoaded).layer(inner)),
        'c' => Transport::new(CircuitBreakerLayer::new(&rig.pool).layer(inner)),
        'l' => Transport::new(rig.limit(2).layer(inner)),
        'p' => Transport::new(BatchLayer::new().layer(inner)),
        'i' => Transport::new(RequestIdLayer::new().layer(inner)),
        'm' => {
            Transport::new(MetricsLayer::new(&opentelemetry::global::meter("test")).layer(inner))
        }
        _ => Transport::new(BearerAuthLayer::new(&rig.pool).layer(inner)),
    })
}

fn permutations(letters: &str) -> Vec<String> {
    let starting_with = |first| {
        permutations(&letters.replace(first, ""))
            .into_iter()
            .map(move |rest| format!("{first}{rest}"))
    };
    if letters.is_empty() {
        vec![String::new()]
    } else {
        letters.chars().flat_map(starting_with).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn every_order_works_or_names_the_fix() {
    for order in ["rbcla", "rcla", "cla"].into_iter().flat_map(permutations) {
        let rig = Rig::new(&["a", "b"]);
        let client = stack(&rig, &order);
        let gates = order.trim_start_matches('r').trim_start_matches('b');
        let outcomes = join_all((0..20).map(|_| client.send(create()))).await;

        if gates.contains(['r', 'b']) {
            for outcome in outcomes {
                let error = assert_not_sent(outcome, ErrorKind::Misconfigured);
                assert!(error.to_string().contains("outside the"), "{order}: {error}");
            }
            assert!(rig.calls().is_empty(), "{order}");
        } else {
            let served_by = |name| {
                outcomes.iter().flatten().filter(|r| receipt(r).identity() == Some(name)).count()
            };
            let seen = [0, 1].map(|user| rig.users[user].usage());
            assert_eq!(
                seen.map(|usage| usage.executed as usize),
                ["a", "b"].map(served_by),
                "{order}"
            );
            assert_eq!(seen.map(|usage| usage.peak_in_flight), [2, 2], "{order}");
            assert_eq!(rig.emulator.rows("accounts").len(), 20, "{order}");
        }
        assert!(rig.pool.snapshot().identities.iter().all(|identity| identity.in_flight == 0));
    }
}

#[tokio::test(start_paused = true)]
async fn batching_and_metrics_out_of_place_name_the_fix() {
    for (order, fix) in [
        ("prbla", "outside the batch layer"),
        ("rbpla", "outside the balancer"),
        ("rbmla", "outside the other layers"),
        ("rblam", "outside the other layers"),
    ] {
        let rig = Rig::new(&["a"]);
        let error =
            assert_not_sent(stack(&rig, order).send(create()).await, ErrorKind::Misconfigured);
        assert!(error.message().contains(fix) && rig.calls().is_empty(), "{order}: {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn request_ids_reach_the_caller_from_any_place() {
    for order in ["irbla", "ribla", "rbila", "rblai"] {
        let rig = Rig::new(&["a"]);
        let client = stack(&rig, order);
        let response = client.send(create()).await.unwrap();
        rig.emulator.inject(Fault::reset());
        let error = client.send(create()).await.unwrap_err();
        for (receipt, call) in
            [receipt(&response), error.receipt().unwrap()].iter().zip(rig.calls())
        {
            assert_eq!(receipt.request_id(), call.header("x-ms-client-request-id"), "{order}");
            assert_eq!((receipt.identity(), receipt.request_id().is_some()), (Some("a"), true));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_requests_of_a_stack_are_not_stuck_with_the_identity_first_chosen() {
    for order in ["rbcla", "rbalc"] {
        let rig = Rig::new(&["a", "b"]);
        rig.emulator.inject(Fault::throttle(Limit::Requests, 3600).for_user("a"));
        let started = Instant::now();
        assert_all_succeed(spawn_all(&stack(&rig, order), 100, read)).await;
        assert!(started.elapsed() < secs(4), "{order}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_reads_the_ticket_above_a_gate_is_never_misled() {
    let rig = Rig::new(&["a", "b"]);
    let users = rig.users.clone();
    let own_auth = move |mut request: Request<Body>| {
        let user = usize::from(request.extensions().get::<Ticket>().unwrap().identity() == "b");
        let token = format!("Bearer {}", users[user].token());
        request.headers_mut().insert("authorization", token.parse().unwrap());
        request
    };
    let pool = Pool::new(["a", "b"]).unwrap();
    let client = Transport::new(
        ServiceBuilder::new()
            .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
            .map_request(own_auth)
            .layer(ConcurrencyLimitLayer::new(&pool, 1))
            .service(rig.emulator.clone()),
    );
    let response = client.send(read()).await.unwrap();
    assert_eq!(receipt(&response).identity(), Some(rig.senders().as_str()));
    assert_all_succeed(spawn_all(&client, 10, read)).await;
    assert!(rig.users.iter().all(|user| user.usage().peak_in_flight == 1));
}

#[tokio::test(start_paused = true)]
async fn waiting_at_a_new_gate_is_not_an_attempt_that_times_out() {
    let rig = Rig::new(&["a"]);
    let limit = rig.limit(0);
    let calls = spawn_all(&rig.stack_with(balancer().attempt_timeout(secs(5)), &limit), 1, create);
    pass(14.99).await;
    limit.resize(1);
    assert_all_succeed(calls).await;
}

#[tokio::test(start_paused = true)]
async fn layers_of_different_pools_are_refused() {
    let (rig, other) = (Rig::new(&["a"]), Rig::new(&["a"]));
    let error = assert_not_sent(
        rig.stack_with(balancer(), &other.limit(1)).send(read()).await,
        ErrorKind::Misconfigured,
    );
    assert!(error.to_string().contains("different pools"));
}

#[tokio::test(start_paused = true)]
async fn our_error_passes_through_foreign_layers() {
    let rig = Rig::new(&["a"]);
    let below = ServiceBuilder::new().timeout(secs(60)).service(stack(&rig, "bla"));
    rig.pool.report_throttled("a", secs(45)).unwrap();
    let client = Transport::new(ThrottleRetryLayer::new().layer(below));
    let error =
        assert_not_sent(client.send(read().with(Priority::Interactive)).await, ErrorKind::Busy);
    assert_eq!(error.retry_after(), Some(secs(45)));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_reaches_a_gate_after_its_caller_and_stack_have_gone_is_refused() {
    let rig = Rig::new(&["a"]);
    let (hand_over, mut handed) = tokio::sync::mpsc::unbounded_channel();
    let keep = tower::service_fn(move |request: Request<Body>| {
        hand_over.send(request).unwrap();
        std::future::pending::<Result<http::Response<Body>, Error>>()
    });
    let call = Transport::new(IdentityBalancerLayer::new(&rig.pool, LeastLoaded).layer(keep))
        .send(create());
    tokio::time::timeout(secs(1), call).await.unwrap_err();
    let late = stack(&rig, "la").send(handed.recv().await.unwrap()).await;
    assert!(assert_not_sent(late, ErrorKind::Misconfigured).message().contains("caller had left"));
}

#[test]
fn the_words_of_a_foreign_error_are_not_repeated() {
    let error = std::io::Error::new(std::io::ErrorKind::ConnectionReset, "accounts(row-id)");
    let error = Error::from(tower::BoxError::from(error));
    assert_eq!(error.to_string(), "outcome unknown: the transport failed: connection reset");
}
