use super::{
    Client, Error, ErrorKind, Literal, Options, Rows, options,
    url::{self, Target},
};
use serde::de::DeserializeOwned;
use std::fmt;

const LARGEST_PAGE: usize = 5000;

/// An OData query. See the [module docs](super) for an example.
#[derive(Clone)]
#[must_use]
pub struct Query {
    client: Client,
    target: Target,
    filters: Vec<String>,
    top: Option<usize>,
    page_size: Option<usize>,
    pub(crate) options: Options,
}

impl Query {
    pub(super) fn new(client: &Client, table: &str) -> Self {
        let (client, target, options) = (client.clone(), Target::table(table), Options::default());
        Self { client, target, filters: Vec::new(), top: None, page_size: None, options }
    }

    /// Returns only these columns.
    pub fn select(self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { target: self.target.option("$select", &url::list(columns)), ..self }
    }

    /// Keeps the rows that meet an OData condition, and every other that is given.
    ///
    /// Write `@name` in place of each value, and give it with [`param`](Self::param). A query
    /// with a name that has no value fails, where Dataverse would take it for `null`.
    pub fn filter(mut self, condition: &str) -> Self {
        self.filters.push(condition.to_owned());
        self
    }

    /// Gives `@name` its value. Inside `contains`, `startswith` and `endswith`, Dataverse reads
    /// `%`, `_` and `[` in it as wildcards.
    pub fn param(self, name: &str, value: impl Into<Literal>) -> Self {
        Self { target: self.target.alias(name, &value.into()), ..self }
    }

    /// Sorts by terms such as `name` and `revenue desc`.
    pub fn order_by(self, terms: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { target: self.target.option("$orderby", &url::list(terms)), ..self }
    }

    /// Also returns related rows, as `$expand` does. The text is OData, so put no input in it.
    pub fn expand(self, expansion: &str) -> Self {
        Self { target: self.target.option("$expand", expansion), ..self }
    }

    /// Stops after this many rows.
    pub fn top(self, rows: usize) -> Self {
        Self { top: Some(rows), ..self }
    }

    /// Fetches this many rows at a time, up to Dataverse's 5,000, which is the default.
    pub fn page_size(self, rows: usize) -> Self {
        Self { page_size: Some(rows.clamp(1, LARGEST_PAGE)), ..self }
    }

    options!();

    /// Runs the query.
    pub fn rows<T: DeserializeOwned + Send + 'static>(mut self) -> Rows<T> {
        let mut target = match &self.filters[..] {
            [] => self.target,
            [only] => self.target.option("$filter", only),
            all => self.target.option("$filter", &format!("({})", all.join(") and ("))),
        };
        // `$top` turns paging off, and is ignored beside a page size.
        match (self.top, self.page_size) {
            (Some(top), size) if top <= size.unwrap_or(LARGEST_PAGE) => {
                target = target.option("$top", &top.to_string());
            }
            (_, Some(size)) => self.options.add("prefer", &format!("odata.maxpagesize={size}")),
            _ => {}
        }
        let next = |page: &super::pages::Page<T>| page.next_link.as_deref().map(below_root);
        Rows::new(self.client, self.options, target.with_every_alias(), next)
            .at_most(self.top.unwrap_or(usize::MAX))
    }
}

/// The link is used as it is, but at the client's own origin, whatever host it names.
fn below_root(link: &str) -> Target {
    let rest = link.split_once("/api/data/").and_then(|(_, rest)| rest.split_once('/'));
    let foreign =
        || Error::new(ErrorKind::Unreadable, "the link to the next page is not the Web API's");
    Target::new(rest.map(|(_version, rest)| rest.to_owned()).ok_or_else(foreign))
}

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query").finish_non_exhaustive()
    }
}
