//! FetchXML.

use crate::support::{Answer, Client, encode};
use percent_encoding::percent_decode_str;
use quick_xml::escape::escape;
use serde_json::{Value, json};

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
    assert!(columns(client.fetch("", "", "<all-attributes/>").await).contains(&"createdon".into()));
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
        ("", &format!("{CONTACTS} link-type='in'>{CONTACTS}/></link-entity>"), (501, "0x0")),
        ("", &format!("{CONTACTS} alias='c'/>{CONTACTS} alias='c'/>"), (400, "0x80040203")),
        (
            "aggregate='true'",
            "<attribute name='name' alias='n' aggregate='sum'/>",
            (400, "0x80040203"),
        ),
        ("top='1' page='1'", "", (400, "0x80040203")),
        ("count='5001'", "", (400, "0x80040203")),
        ("datasource='retained'", "", (501, "0x0")),
        ("", "<link-entity name='contact'/>", (501, "0x0")),
    ] {
        assert_eq!(client.fetch("", attributes, inner).await.error(), expected, "{inner:.60}");
    }
    let other = encode("<fetch><entity name='account'/></fetch>");
    assert_eq!(client.get(&format!("contacts?fetchXml={other}")).await.status, 400);
}

const CONTACTS: &str = "<link-entity name='contact' from='parentcustomerid' to='accountid'";

#[tokio::test(start_paused = true)]
async fn a_link_entity_joins_filters_and_sorts() {
    let client = Client::with_families().await;
    let rows = async |link: &str, rest: &str| {
        let inner = format!(
            "<attribute name='name'/>{CONTACTS} alias='c' {link}><attribute name='firstname'/>\
             </link-entity>{rest}"
        );
        let answer = client.fetch("", "", &inner).await;
        json!([answer.values("name"), answer.values("c.firstname")])
    };
    assert_eq!(rows("", "").await, json!([["A", "A", "B"], ["a1", "a2", "b1"]]));
    let exists = format!("{CONTACTS} link-type='exists'/>");
    assert_eq!(client.fetch("", "", &exists).await.names(), "AB");
    let childless =
        "<filter><condition entityname='c' attribute='contactid' operator='null'/></filter>";
    assert_eq!(rows("link-type='outer'", childless).await, json!([["C"], [null]]));
    let order = "<order entityname='c' attribute='firstname' descending='true'/>";
    assert_eq!(rows("", order).await[1], json!(["b1", "a2", "a1"]));

    let join = encode(
        "<fetch><entity name='reading'><link-entity name='account' from='name' to='name'/></entity></fetch>",
    );
    assert_eq!(client.get(&format!("readings?fetchXml={join}")).await.error(), (400, "0x80048d0b"));
}

#[tokio::test(start_paused = true)]
async fn aggregates_count_sum_and_group() {
    let client = Client::with_families().await;
    let totals = "<attribute name='accountid' alias='rows' aggregate='count'/>\
        <attribute name='revenue' alias='some' aggregate='countcolumn'/>\
        <attribute name='revenue' alias='sum' aggregate='sum'/>\
        <attribute name='revenue' alias='mean' aggregate='avg'/>\
        <attribute name='name' alias='last' aggregate='max'/>";
    assert_eq!(
        client.fetch("", "aggregate='true'", totals).await.body["value"],
        json!([{"rows": 3, "some": 2, "sum": 1300.5, "mean": 650.25, "last": "C"}])
    );
    let grouped = format!(
        "<attribute name='name' alias='name' groupby='true'/>{CONTACTS}>\
         <attribute name='contactid' alias='n' aggregate='count'/><order alias='n'/></link-entity>"
    );
    assert_eq!(
        client.fetch("", "aggregate='true'", &grouped).await.body["value"],
        json!([{"name": "B", "n": 1}, {"name": "A", "n": 2}])
    );
    let parents = format!("<attribute name='name'/>{CONTACTS}/>");
    assert_eq!(client.fetch("", "distinct='true'", &parents).await.names(), "AB");
    let counted = client.fetch("*", "count='1' returntotalrecordcount='true'", &parents).await;
    assert_eq!(counted.body["@Microsoft.Dynamics.CRM.totalrecordcount"], 3);
}

#[tokio::test(start_paused = true)]
async fn counts_stop_where_dataverses_do() {
    let client = Client::new();
    client.emulator.add_rows("readings", (0..50_001).map(|_| json!({}))).unwrap();
    assert_eq!(client.get("readings/$count").await.text, "5000");
    let count = "<fetch aggregate='true'><entity name='reading'>\
        <attribute name='readingid' alias='n' aggregate='count'/></entity></fetch>";
    let refused = client.get(&format!("readings?fetchXml={}", encode(count))).await;
    assert_eq!(refused.error(), (400, "0x8004e023"));
    let total = client.get("RetrieveTotalRecordCount(EntityNames=@p)?@p=['reading','task']").await;
    assert_eq!(total.body["EntityRecordCountCollection"]["Values"], json!([50_001, 0]));
}

#[tokio::test(start_paused = true)]
async fn a_view_runs_its_fetch_xml() {
    let client = Client::with_families().await;
    let id = client.id_of("accounts", "name eq 'B'").await;
    client.send(&format!("PATCH accounts({id})"), &[], json!({"statecode": 1})).await;
    let view = client.id_of("savedqueries", "name eq 'Active Accounts'").await;
    assert_eq!(client.get(&format!("accounts?savedQuery={view}")).await.names(), "AC");
}
