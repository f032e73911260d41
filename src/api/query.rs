use super::{
    Client, Error, ErrorKind, Literal, Options, Rows, options,
    pages::{LARGEST_PAGE, LARGEST_TOP},
    url::{self, Target},
};
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, fmt};

/// An OData query. See the [module docs](super) for an example.
#[derive(Clone)]
#[must_use]
pub struct Query {
    client: Client,
    target: Target,
    filters: Vec<String>,
    /// For each parameter whose text has wildcards in it, the pattern that matches only that text.
    escaped: BTreeMap<String, Literal>,
    top: Option<usize>,
    page_size: Option<usize>,
    pub(crate) options: Options,
}

impl Query {
    pub(super) fn new(client: &Client, table: &str) -> Self {
        let ((client, options), target) = (client.unscoped(), Target::table(table));
        let (filters, escaped) = Default::default();
        Self { client, target, filters, escaped, top: None, page_size: None, options }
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

    /// Gives `@name` its value. Text matches only itself, unless it is a [`Literal::pattern`].
    pub fn param(mut self, name: &str, value: impl Into<Literal>) -> Self {
        let (name, value) = (format!("@{}", name.trim_start_matches('@')), value.into());
        self.target = self.target.alias(&name, &value);
        self.escaped.remove(&name);
        self.escaped.extend(value.without_wildcards().map(|pattern| (name, pattern)));
        self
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
            [only] => with_filter(self.target, only, &self.escaped),
            all => with_filter(self.target, &format!("({})", all.join(") and (")), &self.escaped),
        };
        // `$top` turns paging off, and is ignored beside a page size.
        match self.top.into_iter().chain(self.page_size).min() {
            Some(size) if self.top == Some(size) && size <= LARGEST_TOP => {
                target = target.option("$top", &size.to_string());
            }
            Some(size) => {
                self.options
                    .add("prefer", &format!("odata.maxpagesize={}", size.min(LARGEST_PAGE)));
            }
            None => {}
        }
        let next = |page: &super::pages::Page<T>| page.next_link.as_deref().map(below_root);
        Rows::new(self.client, self.options, target.with_every_alias(), next)
            .at_most(self.top.unwrap_or(usize::MAX))
    }
}

/// Dataverse reads wildcards in the text that these functions look for. There a parameter is
/// replaced by its escaped twin, since the filter may also compare with the text as it is.
fn with_filter(mut target: Target, filter: &str, escaped: &BTreeMap<String, Literal>) -> Target {
    let is_searched_for = |before: &str| {
        before.rsplit_once('(').is_some_and(|(function, arguments)| {
            let is_search = |name| function.trim_end().ends_with(name);
            ["contains", "startswith", "endswith"].into_iter().any(is_search)
                && arguments.trim_end().ends_with(',')
        })
    };
    let (mut rewritten, mut copied) = (String::new(), 0);
    for at in url::aliases(filter) {
        let alias = &filter[at.clone()];
        if let Some(pattern) = escaped.get(alias).filter(|_| is_searched_for(&filter[..at.start])) {
            let twin = format!("{alias}__escaped");
            target = target.alias(&twin, pattern);
            rewritten.extend([&filter[copied..at.start], &twin]);
            copied = at.end;
        }
    }
    target.option("$filter", &(rewritten + &filter[copied..]))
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
