//! Reads a `--fault`, such as `503,method=POST,after-commit,every=10`.

use dataverse_emulator::{Fault, Limit};
use std::{
    num::NonZeroUsize,
    str::FromStr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

pub(super) const HELP: &str = "\
Inject a fault: a kind, and then any options, with commas between

Kinds: a status such as 503, throttle=SECONDS, slow=DURATION, reset, hang, cut-off, deadlock, web-page
Which requests: method=POST, path=TEXT, user=A, in-batch, token
How often: times=N (default 1), every=N, always
after-commit lets the request run, and loses only its answer

Example: --fault 503,method=POST,after-commit,every=10";

pub(super) fn parse(text: &str) -> Result<Fault, String> {
    let mut items = text.split(',').map(|item| {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        (name.trim(), value.trim())
    });
    let mut fault = kind(items.next().unwrap_or_default())?;
    let mut every = None;
    for (name, value) in items {
        let owned = value.to_owned();
        fault = match (name, value.is_empty()) {
            ("method", false) => {
                fault.when(move |call| call.method.as_str().eq_ignore_ascii_case(&owned))
            }
            ("path", false) => fault.when(move |call| call.uri.path().contains(&owned)),
            ("user", false) => fault.for_user(&value.to_uppercase()),
            ("in-batch", true) => fault.in_batch(),
            ("token", true) => fault.at_token_endpoint(),
            ("after-commit", true) => fault.after_commit(),
            ("always", true) => fault.always(),
            ("times", _) => fault.times(number(name, value)?),
            ("every", _) => {
                every = Some(number::<NonZeroUsize>(name, value)?);
                fault.times(usize::MAX)
            }
            _ => return Err(format!("`{name}` is no option of a fault in that form; see --help")),
        };
    }
    // Last, so that it counts only the requests that meet the other conditions.
    if let Some(every) = every {
        let seen = AtomicUsize::new(0);
        fault = fault.when(move |_| (seen.fetch_add(1, Relaxed) + 1) % every == 0);
    }
    Ok(fault)
}

fn kind((name, value): (&str, &str)) -> Result<Fault, String> {
    Ok(match (name, name.parse()) {
        (_, Ok(status @ 400..600)) => Fault::status(status),
        ("throttle", _) => Fault::throttle(Limit::Requests, number(name, value)?),
        ("slow", _) => Fault::slow(
            humantime::parse_duration(value).map_err(|_| "`slow` needs a time, as in slow=2s")?,
        ),
        ("reset", _) => Fault::reset(),
        ("hang", _) => Fault::hang(),
        ("cut-off", _) => Fault::cut_off(),
        ("deadlock", _) => Fault::deadlock(),
        ("web-page", _) => Fault::web_page(),
        _ => return Err(format!("`{name}` is no kind of fault; see --help")),
    })
}

fn number<T: FromStr>(name: &str, value: &str) -> Result<T, String> {
    value.parse().map_err(|_| format!("`{name}` needs a whole number, as in {name}=5"))
}
