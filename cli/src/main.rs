//! `dvtower`: thin commands over the `dataverse-tower` library.

#![forbid(unsafe_code)]

mod budget;
mod check;
mod emulate;
mod export;
mod proxy;
mod schema;
mod signals;
mod source;
mod whole_file;

use clap::Parser;
use std::{io::Write, process::ExitCode};
use tower::BoxError;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Gets the most work through Microsoft Dataverse's per-user limits.
///
/// Identities come from DATAVERSE_CONNECTION_STRING and DATAVERSE_CONNECTION_STRING_*, or from
/// --config.
#[derive(Parser)]
#[command(name = "dvtower", version)]
enum Command {
    /// Signs each identity in and calls WhoAmI. Changes nothing, except with --conformance.
    Check(check::Options),
    /// Forwards the Web API through the recommended stack.
    Proxy(proxy::Options),
    /// Copies a table, or what has changed in it, to a file.
    Export(export::Options),
    /// Shows and steers the workers that share a budget.
    Budget(budget::Options),
    /// Saves the definitions of tables, for `emulate --schema`.
    Schema(schema::Options),
    /// Serves the emulator, and prints the variables that lead to it.
    Emulate(emulate::Options),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Check(options) => block_on(check::run(options)),
        Command::Proxy(options) => proxy::run(&options),
        Command::Export(options) => block_on(export::run(options)),
        Command::Budget(options) => block_on(budget::run(options)),
        Command::Schema(options) => block_on(schema::run(options)),
        Command::Emulate(options) => block_on(emulate::run(options)),
    };
    result.map_or_else(
        |error| {
            eprintln!("dvtower: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// One thread forwards far more than Dataverse takes, and spends no time on handing work over.
fn block_on(command: impl Future<Output = Result<(), BoxError>>) -> Result<(), BoxError> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// Prints a line. A reader that has gone, such as `head`, is no error.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
