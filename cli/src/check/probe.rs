//! Sends the conformance checks' requests, and keeps count of the rows that they may have made.
//!
//! It speaks the wire by hand, since the typed client would work around what is to be tested.

use super::assumptions::Finding;
use dataverse_tower::{
    Body, Dataverse, Pinned,
    api::metadata::{Column, ColumnType, RequiredLevel, TableMetadata, TableType},
};
use hyper::Request;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use std::{fmt::Write, sync::Arc};
use tower::BoxError;
use uuid::Uuid;

pub(super) const MAX_ROWS: usize = 40;
pub(super) const MAX_REQUESTS: usize = 120;

/// The column that marks the rows must hold the marker, and a few characters after it.
const SHORTEST_COLUMN: usize = 30;

const NO_SUCH_ROW: &str = "404 0x80040217";

/// The codes of a plug-in's refusal, which says nothing about Dataverse itself.
const PLUG_IN_CODES: [&str; 2] = ["0x80040265", "0x80040224"];

pub(super) struct Probe<'a> {
    dataverse: &'a Dataverse,
    identity: Pinned,
    pub(super) table: Arc<TableMetadata>,
    pub(super) text_column: String,
    /// Random, so that no other row has it.
    pub(super) tag: String,
    pub(super) marker: String,
    /// Of every row that a request may have made. An id is listed before it is first sent.
    ids: Vec<Uuid>,
}

/// A request, alone or in a batch.
pub(super) struct Operation {
    method: &'static str,
    path: String,
    headers: Vec<(&'static str, &'static str)>,
    body: String,
}

pub(super) struct Reply {
    pub(super) status: u16,
    text: String,
}

impl<'a> Probe<'a> {
    pub(super) async fn new(
        dataverse: &'a Dataverse,
        identity: &str,
        table: &str,
    ) -> Result<Self, BoxError> {
        let table = dataverse.client().metadata(table).await?;
        if table.table_type != TableType::Standard {
            return Err("the checks are for a standard table; name one with --table".into());
        }
        let can_mark = |column: &&Column| {
            column.kind == ColumnType::String
                && column.is_valid_for_create
                && column.is_valid_for_update
                && column.max_length >= Some(SHORTEST_COLUMN)
        };
        // A contact's primary name is made of others, one of which forms require.
        let primary = table.primary_name.as_deref().and_then(|name| table.column(name));
        let required = table
            .columns
            .iter()
            .filter(|column| column.required_level == RequiredLevel::ApplicationRequired);
        let column = primary.into_iter().chain(required).find(can_mark);
        let column = column
            .ok_or("the table has no name column to mark rows in; name another with --table")?;
        let tag = Uuid::new_v4().simple().to_string()[..10].to_owned();
        let (text_column, marker) = (column.logical_name.clone(), format!("dvtower {tag}"));
        Ok(Self {
            dataverse,
            identity: Pinned::to(identity),
            table,
            text_column,
            tag,
            marker,
            ids: Vec::new(),
        })
    }

    /// Makes sure with one row that the rows can be made and removed.
    pub(super) async fn check_rights(&mut self) -> Result<(), BoxError> {
        let id = self.new_id();
        for (verb, operation) in [("create", self.create(id)), ("delete", self.delete(id))] {
            let cause = match self.send(operation).await {
                Ok(reply) if reply.status == 204 => continue,
                Ok(reply) => format!("it answered {}", reply.summary()),
                Err(Finding::Failed(cause) | Finding::Differs(cause) | Finding::Skipped(cause)) => {
                    cause
                }
                Err(Finding::AsAssumed) => continue,
            };
            return Err(
                format!("cannot {verb} a row in `{}`: {cause}", self.table.entity_set).into()
            );
        }
        self.ids.clear();
        Ok(())
    }

    /// Returns how many rows may be left.
    pub(super) async fn clean_up(&self) -> usize {
        // The marker also finds rows that the server has stored under ids of its own.
        let marked = format!("startswith({},'{}')", self.text_column, self.marker);
        let mut ids = self.find(&marked).await.unwrap_or_default();
        ids.extend(&self.ids);
        ids.sort_unstable();
        ids.dedup();
        let mut left = 0;
        for id in ids {
            let is_gone = |reply: Reply| reply.status == 204 || reply.summary() == NO_SUCH_ROW;
            left += usize::from(!self.send(self.delete(id)).await.is_ok_and(is_gone));
        }
        left
    }

    pub(super) fn new_id(&mut self) -> Uuid {
        self.claim(Uuid::new_v4())
    }

    /// `id` must be random enough that no row has it.
    pub(super) fn claim(&mut self, id: Uuid) -> Uuid {
        self.ids.push(id);
        id
    }

    pub(super) fn row(&self, id: Uuid) -> Value {
        let kind = format!("Microsoft.Dynamics.CRM.{}", self.table.logical_name);
        json!({ "@odata.type": kind, &self.table.primary_id: id, &self.text_column: self.marker })
    }

    pub(super) fn post(&self, row: &Value) -> Operation {
        Operation::new("POST", self.table.entity_set.clone(), row.to_string())
    }

    pub(super) fn create(&self, id: Uuid) -> Operation {
        self.post(&self.row(id))
    }

    pub(super) fn upsert(&self, id: Uuid) -> Operation {
        Operation::new(
            "PATCH",
            self.path(id),
            json!({ &self.text_column: self.marker }).to_string(),
        )
    }

    pub(super) fn get(&self, key: impl ToString, column: &str) -> Operation {
        Operation::new("GET", format!("{}?$select={column}", self.path(key)), String::new())
    }

    pub(super) fn multiple(&self, message: &str, rows: &[Value]) -> Operation {
        let path = format!("{}/Microsoft.Dynamics.CRM.{message}Multiple", self.table.entity_set);
        Operation::new("POST", path, json!({ "Targets": rows }).to_string())
    }

    /// Creates a row that a check needs before it can start.
    pub(super) async fn set_up(&self, row: &Value) -> Result<(), Finding> {
        self.send(self.post(row)).await?.require(204, "a create")
    }

    pub(super) async fn exists(&self, id: Uuid) -> Result<bool, Finding> {
        let reply = self.send(self.get(id, &self.table.primary_id)).await?;
        if reply.status == 404 { Ok(false) } else { reply.require(200, "a read").map(|()| true) }
    }

    /// The ids of the rows that meet a filter, in the server's order. A refusal is a difference.
    pub(super) async fn find(&self, filter: &str) -> Result<Vec<Uuid>, Finding> {
        self.find_with(filter, "").await
    }

    /// The same, where `aliases` is the rest of the query string.
    pub(super) async fn find_with(
        &self,
        filter: &str,
        aliases: &str,
    ) -> Result<Vec<Uuid>, Finding> {
        let (set, id, filter) = (&self.table.entity_set, &self.table.primary_id, escape(filter));
        let path =
            format!("{set}?$select={id}&$orderby={id}&$top={MAX_ROWS}&$filter={filter}{aliases}");
        let reply = self.send(Operation::new("GET", path, String::new())).await?;
        if reply.status == 400 {
            return Err(Finding::Differs(format!(
                "the query was refused with {}",
                reply.summary()
            )));
        }
        reply.require(200, "a query")?;
        let rows = reply.json()["value"].take();
        Ok(rows
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|row| row[id].as_str()?.parse().ok())
            .collect())
    }

    /// The reply is the server's own answer. One that says nothing about the request is an error.
    pub(super) async fn send(&self, operation: Operation) -> Result<Reply, Finding> {
        let failed = |error: BoxError| Finding::Failed(error.to_string());
        let reply = self.exchange(operation).await.map_err(failed)?;
        let statuses = reply.parts().into_iter().chain([reply.status]);
        if let Some(status) =
            statuses.into_iter().find(|status| matches!(status, 401 | 403 | 408 | 429 | 500..))
        {
            return Err(Finding::Failed(format!("the server answered {status}")));
        }
        if PLUG_IN_CODES.iter().any(|code| reply.text.contains(code)) {
            return Err(Finding::Failed(
                "a plug-in refused a row; name another table with --table".into(),
            ));
        }
        Ok(reply)
    }

    async fn exchange(
        &self,
        Operation { method, path, headers, body }: Operation,
    ) -> Result<Reply, BoxError> {
        let mut request = Request::builder().method(method).uri(format!("/api/data/v9.2/{path}"));
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.extension(self.identity.clone()).body(Body::from(body))?;
        let (head, body) = self.dataverse.send(request).await?.into_parts();
        let text = String::from_utf8_lossy(&body.bytes().await?).into_owned();
        Ok(Reply { status: head.status.as_u16(), text })
    }

    fn delete(&self, id: Uuid) -> Operation {
        Operation::new("DELETE", self.path(id), String::new())
    }

    fn path(&self, key: impl ToString) -> String {
        format!("{}({})", self.table.entity_set, key.to_string())
    }
}

impl Operation {
    fn new(method: &'static str, path: String, body: String) -> Self {
        Self { method, path, headers: vec![("content-type", "application/json")], body }
    }

    pub(super) fn header(mut self, name: &'static str, value: &'static str) -> Self {
        self.headers.push((name, value));
        self
    }

    pub(super) fn batch(operations: &[Self]) -> Self {
        Self::of_parts(multipart("batch_1", operations))
    }

    /// A batch that is one change set.
    pub(super) fn change_set(operations: &[Self]) -> Self {
        let set = multipart("changeset_1", operations);
        let head = "--batch_1\r\nContent-Type: multipart/mixed; boundary=changeset_1";
        Self::of_parts(format!("{head}\r\n\r\n{set}--batch_1--\r\n"))
    }

    fn of_parts(body: String) -> Self {
        let headers = vec![("content-type", "multipart/mixed; boundary=batch_1")];
        Self { method: "POST", path: "$batch".into(), headers, body }
    }
}

fn multipart(boundary: &str, operations: &[Operation]) -> String {
    let mut text = String::new();
    for (id, Operation { method, path, headers, body }) in (1..).zip(operations) {
        let headers: String =
            headers.iter().flat_map(|(name, value)| [name, ": ", value, "\r\n"]).collect();
        _ = write!(
            text,
            "--{boundary}\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\r\n\
             Content-ID: {id}\r\n\r\n{method} /api/data/v9.2/{path} HTTP/1.1\r\n{headers}\r\n{body}\r\n"
        );
    }
    format!("{text}--{boundary}--\r\n")
}

impl Reply {
    pub(super) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_default()
    }

    /// The statuses inside the reply to a batch.
    pub(super) fn parts(&self) -> Vec<u16> {
        let status = |line: &str| line.strip_prefix("HTTP/1.1 ")?.get(..3)?.parse().ok();
        self.text.lines().filter_map(status).collect()
    }

    /// The status and the error's code. The message is left out, since it can quote a row.
    pub(super) fn summary(&self) -> String {
        match self.json()["error"]["code"]
            .as_str()
            .filter(|code| code.starts_with("0x") && code.len() <= 10)
        {
            Some(code) => format!("{} {code}", self.status),
            None => self.status.to_string(),
        }
    }

    pub(super) fn require(&self, status: u16, request: &str) -> Result<(), Finding> {
        match self.status == status {
            true => Ok(()),
            false => Err(Finding::Failed(format!("{request} was answered {}", self.summary()))),
        }
    }
}

pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
