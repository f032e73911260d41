//! Draws an environment, one heavy load and some light ones.

use crate::support::profiles;
use dataverse_emulator::Profile;
use dataverse_tower::Priority;
use std::{fmt, ops::RangeInclusive};

/// The share of one identity's budget that the light loads may need together.
const LIGHT_SHARE: f64 = 0.1;

pub(crate) struct Mix {
    pub(crate) seed: u64,
    pub(crate) profile_name: &'static str,
    pub(crate) profile: Profile,
    pub(crate) identities: usize,
    pub(crate) heavy: Heavy,
    pub(crate) light: Vec<Light>,
}

/// Background work that never ends.
#[derive(Clone, Copy)]
pub(crate) enum Heavy {
    Import { row_ms: u64 },
    Writers(usize),
    SlowQueries(usize),
}

/// Groups of queries that start together, at random times.
#[derive(Clone)]
pub(crate) struct Light {
    pub(crate) name: &'static str,
    pub(crate) priority: Priority,
    pub(crate) gap_s: RangeInclusive<f64>,
    pub(crate) at_once: RangeInclusive<usize>,
    /// Queries in a row, each sent when the one before has been answered.
    pub(crate) in_a_row: usize,
    pub(crate) cost_ms: RangeInclusive<u64>,
}

impl Mix {
    pub(crate) fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (profile_name, profile) = rng.choice(profiles()).unwrap();
        let profile = Profile { slow_refusals: rng.bool(), ..profile };
        let identities = rng.usize(1..=4);
        let heavy = match rng.u8(..3) {
            0 => Heavy::Import { row_ms: rng.u64(16..=120) },
            1 => Heavy::Writers(rng.usize(80..=120)),
            _ => Heavy::SlowQueries(rng.usize(80..=120)),
        };
        let light = loop {
            let mut light = Light::shapes(&mut rng).to_vec();
            light.retain(|_| rng.u8(..5) < 2);
            let share: f64 = light.iter().map(|light| light.share_of(&profile)).sum();
            if !light.is_empty() && share <= LIGHT_SHARE {
                break light;
            }
        };
        Self { seed, profile_name, profile, identities, heavy, light }
    }

    /// An import beside live reads, page loads and ordinary queries.
    pub(crate) fn typical() -> Self {
        let [reads, pages, _, queries, ..] = Light::shapes(&mut fastrand::Rng::with_seed(0));
        let (profile, heavy) = (Profile::production(), Heavy::Import { row_ms: 16 });
        let light = vec![reads, pages, queries];
        Self { seed: 0, profile_name: "production", profile, identities: 2, heavy, light }
    }
}

impl Light {
    fn shapes(rng: &mut fastrand::Rng) -> [Self; 6] {
        use Priority::{Interactive, Normal};
        let mut about = |seconds: RangeInclusive<f64>| {
            let mean = seconds.start() + rng.f64() * (seconds.end() - seconds.start());
            0.5 * mean..=1.5 * mean
        };
        let single = |name, priority, gap_s, cost_ms| Self {
            name,
            priority,
            gap_s,
            at_once: 1..=1,
            in_a_row: 1,
            cost_ms,
        };
        [
            single("reads", Interactive, about(0.5..=3.0), 6..=30),
            Self { at_once: 3..=8, ..single("pages", Interactive, about(15.0..=90.0), 50..=300) },
            single("rare", Interactive, 300.0..=900.0, 50..=300),
            single("queries", Normal, about(1.0..=5.0), 20..=400),
            Self { in_a_row: 4, ..single("forms", Interactive, about(30.0..=180.0), 20..=200) },
            Self { at_once: 10..=30, ..single("syncs", Normal, about(120.0..=400.0), 100..=1000) },
        ]
    }

    /// The larger of its shares of one identity's requests and execution time.
    fn share_of(&self, profile: &Profile) -> f64 {
        let (at_once, cost_ms) = (&self.at_once, &self.cost_ms);
        let group = (self.in_a_row * (at_once.start() + at_once.end())) as f64 / 2.0;
        let groups = profile.window.as_secs_f64() * 2.0 / (self.gap_s.start() + self.gap_s.end());
        let calls = group * groups.max(1.0) / profile.servers as f64;
        let seconds = calls * (cost_ms.start() + cost_ms.end()) as f64 / 2000.0;
        (calls / profile.requests as f64).max(seconds / profile.execution_time.as_secs_f64())
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slow = if self.profile.slow_refusals { " with slow 429s" } else { "" };
        write!(f, "{} on {}{slow}: ", self.identities, self.profile_name)?;
        match self.heavy {
            Heavy::Import { row_ms } => write!(f, "an import at {row_ms} ms a row")?,
            Heavy::Writers(count) => write!(f, "{count} writers")?,
            Heavy::SlowQueries(count) => write!(f, "{count} slow queries")?,
        }
        self.light.iter().try_for_each(|light| write!(f, ", {}", light.name))
    }
}
