use crate::{say, signals};
use dataverse_emulator::{Emulator, Profile};
use std::{io::Write, time::Duration};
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
    emulator.set_time(std::time::SystemTime::now());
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
