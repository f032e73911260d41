use super::{
    Batch, Call, Error, FetchXml, Key, Literal, Query,
    call::json,
    url::{self, Target},
};
use crate::{Body, HoldSlot, Origin, Transport, odata::ROOT};
use bytes::Bytes;
use http::{Method, Request, Response, Uri};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::sync::Arc;
use tower::{BoxError, Service};
use uuid::Uuid;

/// The typed client. Clones are cheap. See the [module docs](super).
#[derive(Clone, Debug)]
pub struct Client {
    stack: Transport,
    /// The absolute URL of the API, with its last slash.
    root: Arc<str>,
}

/// The user that a call runs as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct WhoAmI {
    /// Its `systemuserid`.
    pub user_id: Uuid,
    /// Its business unit.
    pub business_unit_id: Uuid,
    /// The organization.
    pub organization_id: Uuid,
}

impl Client {
    pub(super) const LONGEST_URL: usize = 32_768;

    /// A client for the environment at `origin`, which sends everything through `stack`.
    pub fn new<S, B>(origin: &Origin, stack: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        Self { stack: Transport::new(stack), root: format!("{origin}{ROOT}").into() }
    }

    /// Asks who the caller is.
    pub fn who_am_i(&self) -> Call<WhoAmI> {
        Call::new(self, "who_am_i", Method::GET, Target::new(Ok("WhoAmI".into()))).reading(json)
    }

    /// Creates a row, and gives its id.
    pub fn create(&self, table: &str, row: &(impl Serialize + ?Sized)) -> Call<Uuid> {
        Call::new(self, "create", Method::POST, Target::table(table))
            .sending(row)
            .reading(created_id)
    }

    /// Reads a row.
    pub fn retrieve<T: DeserializeOwned + 'static>(
        &self,
        table: &str,
        key: impl Into<Key>,
    ) -> Call<T> {
        Call::on_row(self, "retrieve", Method::GET, table, key.into()).reading(json)
    }

    /// Changes the given columns of a row. It never creates one.
    pub fn update(
        &self,
        table: &str,
        key: impl Into<Key>,
        values: &(impl Serialize + ?Sized),
    ) -> Call<()> {
        Call::on_row(self, "update", Method::PATCH, table, key.into())
            .sending(values)
            .if_match("*")
            .reading(done)
    }

    /// Changes a row, or creates it if there is none. Leave the key's columns out of `values`.
    pub fn upsert(
        &self,
        table: &str,
        key: impl Into<Key>,
        values: &(impl Serialize + ?Sized),
    ) -> Call<()> {
        Call::on_row(self, "upsert", Method::PATCH, table, key.into()).sending(values).reading(done)
    }

    /// Deletes a row.
    pub fn delete(&self, table: &str, key: impl Into<Key>) -> Call<()> {
        Call::on_row(self, "delete", Method::DELETE, table, key.into()).reading(done)
    }

    /// Adds the row `related` to a collection of the row `owner`. Each is a table and a key.
    ///
    /// To set a lookup, update its `@odata.bind` to a [`Key::reference`].
    pub fn associate(
        &self,
        owner: (&str, impl Into<Key>),
        collection: &str,
        related: (&str, impl Into<Key>),
    ) -> Call<()> {
        let link =
            self.link(related).map(|url| serde_json::json!({ "@odata.id": url }).to_string());
        let call = Call::new(self, "associate", Method::POST, references(owner, collection));
        call.with_body(link.map(Bytes::from)).reading(done)
    }

    /// Takes the row `related` out of a collection of the row `owner`, and deletes neither.
    pub fn disassociate(
        &self,
        owner: (&str, impl Into<Key>),
        collection: &str,
        related: (&str, impl Into<Key>),
    ) -> Call<()> {
        let target = match self.link(related) {
            Ok(url) => references(owner, collection).option("$id", &url),
            Err(error) => Target::new(Err(error)),
        };
        Call::new(self, "disassociate", Method::DELETE, target).reading(done)
    }

    /// Starts an OData query.
    pub fn query(&self, table: &str) -> Query {
        Query::new(self, table)
    }

    /// Starts a FetchXML query. Put values in it with [`FetchXml::param`].
    pub fn fetch_xml(&self, table: &str, xml: &str) -> FetchXml {
        FetchXml::new(self, table, xml)
    }

    /// Runs an action. One that returns nothing gives `()`.
    pub fn action<T: DeserializeOwned + 'static>(
        &self,
        name: &str,
        parameters: &(impl Serialize + ?Sized),
    ) -> Call<T> {
        self.run_action(operation(None, name), parameters)
    }

    /// Runs an action that is bound to a row, given as a table and a key.
    pub fn action_on<T: DeserializeOwned + 'static>(
        &self,
        (table, key): (&str, impl Into<Key>),
        name: &str,
        parameters: &(impl Serialize + ?Sized),
    ) -> Call<T> {
        self.run_action(operation(Some(row(table, key)), name), parameters)
    }

    /// Calls a function.
    pub fn function<T: DeserializeOwned + 'static>(
        &self,
        name: &str,
        parameters: &[(&str, Literal)],
    ) -> Call<T> {
        self.run_function(operation(None, name), parameters)
    }

    /// Calls a function that is bound to a row, given as a table and a key.
    pub fn function_on<T: DeserializeOwned + 'static>(
        &self,
        (table, key): (&str, impl Into<Key>),
        name: &str,
        parameters: &[(&str, Literal)],
    ) -> Call<T> {
        self.run_function(operation(Some(row(table, key)), name), parameters)
    }

    /// Starts a `$batch`.
    pub fn batch(&self) -> Batch {
        Batch::new(self)
    }

    fn run_action<T: DeserializeOwned + 'static>(
        &self,
        target: Target,
        parameters: &(impl Serialize + ?Sized),
    ) -> Call<T> {
        Call::new(self, "action", Method::POST, target).sending(parameters).reading(json)
    }

    /// Values go in aliases, since a path cannot hold every character.
    fn run_function<T: DeserializeOwned + 'static>(
        &self,
        target: Target,
        parameters: &[(&str, Literal)],
    ) -> Call<T> {
        let names = parameters.iter().map(|(name, _)| url::name("a parameter", name));
        let pairs: Result<Vec<_>, _> =
            names.map(|name| name.map(|n| format!("{n}=@{n}"))).collect();
        let target = target.then(pairs.map(|pairs| format!("({})", pairs.join(","))));
        let target =
            parameters.iter().fold(target, |target, (name, value)| target.alias(name, value));
        Call::new(self, "function", Method::GET, target).reading(json)
    }

    /// Runs one of the `*Multiple` messages.
    pub(crate) fn multiple(
        &self,
        table: &str,
        message: &'static str,
        targets: &impl Serialize,
    ) -> Call<Response<Bytes>> {
        Call::new(self, message, Method::POST, operation(Some(Target::table(table)), message))
            .sending(targets)
    }

    fn link(&self, (table, key): (&str, impl Into<Key>)) -> Result<String, Error> {
        Ok(format!("{}{}", self.root, row(table, key).finish()?))
    }

    pub(super) fn uri(&self, target: &str, longest: usize) -> Result<Uri, Error> {
        if self.root.len() + target.len() > longest {
            return Err(Error::invalid(format!(
                "the URL is over the limit of {longest} characters"
            )));
        }
        let uri = Uri::from_maybe_shared(Bytes::from([&self.root, target].concat()));
        uri.map_err(|error| Error::invalid(format!("the URL is not valid: {error}")))
    }

    pub(super) async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, Error> {
        request.extensions_mut().insert(HoldSlot);
        Ok(self.stack.send(request).await?)
    }
}

fn row(table: &str, key: impl Into<Key>) -> Target {
    Target::table(table).then(key.into().to_path())
}

fn references((table, key): (&str, impl Into<Key>), collection: &str) -> Target {
    row(table, key).then(url::name("a collection", collection).map(|name| format!("/{name}/$ref")))
}

fn operation(bound_to: Option<Target>, name: &str) -> Target {
    const NAMESPACE: &str = "Microsoft.Dynamics.CRM.";
    let name = url::name("an operation", name.trim_start_matches(NAMESPACE));
    match bound_to {
        Some(target) => target.then(name.map(|name| format!("/{NAMESPACE}{name}"))),
        None => Target::new(name.map(str::to_owned)),
    }
}

fn done(_: &Response<Bytes>) -> Result<(), Error> {
    Ok(())
}

/// The key is an id, or for an elastic table `(<column>=<id>,partitionid=…)`.
fn created_id(response: &Response<Bytes>) -> Result<Uuid, Error> {
    let id = || {
        let (_, key) = response.headers().get("odata-entityid")?.to_str().ok()?.split_once('(')?;
        key.split(['=', ',', ')']).find_map(|word| word.parse().ok())
    };
    id().ok_or_else(|| {
        Error::unreadable("the row was created, but no id came back", response, None)
    })
}
