use crate::support::*;
use dataverse_emulator::{Fault, Limit};
use dataverse_tower_layers::{classify::ThrottleKind, *};
use opentelemetry::{KeyValue, metrics::MeterProvider};
use opentelemetry_sdk::metrics::{
    InMemoryMetricExporter, SdkMeterProvider,
    data::{AggregatedMetrics, MetricData},
};
use std::collections::BTreeMap;
use tokio::time::timeout;
use tower::ServiceBuilder;

struct Measured {
    client: Transport,
    metrics: MetricsLayer,
    provider: SdkMeterProvider,
    exporter: InMemoryMetricExporter,
}

impl Measured {
    fn new(rig: &Rig) -> Self {
        let exporter = InMemoryMetricExporter::default();
        let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
        let metrics = MetricsLayer::new(&provider.meter("test"));
        let layers = ServiceBuilder::new().layer(metrics.clone()).layer(RequestIdLayer::new());
        Self { client: Transport::new(layers.service(rig.stack(2))), metrics, provider, exporter }
    }

    /// Each series as `name{attributes}`, with its value, or a histogram's sum.
    fn export(&self) -> BTreeMap<String, f64> {
        self.provider.force_flush().unwrap();
        let exported = self.exporter.get_finished_metrics().unwrap().pop().unwrap();
        let mut series = BTreeMap::new();
        for metric in exported.scope_metrics().flat_map(|scope| scope.metrics()) {
            let mut add = |attributes: Vec<&KeyValue>, value| {
                let mut pairs: Vec<_> =
                    attributes.iter().map(|a| format!("{}={}", a.key, a.value)).collect();
                pairs.sort();
                series.insert(format!("{}{{{}}}", metric.name(), pairs.join(",")), value);
            };
            match metric.data() {
                AggregatedMetrics::U64(MetricData::Sum(sum)) => {
                    sum.data_points().for_each(|p| add(p.attributes().collect(), p.value() as f64));
                }
                AggregatedMetrics::F64(MetricData::Gauge(gauge)) => {
                    gauge.data_points().for_each(|p| add(p.attributes().collect(), p.value()));
                }
                AggregatedMetrics::F64(MetricData::Histogram(histogram)) => {
                    histogram.data_points().for_each(|p| add(p.attributes().collect(), p.sum()));
                }
                other => panic!("{other:?}"),
            }
        }
        series
    }
}

#[tokio::test(start_paused = true)]
async fn queue_wait_attempt_time_and_total_time_are_kept_apart() {
    let rig = Rig::new(&["a"]);
    let measured = Measured::new(&rig);
    rig.emulator.inject(Fault::throttle(Limit::ExecutionTime, 20));
    rig.emulator.inject(Fault::slow(secs(3)));
    status(&measured.client, create().with(Operation::new("save"))).await;

    let rounded: Vec<_> = (measured.export().iter())
        .filter(|(name, _)| !name.contains(".identity.") && !name.contains("wait"))
        .map(|(name, value)| format!("{name} {value:.0}"))
        .collect();
    assert_eq!(
        rounded,
        [
            "dataverse.attempt.duration{identity=a,operation=save,outcome=answered,pool=default} 3",
            "dataverse.attempt.duration{identity=a,operation=save,outcome=throttled,pool=default} 0",
            "dataverse.attempts{identity=a,operation=save,outcome=answered,pool=default} 1",
            "dataverse.attempts{identity=a,operation=save,outcome=throttled,pool=default} 1",
            "dataverse.call.duration{operation=save,outcome=success,pool=default} 23",
            "dataverse.calls{operation=save,outcome=success,pool=default} 1",
            "dataverse.queue.duration{operation=save,pool=default} 20",
            "dataverse.retries{operation=save,pool=default} 1",
            "dataverse.retry_after{identity=a,kind=execution_time,pool=default} 20",
            "dataverse.throttles{identity=a,kind=execution_time,pool=default} 1",
        ]
    );
    let snapshot = measured.metrics.snapshot();
    assert_eq!((snapshot.calls, snapshot.attempts, snapshot.retries), (1, 2, 1));
    assert_eq!(snapshot.throttles, [(ThrottleKind::ExecutionTime, 1)].into());
    let summaries =
        [snapshot.queue_wait, snapshot.attempt_time, snapshot.total_time, snapshot.retry_after];
    assert_eq!(summaries.map(|summary| summary.total.as_secs()), [20, 3, 23, 20]);
    assert_eq!(snapshot.queue_wait.mean().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn every_way_a_call_ends_is_counted() {
    let rig = Rig::new(&["a"]);
    let measured = Measured::new(&rig);
    let client = &measured.client;
    [Fault::status(404), Fault::reset()].into_iter().for_each(|fault| rig.emulator.inject(fault));
    status(client, read()).await;
    client.send(create()).await.unwrap_err();
    client.send(read().with(Pinned::to("z"))).await.unwrap_err();
    timeout(secs(1) / 100, client.send(read())).await.unwrap_err();

    let series = measured.export();
    for attributes in [
        "error.type=404,operation=GET,outcome=http_error",
        "error.type=transport,operation=POST,outcome=unknown",
        "error.type=no_identity,operation=GET,outcome=not_sent",
        "operation=GET,outcome=cancelled",
    ] {
        assert_eq!(series[&format!("dataverse.calls{{{attributes},pool=default}}")], 1.0);
    }
    let snapshot = measured.metrics.snapshot();
    assert_eq!(
        [snapshot.http_errors, snapshot.unknown, snapshot.not_sent, snapshot.cancelled],
        [1; 4]
    );
}

#[tokio::test(start_paused = true)]
async fn gauges_show_the_pool_as_it_is() {
    let rig = Rig::new(&["a", "b", "c"]);
    let measured = Measured::new(&rig);
    rig.pool.report_throttled("b", secs(60)).unwrap();
    rig.pool.quarantine("c", "by hand").unwrap();
    status(&measured.client, read()).await;
    rig.slow_down(100);
    let _calls = spawn_all(&measured.client, 5, read);
    pass(10.0).await;
    rig.pool.report_unhealthy("b").unwrap();

    let series = measured.export();
    let gauge = |name, identity| {
        series[&format!("dataverse.identity.{name}{{identity={identity},pool=default}}")].round()
    };
    assert_eq!([gauge("in_flight", "a"), gauge("limit", "a"), gauge("hint", "a")], [2.0, 2.0, 4.0]);
    assert_eq!(
        [gauge("pause", "b"), gauge("breaker", "b"), gauge("quarantined", "c")],
        [50.0, 2.0, 1.0]
    );
    assert_eq!(series["dataverse.queue.waiting{pool=default}"], 3.0);
    assert_eq!(series["dataverse.queue.oldest_wait{pool=default}"], 10.0);
}

#[tokio::test(start_paused = true)]
async fn ids_stay_the_same_across_attempts_and_reach_the_receipt_and_the_span() {
    let log = Log::capture();
    let rig = Rig::new(&["a", "b"]);
    let client = Measured::new(&rig).client;
    rig.emulator.inject(Fault::throttle(Limit::Requests, 60));
    let response = client.send(create()).await.unwrap();
    rig.emulator.inject(Fault::reset());
    let mut own_id = create();
    own_id.headers_mut().insert("x-ms-client-request-id", "mine".parse().unwrap());
    let error = client.send(own_id).await.unwrap_err();

    let (first, calls) = (receipt(&response), rig.calls());
    let seen = |name| calls.iter().map(|call| call.header(name)).collect::<Vec<_>>();
    assert_eq!(
        seen("x-ms-client-request-id"),
        [first.request_id(), first.request_id(), Some("mine")]
    );
    assert_eq!(seen("x-ms-client-session-id"), [first.session_id(); 3]);
    assert_eq!((first.identity(), first.attempts()), (Some("b"), 2));
    assert_eq!(error.receipt().unwrap().request_id(), Some("mine"));

    let id = first.request_id().unwrap();
    let span = format!(r#"status=204 identity="b" attempts=2 request_id="{id}" outcome="success""#);
    assert!(
        log.text().contains(&span) && log.text().contains("dataverse.attempt"),
        "{}",
        log.text()
    );
}
