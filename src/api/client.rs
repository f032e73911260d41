use super::{
    Batch, Bypass, Call, Error, FetchXml, Key, Literal, Options, Query,
    call::json,
    find,
    metadata::Tables,
    prepared::NamedRow,
    url::{self, Target},
};
use crate::{Body, Origin, Priority, ReadBody, Transport, classify::Expected, odata::ROOT};
use bytes::Bytes;
use http::{Method, Request, Response, Uri};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{collections::BTreeMap, fmt, sync::Arc};
use tower::{BoxError, Service};
use uuid::Uuid;

/// The typed client. Clones are cheap. See the [module docs](super).
#[derive(Clone)]
pub struct Client {
    pub(super) shared: Arc<Shared>,
    /// The options that every call starts from.
    scope: Option<Arc<Options>>,
}

pub(super) struct Shared {
    stack: Transport,
    /// The absolute URL of the API, with its last slash.
    pub(super) root: String,
    pub(super) tables: Mutex<Tables>,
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
        let (stack, root) = (Transport::new(stack), format!("{origin}{ROOT}"));
        Self { shared: Arc::new(Shared { stack, root, tables: Mutex::default() }), scope: None }
    }

    /// A copy whose every call, query, batch and bulk job acts as the user with this Entra object
    /// id. Hand it to the code that serves that user, which then cannot forget one call.
    ///
    /// ```
    /// # use dataverse_tower::{Priority, api::{Client, Uuid}};
    /// # fn handler(client: &Client, user: Uuid) {
    /// let client = client.impersonate(user).priority(Priority::Interactive);
    /// # }
    /// ```
    #[must_use = "this client is not changed"]
    pub fn impersonate(&self, object_id: Uuid) -> Self {
        self.scoped(|options| options.impersonate("callerobjectid", object_id))
    }

    /// The same, for the user with this `systemuserid`.
    #[must_use = "this client is not changed"]
    pub fn impersonate_system_user(&self, user_id: Uuid) -> Self {
        self.scoped(|options| options.impersonate("mscrmcallerid", user_id))
    }

    /// A copy whose calls have this priority, unless they set another.
    #[must_use = "this client is not changed"]
    pub fn priority(&self, priority: Priority) -> Self {
        self.extension(priority)
    }

    /// A copy whose calls skip custom logic.
    #[must_use = "this client is not changed"]
    pub fn bypass(&self, logic: Bypass) -> Self {
        self.scoped(|options| options.bypass(&logic))
    }

    /// A copy whose calls have a request extension, such as a [`WaitLimit`](crate::WaitLimit).
    #[must_use = "this client is not changed"]
    pub fn extension(&self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.scoped(|options| _ = options.extensions.insert(value))
    }

    /// Asks who the caller is.
    pub fn who_am_i(&self) -> Call<WhoAmI> {
        Call::new(self, "who_am_i", Method::GET, Target::new(Ok("WhoAmI".into()))).reading(json)
    }

    /// Creates a row, and gives its id.
    pub fn create(&self, table: &str, row: &(impl Serialize + ?Sized)) -> Call<Uuid> {
        Call::new(self, "create", Method::POST, Target::table(table))
            .expecting(Expected::NewRow)
            .sending(row)
            .reading(created_id)
    }

    /// Reads a row.
    pub fn retrieve<T: DeserializeOwned + 'static>(
        &self,
        table: &str,
        key: impl Into<Key>,
    ) -> Call<T> {
        Call::on_row(self, "retrieve", Method::GET, NamedRow::new(table, key)).reading(json)
    }

    /// Changes the given columns of a row. It never creates one.
    pub fn update(
        &self,
        table: &str,
        key: impl Into<Key>,
        values: &(impl Serialize + ?Sized),
    ) -> Call<()> {
        Call::on_row(self, "update", Method::PATCH, NamedRow::new(table, key))
            .sending(values)
            .if_match("*")
            .reading(done)
    }

    /// Changes the given columns of a row, or creates it if there is none.
    ///
    /// The first upsert on a table reads whether the table is elastic. If it is, each upsert first
    /// looks for its row, since Dataverse would otherwise [replace](Call::replace) it.
    pub fn upsert(
        &self,
        table: &str,
        key: impl Into<Key>,
        values: &(impl Serialize + ?Sized),
    ) -> Call<()> {
        Call::on_row(self, "upsert", Method::PATCH, NamedRow::new(table, key))
            .upserting()
            .sending(values)
            .reading(done)
    }

    /// Deletes a row.
    pub fn delete(&self, table: &str, key: impl Into<Key>) -> Call<()> {
        Call::on_row(self, "delete", Method::DELETE, NamedRow::new(table, key)).reading(done)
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
        let (owner, related) =
            (NamedRow::new(owner.0, owner.1), NamedRow::new(related.0, related.1));
        let link =
            self.link(&related).map(|url| serde_json::json!({ "@odata.id": url }).to_string());
        let call = Call::new(self, "associate", Method::POST, references(&owner, collection));
        call.naming([owner, related]).with_body(link.map(Bytes::from)).reading(done)
    }

    /// Takes the row `related` out of a collection of the row `owner`, and deletes neither.
    pub fn disassociate(
        &self,
        owner: (&str, impl Into<Key>),
        collection: &str,
        related: (&str, impl Into<Key>),
    ) -> Call<()> {
        let (owner, related) =
            (NamedRow::new(owner.0, owner.1), NamedRow::new(related.0, related.1));
        let target = match self.link(&related) {
            Ok(url) => references(&owner, collection).option("$id", &url),
            Err(error) => Target::new(Err(error)),
        };
        Call::new(self, "disassociate", Method::DELETE, target)
            .naming([owner, related])
            .reading(done)
    }

    /// A row as the value of a lookup's `@odata.bind`. Unlike [`Key::reference`] it takes any key:
    /// the row of one that no URL can hold is found by a query.
    pub async fn reference(&self, table: &str, key: impl Into<Key>) -> Result<String, Error> {
        let (key, (client, options)) = (key.into(), self.unscoped());
        if key.fits_url() {
            return key.reference(table);
        }
        let found = find::locate(&client, &[(table, &key)], &options).await.remove(0)?;
        Key::from(found.ok_or_else(Error::no_such_key)?.id).reference(table)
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
        self.run_action(None, name, parameters)
    }

    /// Runs an action that is bound to a row, given as a table and a key.
    pub fn action_on<T: DeserializeOwned + 'static>(
        &self,
        (table, key): (&str, impl Into<Key>),
        name: &str,
        parameters: &(impl Serialize + ?Sized),
    ) -> Call<T> {
        self.run_action(Some(NamedRow::new(table, key)), name, parameters)
    }

    /// Calls a function.
    pub fn function<T: DeserializeOwned + 'static>(
        &self,
        name: &str,
        parameters: &[(&str, Literal)],
    ) -> Call<T> {
        self.run_function(None, name, parameters)
    }

    /// Calls a function that is bound to a row, given as a table and a key.
    pub fn function_on<T: DeserializeOwned + 'static>(
        &self,
        (table, key): (&str, impl Into<Key>),
        name: &str,
        parameters: &[(&str, Literal)],
    ) -> Call<T> {
        self.run_function(Some(NamedRow::new(table, key)), name, parameters)
    }

    /// Starts a `$batch`.
    pub fn batch(&self) -> Batch {
        Batch::new(self)
    }

    fn run_action<T: DeserializeOwned + 'static>(
        &self,
        row: Option<NamedRow>,
        name: &str,
        parameters: &(impl Serialize + ?Sized),
    ) -> Call<T> {
        let target = operation(row.as_ref().map(NamedRow::target), name);
        Call::new(self, "action", Method::POST, target)
            .naming(row)
            .sending(parameters)
            .reading(json)
    }

    /// Values go in aliases, since a path cannot hold every character.
    fn run_function<T: DeserializeOwned + 'static>(
        &self,
        row: Option<NamedRow>,
        name: &str,
        parameters: &[(&str, Literal)],
    ) -> Call<T> {
        let target = operation(row.as_ref().map(NamedRow::target), name);
        let names = parameters.iter().map(|(name, _)| url::name("a parameter", name));
        let pairs: Result<Vec<_>, _> =
            names.map(|name| name.map(|n| format!("{n}=@{n}"))).collect();
        let target = target.then(pairs.map(|pairs| format!("({})", pairs.join(","))));
        let target =
            parameters.iter().fold(target, |target, (name, value)| target.alias(name, value));
        Call::new(self, "function", Method::GET, target).naming(row).reading(json)
    }

    /// Runs one of the `*Multiple` messages.
    pub(crate) fn multiple(
        &self,
        table: &str,
        message: &'static str,
        targets: &[impl Serialize],
    ) -> Call<Response<Bytes>> {
        let target = operation(Some(Target::table(table)), message);
        let expected = match message {
            "CreateMultiple" => Expected::NewRows(targets.len()),
            _ => Expected::NoContent,
        };
        let call = Call::new(self, message, Method::POST, target).expecting(expected);
        call.sending(&BTreeMap::from([("Targets", targets)]))
    }

    /// The client without its scope, and the scope's options for a call to start from. What is then
    /// sent on that call's behalf gets the call's options, and not the scope's again.
    pub(crate) fn unscoped(&self) -> (Self, Options) {
        let options = self.scope.as_deref().cloned().unwrap_or_default();
        (Self { shared: self.shared.clone(), scope: None }, options)
    }

    pub(super) fn scoped(&self, change: impl FnOnce(&mut Options)) -> Self {
        let (client, mut options) = self.unscoped();
        change(&mut options);
        Self { scope: Some(Arc::new(options)), ..client }
    }

    fn link(&self, row: &NamedRow) -> Result<String, Error> {
        Ok(format!("{}{}", self.shared.root, row.target().finish()?))
    }

    pub(super) fn uri(&self, target: &str, longest: usize) -> Result<Uri, Error> {
        if self.shared.root.len() + target.len() > longest {
            return Err(Error::invalid(format!(
                "the URL is over the limit of {longest} characters"
            )));
        }
        let uri = Uri::from_maybe_shared(Bytes::from([&self.shared.root, target].concat()));
        uri.map_err(|error| Error::invalid(format!("the URL is not valid: {error}")))
    }

    pub(super) async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, Error> {
        request.extensions_mut().insert(ReadBody);
        Ok(self.shared.stack.send(request).await?)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("root", &self.shared.root).finish_non_exhaustive()
    }
}

fn references(row: &NamedRow, collection: &str) -> Target {
    row.target().then(url::name("a collection", collection).map(|name| format!("/{name}/$ref")))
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
