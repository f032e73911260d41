use super::{
    Client, Error, Key, Options, options,
    url::{self, Target},
};
use crate::{Body, Operation};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::error::Category;
use std::fmt;

/// Turns what came back, a success or an error, into the result.
pub(super) type Reader<T> =
    Box<dyn FnOnce(Result<Response<Bytes>, Error>) -> Result<T, Error> + Send + Sync>;

/// One operation. Await it, or add it to a [`Batch`](super::Batch). Where a future is wanted, as by
/// `join_all`, call [`into_future`](IntoFuture::into_future).
#[must_use = "a call does nothing until it is awaited or added to a batch"]
pub struct Call<T> {
    client: Client,
    method: Method,
    target: Target,
    /// The row that it is about.
    key: Option<Key>,
    body: Result<Bytes, Error>,
    pub(crate) options: Options,
    read: Reader<T>,
}

impl Call<Response<Bytes>> {
    pub(super) fn new(client: &Client, name: &'static str, method: Method, target: Target) -> Self {
        let (client, body) = (client.clone(), Ok(Bytes::new()));
        let call = Self {
            client,
            method,
            target,
            key: None,
            body,
            options: Options::default(),
            read: Box::new(|r| r),
        };
        call.extension(Operation::new(name))
    }

    pub(super) fn on_row(
        client: &Client,
        name: &'static str,
        method: Method,
        table: &str,
        key: Key,
    ) -> Self {
        let target = Target::table(table).then(key.to_path());
        Self { key: Some(key), ..Self::new(client, name, method, target) }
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

    /// Returns only these columns.
    pub fn select(self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { target: self.target.option("$select", &url::list(columns)), ..self }
    }

    /// Also returns related rows, as `$expand` does. The text is OData, so put no input in it.
    pub fn expand(self, expansion: &str) -> Self {
        Self { target: self.target.option("$expand", expansion), ..self }
    }

    /// Makes a create, update or upsert return the row as it is stored.
    pub fn returning<R: DeserializeOwned + 'static>(self) -> Call<R> {
        self.prefer("return=representation").reading(json)
    }

    /// Gives `None` if the row to retrieve, update or delete does not exist.
    pub fn optional(self) -> Call<Option<T>> {
        let key = self.key.clone();
        self.none_if(move |error| key.is_some_and(|key| error.says_missing(&key)))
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
        let Self { client, method, target, key, body, options, read } = self;
        Call { client, method, target, key, body, options, read: make(read) }
    }

    pub(super) fn sending(self, value: &(impl Serialize + ?Sized)) -> Self {
        let json = serde_json::to_vec(value).map_err(Error::unwritable);
        self.with_body(json.and_then(|json| match json.trim_ascii_start() {
            [b'{', ..] => Ok(json.into()),
            b"null" => Err(Error::invalid("the values must be a JSON object; use {} for none")),
            _ => Err(Error::invalid("the values must be a JSON object")),
        }))
    }

    pub(super) fn with_body(self, body: Result<Bytes, Error>) -> Self {
        Self { body, ..self }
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

    pub(super) fn prepare(self, longest_url: usize) -> (Result<Request<Bytes>, Error>, Reader<T>) {
        let Self { client, method, target, body, options, read, .. } = self;
        let prepare = || {
            options.check()?;
            let mut request = Request::new(body?);
            *request.uri_mut() = client.uri(&target.finish()?, longest_url)?;
            *request.method_mut() = method;
            *request.headers_mut() = options.headers;
            *request.extensions_mut() = options.extensions;
            if !request.body().is_empty() {
                let json = HeaderValue::from_static("application/json");
                request.headers_mut().entry(header::CONTENT_TYPE).or_insert(json);
            }
            crate::odata::add_standard_headers(request.headers_mut());
            Ok(request)
        };
        (prepare(), read)
    }
}

impl<T: 'static> IntoFuture for Call<T> {
    type Output = Result<T, Error>;
    type IntoFuture = BoxFuture<'static, Result<T, Error>>;

    fn into_future(self) -> Self::IntoFuture {
        let client = self.client.clone();
        let (request, read) = self.prepare(Client::LONGEST_URL);
        Box::pin(async move { read(exchange(&client, request?).await) })
    }
}

/// The layers replay a read until its head has come. One whose body then breaks is tried here.
async fn exchange(client: &Client, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
    const READ_ATTEMPTS: usize = 3;
    let repeats = if request.method() == Method::GET { READ_ATTEMPTS - 1 } else { 0 };
    for _ in 0..repeats {
        match collect(client.send(request.clone().map(Body::from)).await?).await {
            Err(error) if error.kind() == super::ErrorKind::Unreadable => {}
            result => return result,
        }
    }
    collect(client.send(request.map(Body::from)).await?).await
}

async fn collect(response: Response<Body>) -> Result<Response<Bytes>, Error> {
    let (head, body) = response.into_parts();
    match body.bytes().await {
        Ok(body) => succeeded(Response::from_parts(head, body)),
        Err(error) => {
            let response = succeeded(Response::from_parts(head, Bytes::new()))?;
            Err(Error::unreadable("the answer was cut off", &response, Some(error.into())))
        }
    }
}

pub(super) fn succeeded(response: Response<Bytes>) -> Result<Response<Bytes>, Error> {
    if response.status().is_success() { Ok(response) } else { Err(Error::of_response(&response)) }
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
        f.debug_struct("Call").field("method", &self.method).finish_non_exhaustive()
    }
}
