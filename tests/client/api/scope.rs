//! Impersonation, and clients that are scoped to a user.

use super::*;
use dataverse_emulator::Standing;
use dataverse_tower::bulk::{Mode, Row};

#[tokio::test(start_paused = true)]
async fn a_scoped_client_acts_as_its_user_in_everything() {
    let (emulator, client) = typed(&["a"]);
    let (user, other) = (emulator.add_user("user"), emulator.add_user("other"));
    let scoped =
        client.impersonate(user.object_id().parse().unwrap()).priority(Priority::Interactive);

    let id = scoped.create("accounts", &json!({})).await.unwrap();
    let mut batch = scoped.batch().bypass(Bypass::Flows);
    batch.add(scoped.create("accounts", &json!({})));
    batch.add(client.create("accounts", &json!({})));
    batch.send().await.unwrap();
    let rows = futures_util::stream::iter([Row::new(&json!({})).source_key(1)]);
    scoped.bulk("accounts", Mode::Create).job_id("j").write(rows).await.unwrap().count().await;
    assert_eq!(column(&emulator, "accounts", "_createdby_value"), vec![user.user_id(); 4]);

    let reads = emulator.calls().len();
    scoped.retrieve::<Value>("accounts", id).await.unwrap();
    scoped.query("accounts").page_size(3).rows::<Value>().count().await;
    scoped
        .fetch_xml("accounts", r#"<fetch><entity name="account"/></fetch>"#)
        .rows::<Value>()
        .count()
        .await;
    let callers: Vec<_> = emulator.calls()[reads..]
        .iter()
        .map(|c| c.header("callerobjectid").map(String::from))
        .collect();
    assert_eq!(callers, vec![Some(user.object_id()); 4]);

    let as_other =
        scoped.query("accounts").impersonate_system_user(other.user_id().parse().unwrap());
    as_other.rows::<Value>().count().await;
    client.who_am_i().await.unwrap();
    let [.., query, unscoped] = &emulator.calls()[..] else { panic!() };
    assert_eq!(query.header("mscrmcallerid"), Some(&*other.user_id()));
    assert_eq!(query.header("callerobjectid").or(unscoped.header("callerobjectid")), None);
}

#[tokio::test(start_paused = true)]
async fn a_scoped_priority_decides_how_long_a_call_waits() {
    let (emulator, client) = typed(&["a"]);
    emulator.inject(Fault::throttle(Limit::Requests, 300));
    let scoped = client.priority(Priority::Interactive);
    assert!(scoped.who_am_i().await.unwrap_err().is_busy());
    assert!(scoped.who_am_i().priority(Priority::Normal).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn nobody_is_not_impersonated_and_an_unknown_user_is_not_a_missing_row() {
    let (emulator, client) = typed(&["a"]);
    let id = client.create("accounts", &json!({})).await.unwrap();
    let sent = emulator.calls().len();
    for call in [
        client.delete("accounts", id).impersonate(Uuid::nil()),
        client.impersonate_system_user(Uuid::nil()).delete("accounts", id),
        client.delete("accounts", id).header("CallerObjectId", ""),
    ] {
        assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(emulator.calls().len(), sent);

    let read = client.impersonate(Uuid::max()).retrieve::<Value>("accounts", id);
    let error = read.optional().await.unwrap_err();
    assert!(!error.is_not_found() && error.to_string().contains("impersonated user"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_disabled_user_gets_a_plain_403() {
    let (emulator, client) = typed(&["a"]);
    let user = emulator.add_user("user");
    user.set_standing(Standing::UserDisabled);
    let (scoped, started) =
        (client.impersonate(user.object_id().parse().unwrap()), tokio::time::Instant::now());
    for _ in 0..50 {
        assert_eq!(scoped.create("accounts", &json!({})).await.unwrap_err().status().unwrap(), 403);
    }
    assert_eq!((emulator.token_requests().len(), emulator.usage().received), (1, 51));
    assert!(started.elapsed().as_secs() < 6);
}
