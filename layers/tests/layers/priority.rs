use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::*;
use http::Request;

/// The order in which one slot serves `requests`, which are all waiting when it opens.
async fn served(requests: impl IntoIterator<Item = Request<Body>>, faults: &[Fault]) -> String {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    faults.iter().for_each(|fault| rig.emulator.inject(fault.clone()));
    rig.pool.report_throttled("a", secs(1)).unwrap();
    assert_all_succeed(
        requests.into_iter().map(|request| tokio::spawn(client.send(request))).collect(),
    )
    .await;
    rig.calls().iter().map(tag).collect()
}

fn of_class(tags: &str) -> impl Iterator<Item = Request<Body>> {
    tags.chars().map(|class| {
        tagged(&class.to_string()).with(match class {
            'i' => Priority::Interactive,
            'b' => Priority::Background,
            _ => Priority::Normal,
        })
    })
}

#[tokio::test(start_paused = true)]
async fn the_most_urgent_request_gets_the_next_slot() {
    assert_eq!(served(of_class("b1bi2i3"), &[]).await, "ii123bb");
}

#[tokio::test(start_paused = true)]
async fn background_never_starves() {
    let order = served(of_class(&("bb".to_owned() + &"i".repeat(40))), &[]).await;
    assert_eq!(order.match_indices('b').map(|(at, _)| at).collect::<Vec<_>>(), [16, 33]);
}

#[tokio::test(start_paused = true)]
async fn fairness_keys_take_turns_within_a_class() {
    let keyed = "xxxxxxyyz".chars().map(|key| tagged(&key.to_string()).with(FairnessKey::new(key)));
    assert_eq!(served(keyed.chain(of_class("nn")), &[]).await, "xyznxynxxxx");
}

#[tokio::test(start_paused = true)]
async fn a_throttled_request_keeps_its_place() {
    assert_eq!(served(of_class("123"), &[Fault::throttle(Limit::Requests, 1)]).await, "1123");
}

#[tokio::test(start_paused = true)]
async fn cancelled_requests_cost_their_key_no_turns() {
    let rig = Rig::new(&["a"]);
    let client = rig.stack(1);
    let of = |key: &'static str| move || tagged(key).with(FairnessKey::new(key));
    let _busy = spawn_all(&client, 500, of("x"));
    let cancelled = spawn_all(&client, 400, of("y"));
    pass(0.2).await;
    cancelled.iter().for_each(|call| call.abort());
    pass(0.2).await;
    assert!(receipt(&client.send(of("y")()).await.unwrap()).waited() < secs(1));
}
