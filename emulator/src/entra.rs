//! Entra's client-credentials endpoint, and App Service's managed identity endpoint.

use crate::{
    Call, Standing,
    directory::{App, Directory},
    wire,
};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde_json::json;
use std::{collections::HashMap, time::SystemTime};
use tokio::time::Instant;

const TOKEN_PATH: &str = "/oauth2/v2.0/token";
const MANAGED_PATH: &str = "/msi/token";
const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// An `AADSTS` number, the OAuth error, and the description.
struct Refusal(u32, &'static str, String);

pub(crate) fn serves(path: &str) -> bool {
    path.ends_with(TOKEN_PATH) || path == MANAGED_PATH
}

fn parameters(call: &Call) -> HashMap<String, String> {
    let is_form = (call.header("content-type"))
        .is_some_and(|value| value.starts_with("application/x-www-form-urlencoded"));
    let encoded = match call.uri.path() {
        MANAGED_PATH => call.uri.query().unwrap_or_default().as_bytes(),
        _ if is_form => &call.body,
        _ => &[],
    };
    form_urlencoded::parse(encoded).into_owned().collect()
}

/// The app that a request is for. A managed identity that names none is the first.
pub(crate) fn applicant(directory: &Directory, call: &Call) -> Option<usize> {
    match parameters(call).get("client_id") {
        Some(client_id) => directory.by_client_id(client_id),
        None => (call.uri.path() == MANAGED_PATH && !directory.apps.is_empty()).then_some(0),
    }
}

pub(crate) fn respond(
    directory: &mut Directory,
    origins: &[String],
    call: &Call,
    now: Instant,
) -> Response<Bytes> {
    let granted = match call.uri.path() {
        MANAGED_PATH => check_managed(directory, call),
        _ => check_client_credentials(directory, call),
    };
    let granted = granted.and_then(|(app, resource)| {
        match origins.iter().find(|origin| *origin == resource.trim_end_matches('/')) {
            Some(origin) => Ok((app, origin)),
            None => {
                let text =
                    format!("The resource principal named {resource} was not found in the tenant.");
                Err(Refusal(500011, "invalid_resource", text))
            }
        }
    });
    let (app, origin) = match granted {
        Ok(granted) => granted,
        Err(refusal) => return refuse(refusal, &mut directory.rng),
    };
    let token = directory.issue(app, Some(origin), now);
    let lifetime = directory.token_lifetime.as_secs();
    let mut body = json!({ "token_type": "Bearer", "access_token": token });
    if call.uri.path() == MANAGED_PATH {
        body["expires_on"] = unix_time().saturating_add(lifetime).to_string().into();
        body["resource"] = origin.as_str().into();
    } else {
        body["expires_in"] = lifetime.into();
        body["ext_expires_in"] = lifetime.into();
    }
    wire::json(StatusCode::OK, &body)
}

fn missing(parameter: &str) -> Refusal {
    let text = format!("The request body must contain the following parameter: '{parameter}'.");
    Refusal(900144, "invalid_request", text)
}

fn find_app(directory: &Directory, call: &Call) -> Result<usize, Refusal> {
    let app = applicant(directory, call).ok_or_else(|| {
        let text = "Application with this identifier was not found in the directory.";
        Refusal(700016, "unauthorized_client", text.into())
    })?;
    match directory.apps[app].standing {
        Standing::AppDisabled => {
            Err(Refusal(7000112, "unauthorized_client", "Application is disabled.".into()))
        }
        _ => Ok(app),
    }
}

fn check_managed(directory: &Directory, call: &Call) -> Result<(usize, String), Refusal> {
    if call.header("x-identity-header") != Some(&directory.tenant) {
        return Err(missing("X-IDENTITY-HEADER"));
    }
    let resource = parameters(call).remove("resource").ok_or_else(|| missing("resource"))?;
    Ok((find_app(directory, call)?, resource))
}

fn check_client_credentials(
    directory: &Directory,
    call: &Call,
) -> Result<(usize, String), Refusal> {
    let form = parameters(call);
    let field = |name| form.get(name).map(String::as_str);
    let required = |name| field(name).ok_or_else(|| missing(name));
    if call.method != Method::POST {
        return Err(Refusal(
            900561,
            "invalid_request",
            "The endpoint only accepts POST requests.".into(),
        ));
    }
    let tenant = call.uri.path().trim_end_matches(TOKEN_PATH).trim_start_matches('/');
    if !tenant.eq_ignore_ascii_case(&directory.tenant) {
        return Err(Refusal(90002, "invalid_request", format!("Tenant '{tenant}' not found.")));
    }
    if required("grant_type")? != "client_credentials" {
        return Err(Refusal(
            70003,
            "unsupported_grant_type",
            "The grant type is not supported.".into(),
        ));
    }
    required("client_id")?;
    let index = find_app(directory, call)?;
    let app = &directory.apps[index];

    let invalid_client = |code, text: &str| Err(Refusal(code, "invalid_client", text.into()));
    let assertion =
        field("client_assertion").filter(|_| field("client_assertion_type") == Some(JWT_BEARER));
    match (field("client_secret"), assertion) {
        (Some(secret), _) if secret != app.secret => {
            invalid_client(7000215, "Invalid client secret provided.")
        }
        (Some(_), _) if app.standing == Standing::SecretExpired => {
            invalid_client(7000222, "The provided client secret keys are expired.")
        }
        (None, Some(assertion)) if !is_trusted(app, assertion, call) => {
            invalid_client(700027, "Client assertion failed signature validation.")
        }
        (None, None) => invalid_client(
            7000218,
            "The request body must contain the following parameter: 'client_assertion' or 'client_secret'.",
        ),
        _ => Ok(()),
    }?;
    let resource = required("scope")?.strip_suffix("/.default").ok_or_else(|| {
        Refusal(
            70011,
            "invalid_scope",
            "The provided value for the input parameter 'scope' is not valid.".into(),
        )
    })?;
    Ok((index, resource.to_owned()))
}

fn is_trusted(app: &App, assertion: &str, call: &Call) -> bool {
    let signed = |der: &Vec<u8>| is_signed_for(der, assertion, &app.client_id, call).is_some();
    app.assertion.as_deref() == Some(assertion) || app.certificate.as_ref().is_some_and(signed)
}

#[cfg(feature = "server")]
fn is_signed_for(certificate: &[u8], jwt: &str, client_id: &str, call: &Call) -> Option<()> {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok();
    let (signed, signature) = jwt.rsplit_once('.')?;
    let certificate = certificate.into();
    let algorithm = webpki::aws_lc_rs::RSA_PKCS1_2048_8192_SHA256;
    (webpki::EndEntityCert::try_from(&certificate).ok()?)
        .verify_signature(algorithm, signed.as_bytes(), &decode(signature)?)
        .ok()?;
    let claims: serde_json::Value =
        serde_json::from_slice(&decode(signed.split_once('.')?.1)?).ok()?;
    let is_for_us = claims["aud"].as_str()?.ends_with(call.uri.path());
    (is_for_us && claims["sub"] == client_id && claims["exp"].as_u64()? > unix_time()).then_some(())
}

#[cfg(not(feature = "server"))]
fn is_signed_for(_: &[u8], _: &str, _: &str, _: &Call) -> Option<()> {
    None
}

fn refuse(Refusal(code, error, text): Refusal, rng: &mut fastrand::Rng) -> Response<Bytes> {
    const TIMESTAMP: &str = "2027-01-01 00:00:00Z";
    let (trace, correlation) = (wire::new_id(rng).to_string(), wire::new_id(rng).to_string());
    let status =
        if error == "invalid_client" { StatusCode::UNAUTHORIZED } else { StatusCode::BAD_REQUEST };
    let body = json!({
        "error": error,
        "error_description": format!(
            "AADSTS{code}: {text}\r\nTrace ID: {trace}\r\nCorrelation ID: {correlation}\r\nTimestamp: {TIMESTAMP}"
        ),
        "error_codes": [code],
        "timestamp": TIMESTAMP,
        "trace_id": trace,
        "correlation_id": correlation,
    });
    wire::json(status, &body)
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
