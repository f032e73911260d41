use super::{
    Client, Error, Options, exchange, expansions,
    members::members,
    options,
    prepared::{NamedRow, NamedRows, Outcome, Prepared, Upsert},
    url::{self, Target},
};
use crate::{Operation, classify::Expected};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::error::Category;
use std::{collections::BTreeMap, fmt};

/// Turns what came back, a success or an error, into the result.
pub(super) type Reader<T> = Box<dyn FnOnce(Outcome) -> Result<T, Error> + Send + Sync>;

/// One operation. Await it, or add it to a [`Batch`](super::Batch). Where a future is wanted, as by
/// `join_all`, call [`into_future`](IntoFuture::into_future).
#[must_use = "a call does nothing until it is awaited or added to a batch"]
pub struct Call<T> {
    client: Client,
    draft: Draft,
    pub(crate) options: Options,
    read: Reader<T>,
}

struct Draft {
    method: Method,
    target: Target,
    body: Result<Bytes, Error>,
    rows: NamedRows,
    /// `None` where the request's head says what its success looks like.
    expected: Option<Expected>,
    upsert: Option<Upsert>,
}

impl Call<Response<Bytes>> {
    pub(super) fn new(client: &Client, name: &'static str, method: Method, target: Target) -> Self {
        let (body, rows) = (Ok(Bytes::new()), NamedRows::default());
        let draft = Draft { method, target, body, rows, expected: None, upsert: None };
        let (client, mut options) = client.unscoped();
        options.extensions.get_or_insert(Operation::new(name));
        Self { client, draft, options, read: Box::new(|outcome| outcome) }
    }

    pub(super) fn on_row(
        client: &Client,
        name: &'static str,
        method: Method,
        row: NamedRow,
    ) -> Self {
        let mut call = Self::new(client, name, method, row.target());
        call.draft.rows.own = Some(row);
        call
    }

    /// Its target or its body names these rows.
    pub(super) fn naming(mut self, rows: impl IntoIterator<Item = NamedRow>) -> Self {
        self.draft.rows.others.extend(rows);
        self
    }

    pub(super) fn expecting(mut self, expected: Expected) -> Self {
        self.draft.expected = Some(expected);
        self
    }

    pub(super) fn upserting(mut self) -> Self {
        self.draft.upsert = Some(Upsert::Merge);
        self
    }
}

impl<T: 'static> Call<T> {
    options!();

    /// Succeeds only if the row still has this ETag, which is in its `@odata.etag`.
    pub fn if_match(self, etag: &str) -> Self {
        self.header("if-match", etag)
    }

    /// Makes an upsert fail if the row exists.
    pub fn create_only(self) -> Self {
        self.header("if-none-match", "*")
    }

    /// Makes an upsert on an elastic table replace the whole row, so that the columns which it does
    /// not give are cleared. It also spares the query that a merging upsert needs there.
    pub fn replace(mut self) -> Self {
        match &mut self.draft.upsert {
            Some(upsert) => *upsert = Upsert::Replace,
            None => {
                _ = self.options.mistake.get_or_insert(Error::invalid("only an upsert can replace"))
            }
        }
        self
    }

    /// Returns only these columns.
    pub fn select(mut self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.draft.target = self.draft.target.option("$select", &url::list(columns));
        self
    }

    /// Also returns related rows, as `$expand` does. The text is OData, so put no input in it.
    pub fn expand(mut self, expansion: &str) -> Self {
        self.draft.target = self.draft.target.option("$expand", expansion);
        self
    }

    /// Makes a create, update or upsert return the row as it is stored.
    pub fn returning<R: DeserializeOwned + 'static>(self) -> Call<R> {
        self.prefer("return=representation").reading(json)
    }

    /// Gives `None` if the row to retrieve, update or delete does not exist.
    pub fn optional(self) -> Call<Option<T>> {
        self.none_if(Error::is_own_row_missing)
    }

    /// Makes a retrieve give `None` if the row still has this ETag.
    pub fn if_changed(self, etag: &str) -> Call<Option<T>> {
        self.header("if-none-match", etag).none_if(|e| e.status() == Some(StatusCode::NOT_MODIFIED))
    }

    /// Gives the whole response of a success, with its headers and its [`Receipt`](crate::Receipt).
    pub fn response(self) -> Call<Response<Bytes>> {
        self.with_reader(|_| Box::new(|result| result))
    }

    fn none_if(
        self,
        is_none: impl FnOnce(&Error) -> bool + Send + Sync + 'static,
    ) -> Call<Option<T>> {
        self.with_reader(|read| {
            Box::new(move |result| match result.as_ref().is_err_and(is_none) {
                true => Ok(None),
                false => read(result).map(Some),
            })
        })
    }

    pub(super) fn reading<R: 'static>(
        self,
        read: fn(&Response<Bytes>) -> Result<R, Error>,
    ) -> Call<R> {
        self.with_reader(|_| Box::new(move |result| read(&result?)))
    }

    fn with_reader<R>(self, make: impl FnOnce(Reader<T>) -> Reader<R>) -> Call<R> {
        let Self { client, draft, options, read } = self;
        Call { client, draft, options, read: make(read) }
    }

    pub(super) fn sending(self, value: &(impl Serialize + ?Sized)) -> Self {
        let json = serde_json::to_vec(value).map_err(Error::unwritable);
        self.with_body(json.and_then(|json| match json.trim_ascii_start() {
            [b'{', ..] => Ok(json.into()),
            b"null" => Err(Error::invalid("the values must be a JSON object; use {} for none")),
            _ => Err(Error::invalid("the values must be a JSON object")),
        }))
    }

    pub(super) fn with_body(mut self, body: Result<Bytes, Error>) -> Self {
        self.draft.body = body;
        self
    }

    /// For an upsert whose caller has seen to it that the server's own upsert is what is wanted.
    pub(crate) fn unchecked(mut self) -> Self {
        self.draft.upsert = None;
        self
    }

    /// Adds the options of the query or job that the call is made for.
    pub(crate) fn under(mut self, options: &Options) -> Self {
        let own = std::mem::replace(&mut self.options, options.clone());
        for (name, value) in &own.headers {
            match value.to_str() {
                Ok(preference) if name == "prefer" => self.options.add("prefer", preference),
                _ => _ = self.options.headers.insert(name, value.clone()),
            }
        }
        let shared = std::mem::replace(&mut self.options.extensions, own.extensions);
        self.options.extensions.extend(shared);
        self.options.mistake = own.mistake.or(self.options.mistake.take());
        self
    }

    pub(super) fn prepare(self, longest_url: usize) -> (Result<Prepared, Error>, Reader<T>) {
        let Self { client, draft, options, read } = self;
        (draft.prepare(&client, options, longest_url), read)
    }
}

impl Draft {
    fn prepare(
        self,
        client: &Client,
        options: Options,
        longest_url: usize,
    ) -> Result<Prepared, Error> {
        let Self { method, target, body, rows, expected, upsert } = self;
        options.check()?;
        let mut request = Request::new(body?);
        *request.uri_mut() = client.uri(&target.finish()?, longest_url)?;
        *request.method_mut() = method;
        *request.headers_mut() = options.headers;
        *request.extensions_mut() = options.extensions;
        if !request.body().is_empty() {
            if let Some(own) = &rows.own {
                keep_key(own, request.body_mut())?;
            }
            let json = HeaderValue::from_static("application/json");
            request.headers_mut().entry(header::CONTENT_TYPE).or_insert(json);
        }
        let by_head = || Expected::of(request.method(), request.uri().path(), request.headers());
        let expected = expected.unwrap_or_else(by_head);
        crate::odata::add_standard_headers(request.headers_mut());
        Ok(Prepared { request, expected, rows, upsert })
    }
}

/// Dataverse drops a key's column from an update, and lets it override the key in a create. So
/// another value for it is refused, and a null, as a struct's `None` gives, is left out.
fn keep_key(row: &NamedRow, body: &mut Bytes) -> Result<(), Error> {
    if row.key.columns().is_empty() {
        return Ok(());
    }
    let values = str::from_utf8(body).ok().and_then(members).unwrap_or_default();
    if let Some(column) = row.key.contradicted_by(&values) {
        return Err(Error::invalid(format!(
            "the values give `{column}` another value than the key does; to change it, name the \
             row by its id"
        )));
    }
    let (nulls, kept): (BTreeMap<_, _>, BTreeMap<_, _>) = (values.into_iter())
        .partition(|(name, value)| value.get() == "null" && row.key.is_set_by(name));
    if !nulls.is_empty() {
        *body = serde_json::to_vec(&kept).map_err(Error::unwritable)?.into();
    }
    Ok(())
}

impl<T: 'static> IntoFuture for Call<T> {
    type Output = Result<T, Error>;
    type IntoFuture = BoxFuture<'static, Result<T, Error>>;

    fn into_future(self) -> Self::IntoFuture {
        let (client, options) = (self.client.clone(), self.options.for_own_read());
        // The rest of an expansion is read as the same user, with the same preferences.
        let own_options = self.draft.target.has_option("$expand").then(|| self.options.clone());
        let (operation, read) = self.prepare(Client::LONGEST_URL);
        Box::pin(async move {
            let mut outcome = exchange::run(&client, operation?, &options).await;
            if let (Ok(response), Some(options)) = (&mut outcome, own_options)
                && let Ok(json) = str::from_utf8(response.body())
            {
                let whole =
                    expansions::complete(&client, json, &options).await.map_err(|cause| {
                        Error::unreadable(
                            "the rest of an expanded collection could not be read",
                            response,
                            Some(cause.into()),
                        )
                    })?;
                *response.body_mut() = whole.into();
            }
            read(outcome)
        })
    }
}

/// An empty body reads as `null`.
pub(super) fn json<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T, Error> {
    let body = if response.body().is_empty() { &b"null"[..] } else { response.body() };
    serde_json::from_slice(body).map_err(|error| {
        let (text, name) = (error.to_string(), std::any::type_name::<T>());
        // What serde found is a value of some row; what it wanted is not.
        let wanted = text.rfind(", expected ").map(|at| &text[at + 2..]);
        let summary =
            match (error.classify(), wanted.or(text.starts_with("missing field").then_some(&text)))
            {
                (Category::Data, Some(wanted)) => {
                    let column = unfit_column::<T>(body).map(|column| format!(" at `{column}`"));
                    format!(
                        "the answer does not fit {name}{}: {wanted}",
                        column.unwrap_or_default()
                    )
                }
                (Category::Data, None) => format!("the answer does not fit {name}"),
                _ => "the answer is not JSON, or was cut off".to_owned(),
            };
        Error::unreadable(summary, response, None)
    })
}

/// The same for one row of a page.
pub(super) fn json_row<T: DeserializeOwned>(row: &str) -> Result<T, Error> {
    json(&Response::new(row.to_owned().into()))
}

/// Reads `body` again, since tracking the place would slow every answer. Keys inside a column can
/// be a row's data.
fn unfit_column<T: DeserializeOwned>(body: &[u8]) -> Option<String> {
    let json = &mut serde_json::Deserializer::from_slice(body);
    let error = serde_path_to_error::deserialize::<_, T>(json).err()?;
    error.path().iter().find_map(|segment| match segment {
        serde_path_to_error::Segment::Map { key } if key != "value" => Some(key.clone()),
        _ => None,
    })
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("method", &self.draft.method).finish_non_exhaustive()
    }
}
