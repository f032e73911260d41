use crate::{site::Site, watched};
use dataverse_tower::{
    Body, Https, Transport, WaitLimit,
    limit::{Load, Sizing},
};
use futures_util::future::join_all;
use http::Request;
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep_until};
use tower::ServiceBuilder;

const CALLERS: usize = 100;
const HANDSHAKE: Duration = Duration::from_millis(20);

pub(crate) struct Run {
    pub(crate) wall: Duration,
    /// Of every call, those that failed included; sorted.
    pub(crate) latencies: Vec<Duration>,
    pub(crate) errors: usize,
    pub(crate) timer_late: Duration,
}

/// A hundred callers arrive at a stack that has no token and no connection.
pub(crate) async fn cold_start() -> Run {
    let site = Site::start(0).await;
    site.server.set_handshake_delay(HANDSHAKE);
    let client = Transport::new(site.builder(2).build().unwrap());
    watched(async {
        let arrived = Instant::now();
        let calls = (0..CALLERS).map(|_| tokio::spawn(call(client.clone(), arrived)));
        join_all(calls).await.into_iter().map(Result::unwrap).collect()
    })
    .await
}

/// The same callers, on a pool that first opens its 16 connections in turn, as one that connects
/// under its lock does. Ours starts with as many. This one is given its token.
pub(crate) async fn one_at_a_time() -> Run {
    let site = Site::start(0).await;
    site.server.set_handshake_delay(HANDSHAKE);
    let unconnected: Vec<_> = (0..16).map(|_| bare(&site)).collect();
    watched(async {
        let (arrived, mut calls) = (Instant::now(), Vec::new());
        for client in &unconnected {
            calls.push(call(client.clone(), arrived).await);
        }
        for client in unconnected.iter().cycle().take(CALLERS - calls.len()) {
            calls.push(call(client.clone(), arrived).await);
        }
        calls
    })
    .await
}

/// One caller on a warm connection.
pub(crate) async fn hot_reuse(with_layers: bool) -> Run {
    let site = Site::start(0).await;
    let client =
        if with_layers { Transport::new(site.builder(2).build().unwrap()) } else { bare(&site) };
    closed_loop(&client, 1, 100).await;
    watched(closed_loop(&client, 1, 5000)).await
}

/// Sixteen calls in flight, and the rest of the callers waiting.
pub(crate) async fn saturated(identities: usize, waiters: usize) -> Run {
    struct SixteenInAll;
    impl Sizing for SixteenInAll {
        fn limit(&self, load: &Load) -> usize {
            load.share_of(16)
        }
    }
    let site = Site::start(0).await;
    let dataverse = site.builder(identities).concurrency(SixteenInAll).build().unwrap();
    dataverse.warm_up().await.unwrap();
    watched(closed_loop(&Transport::new(dataverse), waiters, 50_000)).await
}

/// Calls arrive at twice the rate that eight slots can serve, and may wait 250 ms.
pub(crate) async fn overload() -> Run {
    const SPACING: Duration = Duration::from_micros(1250);
    let site = Site::start(20).await;
    let builder =
        site.builder(2).concurrency(4).wait_limit(WaitLimit::Total(Duration::from_millis(250)));
    let dataverse = builder.build().unwrap();
    dataverse.warm_up().await.unwrap();
    let client = Transport::new(dataverse);
    watched(async {
        let (start, mut calls) = (Instant::now(), Vec::new());
        for planned in (0..2400).map(|number| start + SPACING * number) {
            sleep_until(planned).await;
            calls.push(tokio::spawn(call(client.clone(), planned)));
        }
        join_all(calls).await.into_iter().map(Result::unwrap).collect()
    })
    .await
}

async fn closed_loop(client: &Transport, callers: usize, calls: usize) -> Vec<(Duration, bool)> {
    let taken = Arc::new(AtomicUsize::new(0));
    let mut tasks = Vec::new();
    for _ in 0..callers {
        let (client, taken) = (client.clone(), taken.clone());
        tasks.push(tokio::spawn(async move {
            let mut done = Vec::new();
            while taken.fetch_add(1, Ordering::Relaxed) < calls {
                done.push(call(client.clone(), Instant::now()).await);
            }
            done
        }));
        // Or this loop would be what holds the timer up.
        if tasks.len().is_multiple_of(32) {
            tokio::task::yield_now().await;
        }
    }
    let mut done = Vec::with_capacity(calls);
    for task in tasks {
        done.extend(task.await.unwrap());
    }
    done
}

/// Returns the time from `since` to the end of the body, and whether the call succeeded.
async fn call(client: Transport, since: Instant) -> (Duration, bool) {
    let request = Request::get("/api/data/v9.2/WhoAmI").header("accept-encoding", "identity");
    let succeeded = match client.send(request.body(Body::empty()).unwrap()).await {
        Ok(response) => {
            response.status().is_success() && response.into_body().bytes().await.is_ok()
        }
        Err(_) => false,
    };
    (since.elapsed(), succeeded)
}

/// The transport with a token and nothing else.
fn bare(site: &Site) -> Transport {
    let token: http::HeaderValue =
        format!("Bearer {}", site.emulator.add_user("bare").token()).parse().unwrap();
    let uri: http::Uri = format!("{}/api/data/v9.2/WhoAmI", site.server.url()).parse().unwrap();
    let sign = move |mut request: Request<Body>| {
        *request.uri_mut() = uri.clone();
        request.headers_mut().insert("authorization", token.clone());
        request
    };
    let https = Https::new().trust(site.server.certificate_pem()).build().unwrap();
    Transport::new(ServiceBuilder::new().map_request(sign).service(https))
}
