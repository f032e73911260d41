use crate::support::*;
use dataverse_emulator::{AppUser, Fault, Standing};
use dataverse_tower_layers::{auth::*, *};
use http::Request;
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};
use tokio::time::Instant;
use tower::Layer;

/// Gives identity `a` a credential that takes `seconds` and then follows `script`, which gets the
/// number of the fetch. Returns the count of fetches.
fn scripted(
    rig: &Rig,
    seconds: f64,
    script: fn(usize, &AppUser) -> Result<Token, TokenError>,
) -> Arc<AtomicUsize> {
    let fetches = Arc::new(AtomicUsize::new(0));
    let (user, count) = (rig.users[0].clone(), fetches.clone());
    let source = move || {
        let (user, number) = (user.clone(), count.fetch_add(1, Relaxed));
        async move {
            pass(seconds).await;
            script(number, &user)
        }
    };
    rig.pool.set_credential("a", source).unwrap();
    fetches
}

fn good(_: usize, user: &AppUser) -> Result<Token, TokenError> {
    Token::new(&user.token(), secs(3599))
}

fn statuses(rig: &Rig) -> Vec<u16> {
    rig.calls().iter().map(|call| call.status.unwrap().as_u16()).collect()
}

#[tokio::test(start_paused = true)]
async fn cold_calls_share_one_fetch_even_if_the_first_caller_cancels() {
    let rig = Rig::new(&["a"]);
    let fetches = scripted(&rig, 2.0, good);
    let (one, other) = (rig.stack(32), rig.stack(32));
    let mut calls = spawn_all(&one, 100, read);
    calls.extend(spawn_all(&other, 100, read));
    pass(1.0).await;
    calls.remove(0).abort();
    assert_all_succeed(calls).await;
    assert_eq!((fetches.load(Relaxed), rig.calls().len()), (1, 199));
}

#[tokio::test(start_paused = true)]
async fn a_sign_in_that_hangs_holds_up_no_other_identity() {
    let rig = Rig::new(&["a", "b"]);
    scripted(&rig, 1e6, good);
    let started = Instant::now();
    let client = rig.stack(4);
    assert_all_succeed(spawn_all(&client, 40, read)).await;
    assert!(started.elapsed() < secs(1));

    let error = assert_not_sent(client.send(read().with(Pinned::to("a"))).await, ErrorKind::Broken);
    assert!(error.to_string().contains("no token came within 30 s"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn tokens_are_refreshed_ahead_of_expiry_and_off_the_request_path() {
    let rig = Rig::new(&["a"]);
    let fetches = scripted(&rig, 2.0, good);
    let client = rig.stack(4);
    status(&client, read()).await;
    for wait in [1.0, 3300.0, 100.0, 7000.0] {
        pass(wait).await;
        let response = client.send(read()).await.unwrap();
        assert_eq!((receipt(&response).attempts(), receipt(&response).waited()), (1, secs(0)));
    }
    assert_eq!(fetches.load(Relaxed), 4);
}

#[tokio::test(start_paused = true)]
async fn a_valid_token_stays_in_use_while_its_refresh_fails() {
    let transient =
        |n, user: &_| if n == 0 { good(n, user) } else { Err(TokenError::transient("503")) };
    let permanent =
        |n, user: &_| if n == 0 { good(n, user) } else { Err(TokenError::permanent("expired")) };
    for script in [transient as fn(usize, &AppUser) -> _, permanent] {
        let rig = Rig::new(&["a"]);
        let fetches = scripted(&rig, 0.0, script);
        let client = rig.stack(4);
        let live = || read().with(Priority::Interactive);
        for _ in 0..355 {
            assert_eq!(status(&client, live()).await, 200);
            pass(10.0).await;
        }
        assert!((5..20).contains(&fetches.load(Relaxed)), "{fetches:?}");
        pass(60.0).await;
        assert_not_sent(client.send(live()).await, ErrorKind::Broken);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_fails_or_panics_is_tried_again() {
    let rig = Rig::new(&["a"]);
    scripted(&rig, 0.0, |number, user| match number {
        0 => Err(TokenError::transient("503")),
        1 => panic!("a bug in the user's closure"),
        2 => Token::new("line\nbreak", secs(60)),
        _ => good(number, user),
    });
    assert_eq!(status(&rig.stack(4), create()).await, 204);
    assert_between(rig.calls()[0].arrived, 7.0, 9.0);
}

#[tokio::test(start_paused = true)]
async fn many_401s_for_one_token_replace_it_once() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(32);
    status(&client, read()).await;
    rig.users[0].revoke_tokens();
    rig.emulator.inject(Fault::slow(secs(5)).times(10));
    assert_all_succeed(spawn_all(&client, 30, create)).await;
    assert_eq!((rig.fetches(), rig.emulator.rows("accounts").len()), (2, 30));
}

#[tokio::test(start_paused = true)]
async fn revoking_every_identitys_token_fails_no_request() {
    let rig = Rig::new(&["a", "b", "c", "d", "e"]);
    let client = rig.stack(4);
    assert_all_succeed(spawn_all(&client, 20, read)).await;
    rig.users.iter().for_each(AppUser::revoke_tokens);
    assert_eq!(status(&client, create()).await, 204);
}

#[tokio::test(start_paused = true)]
async fn after_five_seconds_of_401_traffic_is_back_within_about_30() {
    let rig = Rig::new(&["a", "b"]);
    let client = rig.stack(4);
    status(&client, read()).await;
    rig.emulator.inject(Fault::status(401).lasting(secs(5)));
    let started = Instant::now();
    assert_all_succeed(spawn_all(&client, 50, create)).await;
    assert_between(started.elapsed(), 5.0, 33.0);
    assert!(rig.fetches() <= 8, "{}", rig.fetches());
    assert_eq!(rig.emulator.rows("accounts").len(), 50);
    assert!(rig.pool.snapshot().identities.iter().all(|identity| !identity.quarantined));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_always_gets_401_is_returned_and_quarantines_nobody() {
    for names in [&["a"][..], &["a", "b"]] {
        let rig = Rig::new(names);
        rig.emulator.inject(Fault::status(401).when(|call| tag(call) == "poison").always());
        let response = rig.stack(4).send(tagged("poison")).await.unwrap();
        assert_eq!(
            (response.status().as_u16(), receipt(&response).attempts()),
            (401, 2 * names.len() as u32)
        );
        assert!(rig.pool.snapshot().identities.iter().all(|identity| !identity.quarantined));
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_privilege_is_the_callers_and_costs_no_token() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(4);
    rig.emulator.inject(Fault::error(
        403,
        "0x80040220",
        "Principal user is missing prvCreateAccount",
    ));
    assert_eq!([status(&client, create()).await, status(&client, read()).await], [403, 200]);
    assert_eq!((statuses(&rig), rig.fetches()), (vec![403, 200], 1));
}

#[tokio::test(start_paused = true)]
async fn a_user_that_who_am_i_confirms_as_unknown_is_quarantined_and_its_requests_move() {
    for standing in [Standing::NotAMember, Standing::UserDisabled] {
        let log = Log::capture();
        let rig = Rig::new(&["a", "b"]);
        rig.users[0].set_standing(standing);
        assert_all_succeed(spawn_all(&rig.stack(4), 40, create)).await;

        assert!(rig.identity("a").quarantined);
        assert!(rig.identity("a").trouble.unwrap().contains("application user"));
        let checks = rig.calls().iter().filter(|call| call.uri.path().ends_with("WhoAmI")).count();
        assert_eq!((checks, rig.users[0].usage().received), (1, 5));
        assert_eq!(log.text().matches("identity quarantined").count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_403_about_some_other_disabled_user_is_returned_and_sent_once() {
    let rig = Rig::new(&["a", "b"]);
    let disabled = Fault::error(403, "0x80040225", "The specified user is disabled.");
    rig.emulator.inject(disabled.when(|call| call.method == "POST").always());
    let client = rig.stack(4);
    for outcome in futures_util::future::join_all(spawn_all(&client, 100, create)).await {
        assert_eq!(outcome.unwrap().unwrap().status(), 403);
    }
    assert_eq!(rig.calls().iter().filter(|call| call.method == "POST").count(), 100);
    assert!(rig.fetches() <= 8, "{}", rig.fetches());
    assert!(!rig.identity("a").quarantined && !rig.identity("b").quarantined);
}

#[tokio::test(start_paused = true)]
async fn an_error_that_needs_a_person_fails_at_once_until_there_is_a_new_credential() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(4);
    let fetches = scripted(&rig, 0.0, |_, _| Err(TokenError::permanent("the secret is wrong")));
    let started = Instant::now();
    for _ in 0..3 {
        let error = assert_not_sent(client.send(create()).await, ErrorKind::Broken);
        assert!(error.to_string().contains("`a`: the secret is wrong"), "{error}");
    }
    assert!(started.elapsed() < secs(1) && fetches.load(Relaxed) == 1);

    scripted(&rig, 0.0, good);
    assert_eq!(status(&client, create()).await, 204);
}

#[tokio::test(start_paused = true)]
async fn restoring_an_identity_lets_it_sign_in_again() {
    let rig = Rig::new(&["a", "b"]);
    let client = rig.stack(4);
    rig.users[0].set_standing(Standing::NotAMember);
    assert_all_succeed(spawn_all(&client, 8, read)).await;
    rig.users[0].set_standing(Standing::Enabled);
    rig.pool.restore("a").unwrap();
    assert_eq!(
        status(&client, read().with(Pinned::to("a")).with(Priority::Interactive)).await,
        200
    );
}

#[tokio::test(start_paused = true)]
async fn a_token_goes_only_to_its_origin() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(4);
    let get = |uri: &str| Request::get(uri).body(Body::empty()).unwrap();
    for origin in [
        "https://elsewhere.test",
        "http://dataverse.test",
        "https://dataverse.test:444",
        "https://dataverse.test.elsewhere.test",
        "https://dataverse.test@elsewhere.test",
        "https://dataverse.test:443@elsewhere.test",
    ] {
        let error = assert_not_sent(
            client.send(get(&format!("{origin}{ACCOUNTS}(1234)"))).await,
            ErrorKind::ForeignOrigin,
        );
        assert!(!format!("{error} {error:?}").contains("1234"));
    }
    assert_not_sent(client.send(get("accounts")).await, ErrorKind::ForeignOrigin);
    assert!(rig.calls().is_empty());
    assert_eq!(status(&client, get(&format!("https://DATAVERSE.test:443{ACCOUNTS}"))).await, 200);
}

#[tokio::test(start_paused = true)]
async fn no_token_or_row_is_in_a_log_or_in_debug_output() {
    let log = Log::capture();
    let rig = Rig::new(&["a"]);
    let spy = tower::util::MapRequestLayer::new(|request: Request<Body>| {
        tracing::info!(?request, ticket = ?request.extensions().get::<Ticket>());
        request
    });
    let auth = BearerAuthLayer::new(&rig.pool);
    let client = Transport::new(
        ThrottleRetryLayer::new().layer(auth.layer(spy.layer(rig.emulator.clone()))),
    );
    rig.emulator.inject(Fault::status(401));
    rig.emulator.inject(Fault::reset());
    let error = client.send(create()).await.unwrap_err();

    let token = Token::new("emulated.1", secs(1));
    let shown = format!(
        "{} {error} {error:?} {:?} {auth:?} {token:?} {:?}",
        log.text(),
        rig.pool,
        rig.pool.snapshot()
    );
    assert!(
        shown.contains("authorization")
            && !shown.contains("emulated.")
            && !shown.contains("Contoso")
    );
}

#[tokio::test(start_paused = true)]
async fn an_identity_without_a_credential_is_explained() {
    let pool = Pool::new(["a"]).unwrap();
    let client =
        Transport::new(BearerAuthLayer::new(&pool).layer(dataverse_emulator::Emulator::default()));
    let error = assert_not_sent(client.send(read()).await, ErrorKind::Misconfigured);
    assert!(error.to_string().contains("has no credential"));
    assert!(pool.add_with_credential("b", async || Token::new("t", secs(1))).is_err());
}

#[tokio::test(start_paused = true)]
async fn removing_an_identity_during_its_check_moves_its_request_on() {
    let rig = Rig::new(&["a", "b"]);
    rig.users[0].set_standing(Standing::NotAMember);
    rig.emulator.inject(Fault::hang().when(|call| call.uri.path().ends_with("WhoAmI")));
    let call = spawn_all(&rig.stack(4), 1, create);
    pass(1.0).await;
    rig.pool.remove("a").unwrap();
    assert_all_succeed(call).await;
    assert!(rig.calls()[2].arrived < secs(2));
}

#[tokio::test(start_paused = true)]
async fn the_check_keeps_to_a_pause() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::error(403, "0x80040225", "disabled").delayed(secs(2)));
    let call = tokio::spawn(rig.stack(4).send(create()));
    pass(1.0).await;
    rig.pool.report_throttled("a", secs(300)).unwrap();
    assert_eq!(call.await.unwrap().unwrap().status(), 403);
    assert_between(rig.calls()[1].arrived, 301.0, 301.1);
}

#[tokio::test(start_paused = true)]
async fn a_stack_that_is_built_for_one_call_still_replaces_a_refused_token() {
    let rig = Rig::new(&["a"]);
    rig.emulator.inject(Fault::status(401));
    let stack = balancer()
        .build(&rig.pool)
        .layer(BearerAuthLayer::new(&rig.pool).layer(rig.emulator.clone()));
    tower::ServiceExt::oneshot(stack, read()).await.unwrap();
    pass(1.0).await;
    assert_eq!(rig.fetches(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_credential_may_own_a_stack_of_its_pool() {
    let rig = Rig::new(&["a"]);
    let owning = || {
        let stack = rig.stack(1);
        move || std::future::ready(Token::new(&format!("{stack:?}"), secs(60)))
    };
    rig.pool.add_with_credential("a", owning()).unwrap_err();
    rig.pool.set_credential("a", owning()).unwrap();
    rig.pool.set_credential("a", owning()).unwrap();
    rig.pool.remove("a").unwrap();
    assert!(rig.pool.snapshot().identities.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_slow_to_take_its_slot_gets_no_expired_token() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    assert_eq!(status(&client, read()).await, 200);
    let (mut first, mut second) = (client.send(read()), client.send(read()));
    assert!(futures_util::poll!(&mut first).is_pending());
    assert!(futures_util::poll!(&mut second).is_pending());
    first.await.unwrap();
    pass(2.0 * 3600.0).await;
    second.await.unwrap();
    assert_eq!(statuses(&rig), [200; 3]);
}
