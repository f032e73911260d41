//! Paging cookies: XML inside XML, encoded twice, so that a client that decodes or encodes one
//! too often is caught.

use super::xml::Element;
use crate::api::{Table, cell::Cell, row::Values, schema::PRIMARY_ID};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use quick_xml::escape::escape;

/// The cookie for the page after number `page`, whose rows are sorted by `columns`.
pub(super) fn write(
    table: &Table,
    page: usize,
    columns: impl Iterator<Item = usize>,
    first: &Values,
    last: &Values,
) -> String {
    let bound = |name: &str, cell: &Cell| match cell {
        Cell::Null => format!(r#"{name}null="1""#),
        Cell::Guid(id) => format!(r#"{name}="{:X}""#, id.braced()),
        // A parser would turn these into spaces.
        cell => format!(r#"{name}="{}""#, escape(cell.to_string()))
            .replace('\n', "&#10;")
            .replace('\t', "&#9;"),
    };
    let bounds = columns.map(|column| {
        let (last, first) = (bound("last", last.get(column)), bound("first", first.get(column)));
        format!("<{} {last} {first} />", table.fields[column].attribute())
    });
    let inner = format!(r#"<cookie page="{page}">{}</cookie>"#, bounds.collect::<String>());
    let (next, inner) = (page.saturating_add(1), encode(&encode(&inner)));
    format!(r#"<cookie pagenumber="{next}" pagingcookie="{inner}" istracking="False" />"#)
}

/// In a URL, the outer XML is encoded once and the inner still twice.
pub(super) fn skip_token(cookie: &str) -> String {
    encode(&percent_decode_str(cookie).decode_utf8_lossy())
}

/// Reads a decoded `$skiptoken`.
pub(super) fn unwrap(token: &str, table: &Table) -> Option<(usize, Values)> {
    let outer = Element::parse(token)?;
    read(&percent_decode_str(outer.attribute("pagingcookie")?).decode_utf8().ok()?, table)
}

/// Reads the inner XML: the number of its page, and what the last row was sorted by.
pub(super) fn read(xml: &str, table: &Table) -> Option<(usize, Values)> {
    let cookie = Element::parse(xml).filter(|root| root.name == "cookie")?;
    let last = cookie.children.iter().map(|bound| {
        let (column, kind) = table.find_attribute(&bound.name)?;
        Some((column, bound.attribute("last").map_or(Some(Cell::Null), |v| Cell::parse(v, kind))?))
    });
    let last = last.collect::<Option<Values>>().filter(|last| last.has(PRIMARY_ID))?;
    Some((cookie.attribute("page")?.parse().ok()?, last))
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
