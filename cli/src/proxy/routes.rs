//! The sidecar's own endpoints. Every other request is forwarded.

use crate::source::Source;
use axum::{
    Json, Router,
    body::Bytes,
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use dataverse_tower::{
    ConfigError, Dataverse,
    pool::{BreakerState, IdentitySnapshot},
    proxy::{Proxy, refusal},
};
use prometheus::{Registry, TextEncoder};
use serde::Deserialize;
use serde_json::{Value, json};
use std::num::NonZeroUsize;

#[derive(Clone)]
pub(super) struct Sidecar {
    pub(super) proxy: Proxy,
    pub(super) dataverse: Dataverse,
    pub(super) source: Source,
    pub(super) registry: Registry,
    /// It listens off loopback, so its metrics need the key too.
    pub(super) is_public: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Limits {
    #[serde(deserialize_with = "Option::deserialize")]
    max_concurrency: Option<NonZeroUsize>,
}

impl Sidecar {
    pub(super) fn routes(self) -> Router {
        let needs_key = from_fn_with_state(self.proxy.clone(), require_key);
        let metrics =
            if self.is_public { get(metrics).layer(needs_key.clone()) } else { get(metrics) };
        Router::new()
            .route("/limits", get(limits).put(set_limits))
            .route("/reload", post(reload))
            .route_layer(needs_key)
            .route("/metrics", metrics)
            .route("/healthz", get(health))
            .fallback_service(self.proxy.clone())
            .with_state(self)
    }

    pub(super) async fn reload(&self) -> Result<(), ConfigError> {
        let result = async { self.dataverse.reload(&self.source.read()?).await }.await;
        match &result {
            Ok(()) => tracing::info!("the credentials were reloaded"),
            Err(error) => tracing::error!(%error, "the credentials were not reloaded"),
        }
        result
    }
}

async fn require_key(State(proxy): State<Proxy>, request: Request, next: Next) -> Response {
    match proxy.admits(request.headers()) {
        true => next.run(request).await,
        false => refusal(StatusCode::UNAUTHORIZED, "this needs the proxy's key").into_response(),
    }
}

async fn metrics(State(sidecar): State<Sidecar>) -> Response {
    match TextEncoder::new().encode_to_string(&sidecar.registry.gather()) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

/// A pause is not ill health: it ends by itself, and a restart would only forget it.
async fn health(State(sidecar): State<Sidecar>) -> (StatusCode, Json<Value>) {
    let identities = sidecar.dataverse.pool().snapshot().identities;
    let works = |one: &&IdentitySnapshot| {
        !one.quarantined && !one.store_is_down && one.breaker != Some(BreakerState::Open)
    };
    let working = identities.iter().filter(works).count();
    let status = if working > 0 { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "ok": working > 0, "identities": identities.len(), "working": working })))
}

async fn limits(State(sidecar): State<Sidecar>) -> Json<Value> {
    let pool = sidecar.dataverse.pool().snapshot();
    let identities = pool.identities.iter().map(|identity| {
        json!({
            "name": &*identity.name,
            "limit": identity.limit.filter(|&limit| limit < usize::MAX),
            "in_flight": identity.in_flight,
            "paused_seconds": identity.paused_for.map(|left| left.as_secs_f64()),
            "trouble": identity.trouble.as_deref(),
        })
    });
    Json(json!({ "waiting": pool.waiting, "identities": identities.collect::<Vec<_>>() }))
}

async fn set_limits(sidecar: State<Sidecar>, body: Bytes) -> Response {
    match Json::<Limits>::from_bytes(&body) {
        Ok(Json(new)) => {
            sidecar.dataverse.set_concurrency(new.max_concurrency.map(NonZeroUsize::get));
            limits(sidecar).await.into_response()
        }
        Err(rejection) => refusal(rejection.status(), &rejection.body_text()).into_response(),
    }
}

async fn reload(sidecar: State<Sidecar>) -> Response {
    match sidecar.reload().await {
        Ok(()) => limits(sidecar).await.into_response(),
        Err(error) => refusal(StatusCode::UNPROCESSABLE_ENTITY, &error.to_string()).into_response(),
    }
}
