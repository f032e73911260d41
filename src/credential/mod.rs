mod authority;
mod diagnosis;
mod http_client;

use crate::{
    Environment,
    auth::{Token, TokenError, TokenFuture, TokenSource},
};
use authority::SignInPoint;
use azure_core::{
    credentials::{Secret, TokenCredential},
    http::{ClientOptions, RetryOptions, Transport},
    time::OffsetDateTime,
};
use azure_identity::{
    ClientAssertionCredentialOptions, ClientSecretCredential, ClientSecretCredentialOptions,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId,
    WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};
use http_client::HttpClient;
use std::{error::Error as _, fmt, path::PathBuf, sync::Arc};
use tokio::sync::OnceCell;

/// How one identity signs in, on azure_identity.
///
/// The tenant is read from the environment's 401 challenge unless it is [given](Self::tenant).
/// Secrets go only to the authority that was configured, through `AZURE_AUTHORITY_HOST` or the
/// builder, or else to one of Microsoft's own; the public and the sovereign clouds are known.
///
/// ```
/// # use dataverse_tower::{Credential, Dataverse};
/// let dataverse = Dataverse::builder()
///     .url("https://contoso.crm.dynamics.com")
///     .identity("a", Credential::client_secret("00001111-aaaa-2222-bbbb-3333cccc4444", "secret"))
///     .identity("b", Credential::managed_identity(None))
///     .build()?;
/// # Ok::<(), tower::BoxError>(())
/// ```
pub struct Credential {
    client_id: Option<String>,
    tenant: Option<String>,
    sign_in_point: OnceCell<SignInPoint>,
    /// azure_identity cannot drop a cached token, so each fetch gets a new credential.
    make: Make,
}

type Made = azure_core::Result<Arc<dyn TokenCredential>>;

enum Make {
    /// From a tenant, and options that hold the authority.
    AtEntra(Box<dyn Fn(String, ClientOptions) -> Made + Send + Sync>),
    Elsewhere(Box<dyn Fn(ClientOptions) -> Made + Send + Sync>),
}

impl Credential {
    /// An app registration with a client secret.
    pub fn client_secret(client_id: &str, secret: &str) -> Self {
        let secret = Secret::new(secret.to_owned());
        Self::at_entra(client_id, move |tenant, client_id, client_options| {
            let options = ClientSecretCredentialOptions { client_options };
            Ok(ClientSecretCredential::new(&tenant, client_id, secret.clone(), Some(options))?)
        })
    }

    /// An app registration with a certificate: a PKCS #12 file that holds an RSA key.
    #[cfg(feature = "certificate")]
    pub fn certificate(
        client_id: &str,
        pkcs12: impl Into<Vec<u8>>,
        password: Option<&str>,
    ) -> Self {
        use azure_identity::{ClientCertificateCredential, ClientCertificateCredentialOptions};

        let pkcs12 = azure_core::credentials::SecretBytes::new(pkcs12);
        let password = password.map(|password| Secret::new(password.to_owned()));
        Self::at_entra(client_id, move |tenant, client_id, client_options| {
            let options =
                ClientCertificateCredentialOptions { client_options, password: password.clone() };
            Ok(ClientCertificateCredential::new(tenant, client_id, pkcs12.clone(), Some(options))?)
        })
    }

    /// A workload identity, whose federated token is in `token_file`, or else in the file that
    /// `AZURE_FEDERATED_TOKEN_FILE` names.
    pub fn workload_identity(client_id: &str, token_file: Option<PathBuf>) -> Self {
        Self::at_entra(client_id, move |tenant, client_id, client_options| {
            Ok(WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                credential_options: ClientAssertionCredentialOptions { client_options },
                client_id: Some(client_id),
                tenant_id: Some(tenant),
                token_file_path: token_file.clone(),
            }))?)
        })
    }

    /// A managed identity of a virtual machine or of App Service: the user-assigned one with this
    /// client id, or else the system-assigned one.
    pub fn managed_identity(client_id: Option<&str>) -> Self {
        let id = client_id.map(|id| UserAssignedId::ClientId(id.to_owned()));
        let make = move |client_options| -> Made {
            let options =
                ManagedIdentityCredentialOptions { user_assigned_id: id.clone(), client_options };
            Ok(ManagedIdentityCredential::new(Some(options))?)
        };
        Self::new(Some(client_id.unwrap_or("system-assigned")), Make::Elsewhere(Box::new(make)))
    }

    /// Any credential of the Azure SDK.
    ///
    /// Such a credential keeps serving a token that Dataverse has refused until it nears its
    /// expiry. [`from_factory`](Self::from_factory) avoids that.
    pub fn from_token_credential(credential: Arc<dyn TokenCredential>) -> Self {
        Self::from_factory(move || Ok(credential.clone()))
    }

    /// Any credential of the Azure SDK, made anew for each token.
    pub fn from_factory(
        make: impl Fn() -> azure_core::Result<Arc<dyn TokenCredential>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(None, Make::Elsewhere(Box::new(move |_| make())))
    }

    /// Signs in to this tenant, whatever the environment names.
    #[must_use]
    pub fn tenant(self, tenant_id: &str) -> Self {
        Self { tenant: Some(tenant_id.to_owned()), ..self }
    }

    fn at_entra(
        client_id: &str,
        make: impl Fn(String, String, ClientOptions) -> Made + Send + Sync + 'static,
    ) -> Self {
        let id = client_id.to_owned();
        let make = move |tenant, options| make(tenant, id.clone(), options);
        Self::new(Some(client_id), Make::AtEntra(Box::new(make)))
    }

    fn new(client_id: Option<&str>, make: Make) -> Self {
        Self {
            client_id: client_id.map(str::to_owned),
            tenant: None,
            sign_in_point: OnceCell::new(),
            make,
        }
    }

    async fn token(&self, environment: &Environment) -> Result<Token, TokenError> {
        let mut options = ClientOptions {
            // The auth layer backs off by itself; azure_core's retries would take over a minute.
            retry: RetryOptions::none(),
            transport: Some(Transport::new(Arc::new(HttpClient(environment.transport().clone())))),
            ..ClientOptions::default()
        };
        let credential = match &self.make {
            Make::Elsewhere(make) => make(options),
            Make::AtEntra(make) => {
                let find = || SignInPoint::find(environment, self.tenant.as_deref());
                let point = self.sign_in_point.get_or_try_init(find).await?;
                options.cloud = Some(Arc::new(point.cloud()));
                make(point.tenant.clone(), options)
            }
        };
        let credential = credential.map_err(|error| {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            TokenError::permanent(format!("the credential is unusable: {error}{cause}"))
        })?;
        let scope = format!("{}/.default", environment.origin());
        let token = credential.get_token(&[&scope], None).await.map_err(diagnosis::diagnose)?;
        let lifetime = token.expires_on - OffsetDateTime::now_utc();
        Token::new(token.token.secret(), lifetime.try_into().unwrap_or_default())
    }
}

impl TokenSource for Credential {
    fn fetch<'a>(&'a self, environment: &'a Environment) -> TokenFuture<'a> {
        Box::pin(self.token(environment))
    }

    fn application_id(&self) -> Option<&str> {
        self.client_id.as_deref()
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("client_id", &self.client_id).finish_non_exhaustive()
    }
}
