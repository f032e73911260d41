//! Sizes the limit for all workers, from this one's latencies and everyone's load.

use super::link::Link;
use crate::{
    Priority,
    limit::{Gradient, Load, Sample, Sizing},
    shared::{
        Scope,
        record::{Millis, Outlook},
    },
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

/// The time over which the worker's load is averaged, in seconds.
const LOAD_MEMORY: f64 = 20.0;

type Links = BTreeMap<Scope, Link>;

pub(super) struct Adviser {
    gradient: Gradient,
    samples: u64,
    pub(super) hint: Option<usize>,
    load: f64,
    load_as_of: Option<Instant>,
    last_time_refusal: Option<Millis>,
    /// How long abandoned calls run on, and when that was worked out.
    pub(super) hold: Option<(Duration, Instant)>,
}

impl Adviser {
    pub(super) fn new() -> Self {
        let gradient = Gradient::new();
        Self {
            gradient,
            samples: 0,
            hint: None,
            load: 0.0,
            load_as_of: None,
            last_time_refusal: None,
            hold: None,
        }
    }

    /// Returns the number of the call.
    pub(super) fn sent(&mut self, links: &Links, now: Instant) -> u64 {
        self.samples += 1;
        self.gradient.sent(&self.load(links, now), self.samples);
        self.samples
    }

    pub(super) fn ended(&mut self, links: &Links, sample: &Sample, now: Instant) {
        let load = self.load(links, now);
        self.gradient.sees((own_calls(links) + 1) as f64 / load.total_in_flight as f64);
        self.gradient.ended(&load, sample);
    }

    /// The worker's mean calls in flight, in tenths. It is coarse, since a change costs a write.
    pub(super) fn own_load(&mut self, links: &Links, now: Instant) -> u32 {
        let elapsed = self.load_as_of.replace(now).map_or(0.0, |then| (now - then).as_secs_f64());
        self.load += (own_calls(links) as f64 - self.load) * (elapsed / LOAD_MEMORY).min(1.0);
        (self.load * 10.0) as u32
    }

    /// The limits for interactive and for other work as one identity.
    pub(super) fn advise(&mut self, links: &Links, scope: Scope, now: Instant) -> [usize; 2] {
        let refusals =
            links.values().filter_map(|link| Some(link.heard.as_ref()?.record.lesson(1)?.at));
        let latest = refusals.max();
        if latest > self.last_time_refusal {
            self.last_time_refusal = latest;
            self.gradient.spare_time(now);
        }
        let load = self.load(links, now);
        let (most, total) = (self.gradient.most_each(&load), self.gradient.total_for(&load));
        let sharers = || links.iter().filter(|&(&other, link)| other == scope || link.is_usable());
        let (count, place) =
            (sharers().count(), sharers().take_while(|&(&other, _)| other != scope).count());
        [most, (total / count + usize::from(place < total % count)).clamp(1, most)]
    }

    fn load(&self, links: &Links, now: Instant) -> Load {
        let in_use = links.values().filter_map(|link| Some(link.heard.as_ref()?.record.in_use()));
        let in_flight = in_use.sum::<usize>().max(1);
        Load {
            identity: 0,
            in_flight,
            total_in_flight: in_flight,
            identities: links.len(),
            hint: self.hint,
            priority: Priority::Normal,
            now,
        }
    }
}

/// The first scope explores while another has room for interactive work. Workers that have the same
/// identities agree on that without asking.
pub(super) fn outlook(links: &Links, scope: Scope) -> Outlook {
    let heard = || links.iter().filter_map(|(&scope, link)| Some((scope, link.heard.as_ref()?)));
    let budgets = |which: usize| heard().map(|(_, heard)| heard.record.budgets()[which]).max();
    let is_serving = |(other, heard): (Scope, &super::link::Heard)| {
        other != scope && heard.pause_end().is_none() && !heard.record.orders.is_held
    };
    Outlook {
        budgets: [0, 1].map(|which| budgets(which).unwrap_or(u64::MAX)),
        explores: links.keys().next() == Some(&scope) && heard().any(is_serving),
    }
}

fn own_calls(links: &Links) -> usize {
    links.values().map(|link| link.grants().count()).sum()
}
