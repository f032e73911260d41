//! What workers learn together: the automatic size, and the limits.

use crate::site::Site;
use dataverse_emulator::{Cost, Emulator, Profile};
use dataverse_tower::{
    Body, Dataverse, Priority, Transport,
    budget::Budget,
    shared::{MemoryStore, SharedBudget},
};
use futures_util::{StreamExt, stream};
use http::Request;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// A slot that passes to another worker stands idle until that worker looks. This must not be taken
/// for a smaller backend.
#[tokio::test(start_paused = true)]
async fn the_size_does_not_decay_with_many_workers_and_a_slow_store() {
    fastrand::seed(7);
    let emulator = Emulator::new(Profile { requests: usize::MAX, ..Profile::sandbox() });
    emulator.keep_calls(0);
    emulator.set_cost(|_| Cost { charged: 0.0, ..Cost::millis(200) });
    let (url, user) = (emulator.url(), emulator.add_user("a"));
    let store = MemoryStore::new().latency(Duration::from_millis(4));
    for _ in 0..16 {
        let builder = Dataverse::builder().transport(Transport::new(emulator.clone()));
        let builder =
            builder.authority_host(&url).connection_string("a", &user.connection_string(&url));
        let worker = builder.shared_budget(SharedBudget::new(store.clone())).build().unwrap();
        for worker in vec![worker; 8] {
            tokio::spawn(async move {
                loop {
                    let request =
                        Request::get("/api/data/v9.2/WhoAmI").body(Body::empty()).unwrap();
                    worker.send(request).await.unwrap();
                }
            });
        }
    }
    sleep(Duration::from_secs(20)).await;
    let before = emulator.usage().executed;
    sleep(Duration::from_secs(10)).await;
    let per_second = (emulator.usage().executed - before) / 10;
    assert!(per_second >= 80, "{per_second} of the backend's 100");
}

#[tokio::test(start_paused = true)]
async fn a_budget_for_a_day_does_not_take_the_headers_for_the_days_limit() {
    let site = Site::on_memory();
    site.emulator.set_cost(|_| Cost::millis(2900));
    let daily = Budget::learned().requests(40_000).window(Duration::from_secs(24 * 3600));
    let worker = site.worker(site.settings().concurrency(3).budget(daily)).await;
    let read = async |_| {
        let request = Request::get("/api/data/v9.2/WhoAmI").extension(Priority::Background);
        worker.send(request.body(Body::empty()).unwrap()).await.unwrap();
    };
    let job = stream::iter(0..600).for_each_concurrent(4, read);
    timeout(Duration::from_secs(1000), job).await.unwrap();
}
