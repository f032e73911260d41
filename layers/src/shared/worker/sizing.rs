//! Sizes the limit for all workers, from the calls of all as the records show them.

use super::link::Link;
use crate::{
    Priority,
    classify::Verdict,
    limit::{Auto, Load, Sample, Sizing},
    shared::{
        Scope,
        record::{Answer, Class, Millis, Outlook, Record, TIME},
    },
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

/// The time over which the worker's load is averaged, in seconds.
const LOAD_MEMORY: f64 = 20.0;

/// Calls in flight that no backend queues.
const FEW: usize = 8;

type Links = BTreeMap<Scope, Link>;

#[derive(Default)]
pub(super) struct SharedSizing {
    sizing: Auto,
    /// The number that each call in flight has among the samples, by its scope and serial.
    in_flight: BTreeMap<(Scope, u64), (u64, Class)>,
    samples: u64,
    identities: usize,
    pub(super) hint: Option<usize>,
    load: f64,
    load_as_of: Option<Instant>,
    last_time_refusal: Option<Millis>,
    /// How long abandoned calls run on, and when that was worked out.
    pub(super) hold: Option<(Duration, Instant)>,
}

impl SharedSizing {
    /// Takes in the calls that have started and ended since the record had `known` serials.
    pub(super) fn observe(&mut self, scope: Scope, record: &Record, known: u64, now: Instant) {
        let slots =
            record.workers.iter().flat_map(|worker| &worker.slots).filter(|slot| !slot.is_draining);
        let running: BTreeMap<_, _> = slots.map(|slot| (slot.serial, slot.class)).collect();
        let tracked = self.in_flight.range((scope, 0)..=(scope, u64::MAX)).map(|(&call, _)| call);
        for call in tracked.filter(|(_, serial)| !running.contains_key(serial)).collect::<Vec<_>>()
        {
            self.ended(call, record.answers.iter().find(|answer| answer.serial == call.1), now);
        }
        for (&serial, &class) in running.range(known.saturating_add(1)..) {
            self.sent((scope, serial), class, now);
        }
        for answer in record.answers.iter().filter(|answer| answer.serial > known) {
            self.sent((scope, answer.serial), answer.class, now);
            self.ended((scope, answer.serial), Some(answer), now);
        }

        let refusal = record.observed(TIME).map(|observed| observed.at);
        if refusal > self.last_time_refusal {
            self.last_time_refusal = refusal;
            self.sizing.note_time_limit(now);
        }
    }

    fn sent(&mut self, call: (Scope, u64), class: Class, now: Instant) {
        self.samples += 1;
        // What another scope's record last showed may have ended since, and must not hide a lull.
        let is_lull =
            self.in_flight.len() < FEW && self.in_flight.keys().all(|&(scope, _)| scope != call.0);
        self.in_flight.insert(call, (self.samples, class));
        let load = self.load(class, now);
        let load = if is_lull { Load { in_flight: 1, total_in_flight: 1, ..load } } else { load };
        self.sizing.sent(&load, self.samples);
    }

    fn ended(&mut self, call: (Scope, u64), answer: Option<&Answer>, now: Instant) {
        let Some(&(attempt, class)) = self.in_flight.get(&call) else { return };
        let (load, latency) =
            (self.load(class, now), Duration::from_millis(answer.map_or(0, |answer| answer.took)));
        let sample = Sample {
            attempt,
            sent: now.checked_sub(latency).unwrap_or(now),
            in_flight_when_sent: 0,
            latency,
            parts: answer.map_or(1, |answer| answer.parts.max(1).into()),
            verdict: answer.map(|_| Verdict::Answered),
        };
        self.sizing.ended(&load, &sample);
        self.in_flight.remove(&call);
    }

    /// The worker's mean calls in flight, in tenths. It is coarse, since a change costs a write.
    pub(super) fn own_load(&mut self, links: &Links, now: Instant) -> u32 {
        let calls: usize = links.values().map(|link| link.grants().count()).sum();
        let elapsed = self.load_as_of.replace(now).map_or(0.0, |then| (now - then).as_secs_f64());
        self.load += (calls as f64 - self.load) * (elapsed / LOAD_MEMORY).min(1.0);
        (self.load * 10.0) as u32
    }

    /// The limits for interactive and for other work as one identity.
    pub(super) fn suggest_limits(
        &mut self,
        links: &Links,
        scope: Scope,
        now: Instant,
    ) -> [usize; 2] {
        self.identities = links.len();
        let (most, total) = self.sizing.sizes(&self.load(Class::Other, now));
        let sharers =
            || links.iter().filter(|&(&other, link)| other == scope || link.is_usable(now));
        let (count, place) =
            (sharers().count(), sharers().take_while(|&(&other, _)| other != scope).count());
        [most, (total / count + usize::from(place < total % count)).clamp(1, most)]
    }

    fn load(&self, class: Class, now: Instant) -> Load {
        Load {
            identity: 0,
            in_flight: self.in_flight.len(),
            total_in_flight: self.in_flight.len(),
            identities: self.identities,
            hint: self.hint,
            priority: if class == Class::Interactive {
                Priority::Interactive
            } else {
                Priority::Normal
            },
            now,
        }
    }
}

/// The first scope explores while another serves interactive work. Workers that have the same
/// identities agree on that without asking.
pub(super) fn outlook(links: &Links, scope: Scope, now: Instant) -> Outlook {
    let in_use = || links.iter().filter(|(_, link)| link.is_active(now));
    let heard = || in_use().filter_map(|(&scope, link)| Some((scope, link.heard.as_ref()?)));
    let budgets = |which: usize| heard().map(|(_, heard)| heard.record.budgets()[which]).max();
    let mut others = heard().filter(|&(other, _)| other != scope).map(|(_, heard)| heard);
    Outlook {
        budgets: std::array::from_fn(|which| budgets(which).unwrap_or(u64::MAX)),
        explores: in_use().next().is_some_and(|(&first, _)| first == scope)
            && others.any(|heard| {
                !heard.is_closed(now) && heard.record.had_interactive_within(heard.record.window())
            }),
    }
}
