//! FetchXML queries on one table.

use super::{
    cookie,
    filter::{Filter, Test},
    like::Pattern,
    page::{LARGEST_PAGE, Selection},
    xml::Element,
};
use crate::api::{
    Answer, Column, Refusal, Table, cell::Cell, request::Request, row::Shape, store::Store,
};
use std::str::FromStr;

const PAGING_COOKIE: &str = "@Microsoft.Dynamics.CRM.fetchxmlpagingcookie";
const MORE_RECORDS: &str = "@Microsoft.Dynamics.CRM.morerecords";
const TOTAL_COUNT: &str = "@Microsoft.Dynamics.CRM.totalrecordcount";

impl Request<'_> {
    pub(in crate::api) fn fetch(&self, store: &Store, xml: &str) -> Answer {
        let table = &store.table;
        let fetch = Element::parse(xml).filter(|root| root.name == "fetch");
        let fetch = fetch.ok_or_else(Refusal::invalid_xml)?;
        if flag(&fetch, "aggregate")? || flag(&fetch, "distinct")? {
            return Err(Refusal::not_emulated("aggregate or distinct"));
        }
        let (select, mut selection) = match &fetch.children[..] {
            [only] if only.name == "entity" => entity(only, table)?,
            _ => return Err(Refusal::invalid_argument("A fetch must hold one entity.")),
        };
        let top = parsed::<usize>(&fetch, "top")?;
        let (count, number) = (parsed(&fetch, "count")?, parsed::<usize>(&fetch, "page")?);
        if top.is_some() && count.or(number).is_some() {
            return Err(Refusal::invalid_argument(
                "The top attribute can't be specified with paging.",
            ));
        }
        if top.or(count) > Some(LARGEST_PAGE) {
            return Err(Refusal::invalid_argument(format_args!(
                "At most {LARGEST_PAGE} rows fit a page."
            )));
        }
        selection.earlier_pages = number.unwrap_or(1).saturating_sub(1);
        if let Some(xml) = fetch.attribute("paging-cookie").filter(|xml| !xml.is_empty()) {
            let (page, last) = cookie::read(xml, table).ok_or_else(Refusal::invalid_xml)?;
            // A cookie only leads to the page right after its own.
            selection.after = (page == selection.earlier_pages).then_some(last);
        }

        let page = selection.page(store, top.or(count));
        let mut annotations = Vec::new();
        if flag(&fetch, "returntotalrecordcount")? {
            annotations.push((TOTAL_COUNT, page.total.into()));
        }
        let cookie = page.cookie.filter(|_| top.is_none());
        annotations.push((MORE_RECORDS, cookie.is_some().into()));
        annotations.extend(cookie.map(|cookie| (PAGING_COOKIE, cookie.into())));
        annotations.retain(|(name, _)| self.wants_annotation(name));
        let shape = Shape { select: select.as_deref(), omit_nulls: true };
        Ok(self.collection(table, &page.rows, shape, annotations))
    }
}

/// The columns to show, `None` for all, and the rows to pick.
fn entity(entity: &Element, table: &Table) -> Result<(Option<Vec<usize>>, Selection), Refusal> {
    if entity.attribute("name") != Some(&table.logical_name) {
        return Err(Refusal::invalid_argument(
            "The entity in the FetchXML is not that of the entity set.",
        ));
    }
    let (mut select, mut all, mut filters, mut order) = (Vec::new(), false, Vec::new(), Vec::new());
    for child in &entity.children {
        match child.name.as_str() {
            "all-attributes" => all = true,
            "attribute" => select.push(column(child, "name", table)?.0),
            "order" => {
                order.push((column(child, "attribute", table)?.0, flag(child, "descending")?))
            }
            "filter" => filters.push(filter(child, table)?),
            _ => return Err(unexpected(child)),
        }
    }
    let filter = Filter::All(filters).within_limit()?;
    let select = (!all && !select.is_empty()).then_some(select);
    Ok((select, Selection { filter, order, ..Selection::default() }))
}

fn filter(element: &Element, table: &Table) -> Result<Filter, Refusal> {
    let mut terms = Vec::new();
    for child in &element.children {
        match child.name.as_str() {
            "condition" => terms.push(condition(child, table)?),
            // An empty filter says nothing, even as an alternative.
            "filter" => {
                terms.extend(Some(filter(child, table)?).filter(|one| one.conditions() > 0))
            }
            _ => return Err(unexpected(child)),
        }
    }
    match element.attribute("type").unwrap_or("and") {
        "or" if !terms.is_empty() => Ok(Filter::Any(terms)),
        "and" | "or" => Ok(Filter::All(terms)),
        other => Err(Refusal::invalid_argument(format_args!("'{other}' is not a type of filter."))),
    }
}

fn condition(element: &Element, table: &Table) -> Result<Filter, Refusal> {
    let (column, kind) = column(element, "attribute", table)?;
    let operator = required(element, "operator")?;
    let cell = |text: &str| {
        let text = match (kind, text) {
            (Column::Boolean, "0") => "false",
            (Column::Boolean, "1") => "true",
            _ => text,
        };
        Cell::parse(text, kind).ok_or_else(|| {
            Refusal::invalid_argument(format_args!("'{text}' is not of type {kind:?}."))
        })
    };
    let value = || cell(required(element, "value")?);
    let like = |before: &str, after: &str| match value()? {
        Cell::Text(text) => Ok(Test::Like(Pattern::new(&format!("{before}{text}{after}")))),
        _ => Err(Refusal::invalid_argument(format_args!("'{operator}' applies only to text."))),
    };
    let positive = operator.strip_prefix("not-");
    let test = match positive.unwrap_or(operator) {
        "null" => Test::Null,
        "like" => like("", "")?,
        "begins-with" | "begin-with" => like("", "%")?,
        "ends-with" | "end-with" => like("%", "")?,
        "in" => {
            let values = element.children.iter().filter(|child| child.name == "value");
            let values = values.map(|value| cell(&value.text)).collect::<Result<Vec<_>, _>>()?;
            if values.is_empty() {
                return Err(Refusal::invalid_argument(format_args!(
                    "'{operator}' needs value elements."
                )));
            }
            Test::In(values)
        }
        _ => {
            let operator = if operator == "neq" { "ne" } else { operator };
            let holds =
                Filter::ordering(operator).ok_or_else(|| Refusal::not_emulated(operator))?;
            Test::Compare(holds, value()?)
        }
    };
    let filter = Filter::Column(column, test);
    Ok(if positive.is_some() { filter.negated() } else { filter })
}

/// The column that this attribute of `element` names.
fn column(element: &Element, name: &str, table: &Table) -> Result<(usize, Column), Refusal> {
    let beyond = ["alias", "aggregate", "groupby", "entityname", "valueof"];
    if let Some(name) = beyond.into_iter().find(|name| element.attribute(name).is_some()) {
        return Err(Refusal::not_emulated(name));
    }
    let name = required(element, name)?;
    table.find_attribute(name).ok_or_else(|| Refusal::no_attribute(table, name))
}

fn unexpected(element: &Element) -> Refusal {
    match element.name.as_str() {
        "link-entity" => Refusal::not_emulated("link-entity"),
        name => Refusal::invalid_argument(format_args!("The element '{name}' is not valid here.")),
    }
}

fn required<'a>(element: &'a Element, name: &str) -> Result<&'a str, Refusal> {
    (element.attribute(name)).ok_or_else(|| {
        Refusal::invalid_argument(format_args!("'{}' needs '{name}'.", element.name))
    })
}

fn parsed<T: FromStr>(element: &Element, name: &str) -> Result<Option<T>, Refusal> {
    (element.attribute(name).map(str::parse).transpose())
        .map_err(|_| Refusal::invalid_argument(format_args!("The value of '{name}' is not valid.")))
}

fn flag(element: &Element, name: &str) -> Result<bool, Refusal> {
    match element.attribute(name) {
        Some(digit @ ("0" | "1")) => Ok(digit == "1"),
        _ => Ok(parsed(element, name)?.unwrap_or(false)),
    }
}
