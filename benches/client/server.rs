//! A server that answers at once and stores nothing, so that only the client's work is timed.

use bytes::Bytes;
use dataverse_tower::{Body, Error, Transport};
use http::{Method, Request, Response};
use serde_json::{Value, json};

const ID: &str = "11111111-2222-3333-4444-555555555555";
const ROOT: &str = "https://dataverse.test/api/data/v9.2";

pub(crate) fn account(number: usize) -> Value {
    json!({
        "name": format!("Customer {number} & Sons"),
        "accountnumber": format!("C-{number:07}"),
        "description": "Imported from the ERP system, with a line or two of text about it.",
        "numberofemployees": number % 500,
        "revenue": 1234.5,
        "creditonhold": false,
    })
}

pub(crate) fn page(rows: usize) -> Bytes {
    json!({ "value": (0..rows).map(account).collect::<Vec<_>>() }).to_string().into()
}

/// Queries get `page`. Each answer comes after other tasks have had a turn, so that calls overlap.
pub(crate) fn start(page: Bytes) -> Transport {
    let entity_id = format!("{ROOT}/accounts({ID})");
    let part = format!(
        "--b\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\r\n\r\n\
         HTTP/1.1 204 No Content\r\nOData-Version: 4.0\r\nLocation: {entity_id}\r\n\
         OData-EntityId: {entity_id}\r\n\r\n\r\n"
    );
    let entity_id = http::HeaderValue::try_from(entity_id).unwrap();
    let table = r#"{"value":[{"LogicalName":"account","PrimaryIdAttribute":"accountid"}]}"#;
    Transport::new(tower::service_fn(move |request: Request<Body>| {
        let (path, body) = (request.uri().path(), request.body().as_bytes().unwrap());
        let response = Response::builder().header("x-ms-service-request-id", ID);
        let response = if path.ends_with("$batch") {
            let parts = memchr::memmem::find_iter(body, b" HTTP/1.1\r\n").count();
            let response = response.header("content-type", "multipart/mixed; boundary=b");
            response.body(Body::from(part.repeat(parts) + "--b--\r\n"))
        } else if path.ends_with("CreateMultiple") {
            let rows = memchr::memmem::find_iter(body, b"@odata.type").count();
            let response =
                response.header("content-type", "application/json; odata.metadata=minimal");
            response.body(format!(r#"{{"Ids":["{}"]}}"#, vec![ID; rows].join(r#"",""#)).into())
        } else if request.method() != Method::GET {
            response.status(204).header("odata-entityid", entity_id.clone()).body(Body::empty())
        } else if path.ends_with("accounts") {
            response.body(page.clone().into())
        } else {
            response.body(table.into())
        };
        async {
            tokio::task::yield_now().await;
            Ok::<_, Error>(response.unwrap())
        }
    }))
}
