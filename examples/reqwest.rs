//! Runs the layers as reqwest middleware. Needs the `reqwest` feature.

mod support;

use dataverse_tower::{balance::Headroom, *};
use futures_util::future::try_join_all;
use reqwest::{Certificate, redirect::Policy};
use support::Demo;
use tower::{BoxError, ServiceBuilder};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let demo = Demo::start().await?;
    let pool = demo.builder(&["a", "b"]).build_pool()?;

    let layers = ServiceBuilder::new()
        .layer(ThrottleRetryLayer::new())
        .layer(IdentityBalancerLayer::new(&pool, Headroom))
        .layer(CircuitBreakerLayer::new(&pool))
        .layer(ConcurrencyLimitLayer::new(&pool, 16))
        .layer(BearerAuthLayer::new(&pool))
        .layer(StripAffinityLayer::new());
    let reqwest = reqwest::Client::builder()
        .redirect(Policy::none())
        .tls_certs_only([Certificate::from_pem(demo.server.certificate_pem().as_bytes())?])
        .build()?;
    let client =
        reqwest_middleware::ClientBuilder::new(reqwest).with(TowerMiddleware::new(layers)).build();

    let accounts = format!("{}/api/data/v9.2/accounts", demo.server.url());
    let import = try_join_all((0..300).map(|number| {
        (client.post(&accounts).header("content-type", "application/json"))
            .body(format!(r#"{{"name":"Customer {number}"}}"#))
            .with_extension(Priority::Background)
            .send()
    }));
    let lookup = async {
        let request =
            client.get(format!("{accounts}?$top=1")).with_extension(Priority::Interactive);
        let response = request.send().await?;
        let waited = response.extensions().get().map(Receipt::waited).unwrap_or_default();
        println!("An interactive read got {} after waiting {waited:.0?}.", response.status());
        Ok(())
    };
    tokio::try_join!(import, lookup)?;
    demo.expect_accounts(300)
}
