//! `dvtower export`.

use crate::{run, support::Site, until};
use dataverse_emulator::{Column, Fault, Switch, Table};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};
use uuid::Uuid;

pub(crate) const TEXTS: [&str; 9] =
    ["end\r\n", "a\rb", "say \"x\", y", "NULL", "00042", "=1+2", "'=1", " @a", "Zürich 🙂"];

fn id(n: usize) -> Uuid {
    Uuid::from_u128(n as u128 + 1)
}

async fn site_with(rows: impl IntoIterator<Item = Value>) -> Site {
    let site = Site::without_limits().await;
    site.emulator.keep_calls(1000);
    let table = Table::new("item", "items").column("name", Column::Text(100_000));
    site.emulator.add_table(table.column("n", Column::Integer).with_change_tracking());
    site.emulator.add_rows("items", rows).unwrap();
    site
}

fn numbered(count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(|n| json!({"itemid": id(n), "n": n}))
}

/// A table with a column of each type. Its first row has ordinary values, its second extreme ones,
/// and the others have only one of [`TEXTS`].
pub(crate) async fn site_with_every_type() -> Site {
    let site = Site::without_limits().await;
    let mut table = (Table::new("sample", "samples").choice("size", [(1, "Small"), (2, "Large")]))
        .lookup("buyer", "buyer_account", "accounts", "account_samples")
        .lookup("buyer", "buyer_contact", "contacts", "contact_samples");
    for (name, column) in [
        ("big", Column::BigInt),
        ("clock", Column::ClockTime),
        ("day", Column::Date),
        ("exact", Column::Decimal),
        ("flag", Column::Boolean),
        ("n", Column::Integer),
        ("paper", Column::File),
        ("price", Column::Money),
        ("ratio", Column::Double),
        ("text", Column::Text(100)),
        ("time", Column::DateTime),
    ] {
        table = table.column(name, column);
    }
    site.emulator.add_table(table);
    site.emulator.add_rows("accounts", [json!({"accountid": id(99), "name": "Contoso"})]).unwrap();
    let ordinary = json!({
        "sampleid": id(0), "n": -7, "big": 5, "clock": "2024-03-31T02:30:00Z", "day": "2024-02-29",
        "exact": 0.1, "flag": true, "price": 1200.5, "ratio": 0.25, "size": 2,
        "time": "2024-01-02T03:04:05Z", "buyer_account@odata.bind": format!("/accounts({})", id(99)),
    });
    let texts = (2..).zip(TEXTS).map(|(n, text)| json!({"sampleid": id(n), "text": text}));
    site.emulator.add_rows("samples", texts.chain([ordinary])).unwrap();
    let extreme = r#"{"big": 9223372036854775807, "day": "1899-12-31", "flag": false,
        "exact": -99999999999.9999999999, "price": 922337203685476.99}"#;
    site.send("PATCH", &format!("samples({})", id(1)), extreme.into()).await;
    site
}

impl Site {
    pub(crate) async fn export(&self, arguments: &str) -> String {
        let (ok, text) = run(&mut self.command(&format!("export {arguments}"))).await;
        assert!(ok, "{text}");
        text
    }

    /// Returns the message, having checked that no file has changed.
    async fn failed_export(&self, arguments: &str) -> String {
        let before = self.files();
        let (ok, text) = run(&mut self.command(&format!("export {arguments}"))).await;
        assert!(!ok && self.files() == before, "{text}");
        text
    }

    fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let entries = std::fs::read_dir(self.path("")).unwrap().map(Result::unwrap);
        let read = |entry: std::fs::DirEntry| {
            (
                entry.file_name().into_string().unwrap(),
                std::fs::read(entry.path()).unwrap_or_default(),
            )
        };
        entries.map(read).collect()
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn lines(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn records(&self, name: &str) -> Vec<BTreeMap<String, String>> {
        csv::Reader::from_path(self.path(name)).unwrap().deserialize().map(Result::unwrap).collect()
    }

    async fn change(&self, method: &str, n: usize, values: Value) {
        self.send(method, &format!("items({})", id(n)), values.to_string()).await;
    }

    async fn send(&self, method: &str, path: &str, body: String) {
        let url = format!("{}/api/data/v9.2/{path}", self.server.url());
        let request = http::Request::builder().method(method).uri(url);
        let request = (request.header("content-type", "application/json"))
            .header("authorization", format!("Bearer {}", self.users[0].token()));
        let response =
            tower::ServiceExt::oneshot(self.emulator.clone(), request.body(body).unwrap());
        assert_eq!(response.await.unwrap().status(), 204);
    }
}

#[tokio::test]
async fn the_header_comes_from_metadata_whatever_the_rows_hold() {
    let site = site_with([]).await;
    site.export("items --out empty.CSV").await;
    let header = "itemid,createdby,createdonbehalfby,n,name\n";
    assert_eq!(site.text("empty.CSV"), header);

    let late = json!({"itemid": id(6000), "n": 6000, "name": "late"});
    site.emulator.add_rows("items", numbered(6000).chain([late])).unwrap();
    let summary = site.export("item --out all.csv --json").await;
    assert_eq!(serde_json::from_str::<Value>(&summary).unwrap()["rows"], 6001);
    let text = site.text("all.csv");
    assert!(text.starts_with(header) && text.contains(",6000,late\n"));
    let mut numbers: Vec<usize> =
        site.records("all.csv").iter().map(|row| row["n"].parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..=6000));

    let mut some = site.command("export item --out some.jsonl --select N,n,");
    assert!(run(some.args(["--filter", "n eq 3 or n eq 9999"])).await.0);
    assert_eq!(site.text("some.jsonl"), format!("{{\"itemid\":\"{}\",\"n\":3}}\n", id(3)));
}

#[tokio::test]
async fn text_stays_text_and_numbers_keep_every_digit() {
    let site = site_with_every_type().await;
    for options in ["--out a.csv", "--out raw.csv --raw", "--out a.jsonl"] {
        site.export(&format!("sample {options}")).await;
    }
    let texts = |name| site.records(name).into_iter().map(|row| row["text"].clone()).skip(2);
    let guarded = TEXTS.map(|text| match text {
        "=1+2" | "'=1" | " @a" => format!("'{text}"),
        _ => text.into(),
    });
    assert!(texts("a.csv").eq(guarded) && texts("raw.csv").eq(TEXTS));
    let lines = site.lines("a.jsonl");
    assert!(lines[2..].iter().map(|row| &row["text"]).eq(&TEXTS.map(Value::from)));
    assert_eq!((&lines[0]["text"], &lines[0]["buyertype"]), (&Value::Null, &"account".into()));
    assert!(lines[0].get("paper").is_none());

    for text in [site.text("a.csv"), site.text("a.jsonl")] {
        for number in ["9223372036854775807", "-99999999999.9999999999", "922337203685476.99"] {
            assert!(text.contains(number) && !text.contains("'-"), "{number} in {text}");
        }
    }
}

#[tokio::test]
async fn labels_replace_choices_and_name_lookups() {
    let site = site_with_every_type().await;
    site.export("sample --out a.jsonl --labels --select size,buyer,flag").await;
    let expected = json!({
        "sampleid": id(0), "size": "Large", "flag": true,
        "buyer": id(99), "buyertype": "account", "buyername": "Contoso",
    });
    let lines = site.lines("a.jsonl");
    assert_eq!((&lines[0], &lines[1]["size"]), (&expected, &Value::Null));
}

#[tokio::test]
async fn half_an_emoji_does_not_stop_an_export() {
    let site = site_with(numbered(1)).await;
    let page = format!(r#"{{"value":[{{"itemid":"{}","name":"a\ud83d"}}]}}"#, id(0));
    let reply = Fault::status(200).body("application/json", page).always();
    site.emulator.inject(reply.when(|call| call.uri.path().ends_with("/items")));
    site.export("item --out a.jsonl").await;
    assert!(site.lines("a.jsonl")[0]["name"].as_str().unwrap().starts_with("a\u{fffd}"));
}

#[tokio::test]
async fn a_copy_equals_a_table_that_changed_while_it_was_first_read() {
    for switch in [None, Some(Switch::LateChangeTokens)] {
        let site = site_with(numbered(12_000)).await;
        switch.into_iter().for_each(|switch| site.emulator.switch_on(switch));
        let mut copy = BTreeMap::new();
        let mut apply = || {
            for row in site.lines("a.jsonl") {
                let id = row["itemid"].as_str().unwrap().to_owned();
                match row["_deleted"].as_bool().unwrap() {
                    true => copy.remove(&id),
                    false => copy.insert(id, row["n"].clone()),
                };
            }
        };
        let edits = async {
            for n in 0..2000 {
                site.change("PATCH", n, json!({"n": -1})).await;
                site.change("PATCH", 20_000 + n, json!({"n": -2})).await;
                site.change("DELETE", 11_999 - n, json!({})).await;
                tokio::task::yield_now().await;
            }
        };
        const EXPORT: &str = "item --out a.jsonl --changes state --json";
        let (first, ()) = tokio::join!(site.export(EXPORT), edits);
        apply();
        let second = site.export(EXPORT).await;
        apply();
        assert!(first.contains(r#""full_copy":true"#) && second.contains(r#""full_copy":false"#));
        let rows = site.emulator.rows("items").into_iter();
        let table = rows.map(|row| (row["itemid"].as_str().unwrap().to_owned(), row["n"].clone()));
        assert!(copy == table.collect());
        assert!(site.export(EXPORT).await.contains(r#""rows":0"#));
    }
}

#[tokio::test]
async fn an_expired_token_or_a_new_column_brings_a_full_copy() {
    let site = site_with(numbered(3)).await;
    site.export("item --out a.csv --changes state --select n").await;
    site.change("DELETE", 2, json!({})).await;
    let text = site.export("item --out a.csv --changes state --select n").await;
    assert!(text.contains("0 changed and 1 deleted"), "{text}");
    assert_eq!(site.text("a.csv"), format!("itemid,n,_deleted\n{},,true\n", id(2)));

    let text = site.export("item --out a.csv --changes state --select n,name").await;
    assert!(text.contains("`name` is new") && text.contains("a full copy of 2 rows"), "{text}");

    site.emulator.set_time(SystemTime::now() + Duration::from_hours(24 * 365 * 20));
    let text = site.export("item --out a.csv --changes state --select n,name").await;
    assert!(text.contains("has expired") && text.contains("a full copy of 2 rows"), "{text}");
    assert!(site.text("state").contains(r#""full_copy": true"#));

    let text = site.export("item --out a.csv --changes state --select n,name --labels").await;
    assert!(text.contains("--labels differs") && text.contains("a full copy of 2 rows"), "{text}");
}

/// Every later release must open this.
#[tokio::test]
async fn a_state_of_format_1_is_followed() {
    let site = site_with(numbered(3)).await;
    site.export("item --out a.csv --changes state").await;
    let token = &serde_json::from_str::<Value>(&site.text("state")).unwrap()["token"];
    let state = json!({
        "format": 1, "environment": site.server.url(), "table": "item",
        "columns": ["itemid", "n", "name"], "token": token.as_str().unwrap(), "full_copy": true,
        "labels": false,
    });
    site.write("state", &format!("\u{feff}{state}\r\n"));
    assert!(site.export("item --out a.csv --changes state --select n").await.contains("0 changed"));
}

#[tokio::test]
async fn a_run_that_cannot_work_names_the_cause_and_changes_no_file() {
    let site = site_with([json!({"itemid": id(0), "name": "x".repeat(40_000)})]).await;
    site.emulator.add_table(Table::new("plain", "plains"));
    site.emulator.add_table(Table::new("other", "others").with_change_tracking());
    site.export("other --out a.csv --changes of-other").await;
    std::fs::create_dir(site.path("folder")).unwrap();
    site.write("later", r#"{"format": 2}"#);
    for (arguments, cause) in [
        ("item --out a.txt", "must end in .csv"),
        ("nothing --out a.csv", "nothing"),
        ("item --out a.csv --select nam", "no column `nam`"),
        ("item --out a.csv --filter wrong", "wrong"),
        ("item --out gone/a.csv --changes state", "gone/a.csv"),
        ("item --out a.csv --changes gone/state", "gone/state"),
        ("item --out a.csv --changes ./a.csv", "the same file"),
        ("item --out new.csv --changes folder/../new.csv", "the same file"),
        ("item --out a.csv --changes of-other", "follows `other`"),
        ("item --out a.csv --changes emulator.pem", "not the state of an export"),
        ("item --out a.csv --changes later", "format is 2"),
        ("plain --out a.csv --changes state", "Turn on \"Track changes\""),
        ("item --out a.xlsx --changes state", "`name` is longer than a cell"),
    ] {
        let text = site.failed_export(arguments).await;
        assert!(text.contains(cause), "{arguments}: {text}");
    }
}

#[tokio::test]
async fn a_run_that_is_stopped_or_killed_leaves_the_output_and_the_state_as_they_were() {
    let site = site_with(numbered(3)).await;
    site.export("item --out a.csv --changes state").await;
    site.change("DELETE", 2, json!({})).await;
    let before = site.files();
    for signal in ["INT", "KILL"] {
        site.emulator.inject(Fault::hang().when(|call| call.uri.path().ends_with("/items")));
        let reads = || {
            site.emulator.calls().iter().filter(|call| call.uri.path().ends_with("/items")).count()
        };
        let earlier = reads();
        let mut process = site.command("export item --out a.csv --changes state").spawn().unwrap();
        until(async || reads() > earlier).await;
        crate::support::signal(&process, signal).await;
        assert!(!process.wait().await.unwrap().success());
        let mut after = site.files();
        after.retain(|name, _| signal == "INT" || !name.ends_with(".partial"));
        assert!(after == before, "{:?}", after.keys());
    }
    assert!(site.export("item --out a.csv --changes state").await.contains("1 deleted"));
}
