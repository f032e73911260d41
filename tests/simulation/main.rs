//! The whole stack against the emulator in virtual time, under seeded faults.
//!
//! `SIM_FIRST_SEED` and `SIM_SEEDS` choose the seeds. A seed that fails replays exactly.

mod chaos;
mod import;
mod load;
mod promises;
mod world;

use std::{panic::catch_unwind, time::Duration};
use tokio::time::{sleep, timeout};
use world::World;

/// Longer than every wait limit, back-off and timeout that one call can meet, added up.
const FOR_EVER: Duration = Duration::from_secs(24 * 60 * 60);

/// Longer than any scripted delay, so that the server has run all that it ever will.
const SETTLING: Duration = Duration::from_secs(30);

/// Runs one seed, checks the promises, and returns what the server saw.
fn simulate(seed: u64) -> Vec<String> {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let mut rng = fastrand::Rng::with_seed(seed);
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

fn seeds(default_count: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("SIM_FIRST_SEED").unwrap_or(0);
    first..first + number("SIM_SEEDS").unwrap_or(default_count)
}

#[test]
fn the_promises_hold() {
    let failed: Vec<u64> = seeds(250)
        .filter(|&seed| {
            catch_unwind(|| simulate(seed)).inspect_err(|_| eprintln!("in seed {seed}")).is_err()
        })
        .collect();
    assert!(failed.is_empty(), "replay one of {failed:?} with SIM_FIRST_SEED=<seed> SIM_SEEDS=1");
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
