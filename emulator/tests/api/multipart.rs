//! Writes batches, and reads their replies.

use crate::support::{Answer, Client};
use serde_json::{Value, json};

pub(crate) const CONTINUE: &[(&str, &str)] = &[("prefer", "odata.continue-on-error")];

pub(crate) fn operation(line: &str, body: Value) -> String {
    let body = if body.is_null() { String::new() } else { format!("{body}\r\n") };
    format!(
        "Content-Type: application/http\r\nContent-Transfer-Encoding: binary\r\n\r\n\
         {line} HTTP/1.1\r\nContent-Type: application/json\r\n\r\n{body}"
    )
}

pub(crate) fn create(name: &str) -> String {
    operation("POST accounts", json!({ "name": name }))
}

pub(crate) fn bad_create() -> String {
    create(&"x".repeat(161))
}

pub(crate) fn multipart(boundary: &str, parts: &[String]) -> String {
    let parts: String = parts.iter().map(|part| format!("--{boundary}\r\n{part}")).collect();
    format!("{parts}--{boundary}--\r\n")
}

/// Numbers the operations from 1.
pub(crate) fn change_set(parts: &[String]) -> String {
    let parts = (1..).zip(parts).map(|(id, part)| format!("Content-ID: {id}\r\n{part}"));
    let body = multipart("set", &parts.collect::<Vec<_>>());
    format!("Content-Type: multipart/mixed; boundary=set\r\n\r\n{body}")
}

impl Client {
    pub(crate) async fn batch(&self, headers: &[(&str, &str)], parts: &[String]) -> Answer {
        self.raw_batch(headers, &multipart("b", parts)).await
    }

    pub(crate) async fn raw_batch(&self, headers: &[(&str, &str)], body: &str) -> Answer {
        let content_type = [("content-type", "multipart/mixed; boundary=\"b\"")];
        self.send("POST $batch", &[&content_type, headers].concat(), body).await
    }

    /// `executed` and `status` of each part of the latest call.
    pub(crate) fn recorded(&self) -> Vec<(bool, Option<u16>)> {
        let parts = self.emulator.calls().pop().unwrap().parts;
        parts.iter().map(|part| (part.executed, part.status.map(u16::from))).collect()
    }
}

impl Answer {
    /// The outer status, and those inside.
    pub(crate) fn statuses(&self) -> (u16, Vec<u16>) {
        (self.status, self.lines("HTTP/1.1 ").iter().map(|s| s[..3].parse().unwrap()).collect())
    }

    /// The rest of each line that starts with `prefix`.
    pub(crate) fn lines(&self, prefix: &str) -> Vec<&str> {
        self.text.split("\r\n").filter_map(|line| line.strip_prefix(prefix)).collect()
    }
}
