use crate::support::*;
use dataverse_emulator::{Column, Fault, Limit, Table};
use dataverse_tower::api::{Batch, BatchResults, Client, ErrorKind, Pending, Uuid};
use serde_json::{Value, json};
use std::time::Duration;

const TOO_LONG: &str = "a name of more than fifty characters, which is too long";

fn contact(client: &Client, name: &str) -> dataverse_tower::api::Call<Uuid> {
    client.create("contacts", &json!({ "lastname": name }))
}

async fn create_each(client: &Client, mut batch: Batch, names: &[&str]) -> Vec<Option<ErrorKind>> {
    let pending: Vec<_> = names.iter().map(|name| batch.add(contact(client, name))).collect();
    kinds(&batch.send().await.unwrap(), pending)
}

fn kinds(results: &BatchResults, pending: Vec<Pending<Uuid>>) -> Vec<Option<ErrorKind>> {
    pending.into_iter().map(|one| results.get(one).err().map(|error| error.kind())).collect()
}

fn sizes(emulator: &dataverse_emulator::Emulator) -> Vec<usize> {
    emulator.calls().iter().map(|call| call.parts.len()).filter(|&parts| parts > 0).collect()
}

#[tokio::test(start_paused = true)]
async fn operations_run_in_order_and_each_has_its_typed_result() {
    let (emulator, client) = typed(&["a"]);
    let (mut batch, id) = (client.batch(), Uuid::from_u128(1));
    let mut together = batch.change_set();
    let account = together.add(client.create("accounts", &json!({ "accountid": id, "name": "x" })));
    let row = json!({ "parentcustomerid_account@odata.bind": account.reference() });
    let child = together.add(client.create("contacts", &row));
    let read = batch.add(client.retrieve::<Value>("accounts", id));

    let results = batch.send().await.unwrap();
    assert_eq!(results.get(account).unwrap(), id);
    assert_eq!(results.get(read).unwrap()["name"], "x");
    let stored = &emulator.rows("contacts")[0];
    assert_eq!(stored["contactid"], json!(results.get(child).unwrap()));
    assert_eq!(stored["_parentcustomerid_value"], json!(id));
}

#[tokio::test(start_paused = true)]
async fn a_failure_stops_the_batch_unless_it_continues() {
    use ErrorKind::{NotRun, Refused};
    let (emulator, client) = typed(&["a"]);
    let stopped = create_each(&client, client.batch(), &["a", TOO_LONG, "b"]).await;
    assert_eq!(stopped, [None, Some(Refused), Some(NotRun)]);
    let continued =
        create_each(&client, client.batch().continue_on_error(), &["c", TOO_LONG, "d"]).await;
    assert_eq!(continued, [None, Some(Refused), None]);
    assert_eq!(column(&emulator, "contacts", "lastname"), ["a", "c", "d"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_change_set_has_one_part_and_nothing_of_it_counts_as_written() {
    use ErrorKind::{NotRun, Refused};
    let (emulator, client) = typed(&["a"]);
    let mut batch = client.batch().continue_on_error();
    let mut together = batch.change_set();
    let mut pending =
        Vec::from(["a", TOO_LONG, "b"].map(|name| together.add(contact(&client, name))));
    pending.push(batch.add(contact(&client, "after")));

    let results = batch.send().await.unwrap();
    assert_eq!(kinds(&results, pending), [Some(NotRun), Some(Refused), Some(NotRun), None]);
    assert_eq!(column(&emulator, "contacts", "lastname"), ["after"]);
}

#[tokio::test(start_paused = true)]
async fn only_what_a_throttle_kept_from_running_is_sent_again() {
    for (continues, expected) in [(true, [3, 1]), (false, [3, 2])] {
        let (emulator, client) = typed(&["a", "b"]);
        emulator.inject(Fault::throttle(Limit::Requests, 60).in_batch().when(says("second")));
        let batch = if continues { client.batch().continue_on_error() } else { client.batch() };
        assert_eq!(create_each(&client, batch, &["first", "second", "third"]).await, [None; 3]);

        assert_eq!(sizes(&emulator), expected);
        assert_eq!(column(&emulator, "contacts", "lastname"), ["first", "second", "third"]);
        let [.., throttled, again] = &emulator.calls()[..] else { panic!() };
        assert!(throttled.user != again.user && again.arrived < Duration::from_secs(5));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lock_on_one_operation_is_waited_out_without_a_pause() {
    let (emulator, client) = typed(&["a"]);
    let lock = Fault::error(429, "0x80071151", "locked").header("retry-after", "7");
    emulator.inject(lock.in_batch().when(says("second")));
    assert_eq!(create_each(&client, client.batch(), &["first", "second"]).await, [None; 2]);
    let [.., locked, again] = &emulator.calls()[..] else { panic!() };
    assert!(again.arrived - locked.arrived >= Duration::from_secs(7));
}

#[tokio::test(start_paused = true)]
async fn a_throttled_change_set_is_sent_again_only_where_it_was_rolled_back() {
    for (table, expected) in [("contacts", &["first", "second"][..]), ("new_logs", &["first"])] {
        let (emulator, client) = typed(&["a"]);
        emulator.add_table(
            Table::new("new_log", "new_logs").column("lastname", Column::Text(9)).elastic(),
        );
        emulator.inject(Fault::throttle(Limit::Requests, 5).in_batch().when(says("second")));
        let mut batch = client.batch();
        let mut together = batch.change_set();
        for name in ["first", "second"] {
            together.add(client.create(table, &json!({ "lastname": name })));
        }
        let results = batch.send().await.unwrap();
        assert_eq!(column(&emulator, table, "lastname"), expected);
        let first = results.errors().next().map(|(_, error)| error.kind());
        assert_eq!(first, (expected.len() == 1).then_some(ErrorKind::Unknown));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_batch_is_unknown_and_is_not_sent_again() {
    for fault in [Fault::status(502), Fault::error(500, "0x80040216", "halfway")] {
        let (emulator, client) = typed(&["a"]);
        emulator.inject(fault.after_commit().when(ends_with("$batch")));
        let mut batch = client.batch();
        batch.add(contact(&client, "a"));
        assert_eq!(batch.send().await.unwrap_err().kind(), ErrorKind::Unknown);
        assert_eq!(emulator.rows("contacts").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn impersonation_reaches_the_batch_and_every_part() {
    let (emulator, client) = typed(&["a"]);
    let other = emulator.add_user("other");
    let id = other.object_id().parse().unwrap();
    create_each(&client, client.batch().impersonate(id), &["a", "b"]).await;
    assert_eq!(
        emulator.calls().last().unwrap().header("callerobjectid"),
        Some(&*other.object_id())
    );
    assert_eq!(
        column(&emulator, "contacts", "_createdby_value"),
        [other.user_id(), other.user_id()]
    );

    for mut mixed in [client.batch(), client.batch().impersonate(id)] {
        mixed.add(contact(&client, "c").impersonate_system_user(id));
        mixed.add(contact(&client, "d"));
        assert!(mixed.send().await.unwrap_err().to_string().contains("impersonation"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_the_server_would_refuse_is_not_sent() {
    let (emulator, client) = typed(&["a"]);
    let mut batches = [client.batch(), client.batch(), client.batch()];
    (0..1001).for_each(|_| _ = batches[0].add(contact(&client, "a")));
    batches[1].change_set().add(client.who_am_i());
    batches[2].add(client.delete("no table", Uuid::max()));
    for batch in batches {
        assert_eq!(batch.send().await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(client.batch().send().await.unwrap().errors().count(), 0);
    assert!(emulator.calls().is_empty());
}
