//! Finds the authority and the tenant at which to sign in.

use crate::{Environment, Origin, auth::TokenError};
use azure_core::cloud::{CloudConfiguration, CustomConfiguration};
use http::{HeaderMap, StatusCode, Uri, header};
use std::time::Duration;
use tokio::time::timeout;

/// Less than a whole sign-in may take, so that the error names the environment and not Entra.
const PATIENCE: Duration = Duration::from_secs(25);

/// The Entra authorities of the public and the sovereign clouds.
const KNOWN_AUTHORITIES: [&str; 4] = [
    "https://login.microsoftonline.com",
    "https://login.microsoftonline.us",
    "https://login.partner.microsoftonline.cn",
    "https://login.chinacloudapi.cn",
];

pub(super) struct SignInPoint {
    authority: Origin,
    pub(super) tenant: String,
}

impl SignInPoint {
    /// Asks the environment for whatever was not configured.
    pub(super) async fn find(
        environment: &Environment,
        tenant: Option<&str>,
    ) -> Result<Self, TokenError> {
        let configured = configured_authority(environment)?;
        if let Some((authority, tenant)) = configured.clone().zip(tenant) {
            return Ok(Self { authority, tenant: tenant.to_owned() });
        }
        let named = Self::ask(environment).await?;
        let is_known = KNOWN_AUTHORITIES.contains(&named.authority.to_string().as_str());
        let authority = configured.or(is_known.then(|| named.authority.clone())).ok_or_else(|| {
            TokenError::permanent(format!(
                "{} asks for sign-in at {}, which is not an Entra authority; check the URL, or set \
                 AZURE_AUTHORITY_HOST if you trust it",
                environment.origin(),
                named.authority
            ))
        })?;
        Ok(Self { authority, tenant: tenant.map_or(named.tenant, str::to_owned) })
    }

    pub(super) fn cloud(&self) -> CloudConfiguration {
        let mut cloud = CustomConfiguration::default();
        cloud.authority_host = self.authority.to_string();
        cloud.into()
    }

    async fn ask(environment: &Environment) -> Result<Self, TokenError> {
        let origin = environment.origin();
        let unreachable =
            |cause: &str| TokenError::transient(format!("{origin} cannot be reached: {cause}"));
        let response =
            timeout(PATIENCE, environment.transport().send(environment.who_am_i())).await;
        let response = response.map_err(|_| unreachable("it gave no answer within 25 s"))?;
        let response = response.map_err(|error| unreachable(error.message()))?;
        let status = response.status();
        Self::from_challenge(response.headers()).ok_or_else(|| {
            let message =
                format!("{origin} answered {status} without Dataverse's sign-in challenge");
            match status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
                true => TokenError::transient(message),
                false => TokenError::permanent(format!("{message}; check the URL")),
            }
        })
    }

    /// Reads `Bearer authorization_uri=https://{authority}/{tenant}/oauth2/authorize, ...`.
    fn from_challenge(headers: &HeaderMap) -> Option<Self> {
        let mut challenges = headers.get_all(header::WWW_AUTHENTICATE).iter();
        let (_, value) =
            challenges.find_map(|value| value.to_str().ok()?.split_once("authorization_uri="))?;
        let url = value.trim_start_matches('"').split([',', '"', ' ']).next()?;
        let tenant = url.parse::<Uri>().ok()?.path().split('/').nth(1)?.to_owned();
        Some(Self { authority: url.parse().ok()?, tenant })
    }
}

fn configured_authority(environment: &Environment) -> Result<Option<Origin>, TokenError> {
    if let Some(authority) = environment.authority() {
        return Ok(Some(authority.clone()));
    }
    let variable = std::env::var("AZURE_AUTHORITY_HOST").ok().filter(|url| !url.is_empty());
    (variable.map(|url| url.parse()).transpose())
        .map_err(|error| TokenError::permanent(format!("AZURE_AUTHORITY_HOST: {error}")))
}
