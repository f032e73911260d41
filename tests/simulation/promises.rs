//! What must hold, whatever went wrong.

use crate::{
    chaos::Chaos,
    load::{Kind, Told},
    world::World,
};
use dataverse_emulator::Call;
use dataverse_tower::{Body, Delivery, shared::Operator};
use http::Request;
use memchr::memmem;
use serde_json::Value;
use std::{collections::BTreeSet, ops::Range, time::Duration};
use tokio::time::{sleep, timeout};

/// A request that left before the refusal reached its worker may arrive this much later.
const ROUND_TRIP: Duration = Duration::from_millis(60);

const RECONNECTING: Duration = Duration::from_millis(750);

/// A call that hangs times out after four minutes, and then keeps its slot for up to ten.
const LONGEST_HOLD: Duration = Duration::from_secs(15 * 60);

fn copies(rows: &[Value], column: &str, name: &str) -> usize {
    rows.iter().filter(|row| row[column] == name).count()
}

pub(crate) fn writes_are_told_truly(world: &World, calls: &[Told]) {
    let rows = world.emulator.rows("accounts");
    for call in calls.iter().filter(|call| call.kind != Kind::Read) {
        let most = if call.kind == Kind::Write { 1 } else { usize::MAX };
        let allowed = match &call.answer {
            Some(Ok(status)) if status.is_success() => 1..=most,
            // A refusal of the last attempt says nothing of a repeatable write's earlier ones.
            Some(Ok(status)) if status.is_client_error() && call.kind == Kind::Write => 0..=0,
            Some(Err(error)) if error.delivery() == Delivery::NotSent => 0..=0,
            _ => 0..=most,
        };
        let copies = copies(&rows, "name", &call.name);
        assert!(allowed.contains(&copies), "{copies} rows for {call:?}");
    }
}

pub(crate) fn no_limit_is_exceeded(world: &World) {
    assert_eq!(world.emulator.usage().refused, 0, "the server's own limits refused requests");
    let calls = world.emulator.calls();
    for (name, _) in &world.users {
        let own = calls.iter().filter(|call| call.is_from(name) && !is_who_am_i(call));
        let spans: Vec<_> = own.map(|call| call.arrived..call.arrived + call.took).collect();
        let running_at = |at| spans.iter().filter(|span| span.contains(at)).count();
        let peak = spans.iter().map(|span| running_at(&span.start)).max().unwrap_or(0);
        let limit = world.limit.unwrap_or(usize::MAX);
        assert!(peak <= limit, "{name} had {peak} in flight, under a limit of {limit}");
    }
}

/// The pool asks this outside its limit: to join a shared budget, and to check an identity.
fn is_who_am_i(call: &Call) -> bool {
    call.uri.path().ends_with("/WhoAmI")
}

/// While a request waits on a healthy server, that server is kept busy.
pub(crate) fn no_request_waits_beside_room(world: &World, waits: &[Range<Duration>]) {
    // Workers that share a budget hand slots over through the store.
    let longest_idle = Duration::from_millis(if world.store.is_some() { 1000 } else { 400 });
    let calls = world.emulator.calls();
    for wait in waits {
        let mut from = wait.start;
        while from + longest_idle <= wait.end {
            let span = from..from + longest_idle;
            let arrivals = calls.iter().filter(|call| span.contains(&call.arrived)).count();
            assert!(
                arrivals >= world.limit.unwrap_or(1),
                "{arrivals} calls in {span:?} of {wait:?}"
            );
            from = span.end;
        }
    }
}

pub(crate) fn no_pause_is_broken(world: &World, chaos: &Chaos) {
    let calls = world.emulator.calls();
    for (user, pause) in chaos.pauses.lock().unwrap().iter().filter(|(user, _)| user != "visitor") {
        let mut quiet = pause.start + ROUND_TRIP..pause.end;
        // The other workers hear of it only once its worker has reached the store.
        for outage in &chaos.outages {
            if (outage.start..outage.end + RECONNECTING + ROUND_TRIP).contains(&quiet.start) {
                quiet.start = outage.end + RECONNECTING + ROUND_TRIP;
            }
        }
        for call in calls.iter().filter(|call| call.is_from(user)) {
            let (uri, at) = (&call.uri, call.arrived);
            // A worker that is signing in has not yet heard of the others' pauses.
            if world.store.is_some() && is_who_am_i(call) {
                continue;
            }
            assert!(!quiet.contains(&at), "{user} sent {uri} at {at:?}, in its pause {pause:?}");
        }
    }
}

pub(crate) fn no_secret_leaves(world: &World, calls: &[Told]) {
    let seen = world.emulator.calls();
    let tokens =
        seen.iter().filter_map(|call| call.header("authorization")?.strip_prefix("Bearer "));
    let mut secrets: BTreeSet<String> = tokens.map(String::from).collect();
    secrets.extend(world.users.iter().map(|(_, user)| user.secret()));

    let mut shown = format!("{calls:?} {:?}", world.workers).into_bytes();
    shown.extend(seen.iter().flat_map(|call| &call.body));
    if let Some(store) = &world.store {
        shown.append(&mut store.written.lock().unwrap());
    }
    for secret in secrets {
        assert!(memmem::find(&shown, secret.as_bytes()).is_none(), "{secret} was shown");
    }
}

pub(crate) async fn no_slot_leaks(world: &World, chaos: &Chaos) {
    let all_free = async {
        while slots_and_waiters(world).await > 0 {
            sleep(Duration::from_secs(10)).await;
        }
    };
    timeout(LONGEST_HOLD, all_free).await.expect("a slot or a waiter leaked");

    for (number, worker) in world.workers.iter().enumerate() {
        let read = Request::get("/api/data/v9.2/tasks").body(Body::empty()).unwrap();
        let answer = worker.send(read).await.map(|response| response.status());
        let works = matches!(answer, Ok(status) if status == 200);
        assert_eq!(works, !chaos.stopped.contains(&number), "afterwards: {answer:?}");
    }
}

async fn slots_and_waiters(world: &World) -> usize {
    let mut count = 0;
    for pool in world.workers.iter().map(|worker| worker.pool().snapshot()) {
        count += pool.waiting + pool.identities.iter().map(|one| one.in_flight).sum::<usize>();
    }
    if let Some(store) = &world.store {
        let budgets = Operator::new(store.clone()).status().await.unwrap();
        count += budgets.iter().map(|budget| budget.in_use).sum::<usize>();
    }
    count
}
