//! An operation that is ready to be sent, alone or in a batch.

use super::{
    Client, Error, Key,
    members::{Member, members},
    url::Target,
};
use crate::{
    classify::{self, Effect, Expected, Reply},
    odata::ROOT,
};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response};
use uuid::Uuid;

pub(super) type Outcome = Result<Response<Bytes>, Error>;

#[derive(Clone)]
pub(super) struct Prepared {
    pub(super) request: Request<Bytes>,
    pub(super) expected: Expected,
    pub(super) rows: NamedRows,
    pub(super) upsert: Option<Upsert>,
}

/// The rows that an operation names by their keys.
#[derive(Clone, Default)]
pub(super) struct NamedRows {
    /// The row that it retrieves, updates, upserts or deletes.
    pub(super) own: Option<NamedRow>,
    pub(super) others: Vec<NamedRow>,
}

#[derive(Clone)]
pub(super) struct NamedRow {
    pub(super) table: String,
    pub(super) key: Key,
    /// For a key that no URL can hold, a random id that stands in the request until the row is
    /// found. If there is no such row it stays, and the server answers as for any missing row.
    pub(super) stand_in: Option<Uuid>,
}

/// What an upsert does with a row that exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Upsert {
    /// It changes only the columns that it gives.
    Merge,
    /// It also clears the others.
    Replace,
}

impl NamedRow {
    pub(super) fn new(table: &str, key: impl Into<Key>) -> Self {
        let key = key.into();
        Self { table: table.to_owned(), stand_in: (!key.fits_url()).then(Uuid::new_v4), key }
    }

    pub(super) fn target(&self) -> Target {
        Target::table(&self.table).then(match self.stand_in {
            Some(id) => self.key.check().and_then(|()| Key::from(id).to_path()),
            None => self.key.to_path(),
        })
    }
}

impl NamedRows {
    pub(super) fn iter(&self) -> impl Iterator<Item = &NamedRow> {
        self.own.iter().chain(&self.others)
    }
}

impl Prepared {
    /// The operation's answer, or the error that its reply comes to.
    pub(super) fn conclude(&self, client: &Client, response: Response<Bytes>) -> Outcome {
        if let Some(token) = response.headers().get("x-ms-session-token") {
            let tokens = &mut client.tables().lock().session_tokens;
            tokens.insert(self.entity_set().to_owned(), token.clone());
        }
        let reply = Reply::new(self.request.uri().path(), &response, response.body());
        match classify::effect(&reply, self.expected) {
            Effect::Succeeded => Ok(response),
            effect => Err(Error::of_reply(&response, effect, self.is_write())),
        }
    }

    /// Adds the headers of its batch. A preference can change what its success looks like.
    pub(super) fn inherit(&mut self, headers: &HeaderMap) {
        let by_head = |request: &Request<Bytes>| {
            Expected::of(request.method(), request.uri().path(), request.headers())
        };
        let goes_by_head = self.expected == by_head(&self.request);
        for (name, value) in headers {
            let own = self.request.headers_mut();
            if name != "prefer" {
                own.entry(name).or_insert_with(|| value.clone());
                continue;
            }
            // A create that returns its row does not return its id.
            let suits = |preference: &&str| {
                self.expected != Expected::NewRow || preference.trim() != "return=representation"
            };
            let preferences = value.to_str().unwrap_or_default().split(',').filter(suits);
            let value = preferences.collect::<Vec<_>>().join(",").parse::<HeaderValue>();
            if let Some(value) = value.ok().filter(|value| !value.is_empty()) {
                own.append(name, value);
            }
        }
        if goes_by_head {
            self.expected = by_head(&self.request);
        }
    }

    pub(super) fn is_write(&self) -> bool {
        !self.request.method().is_safe()
    }

    /// Whether it creates, updates, upserts or deletes a row.
    pub(super) fn writes_one_row(&self) -> bool {
        self.is_write() && (self.rows.own.is_some() || self.expected == Expected::NewRow)
    }

    /// The first name in its path, which for an unbound action or function is no table's.
    pub(super) fn entity_set(&self) -> &str {
        let resource = self.request.uri().path().trim_start_matches(ROOT);
        resource.split(['(', '/']).next().unwrap_or_default()
    }

    /// The members of its body.
    pub(super) fn values(&self) -> Vec<Member<'_>> {
        str::from_utf8(self.request.body()).ok().and_then(members).unwrap_or_default()
    }
}
