//! Stacks the layers by hand on your own hyper client.

mod support;

use dataverse_tower::{balance::LeastLoaded, budget::Budget, limit::Auto, *};
use futures_util::future::try_join_all;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use std::sync::Arc;
use support::Demo;
use tower::{BoxError, ServiceBuilder, ServiceExt};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let demo = Demo::start().await?;
    let pool = demo.builder(&["a", "b"]).build_pool()?;

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(demo.server.certificate_pem().as_bytes())?)?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?;
    let connector = hyper_rustls::HttpsConnectorBuilder::new()
        .with_tls_config(tls.with_root_certificates(roots).with_no_client_auth())
        .https_only()
        .enable_http1();
    let hyper = Client::builder(TokioExecutor::new()).build(connector.build());

    let metrics = MetricsLayer::new(&opentelemetry::global::meter("example"));
    let limit = ConcurrencyLimitLayer::new(&pool, 4);
    let client = ServiceBuilder::new()
        .layer(metrics.clone())
        .layer(RequestIdLayer::new())
        .layer(ThrottleRetryLayer::new())
        .layer(IdentityBalancerLayer::new(&pool, LeastLoaded))
        .layer(CircuitBreakerLayer::new(&pool))
        .layer(limit.clone())
        .layer(BudgetLayer::new(&pool, Budget::learned()))
        .layer(BearerAuthLayer::new(&pool))
        .layer(StripAffinityLayer::new())
        .service(hyper);

    let create = async |number| {
        let request = http::Request::post("/api/data/v9.2/accounts")
            .header("content-type", "application/json")
            .body(format!(r#"{{"name":"Customer {number}"}}"#))?;
        Ok::<_, BoxError>(client.clone().oneshot(request).await?)
    };
    let response = create(0).await?;
    println!("{}: {:?}", response.status(), response.extensions().get::<Receipt>());

    // A number or a strategy, while requests run.
    limit.resize(Auto::new());
    try_join_all((1..300).map(create)).await?;
    let totals = metrics.snapshot();
    println!("{} calls took {} attempts.", totals.calls, totals.attempts);
    demo.expect_accounts(300)
}
