//! What the benchmarks in virtual time share.

pub(crate) mod plot;

use dataverse_emulator::{AppUser, Call, Cost, Emulator, Profile};
use dataverse_tower::{Builder, Dataverse, Transport};
use http::{HeaderValue, Request};
use std::{
    sync::{Mutex, mpsc},
    thread,
    time::Duration,
};
use tower::ServiceExt;

pub(crate) const ROW: &str = "/api/data/v9.2/accounts(00000000-0000-0000-0000-000000000001)";

/// Gives a call a cost of its own, in microseconds. Only the emulator reads it.
const COST_HEADER: &str = "x-cost";

pub(crate) fn profiles() -> [(&'static str, Profile); 3] {
    [
        ("sandbox", Profile::sandbox()),
        ("production", Profile::production()),
        ("harsh", Profile::harsh()),
    ]
}

/// An emulator that holds [`ROW`] and records no calls, and its users.
pub(crate) async fn environment(
    profile: &Profile,
    identities: usize,
    seed: u64,
) -> (Emulator, Vec<AppUser>) {
    let emulator = Emulator::seeded(profile.clone(), seed);
    emulator.keep_calls(0);
    emulator.switch_on(dataverse_emulator::Switch::StrictBatches);
    let users = (0..identities).map(|number| emulator.add_user(&number.to_string())).collect();
    let seeder = bearer(&emulator.add_user("seeder"));
    let seeding = write(Request::patch(ROW).header("authorization", seeder));
    emulator.clone().oneshot(seeding).await.unwrap();
    (emulator, users)
}

/// The recommended stack with its defaults, signing in as it would anywhere.
pub(crate) fn ours(emulator: &Emulator, users: &[AppUser]) -> Builder {
    let url = emulator.url();
    let mut builder =
        Dataverse::builder().transport(Transport::new(emulator.clone())).authority_host(&url);
    for (number, user) in users.iter().enumerate() {
        builder = builder.connection_string(&number.to_string(), &user.connection_string(&url));
    }
    builder
}

pub(crate) fn bearer(user: &AppUser) -> HeaderValue {
    format!("Bearer {}", user.token()).try_into().unwrap()
}

pub(crate) fn write(request: http::request::Builder) -> Request<String> {
    request.header("content-type", "application/json").body("{}".to_owned()).unwrap()
}

pub(crate) fn read_costing(service: Duration) -> Request<String> {
    Request::get(ROW).header(COST_HEADER, service.as_micros() as u64).body(String::new()).unwrap()
}

/// The cost of a call that is not part of the main load.
pub(crate) fn side_cost(call: &Call) -> Option<Cost> {
    let costing = |micros: &str| Duration::from_micros(micros.parse().unwrap());
    let own =
        call.header(COST_HEADER).map(|micros| Cost { service: costing(micros), charged: 1.0 });
    own.or(call.uri.path().ends_with("WhoAmI").then_some(Cost::LOOKUP))
}

/// The rows of a `*Multiple` call, from the emulator's default cost for it.
pub(crate) fn rows_of(call: &Call) -> Option<usize> {
    Some((Cost::of(call).service.as_millis() as usize).checked_sub(1300)? / 16)
}

pub(crate) fn in_virtual_time<T>(seed: u64, run: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(run)
}

/// Works on the cases with every core, and shows the results in order.
pub(crate) fn in_parallel<C: Sync, R: Send>(
    cases: &[C],
    work: impl Fn(&C) -> R + Sync,
    mut show: impl FnMut(&C, R),
) {
    let (senders, results): (Vec<_>, Vec<_>) = cases.iter().map(|_| mpsc::channel()).unzip();
    let jobs = Mutex::new(cases.iter().zip(senders));
    let next = || jobs.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((case, done)) = next() {
                    done.send(work(case)).unwrap();
                }
            });
        }
        for (case, result) in cases.iter().zip(results) {
            show(case, result.recv().unwrap());
        }
    });
}
