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

const METHODS: [&str; 5] = ["GET", "POST", "PATCH", "PUT", "DELETE"];

pub(super) fn parse(text: &str) -> Result<Fault, String> {
    let mut items = text.split(',').map(|item| {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        (name.trim(), value.trim())
    });
    let first = items.next().unwrap_or_default();
    let has_response = !matches!(first.0, "slow" | "reset" | "hang" | "cut-off");
    let (mut fault, mut every, mut times) = (kind(first)?, None, None);
    for (name, value) in items {
        let owned = value.to_owned();
        fault = match (name, value.is_empty()) {
            ("method", _) if METHODS.iter().any(|method| method.eq_ignore_ascii_case(value)) => {
                fault.when(move |call| call.method.as_str().eq_ignore_ascii_case(&owned))
            }
            ("path", false) => fault.when(move |call| call.uri.to_string().contains(&owned)),
            ("user", false) => fault.for_user(&value.to_uppercase()),
            ("in-batch", true) if has_response => fault.in_batch(),
            ("in-batch", true) => {
                return Err(format!("`{}` can only strike a whole request", first.0));
            }
            ("token", true) => fault.at_token_endpoint(),
            ("after-commit", true) => fault.after_commit(),
            ("always", true) => fault.always(),
            ("times", _) => fault.times(times.insert(number::<NonZeroUsize>(name, value)?).get()),
            ("every", _) => {
                every = Some(number::<NonZeroUsize>(name, value)?);
                fault.times(times.map_or(usize::MAX, NonZeroUsize::get))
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
    value.parse().map_err(|_| format!("`{name}` needs a whole number above 0, as in {name}=5"))
}
