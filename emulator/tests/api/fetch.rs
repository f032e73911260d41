//! FetchXML.

use crate::support::{Answer, Client, encode};
use percent_encoding::percent_decode_str;
use quick_xml::escape::escape;
use serde_json::Value;

const COOKIE: &str = "@Microsoft.Dynamics.CRM.fetchxmlpagingcookie";
const MORE: &str = "@Microsoft.Dynamics.CRM.morerecords";

impl Client {
    async fn fetch(&self, annotations: &str, attributes: &str, inner: &str) -> Answer {
        let xml = format!("<fetch {attributes}><entity name='account'>{inner}</entity></fetch>");
        let prefer = format!("odata.include-annotations=\"{annotations}\"");
        self.send(&format!("GET accounts?fetchXml={}", encode(&xml)), &[("prefer", &prefer)], "")
            .await
    }
}

fn condition(operator: &str, value: &str) -> String {
    format!("<condition attribute='numberofemployees' operator='{operator}' value='{value}'/>")
}

#[tokio::test(start_paused = true)]
async fn conditions_pick_rows_and_null_columns_are_left_out() {
    let client = Client::with_accounts().await;
    let (low, high) = (condition("lt", "2"), condition("ge", "4"));
    for (conditions, names) in [
        (condition("ne", "2"), "ac%d<&"),
        (condition("null", ""), "e"),
        (condition("not-null", "") + &condition("gt", "3"), "d<&"),
        (format!("<filter type='or'>{low}{high}<filter/></filter>"), "ad<&"),
        ("<condition attribute='name' operator='like' value='C%'/>".into(), "c%"),
        (
            "<condition attribute='name' operator='in'><value>b</value><value>d&lt;&#38;</value></condition>".into(),
            "Bd<&",
        ),
    ] {
        let answer = client.fetch("", "", &format!("<filter>{conditions}</filter>")).await;
        assert_eq!(answer.names(), names, "{conditions}");
    }
    let columns = |answer: Answer| -> Vec<String> {
        answer.body["value"][0].as_object().unwrap().keys().cloned().collect()
    };
    let some = client.fetch("", "", "<attribute name='name'/><attribute name='revenue'/>").await;
    assert_eq!(columns(some), ["@odata.etag", "accountid", "name"]);
    assert_eq!(columns(client.fetch("", "", "<all-attributes/>").await).len(), 5);
    let top = client.fetch("*", "top='2'", "").await;
    assert_eq!((&*top.names(), &top.body[MORE]), ("aB", &Value::Bool(false)));
}

#[tokio::test(start_paused = true)]
async fn a_cookie_keeps_its_place_when_rows_are_deleted() {
    let client = Client::with_accounts().await;
    let order = "<order attribute='name' descending='true'/>";
    let unasked = client.fetch("OData.*", "count='2' page='2'", order).await;
    assert_eq!((&*unasked.names(), &unasked.body[COOKIE]), ("c%B", &Value::Null));

    let asked = format!("{},{}", &COOKIE[1..], &MORE[1..]);
    let (mut pages, mut cookie) = (Vec::new(), String::new());
    for number in 1.. {
        let paging = format!("count='2' page='{number}' paging-cookie='{}'", escape(&cookie));
        let page = client.fetch(&asked, &paging, order).await;
        pages.push(page.names());
        if page.body[MORE] != true {
            break;
        }
        let inner = page.body[COOKIE].as_str().unwrap().split('"').nth(3).unwrap();
        let once = percent_decode_str(inner).decode_utf8().unwrap();
        let too_few = format!("count='2' page='2' paging-cookie='{once}'");
        assert_eq!(client.fetch("", &too_few, order).await.status, 400);
        cookie = percent_decode_str(&once).decode_utf8().unwrap().into_owned();
        let last = page.body["value"][1]["accountid"].as_str().unwrap();
        client.send(&format!("DELETE accounts({last})"), &[], "").await;
    }
    assert_eq!(pages, ["ed<&", "c%B", "a"]);
}

#[tokio::test(start_paused = true)]
async fn bad_and_unemulated_queries_are_told_apart() {
    let client = Client::new();
    for (attributes, inner, expected) in [
        ("", "<filter>", (400, "0x80040201")),
        ("", &("<a>".repeat(1500) + &"</a>".repeat(1500)), (400, "0x80040201")),
        ("", "<attribute name='nothing'/>", (400, "0x80041103")),
        ("", &format!("<filter>{}</filter>", condition("eq", "one")), (400, "0x80040203")),
        ("top='1' page='1'", "", (400, "0x80040203")),
        ("count='5001'", "", (400, "0x80040203")),
        ("aggregate='true'", "", (501, "0x0")),
        ("", "<link-entity name='contact'/>", (501, "0x0")),
    ] {
        assert_eq!(client.fetch("", attributes, inner).await.error(), expected, "{inner:.60}");
    }
    let other = encode("<fetch><entity name='account'/></fetch>");
    assert_eq!(client.get(&format!("contacts?fetchXml={other}")).await.status, 400);
}
