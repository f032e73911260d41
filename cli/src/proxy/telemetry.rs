//! Logs on standard error, metrics for Prometheus, and both metrics and spans over OTLP.

use opentelemetry::{
    metrics::{Meter, MeterProvider},
    trace::TracerProvider,
};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider, trace::SdkTracerProvider};
use prometheus::Registry;
use std::env;
use tower::BoxError;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{EnvFilter, Layer, layer::SubscriberExt, util::SubscriberInitExt};

const NAME: &str = "dvtower";

pub(super) struct Telemetry {
    registry: Registry,
    meters: SdkMeterProvider,
    spans: Option<SdkTracerProvider>,
}

impl Telemetry {
    pub(super) fn start() -> Result<Self, BoxError> {
        let resource = match variable("OTEL_SERVICE_NAME") {
            Some(_) => Resource::builder().build(),
            None => Resource::builder().with_service_name(NAME).build(),
        };
        let registry = Registry::new();
        let prometheus =
            opentelemetry_prometheus::exporter().with_registry(registry.clone()).build()?;
        let mut meters =
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(prometheus);
        if is_exported("METRICS")? {
            meters = meters.with_periodic_exporter(MetricExporter::builder().with_http().build()?);
        }
        let exporter = is_exported("TRACES")?
            .then(|| SpanExporter::builder().with_http().build())
            .transpose()?;
        let spans = exporter.map(|to| {
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(to).build()
        });

        // The library's span for each call is at the info level, and costs time that logs do not need.
        let filter =
            EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,dvtower=info".into());
        let logs =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(filter);
        let traces = spans.as_ref().map(|spans| {
            tracing_opentelemetry::layer()
                .with_tracer(spans.tracer(NAME))
                .with_filter(LevelFilter::INFO)
        });
        // An empty `Option` as a layer would have every span made, for nobody.
        let layers: Vec<_> = [logs.boxed()].into_iter().chain(traces.map(Layer::boxed)).collect();
        tracing_subscriber::registry().with(layers).try_init()?;
        Ok(Self { registry, meters: meters.build(), spans })
    }

    pub(super) fn meter(&self) -> Meter {
        self.meters.meter("dataverse-tower")
    }

    pub(super) fn registry(&self) -> Registry {
        self.registry.clone()
    }

    /// Sends what has not been exported yet.
    pub(super) fn shut_down(self) {
        let results = [Some(self.meters.shutdown()), self.spans.map(|spans| spans.shutdown())];
        for error in results.into_iter().flatten().filter_map(Result::err) {
            tracing::warn!(%error, "the last telemetry was not exported");
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether the standard variables ask for this signal to be sent somewhere.
fn is_exported(signal: &str) -> Result<bool, BoxError> {
    let setting = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is_off =
        variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let is_on = match variable(&format!("OTEL_{signal}_EXPORTER")) {
        Some(exporters) => exporters.split(',').any(|exporter| exporter.trim() == "otlp"),
        None => setting("ENDPOINT").is_some(),
    };
    match setting("PROTOCOL") {
        Some(other) if is_on && !is_off && other != "http/protobuf" => {
            Err(format!("OTLP over {other} is not supported; use http/protobuf").into())
        }
        _ => Ok(is_on && !is_off),
    }
}
