//! The rate of a client that knows everything, exceeds no limit, and keeps to the automatic size.

use crate::{cell::Cell, resync::CHANGED_SHARE};
use std::{collections::VecDeque, time::Duration};

const STEP_S: f64 = 0.01;

/// Treats calls as a fluid, which is sent as fast as the backend and both windows allow.
pub(crate) fn calls_per_s(cell: &Cell) -> f64 {
    if cell.scans() {
        const PAGE: usize = 5000;
        return PAGE as f64 * of_calls(&Cell { calls: cell.calls.div_ceil(PAGE), ..cell.clone() });
    }
    if cell.resyncs() {
        // It knows which rows differ, without reading.
        let calls = (cell.calls as f64 * CHANGED_SHARE).ceil() as usize;
        return calls_per_s(&Cell { workload: "rows", calls, ..cell.clone() }) / CHANGED_SHARE;
    }
    let ways = cell.as_ready_made_calls();
    ways.iter().map(|(cell, rows)| rows * of_calls(cell)).fold(0.0, f64::max)
}

/// The same for a client that batches, so that neither requests nor round trips count.
pub(crate) fn with_batches(cell: &Cell) -> f64 {
    let mut batched = cell.clone();
    batched.cost.service += Duration::from_millis(1);
    (batched.profile.requests, batched.profile.rtt) = (u32::MAX as usize, Duration::ZERO);
    calls_per_s(&batched)
}

fn of_calls(cell: &Cell) -> f64 {
    let profile = &cell.profile;
    let per_identity = profile.hint.clamp(32, 52).min(profile.concurrent * profile.servers);
    let budgets = (cell.identities as f64 - cell.outside) * profile.servers as f64;
    let mut left =
        [profile.requests as f64, profile.execution_time.as_secs_f64()].map(|one| one * budgets);
    let mut window =
        VecDeque::from(vec![[0.0; 2]; (profile.window.as_secs_f64() / STEP_S) as usize]);
    let (mut served, mut seconds) = (0.0, 0.0);

    while served < cell.calls as f64 {
        let cost = cell.cost_after(served);
        let service = cost.service.as_secs_f64();
        let by_slots = profile.slots as f64 / service;
        let by_size =
            (cell.identities * per_identity) as f64 / (service + profile.rtt.as_secs_f64());
        let freed = window.pop_front().unwrap_or_default();
        let charge = service * cost.charged;
        let by_budget = (left[0] + freed[0]).min((left[1] + freed[1]) / charge);
        let calls = (by_slots.min(by_size) * STEP_S).min(by_budget);
        let spent = [calls, calls * charge];
        left = [0, 1].map(|which| left[which] + freed[which] - spent[which]);
        window.push_back(spent);
        (served, seconds) = (served + calls, seconds + STEP_S);
    }
    served / seconds
}
