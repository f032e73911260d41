mod routes;
mod server;
mod telemetry;

use crate::{say, signals, source::Source};
use dataverse_tower::{BatchLayer, Dataverse, ThrottleRetryLayer, proxy::Proxy};
use routes::Sidecar;
use server::Server;
use std::{env, num::NonZeroUsize, path::PathBuf, time::Duration};
use telemetry::Telemetry;
use tower::BoxError;

const MIB: usize = 1024 * 1024;

/// How long callers have to read their last responses.
const LAST_READS: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    after_help = "Callers send `Authorization: Bearer` with the key in DVTOWER_KEY. If that is not set, a key is made and printed."
)]
pub(crate) struct Options {
    #[command(flatten)]
    source: Source,
    /// The address to listen on. Port 0 picks a free one. Off loopback, TLS is required
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: String,
    /// Fix the calls in flight for each identity; with --shared, across processes
    #[arg(long, value_name = "N")]
    max_concurrency: Option<NonZeroUsize>,
    /// Pack requests that are waiting anyway into $batch calls
    #[arg(long)]
    batch: bool,
    /// Share limits with other processes, through sqlite:PATH or redis://HOST
    #[arg(long, value_name = "URL")]
    shared: Option<String>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Answer 429 to a request that is still unsent after this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    queue_timeout: Duration,
    /// Answer 504 to a write that has no answer this long after it arrived
    #[arg(long, value_name = "SECONDS", default_value = "110", value_parser = seconds)]
    write_timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .trim_end_matches('s')
        .parse()
        .ok()
        .filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds, up to 86400")
}

/// The exporters block, so they are set up and shut down outside the runtime.
pub(crate) fn run(options: &Options) -> Result<(), BoxError> {
    let telemetry = Telemetry::start()?;
    let result = crate::block_on(serve(options, &telemetry));
    telemetry.shut_down();
    result
}

async fn serve(options: &Options, telemetry: &Telemetry) -> Result<(), BoxError> {
    let dataverse = stack(options, telemetry)?;
    let server =
        Server::bind(&options.listen, options.tls_cert.as_deref().zip(options.tls_key.as_deref()))
            .await?;
    let given_key = env::var_os("DVTOWER_KEY").filter(|key| !key.is_empty());
    let key = given_key.as_ref().map_or_else(
        || uuid::Uuid::new_v4().simple().to_string(),
        |key| key.to_string_lossy().into_owned(),
    );
    let proxy =
        Proxy::new(dataverse.clone(), &key).map_err(|error| format!("DVTOWER_KEY: {error}"))?;
    let proxy = proxy.queue_timeout(options.queue_timeout).write_timeout(options.write_timeout);
    let sidecar = Sidecar {
        proxy: if server.has_tls() { proxy.behind_tls() } else { proxy },
        dataverse: dataverse.clone(),
        source: options.source.clone(),
        registry: telemetry.registry(),
        is_public: !server.is_on_loopback(),
    };
    let (stop, reloading) = (signals::stop()?, sidecar.clone());
    signals::on_hangup(move || {
        let sidecar = reloading.clone();
        tokio::spawn(async move { sidecar.reload().await });
    })?;

    say(format_args!("listening on {}", server.url()));
    if given_key.is_none() {
        say(format_args!("DVTOWER_KEY={key}"));
    }
    let connections = server.serve_until(sidecar.routes(), stop).await;

    tracing::info!("draining");
    let (in_flight, closed) = (dataverse.shutdown(), tokio::spawn(connections.shutdown()));
    let drained = async {
        in_flight.await;
        drop(tokio::time::timeout(LAST_READS, closed).await);
    };
    tokio::select! {
        _ = tokio::time::timeout(options.write_timeout + LAST_READS, drained) => Ok(()),
        () = signals::stop()? => Err("stopped a second time, with calls in flight".into()),
    }
}

/// Each waiting request holds a connection and a body, so the sidecar bounds them.
const MAX_WAITING: usize = 10_000;

fn stack(options: &Options, telemetry: &Telemetry) -> Result<Dataverse, BoxError> {
    let mut config = options.source.read()?;
    config.shared_budget = options.shared.clone().or(config.shared_budget);
    // Less than the library's, so that the sidecar's memory stays small.
    let retry = ThrottleRetryLayer::new().replay_buffer(12 * MIB, 12 * MIB);
    let mut builder = (Dataverse::builder().config(config).meter(telemetry.meter()).retry(retry))
        .balancer(|balancer| balancer.max_waiting(MAX_WAITING));
    if let Some(limit) = options.max_concurrency {
        builder = builder.concurrency(limit.get());
    }
    if options.batch {
        builder = builder.batch(BatchLayer::new());
    }
    Ok(builder.build()?)
}
