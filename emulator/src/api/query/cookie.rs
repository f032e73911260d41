//! Paging cookies: XML inside XML, encoded twice, so that a client that decodes or encodes one
//! too often is caught.

use super::{selection::Selection, xml::Element};
use crate::api::{
    Table,
    schema::{Field, Kind},
    value::Cell,
};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use quick_xml::escape::escape;

/// The cookie for the page after that of `selection`, whose rows are sorted from `first` to `last`.
pub(super) fn write(selection: &Selection, table: &Table, first: &[Cell], last: &[Cell]) -> String {
    let page = selection.earlier_pages.saturating_add(1);
    let bound = |name: &str, cell: &Cell| match cell {
        Cell::Null => format!(r#"{name}null="1""#),
        Cell::Guid(id) => format!(r#"{name}="{:X}""#, id.braced()),
        // A parser would turn these into spaces.
        cell => format!(r#"{name}="{}""#, escape(cell.to_string()))
            .replace('\n', "&#10;")
            .replace('\t', "&#9;"),
    };
    let terms = selection.order.iter().zip(first.iter().zip(last));
    let bounds = terms.filter(|(term, _)| term.by.join.is_none()).map(|(term, (first, last))| {
        let (last, first) = (bound("last", last), bound("first", first));
        format!("<{} {last} {first} />", table.fields[term.by.column].logical_name)
    });
    let inner = format!(r#"<cookie page="{page}">{}</cookie>"#, bounds.collect::<String>());
    let (next, inner) = (page.saturating_add(1), encode(&encode(&inner)));
    format!(r#"<cookie pagenumber="{next}" pagingcookie="{inner}" istracking="False" />"#)
}

/// In a URL, the outer XML is encoded once and the inner still twice.
pub(super) fn skip_token(cookie: &str) -> String {
    encode(&percent_decode_str(cookie).decode_utf8_lossy())
}

/// The inner XML of a decoded `$skiptoken`.
pub(super) fn unwrap(token: &str) -> Option<String> {
    let outer = Element::parse(token)?;
    Some(percent_decode_str(outer.attribute("pagingcookie")?).decode_utf8().ok()?.into_owned())
}

/// Reads the inner XML: the number of its page, and what the last row was sorted by.
pub(super) fn read(xml: &str, selection: &Selection, table: &Table) -> Option<(usize, Vec<Cell>)> {
    let cookie = Element::parse(xml).filter(|root| root.name == "cookie")?;
    let label = Field::new("", Kind::String);
    let last = selection.order.iter().map(|term| {
        let field = table.fields.get(term.by.column).filter(|_| term.by.join.is_none())?;
        let bound = cookie.children.iter().find(|bound| bound.name == field.logical_name)?;
        let field = if term.is_by_label { &label } else { field };
        bound.attribute("last").map_or(Some(Cell::Null), |text| Cell::parse(text, field))
    });
    Some((cookie.attribute("page")?.parse().ok()?, last.collect::<Option<_>>()?))
}

pub(super) fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
