//! The limit, pauses, budgets and turns, across workers.

use crate::site::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower::{
    BatchLayer, Credential, ErrorKind, Priority, budget::Budget, shared::LimitSource,
};
use std::time::Duration;

crate::on_every_store![
    eight_contenders_for_two_slots_get_exactly_two,
    two_contenders_for_the_last_slot_get_exactly_one,
    a_shorter_pause_never_ends_a_longer_one,
    two_pauses_at_once_last_as_long_as_the_longer,
    a_step_of_the_clock_ends_no_pause_early,
    an_operators_hold_is_apart_from_the_pause,
    the_strictest_limit_applies_unless_an_operator_sets_one,
    a_new_worker_joins_the_budget,
    execution_time_is_shared,
    the_interactive_reserve_holds_across_workers,
    a_refused_identity_holds_no_request_back_from_another,
    no_worker_starves,
    requests_that_may_not_wait_fail_at_once,
    waiting_does_not_hammer_the_store,
    batches_keep_to_the_shared_limit,
    the_store_holds_no_secret_and_no_row,
];

async fn eight_contenders_for_two_slots_get_exactly_two(site: Site) {
    let workers: [_; 8] = site.workers(2).await;
    site.slow_down(1000);
    let calls = workers.each_ref().map(|worker| spawn(worker, 1, ""));
    pass(0.3).await;
    assert_eq!((site.writes().len(), site.status().await.in_use), (2, 2));

    all_succeed(calls).await;
    assert_eq!((site.emulator.usage().peak_in_flight, site.status().await.in_use), (2, 0));
}

async fn two_contenders_for_the_last_slot_get_exactly_one(site: Site) {
    let [first, second, third] = site.workers(2).await;
    site.slow_down(2000);
    let held = spawn(&first, 1, "");
    pass(0.1).await;
    let calls = [held, spawn(&second, 1, ""), spawn(&third, 1, "")];
    pass(0.5).await;
    assert_eq!(site.writes().len(), 2);
    all_succeed(calls).await;
}

/// Two calls are throttled, after these delays and with these pauses. Nothing may follow for `end`.
async fn pauses_end_at(site: Site, throttles: [(u64, u64); 2], end: f64) {
    let [first, second, bystander] = site.workers(4).await;
    let start = site.now();
    for (tag, (delay, pause)) in ["first", "second"].into_iter().zip(throttles) {
        let throttle = Fault::throttle(Limit::Requests, pause).delayed(Duration::from_secs(delay));
        site.emulator.inject(throttle.when(tagged(tag)));
    }
    let throttled = [spawn(&first, 1, "first"), spawn(&second, 1, "second")];
    pass(10.5).await;
    all_succeed(throttled.into_iter().chain([spawn(&bystander, 1, "")])).await;
    assert_eq!(site.writes().len(), 5);
    site.writes()[2..].iter().for_each(|call| assert_arrives(call, start + end, start + end + 0.2));
}

async fn a_shorter_pause_never_ends_a_longer_one(site: Site) {
    pauses_end_at(site, [(10, 8), (12, 2)], 18.0).await;
}

async fn two_pauses_at_once_last_as_long_as_the_longer(site: Site) {
    pauses_end_at(site, [(10, 2), (10, 8)], 18.0).await;
}

async fn a_step_of_the_clock_ends_no_pause_early(site: Site) {
    let [throttled, bystander] = site.workers(4).await;
    for step in [-3600, 7200] {
        let start = site.now();
        site.emulator.inject(Fault::throttle(Limit::Requests, 20));
        let first = spawn(&throttled, 1, "");
        pass(5.0).await;
        site.store.set(|state| state.clock_step += step);
        all_succeed([spawn(&bystander, 1, "late"), first]).await;
        assert_arrives(
            site.writes().iter().rfind(|call| tagged("late")(call)).unwrap(),
            start + 20.0,
            start + 22.0,
        );
    }
}

async fn an_operators_hold_is_apart_from_the_pause(site: Site) {
    let [first, second] = site.workers(4).await;
    let (operator, scope, start) = (site.operator(), site.status().await.scope, site.now());
    site.emulator.inject(Fault::throttle(Limit::Requests, 10));
    let mut calls = spawn(&first, 1, "");
    pass(1.0).await;
    operator.hold(scope).await.unwrap();
    operator.release(scope).await.unwrap();
    calls.extend(spawn(&second, 1, ""));
    all_succeed([calls]).await;
    assert_arrives(&site.writes()[1], start + 10.0, start + 10.2);

    operator.hold(scope).await.unwrap();
    let mut hurried = create("");
    hurried.extensions_mut().insert(Priority::Interactive);
    let (waiting, error) = (spawn(&first, 1, ""), second.send(hurried).await.unwrap_err());
    assert!(
        error.kind() == ErrorKind::Busy && error.to_string().contains("an operator holds"),
        "{error}"
    );
    assert_eq!(site.writes().len(), 3);
    operator.release(scope).await.unwrap();
    all_succeed([waiting]).await;
}

async fn the_strictest_limit_applies_unless_an_operator_sets_one(site: Site) {
    let generous = site.worker(site.settings().concurrency(6)).await;
    let strict = site.worker(site.settings().concurrency(3).worker_name("strict")).await;
    let status = site.status().await;
    assert_eq!((status.limit, status.limit_source), (3, LimitSource::Fixed("strict".into())));
    site.slow_down(200);
    let peak_of_a_burst = async || {
        all_succeed([spawn(&generous, 20, "")]).await;
        site.emulator.usage().peak_in_flight
    };
    assert_eq!(peak_of_a_burst().await, 3);

    strict.shared_budget().unwrap().resize(Some(4));
    assert_eq!(peak_of_a_burst().await, 4);
    drop(strict);
    pass(16.0).await;
    assert_eq!(peak_of_a_burst().await, 6);
    site.operator().resize(status.scope, Some(9)).await.unwrap();
    assert_eq!(
        (peak_of_a_burst().await, site.status().await.limit_source),
        (9, LimitSource::Operator)
    );
}

async fn a_new_worker_joins_the_budget(site: Site) {
    let settings =
        site.settings().budget(Budget::learned().requests(10).window(Duration::from_secs(30)));
    let first = site.worker(settings.clone()).await;
    let start = site.now();
    all_succeed([spawn(&first, 6, "")]).await;
    drop(first);

    all_succeed([spawn(&site.worker(settings).await, 6, "")]).await;
    assert_arrives(&site.writes()[7], start, start + 1.0);
    assert_arrives(&site.writes()[8], start + 30.0, start + 32.0);
}

async fn execution_time_is_shared(site: Site) {
    let budget =
        Budget::learned().execution_time(Duration::from_secs(10)).window(Duration::from_secs(60));
    let settings = site.settings().concurrency(2).budget(budget);
    let workers = [site.worker(settings).await, site.worker(site.settings()).await];
    site.slow_down(1000);
    let _calls = workers.each_ref().map(|worker| spawn(worker, 20, ""));
    pass(30.0).await;
    assert!((8..=12).contains(&site.writes().len()), "{}", site.writes().len());
}

async fn the_interactive_reserve_holds_across_workers(site: Site) {
    let settings = site.settings().concurrency(8).budget(Budget::learned().requests(100));
    let (web, import) = (site.worker(settings.clone()).await, site.worker(settings).await);
    let live = async || {
        let (mut request, sent) = (create("live"), site.now());
        request.extensions_mut().insert(Priority::Interactive);
        web.send(request).await.unwrap();
        assert_arrives(
            &site.writes().into_iter().rfind(tagged("live")).unwrap(),
            sent,
            sent + 0.03,
        );
    };
    site.slow_down(500);
    live().await;
    let _import = spawn(&import, 200, "");
    pass(2.0).await;
    assert_eq!(site.emulator.usage().peak_in_flight, 7);
    live().await;

    pass(15.0).await;
    // Two calls in the first 30 s may mean twenty in the window.
    assert_eq!(site.status().await.requests, 72 + 2);
    live().await;
}

async fn a_refused_identity_holds_no_request_back_from_another(site: Site) {
    let other = site.emulator.add_user("b");
    let settings = site.settings().concurrency(1);
    let builder = site.builder("a", &site.user).shared_budget(settings.clone());
    let both = builder
        .identity("b", Credential::client_secret(&other.client_id(), &other.secret()))
        .build()
        .unwrap();
    both.warm_up().await.unwrap();
    let only_a = site.worker(settings).await;
    site.emulator.inject(Fault::hang().when(tagged("stuck")));
    let _stuck = spawn(&only_a, 1, "stuck");
    pass(0.1).await;

    let start = site.now();
    all_succeed([spawn(&both, 5, "")]).await;
    assert!(site.writes()[1..].iter().all(|call| call.is_from("b")) && site.now() < start + 0.6);
}

async fn requests_that_may_not_wait_fail_at_once(site: Site) {
    let settings = site.settings().concurrency(1).budget(Budget::learned().requests(3));
    let holder = site.worker(settings.clone()).await;
    let fail_fast = site.builder("a", &site.user).shared_budget(settings);
    let fail_fast = fail_fast
        .balancer(|b| b.when_unavailable(dataverse_tower::balance::WhenUnavailable::FailFast))
        .build()
        .unwrap();
    all_succeed([spawn(&fail_fast, 1, "")]).await;
    site.slow_down(5000);
    let held = spawn(&holder, 1, "");
    pass(1.5).await;
    let asked = site.now();
    assert_eq!(fail_fast.send(create("")).await.unwrap_err().kind(), ErrorKind::Busy);
    assert!(site.now() < asked + 0.1);

    all_succeed([held]).await;
    let (mut hurried, asked) = (create(""), site.now());
    hurried.extensions_mut().insert(Priority::Interactive);
    assert!(holder.send(hurried).await.unwrap_err().retry_after().unwrap().as_secs() > 280);
    assert!(site.now() < asked + 0.1);
}

async fn no_worker_starves(site: Site) {
    let workers: [_; 5] = site.workers(2).await;
    let _calls: Vec<_> =
        workers.iter().zip(["0", "1", "2", "3", "4"]).map(|(w, tag)| spawn(w, 200, tag)).collect();
    pass(10.0).await;
    let shares =
        ["0", "1", "2", "3", "4"].map(|tag| site.writes().into_iter().filter(tagged(tag)).count());
    // Two slots could serve 230 calls.
    assert!(shares.iter().all(|&calls| calls >= 25) && site.writes().len() > 190, "{shares:?}");
}

async fn waiting_does_not_hammer_the_store(site: Site) {
    let [holder, waiter] = site.workers(1).await;
    let looks_in_ten_seconds = async |fault: Fault| {
        site.emulator.inject(fault);
        let first = spawn(&holder, 1, "");
        pass(0.1).await;
        let (waiting, before) = (spawn(&waiter, 20, ""), site.store.set(|state| state.updates));
        pass(10.0).await;
        let looks = site.store.set(|state| state.updates) - before;
        all_succeed([first, waiting]).await;
        looks
    };
    assert!(looks_in_ten_seconds(Fault::throttle(Limit::Requests, 11)).await <= 25);
    assert!(looks_in_ten_seconds(Fault::slow(Duration::from_secs(11))).await <= 520);

    pass(11.0).await;
    let before = site.store.set(|state| state.updates);
    pass(60.0).await;
    assert_eq!(site.store.set(|state| state.updates), before, "idle workers leave it alone");
}

async fn batches_keep_to_the_shared_limit(site: Site) {
    let build = || {
        site.builder("a", &site.user)
            .shared_budget(site.settings())
            .concurrency(2)
            .batch(BatchLayer::new())
    };
    let workers = [build().build().unwrap(), build().build().unwrap()];
    for worker in &workers {
        worker.warm_up().await.unwrap();
    }
    all_succeed(workers.each_ref().map(|worker| spawn(worker, 150, ""))).await;
    assert_eq!(
        (site.emulator.rows("accounts").len(), site.emulator.usage().peak_in_flight),
        (300, 2)
    );
    assert!(site.writes().len() < 60);
}

async fn the_store_holds_no_secret_and_no_row(site: Site) {
    let [worker] = site.workers(2).await;
    site.emulator.inject(Fault::reset());
    worker.send(create("")).await.unwrap_err();
    let token = site.writes()[0].header("authorization").unwrap().to_owned();
    let written = site.store.set(|state| state.records.concat());
    assert!(written.contains("POST"));
    for private in
        [&site.user.secret(), &site.user.client_id(), &token[7..], "Contoso", "accounts", "label"]
    {
        assert!(!written.contains(private), "{private}");
    }
}
