use super::{
    Client, Error, Literal, Options, Rows,
    literal::Value,
    options,
    pages::{LARGEST_PAGE, LARGEST_TOP, Page, Paging, pages},
    url::Target,
};
use percent_encoding::percent_decode_str;
use quick_xml::{
    Reader, Writer, XmlVersion,
    events::{BytesStart, BytesText, Event},
};
use serde::de::DeserializeOwned;
use std::fmt;
use tower::BoxError;

const PAGING: &str =
    "Microsoft.Dynamics.CRM.fetchxmlpagingcookie,Microsoft.Dynamics.CRM.morerecords";

/// The kinds of `link-entity` that give at most one result for each row.
const FILTERING_LINKS: [&str; 7] =
    ["any", "not any", "all", "not all", "exists", "in", "matchfirstrowusingcrossapply"];

/// A FetchXML query.
///
/// ```
/// # use futures_util::TryStreamExt;
/// # async fn run(client: dataverse_tower::api::Client) -> Result<(), tower::BoxError> {
/// let xml = r#"<fetch><entity name="account">
///     <attribute name="name"/>
///     <filter><condition attribute="name" operator="eq" value="@name"/></filter>
/// </entity></fetch>"#;
/// let query = client.fetch_xml("accounts", xml).param("name", "<Contoso> & \"Sons\"");
/// let accounts: Vec<serde_json::Value> = query.rows().try_collect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct FetchXml {
    client: Client,
    template: Template,
    options: Options,
}

#[derive(Clone)]
struct Template {
    table: Target,
    xml: String,
    parameters: Vec<(String, Literal)>,
    /// The `count` that takes the place of a `top` which one page may not hold.
    page_size: Option<usize>,
}

/// The attributes of `<fetch>` that ask for a later page.
struct Position {
    page: u64,
    cookie: Option<String>,
}

impl FetchXml {
    pub(super) fn new(client: &Client, table: &str, xml: &str) -> Self {
        let (table, xml) = (Target::table(table), xml.to_owned());
        let template = Template { table, xml, parameters: Vec::new(), page_size: None };
        let (client, options) = client.unscoped();
        Self { client, template, options }
    }

    /// Puts `value` in place of each attribute value and `<value>` that is exactly `@name`. Text
    /// matches only itself, unless the operator is `like` or it is a [`Literal::pattern`].
    pub fn param(mut self, name: &str, value: impl Into<Literal>) -> Self {
        let name = format!("@{}", name.trim_start_matches('@'));
        self.template.parameters.insert(0, (name, value.into()));
        self
    }

    options!();

    /// Runs the query, from its `page` or else the first, to the last. `count` sets the page size.
    ///
    /// A query that joins to many rows is paged by number, since a paging cookie would skip the rest
    /// of a page's last row. Dataverse refuses such a query past 50,000 results.
    pub fn rows<T: DeserializeOwned + Send + 'static>(mut self) -> Rows<T> {
        self.options.include_annotations(PAGING);
        let mut template = self.template;
        let mut first = template.render(None);
        let xml = first.as_deref().unwrap_or_default();
        let mut page =
            root_attribute(xml, "page").and_then(|page| page.parse().ok()).unwrap_or(1u64);
        let top = root_attribute(xml, "top").and_then(|top| top.parse::<usize>().ok());
        let takes_cookie = !repeats_rows(xml);
        template.page_size = top.filter(|&top| top > LARGEST_TOP).map(|top| top.min(LARGEST_PAGE));
        if template.page_size.is_some() {
            first = template.render(Some(&Position { page, cookie: None }));
        }
        let is_paged = top.is_none() || template.page_size.is_some();
        let first = template.target(first);
        let pages =
            pages(self.client, self.options, Paging::Pinned, first, move |last: &Page<T>| {
                page = page.saturating_add(1);
                let cookie =
                    last.cookie.as_deref().filter(|_| takes_cookie).and_then(paging_cookie);
                (is_paged && last.has_more)
                    .then(|| template.target(template.render(Some(&Position { page, cookie }))))
            });
        Rows::new(pages, top.filter(|_| is_paged))
    }
}

impl Template {
    fn target(&self, rendered: Result<String, BoxError>) -> Target {
        match rendered {
            Ok(xml) => self.table.clone().option("fetchXml", &xml),
            Err(error) => {
                Target::new(Err(Error::invalid(format!("the FetchXML is not valid: {error}"))))
            }
        }
    }

    fn render(&self, mut position: Option<&Position>) -> Result<String, BoxError> {
        let (mut reader, mut writer) = (Reader::from_str(&self.xml), Writer::new(Vec::new()));
        let mut unused: Vec<&str> = self.parameters.iter().map(|(name, _)| &**name).collect();
        let mut value_of = |text: &str| {
            unused.retain(|name| *name != text);
            match self.parameters.iter().find(|(name, _)| name == text) {
                Some((_, Literal(Value::Null))) => {
                    Err(format!("{text} is null; use the null operator").into())
                }
                None if text.strip_prefix('@').is_some_and(|name| {
                    !name.contains('.') && super::url::name("", name).is_ok()
                }) =>
                {
                    Err(format!("{text} has been given no value").into())
                }
                found => Ok(found.map(|(_, value)| value)),
            }
        };
        loop {
            let event = match reader.read_event()? {
                Event::Eof => break,
                Event::Start(tag) => {
                    Event::Start(self.fill(&tag, position.take(), &mut value_of)?)
                }
                Event::Empty(tag) => {
                    Event::Empty(self.fill(&tag, position.take(), &mut value_of)?)
                }
                Event::Text(text) => match value_of(text.trim())? {
                    Some(value) => Event::Text(BytesText::new(value.to_plain()?)),
                    None => Event::Text(text),
                },
                Event::Decl(_) | Event::Comment(_) => continue,
                other => other,
            };
            writer.write_event(event)?;
        }
        match unused.first() {
            Some(name) => Err(format!("no value in it is exactly {name}").into()),
            None => Ok(String::from_utf8(writer.into_inner())?),
        }
    }

    fn fill<'a>(
        &self,
        tag: &BytesStart<'_>,
        position: Option<&Position>,
        value_of: &mut impl FnMut(&str) -> Result<Option<&'a Literal>, BoxError>,
    ) -> Result<BytesStart<'static>, BoxError> {
        // Dataverse reads wildcards in the text of `begins-with` and its kin too.
        let is_search = attribute(tag, "operator").is_some_and(|name| name.ends_with("-with"));
        let mut filled = tag.to_owned();
        filled.clear_attributes();
        for attribute in tag.attributes() {
            let attribute = attribute?;
            let text = attribute.normalized_value(XmlVersion::Implicit1_0)?;
            let given = value_of(&text)?;
            let escaped = given.filter(|_| is_search).and_then(Literal::without_wildcards);
            let value = escaped.as_ref().or(given).map_or(Ok(&*text), Literal::to_plain)?;
            match (attribute.key.as_ref(), position, self.page_size) {
                ("page" | "paging-cookie", Some(_), _) | ("count", Some(_), Some(_)) => {}
                ("top", Some(_), Some(size)) => {
                    filled.push_attribute(("count", &*size.to_string()))
                }
                (name, ..) => filled.push_attribute((name, value)),
            }
        }
        if let Some(Position { page, cookie }) = position {
            filled.push_attribute(("page", &*page.to_string()));
            if let Some(cookie) = cookie {
                filled.push_attribute(("paging-cookie", &**cookie));
            }
        }
        Ok(filled)
    }
}

/// The annotation is XML with the cookie in an attribute, percent-encoded twice.
fn paging_cookie(annotation: &str) -> Option<String> {
    let encoded = root_attribute(annotation, "pagingcookie")?;
    // Only the inner encoding can have written a space as `+`.
    let once = percent_decode_str(&encoded).decode_utf8().ok()?.replace('+', " ");
    Some(percent_decode_str(&once).decode_utf8().ok()?.into_owned())
}

/// Whether a `link-entity` joins on anything but its table's id, and so may match several rows.
fn repeats_rows(xml: &str) -> bool {
    tags(xml).filter(|tag| tag.name().as_ref() == "link-entity").any(|link| {
        let [table, column] =
            ["name", "from"].map(|name| attribute(&link, name).unwrap_or_default());
        let is_by_id = match &*column {
            "activityid" => !matches!(&*table, "activityparty" | "activitymimeattachment"),
            _ => column.strip_suffix("id") == Some(&table),
        };
        !is_by_id
            && attribute(&link, "link-type").is_none_or(|kind| !FILTERING_LINKS.contains(&&*kind))
    })
}

fn root_attribute(xml: &str, name: &str) -> Option<String> {
    attribute(&tags(xml).next()?, name)
}

fn attribute(tag: &BytesStart<'_>, name: &str) -> Option<String> {
    let attribute = tag.try_get_attribute(name).ok()??;
    Some(attribute.normalized_value(XmlVersion::Implicit1_0).ok()?.into_owned())
}

/// The start tags, up to the first mistake.
fn tags(xml: &str) -> impl Iterator<Item = BytesStart<'_>> {
    let mut reader = Reader::from_str(xml);
    let events =
        std::iter::from_fn(move || reader.read_event().ok().filter(|event| *event != Event::Eof));
    events.filter_map(|event| match event {
        Event::Start(tag) | Event::Empty(tag) => Some(tag),
        _ => None,
    })
}

impl fmt::Debug for FetchXml {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FetchXml").finish_non_exhaustive()
    }
}
