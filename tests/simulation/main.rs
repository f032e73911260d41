//! The whole stack against the emulator in virtual time, under seeded faults.
//!
//! `SIM_FIRST_SEED` and `SIM_SEEDS` choose the seeds. A seed that fails replays exactly.

mod chaos;
mod import;
mod load;
mod promises;
mod scan;
mod world;

use std::{ops::Range, panic::catch_unwind, time::Duration};
use tokio::time::{Instant, sleep, timeout};
use world::World;

/// Longer than every wait limit, back-off and timeout that one call can meet, added up.
const FOR_EVER: Duration = Duration::from_secs(24 * 60 * 60);

/// Longer than any scripted delay, so that the server has run all that it ever will.
const SETTLING: Duration = Duration::from_secs(30);

fn in_virtual_time<R>(seed: u64, run: impl AsyncFnOnce(fastrand::Rng) -> R) -> R {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(run(fastrand::Rng::with_seed(seed)))
}

/// Runs one seed on a healthy server, where callers park and leave and one route may be broken.
fn simulate_without_faults(seed: u64) {
    in_virtual_time(seed, async |mut rng| {
        let (world, epoch) = (World::new(&mut rng), Instant::now());
        if rng.bool() {
            world.emulator.inject(chaos::broken_route(&mut rng));
        }
        let (calls, waits) = tokio::join!(biased; load::calls(&world, rng.fork()), load::waits_of_bystanders(&world, epoch));
        promises::writes_are_told_truly(&world, &calls);
        promises::no_limit_is_exceeded(&world);
        promises::no_request_waits_beside_room(&world, &waits);
    });
}

/// Runs one seed, checks the promises, and returns what the server saw.
fn simulate(seed: u64) -> Vec<String> {
    in_virtual_time(seed, async |mut rng| {
        let world = World::new(&mut rng);
        let work = async {
            tokio::join!(
                biased;
                chaos::run(&world, rng.fork()),
                load::calls(&world, rng.fork()),
                import::run(&world, rng.fork()),
            )
        };
        let (chaos, calls, mut rows) = timeout(FOR_EVER, work).await.expect("a call never ended");
        world.mend();
        sleep(SETTLING).await;

        promises::writes_are_told_truly(&world, &calls);
        rows.check(&world);
        promises::no_limit_is_exceeded(&world);
        promises::no_pause_is_broken(&world, &chaos);
        promises::no_secret_leaves(&world, &calls);
        promises::no_slot_leaks(&world, &chaos).await;

        let calls = world.emulator.calls().into_iter();
        calls
            .map(|call| format!("{:?}", (call.arrived, call.user, call.status, call.parts.len())))
            .collect()
    })
}

/// Runs one seed in which a table is scanned while it changes.
fn simulate_scan(seed: u64) {
    in_virtual_time(seed, async |mut rng| {
        let world = World::new(&mut rng);
        let before = scan::fill(&world, &mut rng);
        let work = async {
            tokio::join!(
                biased;
                chaos::run(&world, rng.fork()),
                scan::edit(&world, before.clone(), rng.fork()),
                scan::run(&world, rng.fork()),
            )
        };
        let (chaos, (), (given, has_ended)) =
            timeout(FOR_EVER, work).await.expect("a scan never ended");
        world.mend();
        sleep(SETTLING).await;

        assert!(has_ended || !chaos.stopped.is_empty(), "the scan failed again and again");
        scan::check_every_row_came_once(&world, &before, &given, has_ended);
        promises::no_limit_is_exceeded(&world);
        promises::no_slot_leaks(&world, &chaos).await;
    });
}

fn seeds(default_count: u64) -> Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("SIM_FIRST_SEED").unwrap_or(0);
    first..first + number("SIM_SEEDS").unwrap_or(default_count)
}

fn check_each<R>(seeds: Range<u64>, run: fn(u64) -> R) {
    let fails = |&seed: &u64| {
        catch_unwind(|| run(seed)).inspect_err(|_| eprintln!("in seed {seed}")).is_err()
    };
    let failed: Vec<u64> = seeds.filter(fails).collect();
    assert!(failed.is_empty(), "replay one of {failed:?} with SIM_FIRST_SEED=<seed> SIM_SEEDS=1");
}

#[test]
fn the_promises_hold() {
    check_each(seeds(250), simulate);
}

#[test]
fn a_scan_gives_every_row_once() {
    check_each(seeds(40), simulate_scan);
}

#[test]
fn no_request_waits_while_a_healthy_server_has_room() {
    check_each(seeds(100), simulate_without_faults);
}

#[test]
fn the_promises_hold_through_two_outages_with_a_short_gap() {
    simulate(6782);
}

#[test]
fn the_promises_hold_when_a_token_is_revoked_during_a_failing_sign_in() {
    simulate(17_165);
}

#[test]
fn the_promises_hold_when_a_row_is_refused_after_a_write_that_may_have_committed() {
    simulate(6150);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in seeds(20).take(20) {
        assert!(simulate(seed) == simulate(seed), "seed {seed} ran in two ways");
    }
}
