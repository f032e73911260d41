//! Change tracking: all rows at first, and then those that were written or deleted since a token.

use super::{
    cookie,
    options::Query,
    read::note_page_size,
    render::Renderer,
    selection::{Scope, largest_page},
    xml::Element,
};
use crate::{
    Switch,
    api::{
        Answer, Database, Refusal, preference,
        request::Request,
        store::{Place, RowId, RowRef},
    },
    wire,
};
use quick_xml::escape::escape;
use std::{fmt, ops::Bound};
use time::{
    Duration, UtcDateTime, format_description::StaticFormatDescription, macros::format_description,
};

pub(crate) const CHANGE_TOKEN_LIFETIME: Duration = Duration::days(7);

const TRACKING: &str = r#"istracking="True""#;
const TOKEN_TIME: StaticFormatDescription =
    format_description!("[month]/[day]/[year] [hour]:[minute]:[second]");

/// A table's version at some time. It reads like `919042!08/22/2017 08:10:44`.
#[derive(Clone, Copy)]
struct Token {
    version: u64,
    made: UtcDateTime,
}

/// Where a read that takes several pages has got to.
struct Progress {
    /// Of its first page.
    start: Token,
    last: Option<RowId>,
}

impl Request<'_> {
    pub(super) fn tracks_changes(&self) -> bool {
        preference(self.call, "odata.track-changes").is_some()
            || self.parameters.get("$deltatoken").is_some()
            || self.parameters.get("$skiptoken").is_some_and(|token| token.contains(TRACKING))
    }
}

impl Database {
    pub(super) fn changes(&self, request: &Request<'_>, scope: Scope<'_>, query: &Query) -> Answer {
        let (store, table, parameters) = (scope.store, &*scope.store.table, &request.parameters);
        if !table.tracks_changes {
            return Err(Refusal::untracked(table));
        }
        let refused = ["$filter", "$orderby", "$expand", "$top"];
        if let Some(option) = refused.into_iter().find(|option| parameters.get(option).is_some()) {
            return Err(Refusal::invalid_query(format_args!(
                "The \"{option}\" query parameter isn't supported when Change Tracking is enabled."
            )));
        }
        if scope.parent.is_some() || query.count {
            return Err(request.unemulated_path());
        }
        let current = Token { version: store.version, made: request.context.now };
        let since = parameters
            .get("$deltatoken")
            .map(|text| Token::parse(text).ok_or_else(Refusal::syntax));
        let since = since.transpose()?;
        // A later version than the table's own is from an earlier run of the emulator.
        let is_void = |since: Token| {
            current.made - since.made > CHANGE_TOKEN_LIFETIME || since.version > current.version
        };
        if since.is_some_and(is_void) {
            return Err(Refusal::expired_token());
        }
        let Progress { start, last } = match parameters.get("$skiptoken") {
            Some(cookie) => Progress::parse(cookie).ok_or_else(Refusal::syntax)?,
            None => Progress { start: current, last: None },
        };

        let size = request.preferred_page_size().unwrap_or(usize::MAX).min(largest_page(table));
        let mut page = changes_after(scope, since, last.map(|id| store.place(&id)), size + 1);
        let has_more = page.len() > size;
        page.truncate(size);
        let link = match page.last().filter(|_| has_more) {
            Some((id, _)) => {
                let cookie =
                    cookie::encode(&Progress { start, last: Some(id.clone()) }.to_string());
                ("@odata.nextLink", request.link(&[("$skiptoken", Some(&cookie))]))
            }
            None => {
                let token =
                    if self.switches.has(Switch::LateChangeTokens) { current } else { start };
                let token = cookie::encode(&token.to_string());
                (
                    "@odata.deltaLink",
                    request.link(&[("$skiptoken", None), ("$deltatoken", Some(&token))]),
                )
            }
        };

        let (renderer, set) = (Renderer::new(self, request), &table.entity_set);
        let context =
            format!("{set}{}{}", query.projection(), if since.is_some() { "/$delta" } else { "" });
        let mut response = renderer.page(&context, query.work(scope, page.len()), None, |json| {
            json.key(link.0).value(link.1);
            json.key("value").array(|json| {
                for (id, row) in &page {
                    json.object(|json| match row {
                        Some(row) => renderer.row(json, *row, query),
                        None => {
                            let context = request.context_url(format_args!("{set}/$deletedEntity"));
                            json.key("@odata.context").value(context);
                            json.key("id").value(id.id);
                            json.key("reason").value("deleted");
                        }
                    });
                }
            });
        });
        wire::add_preference(response.headers_mut(), "odata.track-changes");
        note_page_size(&mut response, request, size);
        Ok(response)
    }
}

/// The first changes after a place, in order of id. A deletion has no row.
fn changes_after(
    Scope { store, .. }: Scope<'_>,
    since: Option<Token>,
    last: Option<Place>,
    wanted: usize,
) -> Vec<(RowId, Option<RowRef<'_>>)> {
    let rows = store.in_range(&(last.as_ref().map_or(0, |place| place.0)..=u128::MAX));
    let rows = rows.skip_while(|row| Some(store.place(&row.id())) <= last);
    let written = rows.filter(|row| since.is_none_or(|since| row.version() > since.version));
    let mut changes: Vec<_> = written.take(wanted).map(|row| (row.id(), Some(row))).collect();
    if let Some(since) = since {
        let start = last.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        changes.extend(
            store.deleted_since(since.version, start).take(wanted).map(|id| (id.clone(), None)),
        );
        changes.sort_by_cached_key(|(id, _)| store.place(id));
    }
    changes
}

impl Token {
    fn parse(text: &str) -> Option<Self> {
        let (version, made) = text.split_once('!')?;
        Some(Self {
            version: version.parse().ok()?,
            made: UtcDateTime::parse(made, TOKEN_TIME).ok()?,
        })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}!{}", self.version, self.made.format(TOKEN_TIME).unwrap_or_default())
    }
}

impl Progress {
    fn parse(cookie: &str) -> Option<Self> {
        let cookie = Element::parse(cookie)?;
        let partition =
            cookie.attribute("partition").filter(|name| !name.is_empty()).map(Box::from);
        let last = Some(RowId { id: cookie.attribute("last")?.parse().ok()?, partition });
        Some(Self { start: Token::parse(cookie.attribute("start")?)?, last })
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#"<cookie start="{}" "#, self.start)?;
        if let Some(RowId { id, partition }) = &self.last {
            write!(
                f,
                r#"last="{id}" partition="{}" "#,
                escape(partition.as_deref().unwrap_or_default())
            )?;
        }
        write!(f, "{TRACKING} />")
    }
}
