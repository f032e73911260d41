//! The Web API and the token endpoint, on the wire.

use dataverse_emulator::{AppUser, Emulator, Standing};
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use std::time::Duration;
use tower::ServiceExt;

const API: &str = "https://dataverse.test/api/data/v9.2/";
const ID: &str = "00000000-0000-0000-0000-000000000001";

struct Client {
    emulator: Emulator,
    user: AppUser,
    token: String,
}

#[derive(Debug)]
struct Answer {
    status: u16,
    headers: HeaderMap,
    body: Value,
}

impl Client {
    fn new() -> Self {
        let emulator = Emulator::default();
        let user = emulator.add_user("a");
        Self { token: user.token(), emulator, user }
    }

    async fn raw(&self, request: Request<String>) -> Answer {
        let (head, body) = self.emulator.clone().oneshot(request).await.unwrap().into_parts();
        let body =
            serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
        Answer { status: head.status.as_u16(), headers: head.headers, body }
    }

    /// `line` is a method and a URL relative to the API.
    async fn send(&self, line: &str, headers: &[(&str, &str)], body: Value) -> Answer {
        let (method, url) = line.split_once(' ').unwrap();
        let request =
            Request::builder().method(method).uri(format!("{API}{}", url.replace(' ', "%20")));
        let mut request = request.body(body.to_string()).unwrap();
        let token = format!("Bearer {}", self.token);
        for (name, value) in
            [("authorization", &*token), ("content-type", "application/json")].iter().chain(headers)
        {
            request
                .headers_mut()
                .insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
        }
        self.raw(request).await
    }

    async fn get(&self, url: &str) -> Answer {
        self.send(&format!("GET {url}"), &[], Value::Null).await
    }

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

impl Answer {
    fn error(&self) -> (u16, &str) {
        (self.status, self.body["error"]["code"].as_str().unwrap_or("none"))
    }

    fn names(&self) -> String {
        self.body["value"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].as_str().unwrap())
            .collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_is_created_read_updated_and_deleted() {
    let client = Client::new();
    let created =
        client.send("POST accounts", &[("if-none-match", "null")], json!({"name": "A"})).await;
    assert_eq!(created.status, 204);
    let url = created.headers["odata-entityid"].to_str().unwrap().strip_prefix(API).unwrap();

    let row = client.get(url).await;
    assert_eq!((&row.body["name"], &row.body["revenue"]), (&json!("A"), &Value::Null));
    assert_eq!(row.body["_createdby_value"], client.user.user_id());
    let etag = [("if-match", row.headers["etag"].to_str().unwrap())];
    let update =
        async || client.send(&format!("PATCH {url}"), &etag, json!({"revenue": 1.5})).await;
    assert_eq!(update().await.status, 204);
    assert_eq!(update().await.error(), (412, "0x80060882"));

    let row = client.get(&format!("{url}?$select=revenue")).await.body;
    assert_eq!((&row["revenue"], row.get("name")), (&json!(1.5), None));
    assert_eq!(client.send(&format!("DELETE {url}"), &[], Value::Null).await.status, 204);
    assert_eq!(client.get(url).await.error(), (404, "0x80040217"));
}

#[tokio::test(start_paused = true)]
async fn upserts_follow_their_key_and_their_conditions() {
    let client = Client::new();
    let by_key = "PATCH accounts(accountnumber='O''B 1')";
    let show = [("prefer", "return=representation")];
    assert_eq!(
        client.send(by_key, &[("if-match", "*")], json!({})).await.error(),
        (404, "0x80060891")
    );
    assert_eq!(client.send(by_key, &show, json!({"name": "A"})).await.status, 201);
    let updated =
        client.send(by_key, &show, json!({"name": "B", "accountnumber": "dropped"})).await;
    assert_eq!((updated.status, &updated.body["accountnumber"]), (200, &json!("O'B 1")));
    let silent = client.send(by_key, &[], json!({})).await;
    assert_eq!(
        silent.headers["odata-entityid"],
        format!("{API}accounts(accountnumber='O''B%201')")
    );
    assert_eq!(
        client.send(by_key, &[("if-none-match", "*")], json!({})).await.error(),
        (412, "0x80040237")
    );

    let clash = client.send("POST accounts", &[], json!({"accountnumber": "o'b 1"})).await;
    assert_eq!(clash.error(), (412, "0x80060892"));
    assert_eq!(client.send(&format!("PATCH accounts({ID})"), &[], json!({})).await.status, 204);
    assert_eq!(
        client.send("POST accounts", &[], json!({"accountid": ID})).await.error(),
        (412, "0x80040237")
    );
    assert_eq!(client.emulator.rows("accounts").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn what_dataverse_refuses_is_refused_and_stores_nothing() {
    let client = Client::new();
    for (line, body, expected) in [
        ("POST account", json!({}), (404, "0x8006088a")),
        ("POST accounts", json!({"Name": "A"}), (400, "0x0")),
        ("POST accounts", json!({"name": 1}), (400, "0x80048d19")),
        ("POST accounts", json!({"numberofemployees": 1_u64 << 31}), (400, "0x80048d19")),
        ("POST accounts", json!([]), (400, "0x80048d19")),
        ("POST tasks", json!({"subject": "x".repeat(201)}), (400, "0x80044331")),
        ("PATCH accounts", json!({}), (405, "")),
        ("PATCH accounts(1)", json!({}), (400, "0x0")),
        ("PATCH accounts(name='A')", json!({}), (400, "0x0")),
        ("PATCH accounts(accountnumber='O'B')", json!({}), (400, "0x0")),
        ("PATCH accounts(accountnumber='A%2F1')", json!({}), (400, "0x0")),
        ("GET accounts?$skip=1", Value::Null, (400, "0x0")),
        ("GET accounts?$select=nothing", Value::Null, (400, "0x0")),
        ("GET accounts?$filter=name eq 1", Value::Null, (400, "0x0")),
        ("GET accounts?$expand=contacts", Value::Null, (501, "0x0")),
        (&format!("GET accounts?a={}", "x".repeat(33_000)), Value::Null, (414, "none")),
    ] {
        assert_eq!(client.send(line, &[], body).await.error(), expected, "{line:.60}");
    }
    assert_eq!(
        client.send("POST accounts", &[("content-type", "text/plain")], json!({})).await.status,
        415
    );
    assert!(
        client.emulator.rows("accounts").is_empty() && client.emulator.rows("tasks").is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn queries_filter_sort_and_page() {
    let client = Client::new();
    for (number, name) in "dbeacf".chars().enumerate() {
        client.send("POST accounts", &[], json!({"name": name, "numberofemployees": number})).await;
    }
    assert_eq!(client.get("accounts?%24top=2").await.names(), "db");
    assert_eq!(
        client.get("accounts?$filter=name+ne+'x and y'+and+numberofemployees gt 3").await.names(),
        "cf"
    );

    let mut next = Some("accounts?$orderby=name desc&$filter=name ne 'F'&$count=true".to_owned());
    let mut pages = Vec::new();
    while let Some(url) = next {
        let page = client
            .send(&format!("GET {url}"), &[("prefer", "odata.maxpagesize=2")], Value::Null)
            .await;
        assert_eq!(
            (&page.body["@odata.count"], page.headers["preference-applied"].to_str().unwrap()),
            (&json!(5), "odata.maxpagesize=2")
        );
        next = page.body["@odata.nextLink"]
            .as_str()
            .map(|link| link.strip_prefix(API).unwrap().to_owned());
        if let Some(link) = &next {
            assert_eq!(
                client.get(&link.replace("%25", "%2525")).await.status,
                400,
                "a link encoded again"
            );
        }
        pages.push(page.names());
    }
    assert_eq!(pages, ["ed", "cb", "a"]);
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

#[tokio::test(start_paused = true)]
async fn no_url_makes_it_panic() {
    let client = Client::new();
    client.send("POST accounts", &[], json!({"name": "A"})).await;
    let pieces = [
        "(",
        ")",
        "'",
        "=",
        ",",
        "/",
        "?",
        "&",
        " ",
        "%",
        "%C3%A9",
        "accountnumber",
        "name",
        " eq ",
        "$filter=",
        "$orderby=",
        "$skiptoken=",
        "$top=",
        "1",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let tail: String = (0..rng.usize(..9)).map(|_| rng.choice(pieces).unwrap()).collect();
        assert!(
            [200, 400, 404, 501].contains(&client.get(&format!("accounts{tail}")).await.status),
            "{tail}"
        );
    }
}
