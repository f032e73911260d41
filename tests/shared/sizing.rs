//! The automatic size, when many workers share it.

use dataverse_emulator::{Cost, Emulator, Profile};
use dataverse_tower::{
    Body, Dataverse, Transport,
    shared::{MemoryStore, SharedBudget},
};
use http::Request;
use std::time::Duration;
use tokio::time::sleep;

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
