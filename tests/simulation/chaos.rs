//! What goes wrong, and when.

use crate::world::{Health, World};
use dataverse_emulator::{Fault, Limit};
use dataverse_tower::Credential;
use fastrand::Rng;
use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::time::{Instant, sleep};

/// For whom, and from the refused request's arrival to the end of its `Retry-After`.
type Pause = (String, Range<Duration>);

#[derive(Default)]
pub(crate) struct Chaos {
    pub(crate) pauses: Arc<Mutex<Vec<Pause>>>,
    /// When the store could not be relied on.
    pub(crate) outages: Vec<Range<Duration>>,
    /// The workers that were shut down.
    pub(crate) stopped: Vec<usize>,
}

pub(crate) async fn run(world: &World, mut rng: Rng) -> Chaos {
    let (mut chaos, started) = (Chaos::default(), Instant::now());
    for _ in 0..rng.usize(..25) {
        sleep(Duration::from_millis(rng.u64(..800))).await;
        let number = rng.usize(..world.workers.len());
        let worker = &world.workers[number];
        match rng.u8(..40) {
            0..4 => world.emulator.inject(pause(&chaos, &mut rng)),
            4..6 => {
                let failover =
                    Fault::sql_error(40613).lasting(Duration::from_millis(rng.u64(..9000)));
                world.emulator.inject(if rng.bool() { failover.in_batch() } else { failover });
            }
            6 => world.wire.stall_bodies(rng.usize(1..4)),
            7 => world.emulator.inject(broken_route(&mut rng)),
            8..26 => world.emulator.inject(fault(&mut rng).times(rng.usize(1..4))),
            26..28 => rng.choice(&world.users).unwrap().1.revoke_tokens(),
            28..31 => worker.set_concurrency(world.limit.map(|limit| rng.usize(1..=limit))),
            31..35 => {
                let (user, pool) = (&world.visitor, worker.pool());
                let credential = Credential::client_secret(&user.client_id(), &user.secret());
                if pool.remove("visitor").is_err() {
                    pool.add_with_credential("visitor", credential).unwrap();
                }
            }
            35..39 => {
                let Some(store) = &world.store else { continue };
                let began = started.elapsed();
                store.set(rng.choice([Health::Down, Health::LosingReplies]).unwrap());
                sleep(Duration::from_millis(rng.choice([10, 700, 20_000]).unwrap())).await;
                store.set(Health::Up);
                chaos.outages.push(began..started.elapsed());
            }
            _ => {
                chaos.stopped.push(number);
                worker.shutdown().await;
            }
        }
    }
    chaos
}

fn pause(chaos: &Chaos, rng: &mut Rng) -> Fault {
    let (pauses, seconds) = (chaos.pauses.clone(), rng.choice([1, 5, 40, 300]).unwrap());
    let limit = rng.choice([Limit::Requests, Limit::ExecutionTime, Limit::Concurrency]).unwrap();
    Fault::throttle(limit, seconds).when(move |call| {
        let is_heard = call.uri.path().ends_with("/accounts");
        let Some(user) = call.user.clone().filter(|_| is_heard) else { return false };
        let until = call.arrived + Duration::from_secs(seconds);
        pauses.lock().unwrap().push((user, call.arrived..until));
        true
    })
}

/// The reads or the writes of one table fail, while all else works.
pub(crate) fn broken_route(rng: &mut Rng) -> Fault {
    let method = rng.choice(["GET", "POST"]).unwrap();
    (Fault::status(502).lasting(Duration::from_secs(rng.u64(1..60))))
        .when(move |call| call.method == method && call.uri.path().ends_with("/accounts"))
}

pub(crate) fn fault(rng: &mut Rng) -> Fault {
    let gateway = Fault::status(rng.choice([500, 502, 503, 504]).unwrap());
    let redirect = Fault::redirect(rng.choice([301, 302, 303, 307]).unwrap(), "/sign-in");
    match rng.u8(..28) {
        0 => Fault::throttle(Limit::Requests, rng.u64(..20)),
        1 => Fault::throttle(Limit::Requests, rng.u64(..20)).in_batch(),
        2 => Fault::status(429),
        3 => Fault::error(429, "0x80060308", "Too many concurrent requests for a resource"),
        4 => Fault::status(401),
        5 => Fault::error(403, "0x80072560", "The user is not a member of the organization."),
        6 => Fault::error(400, "0x80040203", "Invalid argument").in_batch(),
        7 => Fault::deadlock(),
        8 => Fault::deadlock().in_batch(),
        9 => gateway,
        10 | 11 => gateway.after_commit(),
        12 => gateway.at_token_endpoint(),
        13 => Fault::refuse_connection(),
        14 => Fault::reset(),
        15 | 16 => Fault::reset().after_commit(),
        17 => Fault::cut_off(),
        18 => Fault::slow(Duration::from_millis(rng.u64(..20_000))),
        19 | 20 => Fault::web_page(),
        21 => Fault::web_page().after_commit(),
        22 => redirect,
        23 => redirect.after_commit(),
        24 => Fault::sql_error(10054).after_commit(),
        25 => Fault::sql_error(10054).after_commit().in_batch(),
        26 => Fault::sql_error(10054),
        _ if rng.bool() => Fault::hang(),
        _ => Fault::hang().after_commit(),
    }
}
