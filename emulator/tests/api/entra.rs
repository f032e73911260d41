//! The token endpoint.

use crate::support::{Answer, Client, ID};
use dataverse_emulator::Standing;
use http::Request;
use serde_json::json;
use std::time::Duration;

impl Client {
    async fn sign_in(&self, tenant: &str, change: (&str, &str)) -> Answer {
        let (id, secret) = (self.user.client_id(), self.user.secret());
        let scope = "https://dataverse.test/.default";
        let fields = [
            ("grant_type", "client_credentials"),
            ("client_id", &id),
            ("client_secret", &secret),
            ("scope", scope),
        ];
        let fields = fields.map(|field| if field.0 == change.0 { change } else { field });
        let mut form = form_urlencoded::Serializer::new(String::new());
        let form = form.extend_pairs(fields.iter().filter(|(_, value)| !value.is_empty())).finish();
        let request = Request::post(format!("https://login.test/{tenant}/oauth2/v2.0/token"));
        self.raw(
            request.header("content-type", "application/x-www-form-urlencoded").body(form).unwrap(),
        )
        .await
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_from_entra_works_until_it_expires() {
    let mut client = Client::new();
    let granted = client.sign_in(&client.emulator.tenant_id(), ("", "")).await.body;
    assert_eq!(granted["expires_in"], 3599);
    granted["access_token"].as_str().unwrap().clone_into(&mut client.token);
    let answer = client.get("WhoAmI").await;
    assert_eq!(answer.body["UserId"], client.user.user_id());
    assert_eq!(
        answer.headers.get_all("x-ms-service-request-id").iter().nth(1),
        answer.headers.get("req_id")
    );

    tokio::time::sleep(Duration::from_secs(3600)).await;
    let refused = client.get("WhoAmI").await;
    let authority = format!("https://dataverse.test/{}", client.emulator.tenant_id());
    let challenge = format!(
        "Bearer authorization_uri={authority}/oauth2/authorize, resource_id=https://dataverse.test/"
    );
    assert_eq!(
        (refused.status, refused.headers["www-authenticate"].to_str().unwrap()),
        (401, &*challenge)
    );
}

#[tokio::test(start_paused = true)]
async fn entra_refuses_in_its_own_shape() {
    let client = Client::new();
    let tenant = client.emulator.tenant_id();
    let expect = async |tenant: &str, change, status, code: u32| {
        let answer = client.sign_in(tenant, change).await;
        assert_eq!((answer.status, &answer.body["error_codes"]), (status, &json!([code])));
        let description = answer.body["error_description"].as_str().unwrap();
        assert!(
            description.starts_with(&format!("AADSTS{code}: "))
                && description.contains("\r\nTrace ID")
        );
    };
    expect(&tenant, ("client_secret", "wrong"), 401, 7000215).await;
    expect(&tenant, ("client_secret", ""), 401, 7000218).await;
    expect(&tenant, ("client_id", ID), 400, 700016).await;
    expect(&tenant, ("scope", "https://dataverse.test"), 400, 70011).await;
    expect(&tenant, ("scope", "https://other.test/.default"), 400, 500011).await;
    expect(ID, ("", ""), 400, 90002).await;
    client.user.set_standing(Standing::SecretExpired);
    expect(&tenant, ("", ""), 401, 7000222).await;
}
