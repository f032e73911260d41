//! A store that is down, forgetful or newer than the worker, and identities that do not work.

use crate::site::*;
use dataverse_emulator::{Fault, Limit, Standing};
use dataverse_tower::{Delivery, ErrorKind, Priority, shared::Store};
use std::time::Duration;

crate::on_every_store![
    while_the_store_is_down_nothing_is_admitted,
    a_store_that_never_worked_fails_requests_within_30_seconds,
    an_outage_does_not_kill_the_workers_that_sat_it_out,
    a_store_that_comes_back_empty_over_admits_nothing,
    a_store_that_comes_back_empty_forgets_no_pause_or_budget,
    a_store_that_comes_back_on_another_clock_keeps_its_pause,
    a_store_that_is_rolled_back_lists_no_confirmed_write,
    a_grant_that_was_never_heard_of_is_given_back,
    an_exchange_whose_reply_is_lost_counts_once,
    a_newer_record_is_refused_and_left_as_it_is,
    a_record_of_format_1_opens_whole,
    a_user_that_who_am_i_rejects_is_named,
];

async fn while_the_store_is_down_nothing_is_admitted(site: Site) {
    let [worker] = site.workers(4).await;
    site.slow_down(1000);
    let in_flight = spawn(&worker, 1, "");
    pass(0.1).await;
    site.store.set(|state| state.is_down = true);
    let waiting = spawn(&worker, 3, "");
    all_succeed([in_flight]).await;

    let mut hurried = create("");
    hurried.extensions_mut().insert(Priority::Interactive);
    let error = worker.send(hurried).await.unwrap_err();
    assert_eq!((error.kind(), error.delivery()), (ErrorKind::Broken, Delivery::NotSent));
    assert!(error.to_string().contains("store cannot be used: connection refused"), "{error}");
    pass(60.0).await;
    assert_eq!(site.writes().len(), 1);

    site.store.set(|state| state.is_down = false);
    let back = site.now();
    all_succeed([waiting]).await;
    assert_arrives(&site.writes()[1], back, back + 1.0);
    assert!(site.status().await.unconfirmed.is_empty());
}

async fn a_store_that_never_worked_fails_requests_within_30_seconds(site: Site) {
    *site.store.is_cut_off.lock().unwrap() = true;
    let worker = site.builder("a", &site.user).shared_budget(site.settings()).build().unwrap();
    let error = worker.send(create("")).await.unwrap_err();
    assert!(error.to_string().contains("store cannot be used: it gave no answer"), "{error}");
    assert!(site.now() <= 30.5 && site.writes().is_empty());
}

async fn an_outage_does_not_kill_the_workers_that_sat_it_out(site: Site) {
    let [holder, waiter] = site.workers(1).await;
    site.emulator.inject(Fault::slow(Duration::from_secs(30)));
    let (start, held) = (site.now(), spawn(&holder, 1, ""));
    pass(0.1).await;
    site.store.set(|state| state.is_down = true);
    pass(20.0).await;
    site.store.set(|state| state.is_down = false);
    // This one has not seen the outage, and is the first to reach the store.
    all_succeed([spawn(&waiter, 1, ""), held]).await;
    assert_arrives(&site.writes()[1], start + 30.0, start + 30.5);
}

async fn a_store_that_comes_back_empty_over_admits_nothing(site: Site) {
    let workers: [_; 4] = site.workers(2).await;
    site.slow_down(2000);
    let calls = workers.each_ref().map(|worker| spawn(worker, 4, ""));
    for (down_for, generation) in [(0.0, 1), (0.7, 2), (5.0, 3)] {
        pass(4.3).await;
        site.store.set(|state| (state.is_down, state.generation) = (down_for > 0.0, generation));
        pass(down_for).await;
        site.store.set(|state| state.is_down = false);
    }
    all_succeed(calls).await;
    assert_eq!(site.emulator.usage().peak_in_flight, 2);
}

async fn a_store_that_comes_back_empty_forgets_no_pause_or_budget(site: Site) {
    let [throttled] = site.workers(2).await;
    all_succeed([spawn(&throttled, 5, "")]).await;
    site.emulator.inject(Fault::throttle(Limit::Requests, 20));
    let (start, first) = (site.now(), spawn(&throttled, 1, ""));
    pass(5.0).await;
    site.store.set(|state| state.generation = 1);
    pass(1.1).await;

    site.worker(site.settings()).await;
    assert!(site.now() > start + 20.0);
    all_succeed([first]).await;
    let budgets = site.operator().status().await.unwrap();
    assert_eq!(budgets.iter().map(|budget| budget.requests).max(), Some(8));
}

async fn a_store_that_comes_back_on_another_clock_keeps_its_pause(site: Site) {
    let [throttled, bystander] = site.workers(2).await;
    for (generation, step) in [(1, 600), (2, -600)] {
        site.emulator.inject(Fault::throttle(Limit::Requests, 20));
        let (start, first) = (site.now(), spawn(&throttled, 1, ""));
        pass(2.0).await;
        site.store.set(|state| (state.generation, state.clock_step) = (generation, step));
        all_succeed([spawn(&bystander, 1, "late"), first]).await;
        assert_arrives(
            &site.writes().into_iter().rfind(tagged("late")).unwrap(),
            start + 20.0,
            start + 21.0,
        );
    }
}

async fn a_store_that_is_rolled_back_lists_no_confirmed_write(site: Site) {
    let workers: [_; 3] = site.workers(3).await;
    site.slow_down(1000);
    let calls = workers.each_ref().map(|worker| spawn(worker, 25, ""));
    pass(2.0).await;
    let (scope, old) = (site.status().await.scope, site.store.set(|state| state.records.pop()));
    pass(18.0).await;
    site.store
        .update(scope, Box::new(move |_, _| old.clone().map(String::into_bytes)))
        .await
        .unwrap();
    all_succeed(calls).await;
    pass(20.0).await;
    assert_eq!(
        (site.status().await.unconfirmed.len(), site.emulator.usage().peak_in_flight),
        (0, 3)
    );
}

async fn a_grant_that_was_never_heard_of_is_given_back(site: Site) {
    let line = site.store.own_line();
    let unlucky = site
        .worker(dataverse_tower::shared::SharedBudget::new(line.clone()).concurrency(1).strict())
        .await;
    let [other] = site.workers(1).await;
    site.store.set(|state| state.loses_replies = true);
    let first = spawn(&unlucky, 1, "");
    pass(0.01).await;
    *line.is_cut_off.lock().unwrap() = true;
    site.store.set(|state| state.loses_replies = false);
    let second = spawn(&other, 1, "");
    pass(20.0).await;
    *line.is_cut_off.lock().unwrap() = false;
    all_succeed([first, second]).await;
    assert!(site.status().await.unconfirmed.is_empty());
}

async fn an_exchange_whose_reply_is_lost_counts_once(site: Site) {
    let [worker] = site.workers(1).await;
    let calls = spawn(&worker, 10, "");
    for _ in 0..8 {
        pass(0.1).await;
        site.store.set(|state| state.loses_replies = !state.loses_replies);
    }
    all_succeed([calls]).await;
    pass(1.0).await;
    let status = site.status().await;
    assert_eq!((status.requests, status.in_use, site.writes().len()), (11, 0, 10));
}

async fn a_newer_record_is_refused_and_left_as_it_is(site: Site) {
    const NEWER: &[u8] = br#"{"format":3,"slots":"of another shape"}"#;
    let [worker] = site.workers(1).await;
    let scope = site.status().await.scope;
    site.store.update(scope, Box::new(|_, _| Some(NEWER.into()))).await.unwrap();

    let mut hurried = create("");
    hurried.extensions_mut().insert(Priority::Interactive);
    let error = worker.send(hurried).await.unwrap_err();
    assert!(error.to_string().contains("format 3, and this release reads up to 2"), "{error}");
    let check = |stored: Option<&[u8]>, _| {
        assert_eq!(stored, Some(NEWER));
        None
    };
    site.store.update(scope, Box::new(check)).await.unwrap();
}

async fn a_record_of_format_1_opens_whole(site: Site) {
    let scope = format!("{0}:{0}", site.user.user_id()).parse().unwrap();
    let record = |_: Option<&[u8]>, _| Some(include_bytes!("record-1.json").into());
    site.store.update(scope, Box::new(record)).await.unwrap();

    let status = site.status().await;
    assert_eq!((status.in_use, status.limit, status.is_held, status.requests), (2, 5, true, 43));
    assert_eq!(status.paused_for, Some(Duration::from_secs(90)));
    assert_eq!(
        (&*status.workers[0].name, &*status.unconfirmed[0].operation),
        ("importer", "create")
    );
}

async fn a_user_that_who_am_i_rejects_is_named(site: Site) {
    site.user.set_standing(Standing::NotAMember);
    let worker = site.builder("a", &site.user).shared_budget(site.settings()).build().unwrap();
    let error = worker.send(create("")).await.unwrap_err();
    assert!(error.to_string().contains("not an enabled user"), "{error}");
}
