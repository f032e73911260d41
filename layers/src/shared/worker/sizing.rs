//! Sizes the limit for all workers, from the calls of all as the records show them.

use super::link::{Heard, Link};
use crate::{
    Priority,
    admission::GateContext,
    budget::{ByPriority, Millis, Outlook, TIME},
    classify::Verdict,
    limit::{Auto, Load, Sample, Sizing},
    shared::{Scope, record::Answer},
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::Instant;

/// The time over which the worker's load is averaged, in seconds.
const LOAD_MEMORY: f64 = 20.0;

/// The number of looks at the store over which the slots in handover are averaged.
const HANDOVER_MEMORY: f64 = 32.0;

/// Calls in flight that no backend queues.
const FEW: usize = 8;

type Links = BTreeMap<Scope, Link>;

#[derive(Default)]
pub(super) struct SharedSizing {
    sizing: Auto,
    /// The number that each call in flight has among the samples, by its scope and serial.
    in_flight: BTreeMap<(Scope, u64), (u64, Priority)>,
    samples: u64,
    identities: usize,
    most_urgent: Priority,
    pub(super) hint: Option<usize>,
    /// The mean number of slots that are free only because their next worker has yet to look.
    in_handover: f64,
    load: f64,
    load_as_of: Option<Instant>,
    last_time_refusal: Option<Millis>,
    /// How long abandoned calls run on, and when that was worked out.
    pub(super) hold: Option<(Duration, Instant)>,
}

impl SharedSizing {
    /// Takes in the calls that have started and ended since the record had `known` serials.
    pub(super) fn observe(&mut self, scope: Scope, heard: &Heard, known: u64, now: Instant) {
        let record = &*heard.record;
        if let Some(slots) = heard.view.in_handover {
            self.in_handover += (slots as f64 - self.in_handover) / HANDOVER_MEMORY;
        }
        let slots =
            record.workers.iter().flat_map(|worker| &worker.slots).filter(|slot| !slot.is_draining);
        let running: BTreeMap<_, _> = slots.map(|slot| (slot.serial, slot.priority)).collect();
        let tracked = self.in_flight.range((scope, 0)..=(scope, u64::MAX)).map(|(&call, _)| call);
        for call in tracked.filter(|(_, serial)| !running.contains_key(serial)).collect::<Vec<_>>()
        {
            self.ended(
                call,
                record.answers.iter().find(|Answer(serial, ..)| *serial == call.1),
                now,
            );
        }
        for (&serial, &priority) in running.range(known.saturating_add(1)..) {
            self.sent((scope, serial), priority, now);
        }
        for answer @ &Answer(serial, priority, ..) in &record.answers {
            if serial > known {
                self.sent((scope, serial), priority, now);
                self.ended((scope, serial), Some(answer), now);
            }
        }

        let refusal = record.account.refusal(TIME).map(|refusal| refusal.at);
        if refusal > self.last_time_refusal {
            self.last_time_refusal = refusal;
            self.sizing.note_time_limit(now);
        }
    }

    fn sent(&mut self, call: (Scope, u64), priority: Priority, now: Instant) {
        self.samples += 1;
        // What another scope's record last showed may have ended since, and must not hide a lull.
        let is_lull =
            self.in_flight.len() < FEW && self.in_flight.keys().all(|&(scope, _)| scope != call.0);
        self.in_flight.insert(call, (self.samples, priority));
        let load = self.load(priority, now);
        let load = if is_lull { Load { in_flight: 1, total_in_flight: 1, ..load } } else { load };
        self.sizing.sent(&load, self.samples);
    }

    fn ended(&mut self, call: (Scope, u64), answer: Option<&Answer>, now: Instant) {
        let Some(&(attempt, priority)) = self.in_flight.get(&call) else { return };
        let (took, weight) = answer.map_or((0, 1), |&Answer(_, _, took, weight)| (took, weight));
        let (load, latency) = (self.load(priority, now), Duration::from_millis(took));
        let sample = Sample {
            attempt,
            sent: now.checked_sub(latency).unwrap_or(now),
            in_flight_when_sent: 0,
            latency,
            parts: 1,
            weight: weight.into(),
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

    /// The limit for each priority as one identity.
    pub(super) fn suggest_limits(
        &mut self,
        links: &Links,
        scope: Scope,
        cx: &GateContext,
    ) -> ByPriority<usize> {
        let records = links.values().filter_map(|link| Some(&link.heard.as_ref()?.record));
        self.most_urgent =
            records.map(|record| record.most_urgent()).fold(cx.most_urgent(), Ord::min);
        self.identities = links.len();
        Priority::ALL.map(|priority| {
            let load = self.load(priority, cx.now);
            let is_sharer = |&(&other, link): &(&Scope, &Link)| {
                other == scope || link.is_usable(priority, cx.now)
            };
            let sharers = links.iter().filter(is_sharer);
            let (count, place) = (
                sharers.clone().count(),
                sharers.take_while(|&(&other, _)| other != scope).count(),
            );
            // An identity that its budget holds back takes no share, but its calls still count.
            let held_back =
                links.iter().filter(|link| !is_sharer(link) && link.1.is_active(cx.now));
            let taken: usize =
                held_back.filter_map(|(_, link)| Some(link.heard.as_ref()?.record.in_use())).sum();
            let total = self.sizing.max_total(&load).saturating_sub(taken);
            let share = total / count + usize::from(place < total % count);
            share
                .saturating_add(self.in_handover.round() as usize)
                .clamp(1, self.sizing.max_each(&load))
        })
    }

    fn load(&self, priority: Priority, now: Instant) -> Load {
        let (identities, hint, most_urgent) = (self.identities, self.hint, self.most_urgent);
        Load { identities, hint, priority, most_urgent, ..Load::new(self.in_flight.len(), now) }
    }
}

/// Workers that have the same identities have them in the same order, and so agree on the explorer.
pub(super) fn outlook(links: &Links, scope: Scope, now: Instant) -> Outlook {
    let in_use = links.iter().filter(|(_, link)| link.is_active(now));
    let heard = in_use.filter_map(|(&scope, link)| Some((scope, link.heard.as_ref()?)));
    Outlook::of(
        scope,
        heard.map(|(scope, heard)| (scope, &heard.record.account, !heard.is_closed(now))),
    )
}
