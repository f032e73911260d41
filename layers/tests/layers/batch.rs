use crate::support::*;
use dataverse_emulator::{Call, Cost, Fault, Limit};
use dataverse_tower_layers::{batch::Alone, *};
use futures_util::future::join_all;
use http::Request;
use std::collections::BTreeSet;
use tokio::task::JoinHandle;
use tower::ServiceBuilder;

pub(crate) fn batching(rig: &Rig, layer: BatchLayer, limit: usize) -> Transport {
    let below = rig.without_retry(balancer(), &rig.limit(limit));
    Transport::new(
        ServiceBuilder::new().layer(ThrottleRetryLayer::new()).layer(layer).service(below),
    )
}

fn id(number: usize) -> String {
    format!("00000000-0000-0000-0000-{number:012}")
}

fn named(name: &str) -> Request<Body> {
    let request = Request::post(ACCOUNTS).header("content-type", "application/json");
    request.body(serde_json::json!({ "name": name }).to_string().into()).unwrap()
}

fn lookup(number: usize) -> Request<Body> {
    Request::get(format!("{ACCOUNTS}({})", id(number))).body(Body::empty()).unwrap()
}

fn is_batch(call: &Call) -> bool {
    call.uri.path().ends_with("$batch")
}

fn says(text: &'static str) -> impl Fn(&Call) -> bool {
    move |call| String::from_utf8_lossy(&call.body).contains(text)
}

/// One slot, and a layer that has seen creates and lookups to be quick.
struct Site {
    rig: Rig,
    client: Transport,
    known_calls: usize,
}

impl Site {
    async fn new() -> Self {
        let rig = Rig::new(&["a"]);
        let client = batching(&rig, BatchLayer::new(), 1);
        for number in 1..=3 {
            let row = format!(r#"{{"accountid":"{}"}}"#, id(number));
            assert_eq!(status(&client, create().map(|_| row.into())).await, 204);
        }
        assert_eq!(status(&client, lookup(1)).await, 200);
        Self { known_calls: rig.calls().len(), rig, client }
    }

    /// Sends the requests while the slot is taken, so that they wait together.
    async fn queue(
        &self,
        requests: impl IntoIterator<Item = Request<Body>>,
    ) -> Vec<JoinHandle<Outcome>> {
        tokio::spawn(self.client.send(who_am_i()));
        let calls = requests.into_iter().map(|r| tokio::spawn(self.client.send(r))).collect();
        pass(0.01).await;
        calls
    }

    async fn run(&self, requests: impl IntoIterator<Item = Request<Body>>) -> Vec<Outcome> {
        join_all(self.queue(requests).await).await.into_iter().map(Result::unwrap).collect()
    }

    /// What the server has seen since the slot was taken.
    fn calls(&self) -> Vec<Call> {
        self.rig.calls().split_off(self.known_calls + 1)
    }

    fn sizes(&self) -> Vec<usize> {
        self.calls().iter().map(|call| call.parts.len().max(1)).collect()
    }

    fn names(&self) -> Vec<String> {
        let rows = self.rig.emulator.rows("accounts");
        let mut names: Vec<_> =
            rows.iter().filter_map(|r| Some(r["name"].as_str()?.to_owned())).collect();
        names.sort();
        names
    }
}

fn statuses(outcomes: &[Outcome]) -> Vec<u16> {
    outcomes.iter().map(|outcome| outcome.as_ref().unwrap().status().as_u16()).collect()
}

fn assert_unknown(outcome: &Outcome) {
    assert_eq!(outcome.as_ref().unwrap_err().delivery(), Delivery::Unknown);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_finds_a_slot_goes_at_once_and_alone() {
    let rig = Rig::new(&["a"]);
    let client = batching(&rig, BatchLayer::new(), 8);
    for _ in 0..3 {
        for outcome in join_all((0..8).map(|_| client.send(create()))).await {
            assert_eq!(receipt(&outcome.unwrap()).waited(), secs(0));
        }
    }
    assert_eq!(rig.calls().iter().filter(|call| !is_batch(call)).count(), 24);
}

#[tokio::test(start_paused = true)]
async fn waiting_requests_share_a_call_and_each_gets_its_own_response() {
    let site = Site::new().await;
    let outcomes = site.run([lookup(3), lookup(9), lookup(1)]).await;

    assert_eq!(site.sizes(), [3]);
    assert_eq!(site.calls()[0].header("prefer"), Some("odata.continue-on-error"));
    assert_eq!(statuses(&outcomes), [200, 404, 200]);
    for (outcome, number) in outcomes.into_iter().zip([3, 9, 1]) {
        let response = outcome.unwrap();
        assert_eq!((receipt(&response).identity(), receipt(&response).attempts()), (Some("a"), 1));
        assert!(response.headers().contains_key("x-ms-service-request-id"));
        let body = response.into_body().bytes().await.unwrap();
        assert!(str::from_utf8(&body).unwrap().contains(&id(number)));
    }
    assert_eq!(site.rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_part_pauses_the_identity_and_is_sent_again_alone() {
    let site = Site::new().await;
    site.rig.emulator.inject(Fault::throttle(Limit::Requests, 30).in_batch().when(says("second")));
    let outcomes = site.run(["first", "second", "third"].map(named)).await;

    assert_eq!(statuses(&outcomes), [204; 3]);
    assert_eq!(site.sizes(), [3, 1]);
    assert!(says("second")(&site.calls()[1]));
    assert_between(site.calls()[1].arrived - site.calls()[0].arrived, 30.0, 31.0);
    assert_eq!(site.names(), ["first", "second", "third"]);
    assert_eq!(receipt(outcomes[1].as_ref().unwrap()).attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_pause_of_a_part_holds_back_the_next_in_line() {
    let site = Site::new().await;
    site.rig.emulator.inject(Fault::throttle(Limit::Requests, 30).in_batch());
    site.run([named("a"), named("b"), who_am_i()]).await;
    assert!(site.calls()[1].arrived - site.calls()[0].arrived >= secs(30));
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_throttled_whole_is_replayed_whole() {
    let site = Site::new().await;
    site.rig.emulator.inject(Fault::throttle(Limit::Requests, 5).when(is_batch));
    assert_eq!(statuses(&site.run(["a", "b", "c"].map(named)).await), [204; 3]);
    assert_eq!(site.sizes(), [3, 3]);
    assert_eq!(site.names(), ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_lost_batch_leaves_each_write_unknown_and_sends_none_again() {
    for fault in [Fault::reset(), Fault::status(503), Fault::hang(), Fault::error(400, "0x0", "")] {
        let site = Site::new().await;
        site.rig.emulator.inject(fault.after_commit().when(is_batch));
        site.run(["a", "b", "c"].map(named)).await.iter().for_each(assert_unknown);
        assert_eq!(site.sizes(), [3]);
        assert_eq!(site.names(), ["a", "b", "c"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_reads_of_lost_batches_are_sent_again_however_many() {
    let rig = Rig::new(&["a"]);
    let client = batching(&rig, BatchLayer::new().target_time(secs(5)), 1);
    status(&client, create().map(|_| format!(r#"{{"accountid":"{}"}}"#, id(1)).into())).await;
    rig.emulator.inject(Fault::status(502).when(|call| call.parts.len() > 150).times(2));
    assert_all_succeed(spawn_all(&client, 1000, || lookup(1))).await;
    assert!(rig.calls().iter().any(|call| call.status.unwrap() == 502));
}

#[tokio::test(start_paused = true)]
async fn a_read_that_breaks_every_call_it_is_in_harms_no_other() {
    let site = Site::new().await;
    let is_poison = |call: &Call| call.uri.path().contains(&id(2));
    let fault =
        Fault::status(504).when(move |call| is_poison(call) || call.parts.iter().any(is_poison));
    site.rig.emulator.inject(fault.always());
    assert_eq!(statuses(&site.run([1, 2, 3].map(lookup)).await), [200, 504, 200]);
}

#[tokio::test(start_paused = true)]
async fn the_parts_before_a_cut_count_and_those_after_it_are_unknown() {
    let site = Site::new().await;
    site.rig.emulator.inject(Fault::cut_off().when(is_batch));
    let outcomes = site.run(["a", "b", "c", "d", "e"].map(named)).await;
    assert_eq!(statuses(&outcomes[..2]), [204; 2]);
    outcomes[3..].iter().for_each(assert_unknown);
    assert_eq!(site.names().len(), 5);
}

fn reply(status: u16, parts: &[&str]) -> Fault {
    let part = |status| {
        format!("--r\r\nContent-Type: application/http\r\n\r\nHTTP/1.1 {status}\r\n\r\n\r\n")
    };
    let body = parts.iter().map(part).collect::<String>() + "--r--\r\n";
    Fault::status(status).body("multipart/mixed; boundary=r", body).when(is_batch)
}

#[tokio::test(start_paused = true)]
async fn a_request_without_a_part_never_counts_as_written() {
    let site = Site::new().await;
    site.rig.emulator.inject(reply(200, &["204 No Content"]));
    let outcomes = site.run(["a", "b", "c"].map(named)).await;
    assert_eq!(statuses(&outcomes[..1]), [204]);
    outcomes[1..].iter().for_each(assert_unknown);

    site.rig.emulator.inject(reply(200, &["204 No Content"; 3]));
    site.run(["d", "e"].map(named)).await.iter().for_each(assert_unknown);
}

#[tokio::test(start_paused = true)]
async fn requests_after_a_failure_that_stopped_the_batch_go_back_in_line() {
    let site = Site::new().await;
    site.rig.emulator.inject(reply(400, &["204 No Content", "400 Bad Request"]));
    assert_eq!(statuses(&site.run(["a", "b", "c", "d"].map(named)).await), [204, 400, 204, 204]);
    assert_eq!(site.names(), ["c", "d"]);
}

#[tokio::test(start_paused = true)]
async fn where_batches_are_not_allowed_requests_go_alone() {
    let site = Site::new().await;
    site.rig.emulator.inject(Fault::status(403).when(is_batch).always());
    assert_eq!(statuses(&site.run((0..100).map(|_| create())).await), [204; 100]);
    assert_eq!(site.names().len(), 100);
    assert!(site.calls().iter().filter(|call| is_batch(call)).count() <= 3);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_is_left_out_or_harms_nobody() {
    let site = Site::new().await;
    let mut calls = site.queue(["a", "b", "c", "d"].map(named)).await;
    calls.remove(1).abort();
    pass(0.1).await;
    assert_eq!(site.sizes(), [3]);
    // This one's turn started the batch.
    calls.remove(0).abort();

    assert_all_succeed(calls).await;
    assert_eq!(site.names(), ["a", "c", "d"]);
    assert_eq!(site.rig.identity("a").in_flight, 0);
}

#[tokio::test(start_paused = true)]
async fn only_requests_of_one_caller_and_priority_share() {
    let mut site = Site::new().await;
    let users = ["x", "y"].map(|name| site.rig.emulator.add_user(name));
    let as_user = |number: usize| {
        let mut request = named(&number.to_string());
        if let Some(user) = users.get(number % 3) {
            request.headers_mut().insert("callerobjectid", user.object_id().parse().unwrap());
        }
        request.with(if number < 9 { Priority::Normal } else { Priority::Background })
    };
    assert_eq!(statuses(&site.run((0..18).map(as_user)).await), [204; 18]);

    assert_eq!(site.sizes(), [3; 6]);
    for call in site.calls() {
        let callers = call.parts.iter().chain([&call]).map(|part| part.header("callerobjectid"));
        assert_eq!(callers.collect::<BTreeSet<_>>().len(), 1);
    }
    let creators = [&users[0], &users[1], &site.rig.users.remove(0)].map(|user| user.user_id());
    for row in site.rig.emulator.rows("accounts").iter().filter(|row| !row["name"].is_null()) {
        let number: usize = row["name"].as_str().unwrap().parse().unwrap();
        assert_eq!(row["_createdby_value"], creators[number % 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn pinned_requests_are_batched_on_their_identity() {
    let rig = Rig::new(&["a", "b"]);
    let client = batching(&rig, BatchLayer::new(), 1);
    assert_all_succeed(spawn_all(&client, 40, || create().with(Pinned::to("b")))).await;
    assert!(rig.calls().len() < 15 && !rig.senders().contains('a'), "{}", rig.senders());
}

#[tokio::test(start_paused = true)]
async fn unsuitable_requests_go_alone() {
    let large = || create().map(|_| format!("{{{}}}", " ".repeat(70_000)).into());
    let makers: [&dyn Fn() -> Request<Body>; 4] =
        [&who_am_i, &large, &|| create().with(Alone), &|| create().with(Lease::new())];
    for make in makers {
        let site = Site::new().await;
        assert!(statuses(&site.run((0..6).map(|_| make())).await).iter().all(|&s| s < 300));
        assert_eq!(site.sizes(), [1; 6]);
    }
}

#[tokio::test(start_paused = true)]
async fn batches_are_sized_by_time_and_slow_requests_go_alone() {
    for (millis, sizes) in [(5, 50..=110), (50, 8..=16), (2000, 1..=1)] {
        let rig = Rig::new(&["a"]);
        rig.emulator.set_cost(move |_| Cost { charged: 0.0, ..Cost::millis(millis) });
        assert_all_succeed(spawn_all(&batching(&rig, BatchLayer::new(), 1), 500, create)).await;
        let largest = rig.calls().iter().map(|call| call.parts.len().max(1)).max().unwrap();
        assert!(sizes.contains(&largest), "{largest} parts of {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn batches_shrink_when_requests_become_slow() {
    let rig = Rig::new(&["a"]);
    let client = batching(&rig, BatchLayer::new(), 1);
    assert_all_succeed(spawn_all(&client, 100, create)).await;
    let before = rig.calls().len();
    rig.slow_down(1);
    assert_all_succeed(spawn_all(&client, 60, create)).await;
    assert_eq!(rig.calls()[before..].iter().filter(|call| is_batch(call)).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn batches_are_sized_by_bytes_and_by_the_setting() {
    let padded = || create().map(|_| format!("{{{}}}", " ".repeat(60_000)).into());
    for (layer, most) in [(BatchLayer::new(), 69), (BatchLayer::new().max_parts(7), 7)] {
        let rig = Rig::new(&["a"]);
        rig.emulator.set_cost(|_| Cost::millis(0));
        assert_all_succeed(spawn_all(&batching(&rig, layer, 1), 300, padded)).await;
        assert_eq!(rig.calls().iter().map(|call| call.parts.len()).max(), Some(most));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_in_a_body_breaks_out_of_its_part() {
    let site = Site::new().await;
    site.run(["a", "b"].map(named)).await;
    let boundary =
        site.calls()[0].header("content-type").unwrap().split_once('=').unwrap().1.to_owned();
    let smuggled = format!(
        "{{}}\r\n--{boundary}\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\
         \r\n\r\nDELETE {ACCOUNTS}({}) HTTP/1.1\r\n\r\n\r\n--{boundary}--\r\n",
        id(1)
    );
    let outcomes = site.run([named("c"), create().map(|_| smuggled.into()), named("d")]).await;

    assert_eq!(statuses(&outcomes), [204, 400, 204]);
    assert_eq!(site.sizes()[2..], [2, 1]);
    assert_eq!(site.rig.emulator.rows("accounts").len(), 7);
}

#[tokio::test(start_paused = true)]
async fn wait_limits_and_shutdown_hold_as_without_the_layer() {
    let site = Site::new().await;
    site.rig.pool.report_throttled("a", secs(60)).unwrap();
    let hurried = site.client.send(create().with(Priority::Interactive)).await;
    assert_not_sent(hurried, ErrorKind::Busy);

    let waiting = site.queue(["a", "b"].map(named)).await;
    assert_eq!(site.rig.pool.snapshot().waiting, 3);
    site.rig.pool.shutdown().await;
    for call in waiting {
        assert_not_sent(call.await.unwrap(), ErrorKind::ShutDown);
    }
    assert!(site.names().is_empty());
}

#[tokio::test(start_paused = true)]
async fn below_the_balancer_the_layer_names_the_fix() {
    let rig = Rig::new(&["a"]);
    let stack = ServiceBuilder::new().layer(balancer().build(&rig.pool)).layer(BatchLayer::new());
    let outcome = Transport::new(stack.service(rig.emulator.clone())).send(create()).await;
    assert!(
        assert_not_sent(outcome, ErrorKind::Misconfigured)
            .to_string()
            .contains("outside the balancer")
    );
}

#[tokio::test(start_paused = true)]
async fn two_lines_of_one_header_are_joined_in_a_part() {
    let rig = Rig::new(&["a"]);
    let with_preferences = || {
        let mut request = create();
        for preference in ["odata.include-annotations=\"*\"", "return=representation"] {
            request.headers_mut().append("prefer", preference.parse().unwrap());
        }
        request
    };
    for outcome in
        join_all(spawn_all(&batching(&rig, BatchLayer::new(), 1), 20, with_preferences)).await
    {
        assert_eq!(outcome.unwrap().unwrap().status(), 201);
    }
    assert!(rig.calls().iter().any(is_batch));
}
