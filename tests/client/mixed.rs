//! Heavy background work beside light traffic, with the defaults.

use crate::support::*;
use dataverse_emulator::{BudgetHeaders, Cost, Emulator, Profile};
use dataverse_tower::{Body, Dataverse, Incidental, Priority};
use futures_util::future::join_all;
use http::Request;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// An import of calls that cost 2.9 s, and queries that cost 100 ms.
struct Site {
    emulator: Emulator,
    dataverse: Dataverse,
}

impl Site {
    fn new(profile: Profile, names: &[&str]) -> Self {
        fastrand::seed(7);
        let emulator = Emulator::new(profile);
        emulator.keep_calls(0);
        emulator.set_cost(|call| Cost::millis(if call.method == "GET" { 100 } else { 2900 }));
        let dataverse = with_users(in_process(&emulator), &emulator, names).0.build().unwrap();
        Self { emulator, dataverse }
    }

    fn start_import(&self) {
        for _ in 0..100 {
            let dataverse = self.dataverse.clone();
            tokio::spawn(async move {
                loop {
                    assert_eq!(status(&dataverse, with(create(), Priority::Background)).await, 204);
                }
            });
        }
    }

    fn imported(&self) -> usize {
        self.emulator.rows("accounts").len()
    }

    /// Returns the seconds that the query took.
    async fn query(&self, priority: Priority) -> f64 {
        let started = Instant::now();
        assert_eq!(status(&self.dataverse, with(who_am_i(), priority)).await, 200);
        started.elapsed().as_secs_f64()
    }

    /// Starts the import after one query, and then makes groups of queries. Returns the sorted times.
    async fn import_beside(
        &self,
        priority: Priority,
        at_once: usize,
        gap: u64,
        groups: u32,
    ) -> Vec<f64> {
        self.query(priority).await;
        self.start_import();
        let query = async |number: u32| {
            sleep(Duration::from_secs(gap) * number).await;
            self.query(priority).await
        };
        let mut times = join_all((1..=groups).flat_map(|n| vec![n; at_once]).map(query)).await;
        times.sort_by(f64::total_cmp);
        times
    }
}

fn with<T: Clone + Send + Sync + 'static>(mut request: Request<Body>, value: T) -> Request<Body> {
    request.extensions_mut().insert(value);
    request
}

fn who_am_i() -> Request<Body> {
    Request::get("/api/data/v9.2/WhoAmI").body(Body::empty()).unwrap()
}

/// The calls of the import that fit in the execution time of one identity on one server.
const IN_ONE_BUDGET: usize = 413;

#[tokio::test(start_paused = true)]
async fn page_loads_do_not_slow_an_import() {
    let site = Site::new(Profile::production(), &["a", "b", "c"]);
    let times = site.import_beside(Priority::Interactive, 4, 60, 4).await;
    let backend_allows = 80.0 * 240.0 / 2.9;
    assert!(times[times.len() - 1] < 1.1, "{times:?}");
    assert!(site.imported() as f64 > 0.65 * backend_allows, "{}", site.imported());
}

#[tokio::test(start_paused = true)]
async fn normal_queries_do_not_wait_for_a_background_import() {
    let site = Site::new(Profile::sandbox(), &["a"]);
    let times = site.import_beside(Priority::Normal, 1, 1, 890).await;
    assert!(times[880] < 5.0 && site.emulator.usage().refused == 0, "{:?}", &times[880..]);
    assert!(site.imported() > 3 * IN_ONE_BUDGET * 3 / 4, "{}", site.imported());
}

#[tokio::test(start_paused = true)]
async fn the_reserve_is_kept_for_calls_that_are_more_than_a_window_apart() {
    let site = Site::new(Profile::sandbox(), &["a"]);
    let times = site.import_beside(Priority::Interactive, 1, 370, 6).await;
    assert!(times[5] < 1.1 && site.emulator.usage().refused == 0, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn one_identity_uses_all_servers_beside_live_reads() {
    let site = Site::new(Profile { slow_refusals: true, ..Profile::production() }, &["a"]);
    let times = site.import_beside(Priority::Interactive, 1, 1, 890).await;
    assert!(times[880] < 1.1 && site.emulator.usage().refused == 0, "{:?}", &times[880..]);
    assert!(site.imported() > 3 * 4 * IN_ONE_BUDGET * 3 / 4, "{}", site.imported());
}

#[tokio::test(start_paused = true)]
async fn without_headers_one_identity_finds_the_limit_at_the_cost_of_short_pauses() {
    let site =
        Site::new(Profile { headers: BudgetHeaders::Absent, ..Profile::production() }, &["a"]);
    let times = site.import_beside(Priority::Interactive, 1, 2, 1200).await;
    assert!(times[1188] < 1.1 && times[1199] < 15.0, "{:?}", &times[1188..]);
    assert!(site.imported() > 8 * 4 * IN_ONE_BUDGET / 2, "{}", site.imported());
}

#[tokio::test(start_paused = true)]
async fn an_incidental_query_costs_an_import_nothing() {
    let mut imported = Vec::new();
    for query in [with(who_am_i(), Incidental), who_am_i()] {
        let site = Site::new(Profile::sandbox(), &["a"]);
        assert_eq!(status(&site.dataverse, query).await, 200);
        site.start_import();
        sleep(Duration::from_secs(280)).await;
        imported.push((site.imported(), site.emulator.usage().refused > 0));
    }
    assert!(matches!(imported[..], [(all, true), (less, false)] if less < all), "{imported:?}");
}

#[tokio::test(start_paused = true)]
async fn the_explorer_takes_live_calls_when_the_other_identity_cannot() {
    let site = Site::new(Profile::sandbox(), &["a", "b"]);
    site.query(Priority::Interactive).await;
    site.start_import();
    while site.imported() < 2 * IN_ONE_BUDGET * 85 / 100 {
        sleep(Duration::from_secs(1)).await;
    }
    site.dataverse.pool().remove("b").unwrap();
    assert!(site.query(Priority::Interactive).await < 1.1);
}
