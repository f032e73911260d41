use crate::{Body, Transport};
use azure_core::{
    Error,
    error::{ErrorKind, ResultExt},
    http::{self as azure, AsyncRawResponse, headers::Headers},
};
use http_body_util::{BodyExt, Limited};

/// Far more than any token response.
const LARGEST_RESPONSE: usize = 1024 * 1024;

/// Gives azure_identity the environment's transport, so that Entra and Dataverse are reached with
/// the same root certificates and proxy.
#[derive(Debug)]
pub(super) struct HttpClient(pub(super) Transport);

#[async_trait::async_trait]
impl azure::HttpClient for HttpClient {
    async fn execute_request(
        &self,
        request: &azure::Request,
    ) -> azure_core::Result<AsyncRawResponse> {
        let azure::Body::Bytes(body) = request.body() else {
            return Err(Error::with_message(
                ErrorKind::Other,
                "a token request cannot be streamed",
            ));
        };
        let mut builder =
            http::Request::builder().method(request.method().as_str()).uri(request.url().as_str());
        for (name, value) in request.headers().iter() {
            builder = builder.header(name.as_str(), value.as_str());
        }
        let is_get = request.method() == azure::Method::Get;
        let request =
            builder.body(Body::from(body.clone())).with_kind(ErrorKind::DataConversion)?;

        // Not `Io`, which a VM's managed identity retries for 72 s whatever its options say.
        let (head, body) = self.0.send(request).await.with_kind(ErrorKind::Other)?.into_parts();
        let body = Limited::new(body, LARGEST_RESPONSE).collect().await;
        let body = body.map_err(|error| Error::new(ErrorKind::Other, error))?.to_bytes();
        let status = head.status.as_u16().into();
        // A gateway's page would be reported as malformed JSON, without its status. A managed
        // identity, the one credential that GETs its token, would retry for those 72 s.
        let is_page = head.status.is_server_error() && !body.starts_with(b"{");
        let is_retried = is_get && matches!(head.status.as_u16(), 404 | 410 | 429 | 500..);
        if is_page || is_retried {
            return Err(
                ErrorKind::HttpResponse { status, error_code: None, raw_response: None }.into()
            );
        }
        let mut headers = Headers::new();
        for (name, value) in &head.headers {
            headers
                .insert(name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned());
        }
        Ok(AsyncRawResponse::from_bytes(status, headers, body))
    }
}
