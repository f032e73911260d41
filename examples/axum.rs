//! An axum service whose handlers share one stack. A call that cannot be admitted within two
//! seconds becomes a 503 with `Retry-After`.

mod support;

use axum::{
    Json, Router,
    extract::State,
    http::{Request, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use dataverse_emulator::{Fault, Limit};
use dataverse_tower::{Body, Dataverse, Delivery, Operation, Priority, WaitLimit, classify};
use std::time::Duration;
use support::Demo;
use tower::BoxError;

const ACCOUNTS: &str = "/api/data/v9.2/accounts";

async fn list(State(dataverse): State<Dataverse>) -> Response {
    let request = Request::get(format!("{ACCOUNTS}?$select=name&$top=10"));
    call(&dataverse, request.extension(Operation::new("list_accounts")), Body::empty()).await
}

async fn create(State(dataverse): State<Dataverse>, Json(name): Json<String>) -> Response {
    let request = Request::post(ACCOUNTS).header(header::CONTENT_TYPE, "application/json");
    let row = serde_json::json!({ "name": name }).to_string();
    call(&dataverse, request.extension(Operation::new("create_account")), row.into()).await
}

async fn call(dataverse: &Dataverse, request: http::request::Builder, body: Body) -> Response {
    let Ok(request) = request.extension(Priority::Interactive).body(body) else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    match dataverse.send(request).await {
        Ok(response) if response.status() == StatusCode::TOO_MANY_REQUESTS => {
            busy(classify::retry_after(response.headers()))
        }
        Ok(response) => {
            (response.status(), axum::body::Body::new(response.into_body())).into_response()
        }
        Err(error) if error.delivery() == Delivery::NotSent => busy(error.retry_after()),
        // It may have taken effect, so the client must not simply try again.
        Err(_) => (StatusCode::GATEWAY_TIMEOUT, "outcome unknown").into_response(),
    }
}

fn busy(retry_after: Option<Duration>) -> Response {
    let seconds = retry_after.map_or(1, |wait| wait.as_secs() + 1);
    (StatusCode::SERVICE_UNAVAILABLE, [(header::RETRY_AFTER, seconds)]).into_response()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let demo = Demo::start().await?;
    let dataverse =
        demo.builder(&["a", "b"]).wait_limit(WaitLimit::Total(Duration::from_secs(2))).build()?;
    dataverse.warm_up().await?;

    let app =
        Router::new().route("/accounts", get(list).post(create)).with_state(dataverse.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/accounts", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    // The rest plays a browser.
    let browser = reqwest::Client::builder().no_proxy().build()?;
    let post = || {
        browser.post(&url).header("content-type", "application/json").body(r#""Contoso""#).send()
    };
    println!("POST: {}", post().await?.status());
    println!("GET: {}", browser.get(&url).send().await?.text().await?);

    println!("Dataverse now throttles both identities for a minute.");
    demo.emulator.inject(Fault::throttle(Limit::ExecutionTime, 60).times(2));
    for _ in 0..2 {
        let response = post().await?;
        println!(
            "POST: {}, Retry-After {:?}",
            response.status(),
            response.headers()["retry-after"]
        );
        assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
    }
    dataverse.shutdown().await;
    demo.expect_accounts(1)
}
