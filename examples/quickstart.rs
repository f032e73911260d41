//! Imports the same rows through one identity and through three, against the emulator.
//!
//! With `DATAVERSE_CONNECTION_STRING` set, it only calls `WhoAmI` on that environment.

mod support;

use dataverse_tower::{Body, Dataverse};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Request;
use indicatif::{ProgressBar, ProgressStyle};
use support::{Demo, REQUESTS_PER_SECOND};
use tokio::time::Instant;
use tower::BoxError;

const ROWS: usize = 1200;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let has_environment = std::env::vars_os().any(|(name, value)| {
        name.to_string_lossy().starts_with("DATAVERSE_CONNECTION_STRING") && !value.is_empty()
    });
    if has_environment { check_environment().await } else { compare().await }
}

async fn check_environment() -> Result<(), BoxError> {
    let dataverse = Dataverse::from_env()?;
    for identity in dataverse.warm_up().await? {
        let (name, user, latency) = (identity.identity, identity.user_id, identity.latency);
        let hint = dataverse.pool().snapshot().identity(&name).and_then(|i| i.signals.hint);
        let hint = hint.map_or("none".to_owned(), |hint| hint.to_string());
        println!("{name}: user {user}, WhoAmI in {latency:.0?}, parallelism hint {hint}");
    }
    println!("Only read-only calls were made.");
    Ok(())
}

async fn compare() -> Result<(), BoxError> {
    println!("The emulator allows each application user {REQUESTS_PER_SECOND} requests a second.");
    let demo = Demo::start().await?;
    let mut table = vec!["identities  seconds  rows/s  throttled  failed".to_owned()];
    for identities in [&["solo"][..], &["first", "second", "third"]] {
        println!("Creating {ROWS} accounts as {}...", identities.join(", "));
        let dataverse = demo.builder(identities).build()?;
        dataverse.warm_up().await?;

        let started = Instant::now();
        import(&dataverse).await?;
        let seconds = started.elapsed().as_secs_f64();
        dataverse.shutdown().await;

        let metrics = dataverse.metrics();
        table.push(format!(
            "{:>10}  {seconds:>7.1}  {:>6.0}  {:>9}  {:>6}",
            identities.len(),
            ROWS as f64 / seconds,
            metrics.throttles.values().sum::<u64>(),
            metrics.http_errors + metrics.not_sent + metrics.unknown,
        ));
    }
    println!("\n{}\n", table.join("\n"));
    demo.expect_accounts(2 * ROWS)
}

async fn import(dataverse: &Dataverse) -> Result<(), BoxError> {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed}")?;
    let progress = ProgressBar::new(ROWS as u64).with_style(style);
    let create = async |number| {
        let request = Request::post("/api/data/v9.2/accounts")
            .header("content-type", "application/json")
            .body(Body::from(format!(r#"{{"name":"Customer {number}"}}"#)))?;
        dataverse.send(request).await?;
        progress.inc(1);
        // A bar is drawn only on a terminal.
        if progress.is_hidden() && progress.position().is_multiple_of(300) {
            println!("  {}/{ROWS}", progress.position());
        }
        Ok::<_, BoxError>(())
    };
    stream::iter(0..ROWS).map(create).buffer_unordered(256).try_collect::<()>().await?;
    progress.finish();
    Ok(())
}
