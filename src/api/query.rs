use super::{
    Checkpoint, Client, Error, Literal, Options, Rows, Scan, Table,
    checkpoint::{PagePosition, Position, fingerprint},
    options,
    pages::{LARGEST_PAGE, LARGEST_TOP, Paging, below_root, follow_link, pages},
    url::{self, Target},
};
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, fmt, sync::Arc};
use uuid::Uuid;

/// An OData query. See the [module docs](super) for an example.
#[derive(Clone)]
#[must_use]
pub struct Query {
    client: Client,
    table: String,
    target: Target,
    expansion: Option<String>,
    is_sorted: bool,
    checkpoint: Option<Checkpoint>,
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
        let (expansion, is_sorted, checkpoint, filters, escaped, top, page_size) =
            Default::default();
        let table = table.to_owned();
        Self {
            client,
            table,
            target,
            expansion,
            is_sorted,
            checkpoint,
            filters,
            escaped,
            top,
            page_size,
            options,
        }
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
        Self { target: self.target.option("$orderby", &url::list(terms)), is_sorted: true, ..self }
    }

    /// Also returns related rows, as `$expand` does. The text is OData, so put no input in it.
    /// A collection that Dataverse pages or cuts off is completed by further requests.
    pub fn expand(self, expansion: &str) -> Self {
        Self { expansion: Some(expansion.to_owned()), ..self }
    }

    /// Stops after this many rows.
    pub fn top(self, rows: usize) -> Self {
        Self { top: Some(rows), ..self }
    }

    /// Fetches this many rows at a time, up to Dataverse's 5,000, which is the default.
    pub fn page_size(self, rows: usize) -> Self {
        Self { page_size: Some(rows.clamp(1, LARGEST_PAGE)), ..self }
    }

    /// Goes on from where an earlier run of the same query had got to, if there was one.
    pub fn resume(self, checkpoint: impl Into<Option<Checkpoint>>) -> Self {
        Self { checkpoint: checkpoint.into(), ..self }
    }

    options!();

    /// Runs the query, one page after another.
    pub fn rows<T: DeserializeOwned + Send + 'static>(mut self) -> Rows<T> {
        let (fingerprint, position) = self.position();
        let position = position.and_then(|position| match position {
            Position::Start => Ok(Some(PagePosition::default())),
            Position::Page(position) => Ok(Some(position)),
            Position::End => Ok(None),
            Position::Ranges(_) => Err(Error::invalid("the checkpoint is of a scan")),
        });
        self.rows_from(fingerprint, position, Paging::Pinned)
    }

    /// Reads all rows, in no order, through as many slots as the stack finds useful.
    ///
    /// ```
    /// # use futures_util::TryStreamExt;
    /// # async fn copy(client: dataverse_tower::api::Client) -> Result<(), tower::BoxError> {
    /// let mut scan = client.query("accounts").select(["name"]).scan::<serde_json::Value>();
    /// while let Some(row) = scan.try_next().await? {
    ///     println!("{}", row["name"]);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// Every row that exists throughout comes exactly once. It runs as `Background` unless another
    /// priority is given, and as any identity. A slow consumer slows it, and it holds at most about
    /// 64 MiB of pages. An elastic table, or a server that refuses ranges of ids, is paged in turn.
    pub fn scan<T: DeserializeOwned + Send + 'static>(mut self) -> Scan<T> {
        let (fingerprint, mut position) = self.position();
        if self.is_sorted || self.top.is_some() {
            position = Err(Error::invalid("a scan has no order and no top; use `rows` for those"));
        }
        self.options.default_to_long_job();
        Scan::new(self, fingerprint, position)
    }

    pub(super) async fn table(&self) -> Result<Arc<Table>, Error> {
        self.options.check()?;
        self.client.table(&self.table, &self.options).await
    }

    pub(super) fn preferred_page_size(&self) -> Option<usize> {
        self.page_size
    }

    /// The same rows, with one column and nothing related.
    pub(super) fn only(self, column: &str) -> Self {
        Self { expansion: None, ..self.select([column]) }
    }

    /// What tells this query from others, and where it is to start.
    fn position(&mut self) -> (Uuid, Result<Position, Error>) {
        let target = self.full_target().finish().unwrap_or_default();
        let user = super::options::impersonated(&self.options.headers).unwrap_or_default();
        let fingerprint = fingerprint(&format!("{user} {}{target}", self.client.shared.root));
        let position = self.checkpoint.take().map(|checkpoint| checkpoint.position_in(fingerprint));
        (fingerprint, position.unwrap_or(Ok(Position::Start)))
    }

    /// `None` is the position after the last row.
    pub(super) fn rows_from<T: DeserializeOwned + Send + 'static>(
        self,
        fingerprint: Uuid,
        position: Result<Option<PagePosition>, Error>,
        paging: Paging,
    ) -> Rows<T> {
        let top = self.top;
        let (client, first, options) = self.into_request();
        let (target, position) = match position {
            Ok(position) => (
                position.as_ref().and_then(|at| at.link.as_deref()).map_or(first, below_root),
                position,
            ),
            Err(error) => (Target::new(Err(error)), Some(PagePosition::default())),
        };
        Rows::new(pages(client, options, paging, target, follow_link), top)
            .resumable(fingerprint, position)
    }

    fn full_target(&self) -> Target {
        let mut target = self.target.clone();
        if let Some(expansion) = &self.expansion {
            target = target.option("$expand", expansion);
        }
        match &self.filters[..] {
            [] => target,
            [only] => with_filter(target, only, &self.escaped),
            all => with_filter(target, &format!("({})", all.join(") and (")), &self.escaped),
        }
    }

    /// The request for the first page.
    pub(super) fn into_request(mut self) -> (Client, Target, Options) {
        let mut target = self.full_target();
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
        (self.client, target.with_every_alias(), self.options)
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

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query").finish_non_exhaustive()
    }
}
