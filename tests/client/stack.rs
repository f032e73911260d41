use crate::support::*;
use dataverse_emulator::{Cost, Emulator, Fault, Limit, Standing};
use dataverse_tower::{Receipt, auth::Token};
use futures_util::future::join_all;
use std::time::Duration;
use tokio::time::Instant;

#[tokio::test(start_paused = true)]
async fn a_burst_of_160_slow_requests_is_split_evenly_with_no_refusal() {
    let emulator = Emulator::default();
    emulator.set_cost(|_| Cost::REPORT);
    let (builder, users) = with_users(in_process(&emulator), &emulator, &["a", "b"]);
    let dataverse = builder.build().unwrap();

    assert_eq!(join_all((0..160).map(|_| status(&dataverse, read()))).await, [200; 160]);

    let served = [0, 1].map(|user| users[user].usage().executed);
    println!("served {served:?}");
    assert!(served.iter().all(|served| (72..=88).contains(served)));
    assert_eq!(emulator.usage().refused, 0);
}

#[tokio::test(start_paused = true)]
async fn standard_headers_are_added_and_responses_decompressed() {
    let emulator = Emulator::default();
    let dataverse = with_users(in_process(&emulator), &emulator, &["a"]).0.build().unwrap();
    emulator.inject(Fault::throttle(Limit::Requests, 3).for_user("a"));
    let mut request = read();
    request.headers_mut().insert("if-none-match", "W/\"1\"".parse().unwrap());
    let (head, body) = dataverse.send(request).await.unwrap().into_parts();
    assert!(body.bytes().await.unwrap().ends_with(br#""value":[]}"#));

    let call = emulator.calls().pop().unwrap();
    assert_eq!(
        (call.header("odata-version"), call.header("if-none-match")),
        (Some("4.0"), Some("W/\"1\""))
    );
    assert!(call.header("accept-encoding").unwrap().contains("gzip"));
    assert_eq!(
        call.header("x-ms-client-request-id"),
        head.extensions.get().and_then(Receipt::request_id)
    );
    assert_eq!((dataverse.metrics().calls, dataverse.metrics().retries), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn affinity_is_stripped_unless_it_is_kept() {
    let emulator = Emulator::default();
    for (builder, kept) in
        [(in_process(&emulator), false), (in_process(&emulator).keep_affinity(), true)]
    {
        let dataverse = with_users(builder, &emulator, &["a"]).0.build().unwrap();
        let response = dataverse.send(read()).await.unwrap();
        assert_eq!(format!("{:?}", response.headers()).contains("ARRAffinity"), kept);
    }
}

#[tokio::test(start_paused = true)]
async fn warm_up_signs_everyone_in_side_by_side_and_only_reads() {
    let emulator = Emulator::default();
    let names: Vec<_> = (0..40).map(|number| number.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let (builder, users) = with_users(in_process(&emulator), &emulator, &names);
    let dataverse = builder.build().unwrap();
    emulator.inject(Fault::slow(Duration::from_secs(1)).at_token_endpoint().always());

    let started = Instant::now();
    let signed_in = dataverse.warm_up().await.unwrap();
    assert!(started.elapsed() < Duration::from_secs(5));
    assert!(
        signed_in
            .iter()
            .map(|identity| identity.user_id.to_string())
            .eq(users.iter().map(|user| user.user_id()))
    );
    assert!(emulator.calls().iter().all(|call| call.method == "GET"));
    let fetches = emulator.token_requests();
    assert_eq!(fetches.iter().filter(|call| call.arrived < Duration::from_secs(1)).count(), 16);
    assert_eq!(fetches.len(), 40);
}

#[tokio::test(start_paused = true)]
async fn warm_up_names_each_identity_that_does_not_belong() {
    let emulator = Emulator::default();
    let (builder, users) =
        with_users(in_process(&emulator), &emulator, &["good", "stranger", "expired", "abroad"]);
    users[1].set_standing(Standing::NotAMember);
    users[2].set_standing(Standing::SecretExpired);
    let id = users[3].user_id();
    let abroad =
        serde_json::json!({ "UserId": id, "BusinessUnitId": id, "OrganizationId": id }).to_string();
    emulator
        .inject(Fault::status(200).body("application/json", abroad).for_user("abroad").always());
    let user = users[0].clone();
    let twin = move || std::future::ready(Token::new(&user.token(), Duration::from_secs(600)));

    let error = builder.identity("twin", twin).build().unwrap().warm_up().await.unwrap_err();
    let causes = [
        "application user",
        "has expired",
        "another organization than `good`",
        "same user as `good`",
    ];
    assert_eq!((error.signed_in.len(), error.problems.len()), (1, 4));
    for ((_, problem), cause) in error.problems.iter().zip(causes) {
        assert!(problem.contains(cause), "{problem}");
    }
}

/// A `BoxError` in the wrong place makes these fail to compile.
#[test]
fn calls_can_be_awaited_in_axum_handlers_and_spawned_tasks() {
    use axum::{Router, extract::State, routing::get};
    use dataverse_tower::{balance::LeastLoaded, *};
    use tower::ServiceExt;

    let pool = Pool::new(["a"]).unwrap();
    let by_hand = tower::ServiceBuilder::new()
        .layer(RequestIdLayer::new())
        .layer(ThrottleRetryLayer::new())
        .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
        .layer(CircuitBreakerLayer::new(&pool))
        .layer(ConcurrencyLimitLayer::new(&pool, 1))
        .layer(BearerAuthLayer::new(&pool))
        .layer(StripAffinityLayer::new())
        .service(Emulator::default());
    let forward = async |State(dataverse): State<Dataverse>, request: axum::extract::Request| {
        dataverse.warm_up().await.ok();
        dataverse.oneshot(request).await.map_err(|error| error.to_string())
    };
    let router = Router::new().route("/forward", get(forward)).route(
        "/by-hand",
        get(|| async move { by_hand.oneshot(read()).await.map_err(|error| error.to_string()) }),
    );
    assert!(router.has_routes());
}
