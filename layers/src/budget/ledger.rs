//! Sums over a sliding window.

use crate::Priority;
use serde::{Deserialize, Serialize};
use std::{array, collections::VecDeque, time::Duration};

/// A time on an account's own clock, or a length of time, in milliseconds.
pub(crate) type Millis = u64;

/// An amount of each thing that is budgeted: requests, and milliseconds of execution.
pub(crate) type Amounts = [u64; 2];
pub(crate) const REQUESTS: usize = 0;
pub(crate) const TIME: usize = 1;

/// One value for each priority, the most urgent first.
pub(crate) type ByPriority<T> = [T; Priority::ALL.len()];

/// When a bucket leaves the window, and what is in it.
type Bucket = (Millis, ByPriority<Amounts>);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "VecDeque<Bucket>", into = "VecDeque<Bucket>")]
pub(crate) struct Ledger {
    /// The oldest first.
    buckets: VecDeque<Bucket>,
    totals: ByPriority<Amounts>,
}

impl Ledger {
    pub(super) fn add(&mut self, expires: Millis, priority: Priority, amounts: Amounts) {
        let at = self.buckets.partition_point(|&(other, _)| other < expires);
        if self.buckets.get(at).is_none_or(|&(other, _)| other != expires) {
            self.buckets.insert(at, (expires, Default::default()));
        }
        for spent in [&mut self.buckets[at].1, &mut self.totals] {
            spent[priority as usize] = sum([spent[priority as usize], amounts]);
        }
    }

    pub(super) fn expire(&mut self, now: Millis) {
        while let Some((_, spent)) = self.buckets.pop_front_if(|(expires, _)| *expires <= now) {
            let totals = self.totals.as_flattened_mut();
            for (total, &amount) in totals.iter_mut().zip(spent.as_flattened()) {
                *total = total.saturating_sub(amount);
            }
        }
    }

    /// Keeps the fuller of each two buckets. `time` converts from the clock of `other`.
    pub(super) fn merge(&mut self, other: &Self, time: impl Fn(Millis) -> Millis) {
        let mut buckets = self.buckets.clone();
        buckets.extend(other.buckets.iter().map(|&(expires, spent)| (time(expires), spent)));
        let mut buckets = Vec::from(buckets);
        buckets.sort_by_key(|&(expires, spent)| (expires, std::cmp::Reverse(sum(spent))));
        buckets.dedup_by_key(|&mut (expires, _)| expires);
        *self = VecDeque::from(buckets).into();
    }

    pub(crate) fn total(&self) -> Amounts {
        sum(self.totals)
    }

    /// What the priorities that are more urgent than this one have spent.
    pub(super) fn total_above(&self, priority: Priority) -> Amounts {
        sum(self.totals[..priority as usize].iter().copied())
    }

    /// What will have left the window by then.
    pub(super) fn leaving_by(&self, at: Millis) -> Amounts {
        let buckets = self.buckets.iter().take_while(|&&(expires, _)| expires <= at);
        sum(buckets.flat_map(|&(_, spent)| spent))
    }

    /// What will still be in the window then.
    pub(super) fn leaving_after(&self, at: Millis) -> Amounts {
        let buckets = self.buckets.iter().rev().take_while(|&&(expires, _)| expires > at);
        sum(buckets.flat_map(|&(_, spent)| spent))
    }

    /// When the latest spending of this priority leaves the window.
    pub(super) fn last_expiry(&self, priority: Priority) -> Option<Millis> {
        let has_spent = |(_, spent): &&Bucket| spent[priority as usize] != [0; 2];
        self.buckets.iter().rfind(has_spent).map(|&(expires, _)| expires)
    }

    pub(crate) fn next_expiry(&self) -> Option<Millis> {
        self.buckets.front().map(|&(expires, _)| expires)
    }
}

impl From<VecDeque<Bucket>> for Ledger {
    fn from(buckets: VecDeque<Bucket>) -> Self {
        let totals = array::from_fn(|priority| sum(buckets.iter().map(|(_, all)| all[priority])));
        Self { buckets, totals }
    }
}

impl From<Ledger> for VecDeque<Bucket> {
    fn from(ledger: Ledger) -> Self {
        ledger.buckets
    }
}

fn sum(amounts: impl IntoIterator<Item = Amounts>) -> Amounts {
    amounts.into_iter().fold([0; 2], |a, b| array::from_fn(|i| a[i].saturating_add(b[i])))
}

/// Rounds up, and stays far from overflow.
pub(crate) fn millis(duration: Duration) -> Millis {
    duration.as_micros().div_ceil(1000).min(1 << 48) as u64
}
