//! Four workers import as the same application user: first each on its own, then sharing one budget.
//!
//! Each worker has a stack of its own, as separate processes would. Those would set
//! `DATAVERSE_SHARED_BUDGET` to `sqlite:PATH` or `redis://HOST`, and change no code.

use dataverse_emulator::{Cost, Emulator, Profile, Usage};
use dataverse_tower::{
    Dataverse, Transport, api,
    shared::{MemoryStore, SharedBudget},
};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};

use tokio::time::Instant;
use tower::BoxError;

const WORKERS: usize = 4;
const CALLS_EACH: usize = 250;

// The emulator runs in virtual time here, so that pauses of minutes pass at once.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<(), BoxError> {
    println!(
        "{WORKERS} workers each send {CALLS_EACH} calls of 2.9 s to the emulator's harshest profile.\n"
    );
    println!("workers      minutes  most in flight  throttled");

    for (name, store) in [("independent", None), ("sharing", Some(MemoryStore::new()))] {
        let started = Instant::now();
        let Usage { peak_in_flight, refused, .. } = import(store).await?;
        let minutes = started.elapsed().as_secs_f64() / 60.0;
        println!("{name:<12} {minutes:>7.1}  {peak_in_flight:>14}  {refused:>9}");
    }
    Ok(())
}

async fn import(store: Option<MemoryStore>) -> Result<Usage, BoxError> {
    let emulator = Emulator::new(Profile::harsh());
    emulator.set_cost(|call| if call.method == "POST" { Cost::millis(2900) } else { Cost::LOOKUP });
    let identity = emulator.add_user("importer").connection_string(&emulator.url());

    let work = (0..WORKERS).map(async |_| {
        let mut builder = Dataverse::builder().connection_string("importer", &identity);
        if let Some(store) = store.clone() {
            builder = builder.shared_budget(SharedBudget::new(store));
        }
        let builder =
            builder.transport(Transport::new(emulator.clone())).authority_host(&emulator.url());
        Ok::<_, BoxError>(send_all(builder.build()?.client()).await?)
    });
    try_join_all(work).await?;
    match emulator.rows("accounts").len() == WORKERS * CALLS_EACH {
        true => Ok(emulator.usage()),
        false => Err("the emulator does not hold one row for each call".into()),
    }
}

async fn send_all(client: api::Client) -> Result<(), api::Error> {
    let create = |_| client.create("accounts", &serde_json::json!({})).into_future();
    stream::iter(0..CALLS_EACH)
        .map(create)
        .buffer_unordered(64)
        .try_for_each(async |_| Ok(()))
        .await
}
