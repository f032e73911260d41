//! A client that speaks the wire by hand.

use dataverse_emulator::{AppUser, Column, Emulator, Table};
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;

pub(crate) const API: &str = "https://dataverse.test/api/data/v9.2/";
pub(crate) const ID: &str = "00000000-0000-0000-0000-000000000001";
pub(crate) const OTHER_ID: &str = "00000000-0000-0000-0000-000000000002";

pub(crate) struct Client {
    pub(crate) emulator: Emulator,
    pub(crate) user: AppUser,
    pub(crate) token: String,
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Value,
    pub(crate) text: String,
}

impl Client {
    pub(crate) fn new() -> Self {
        let emulator = Emulator::default();
        emulator.add_table(
            Table::new("reading", "readings")
                .column("name", Column::Text(5))
                .column("level", Column::Integer)
                .elastic(),
        );
        let user = emulator.add_user("a");
        Self { token: user.token(), emulator, user }
    }

    pub(crate) async fn raw(&self, request: Request<String>) -> Answer {
        let (head, body) = self.emulator.clone().oneshot(request).await.unwrap().into_parts();
        let text = String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned();
        let body = serde_json::from_str(&text).unwrap_or_default();
        Answer { status: head.status.as_u16(), headers: head.headers, body, text }
    }

    /// `line` is a method and a URL relative to the API.
    pub(crate) async fn send(
        &self,
        line: &str,
        headers: &[(&str, &str)],
        body: impl ToString,
    ) -> Answer {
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

    pub(crate) async fn post(&self, url: &str, body: impl ToString) -> Answer {
        self.send(&format!("POST {url}"), &[], body).await
    }

    /// Has the accounts `a`, `B`, `c%`, `d<&` and `e`. The first four have
    /// 1 to 4 employees.
    pub(crate) async fn with_accounts() -> Self {
        let client = Self::new();
        for (number, name) in (1..).zip(["a", "B", "c%", "d<&", "e"]) {
            let row = json!({"name": name, "numberofemployees": (number < 5).then_some(number)});
            client.post("accounts", row).await;
        }
        client
    }

    /// Has the accounts `A`, with the contacts `a1` and `a2`; `B`, with `b1`; and `C`.
    pub(crate) async fn with_families() -> Self {
        let client = Self::new();
        let contact = |name, children| json!({"firstname": name, "numberofchildren": children});
        for account in [
            json!({"name": "A", "revenue": 1000, "contact_customer_accounts": [contact("a1", 0), contact("a2", 2)]}),
            json!({"name": "B", "revenue": 300.5, "contact_customer_accounts": [contact("b1", 1)]}),
            json!({"name": "C"}),
        ] {
            assert_eq!(client.post("accounts", account).await.status, 204);
        }
        client
    }

    /// The id of the first row that meets the filter.
    pub(crate) async fn id_of(&self, set: &str, filter: &str) -> String {
        let found = self.get(&format!("{set}/$ref?$filter={filter}")).await;
        found.values("@odata.id")[0].as_str().unwrap().split(['(', ')']).nth(1).unwrap().to_owned()
    }

    /// One column of the rows on all pages of a query.
    pub(crate) async fn all(&self, url: &str, page_size: usize, column: &str) -> Value {
        let (mut next, mut values) = (Some(url.to_owned()), Vec::new());
        while let Some(url) = next {
            let prefer = format!("odata.maxpagesize={page_size}");
            let page = self.send(&format!("GET {url}"), &[("prefer", &prefer)], "").await;
            values.extend(page.values(column).as_array().unwrap().iter().cloned());
            next = page.link("@odata.nextLink");
        }
        values.into()
    }

    /// One column of every row of a set.
    pub(crate) fn column(&self, set: &str, column: &str) -> Value {
        self.emulator.rows(set).iter().map(|row| row[column].clone()).collect()
    }

    pub(crate) async fn get(&self, url: &str) -> Answer {
        self.send(&format!("GET {url}"), &[], Value::Null).await
    }
}

pub(crate) fn encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

impl Answer {
    pub(crate) fn error(&self) -> (u16, &str) {
        (self.status, self.body["error"]["code"].as_str().unwrap_or("none"))
    }

    /// One column of the rows under `value`.
    pub(crate) fn values(&self, column: &str) -> Value {
        let rows = self.body["value"].as_array().expect(&self.text);
        rows.iter().map(|row| row[column].clone()).collect()
    }

    /// A link in the body, relative to the API.
    pub(crate) fn link(&self, name: &str) -> Option<String> {
        Some(self.body[name].as_str()?.strip_prefix(API).unwrap().to_owned())
    }

    pub(crate) fn names(&self) -> String {
        self.body["value"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].as_str().unwrap())
            .collect()
    }
}
