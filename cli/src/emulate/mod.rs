//! `dvtower emulate`: serves the emulator until it is stopped.

mod fault;

use crate::{say, signals};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dataverse_emulator::{Emulator, Fault, Profile, Switch};
use std::{
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};
use tower::BoxError;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The limits of the environment
    #[arg(long, default_value = "sandbox", value_parser = ["sandbox", "production", "harsh"])]
    profile: String,
    /// How many application users to make
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=26))]
    identities: u8,
    /// Allow each user this many requests in a window, on each web server
    #[arg(long, value_name = "N")]
    requests: Option<usize>,
    /// The length of the window. Shorten it to see pauses end
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    window: u64,
    /// Also serve the tables that `dvtower schema` has saved in this file
    #[arg(long, value_name = "FILE")]
    schema: Vec<PathBuf>,
    /// Inject a fault, such as 503,method=POST,after-commit,every=10
    #[arg(long, value_parser = fault::parse, long_help = fault::HELP)]
    fault: Vec<Fault>,
    /// Change one of the emulator's assumptions
    #[arg(long, value_name = "NAME", value_parser = switch_parser())]
    switch: Vec<Switch>,
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let profile = match &*options.profile {
        "production" => Profile::production(),
        "harsh" => Profile::harsh(),
        _ => Profile::sandbox(),
    };
    let (requests, window) =
        (options.requests.unwrap_or(profile.requests), Duration::from_secs(options.window));
    let emulator = Emulator::new(Profile { requests, window, ..profile });
    emulator.keep_calls(0);
    emulator.set_time(SystemTime::now());
    for path in &options.schema {
        add_schema(&emulator, path).map_err(crate::whole_file::about(path))?;
    }
    for fault in options.fault {
        emulator.inject(fault);
    }
    for switch in options.switch {
        emulator.switch_on(switch);
    }
    let (server, stop) = (emulator.serve_https().await?, signals::stop()?);
    let mut certificate = tempfile::Builder::new().prefix("dvtower-").suffix(".pem").tempfile()?;
    certificate.write_all(server.certificate_pem().as_bytes())?;

    let url = server.url();
    for name in ('A'..='Z').take(options.identities.into()) {
        let identity = emulator.add_user(&name.to_string()).connection_string(url);
        say(format_args!("export DATAVERSE_CONNECTION_STRING_{name}='{identity}'"));
    }
    say(format_args!("export AZURE_AUTHORITY_HOST='{url}'"));
    say(format_args!(
        "export SSL_CERT_FILE='{}'",
        certificate.path().display().to_string().replace('\'', r"'\''")
    ));
    say(
        "# Paste these in another shell. While SSL_CERT_FILE is set, that shell trusts only the emulator.",
    );
    stop.await;
    Ok(())
}

fn add_schema(emulator: &Emulator, path: &Path) -> Result<(), BoxError> {
    // PowerShell's `>` writes UTF-16, with a byte order mark that this follows.
    let bytes = std::fs::read(path)?;
    Ok(emulator.add_schema(&encoding_rs::UTF_8.decode(&bytes).0)?)
}

fn switch_parser() -> impl TypedValueParser<Value = Switch> {
    PossibleValuesParser::new(Switch::ALL.iter().map(|switch| switch.name())).try_map(|name| {
        Switch::ALL.iter().copied().find(|switch| switch.name() == name).ok_or("no such switch")
    })
}
