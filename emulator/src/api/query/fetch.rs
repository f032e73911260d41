//! Reads FetchXML.

use super::{
    aggregate::Function,
    conditions::Conditions,
    filter::{Filter, Operator, Test},
    options::shown_columns,
    selection::{Join, JoinKind, LARGEST_PAGE, Order, Selection, Source},
    xml::Element,
};
use crate::api::{Database, Refusal, request::Request, schema::Kind};
use std::{collections::HashSet, str::FromStr};

const MOST_JOINS: usize = 15;

/// The attributes of each element that are served, or that change nothing in the result.
const KNOWN_ATTRIBUTES: [(&str, &str); 8] = [
    (
        "fetch",
        "aggregate count distinct latematerialize mapping no-lock options output-format page paging-cookie returntotalrecordcount savedqueryid top useraworderby version",
    ),
    ("entity", "name"),
    ("link-entity", "alias from intersect link-type name to visible"),
    ("attribute", "aggregate alias distinct groupby name"),
    ("order", "alias attribute descending entityname"),
    ("filter", "hint type"),
    ("condition", "attribute entityname operator uihidden uiname uitype value valueof"),
    ("value", "uiname uitype"),
];

#[derive(Default)]
pub(super) struct Fetch {
    pub(super) selection: Selection,
    pub(super) outputs: Vec<Output>,
    /// The order of an aggregate, whose terms name outputs by their place.
    pub(super) output_order: Vec<Order>,
    pub(super) is_aggregate: bool,
    pub(super) is_distinct: bool,
    pub(super) wants_total: bool,
    pub(super) has_page_number: bool,
    pub(super) top: Option<usize>,
    pub(super) page_size: Option<usize>,
    pub(super) cookie: Option<String>,
}

/// One property of the result's rows.
pub(super) struct Output {
    pub(super) name: String,
    pub(super) source: Source,
    /// `None` in an aggregate is a column to group by.
    pub(super) function: Option<Function>,
}

struct Reader<'a> {
    database: &'a Database,
    request: &'a Request<'a>,
    root: usize,
    /// The alias of each join.
    aliases: Vec<String>,
    orders_by_label: bool,
    fetch: Fetch,
}

impl Fetch {
    pub(super) fn parse(
        database: &Database,
        request: &Request<'_>,
        root: usize,
        xml: &str,
    ) -> Result<Self, Refusal> {
        let element = Element::parse(xml).filter(|root| root.name == "fetch");
        let element = element.ok_or_else(Refusal::invalid_xml)?;
        check_attributes(&element)?;
        let entity = match &element.children[..] {
            [only] if only.name == "entity" => only,
            _ => return Err(Refusal::invalid_argument("A fetch must hold one entity.")),
        };
        if entity.attribute("name") != Some(&database.table(root).logical_name) {
            return Err(Refusal::invalid_argument(
                "The entity in the FetchXML is not that of the entity set.",
            ));
        }
        let (fetch, orders_by_label) =
            (Self::settings(&element)?, !flag(&element, "useraworderby")?);
        let mut reader =
            Reader { database, request, root, aliases: Vec::new(), orders_by_label, fetch };
        let mut entities = vec![(None, entity)];
        reader.joins(entity, None, &mut entities)?;
        for (join, entity) in &entities {
            reader.entity(entity, *join)?;
        }
        // Last, since an order may name the alias of any entity's attribute.
        for (join, entity) in entities {
            for order in entity.children.iter().filter(|child| child.name == "order") {
                reader.order(order, join)?;
            }
        }
        let mut names = HashSet::new();
        let outputs = reader.fetch.outputs.iter().map(|output| &output.name);
        if let Some(name) =
            reader.aliases.iter().find(|alias| !names.insert(*alias)).or_else(|| {
                names.clear();
                outputs.into_iter().find(|name| !names.insert(*name))
            })
        {
            return Err(Refusal::invalid_argument(format_args!("'{name}' is not a unique alias.")));
        }
        reader.fetch.selection.finish_order(database.table(root));
        Ok(reader.fetch)
    }

    fn settings(element: &Element) -> Result<Self, Refusal> {
        let top = parsed::<usize>(element, "top")?;
        let (page_size, number) = (parsed(element, "count")?, parsed::<usize>(element, "page")?);
        if top.is_some() && page_size.or(number).is_some() {
            return Err(Refusal::invalid_argument(
                "The top attribute can't be specified with paging.",
            ));
        }
        if top.or(page_size) > Some(LARGEST_PAGE) {
            return Err(Refusal::invalid_argument(format_args!(
                "At most {LARGEST_PAGE} rows fit a page."
            )));
        }
        let earlier_pages = number.unwrap_or(1).saturating_sub(1);
        Ok(Self {
            selection: Selection { earlier_pages, ..Selection::default() },
            is_aggregate: flag(element, "aggregate")?,
            is_distinct: flag(element, "distinct")?,
            wants_total: flag(element, "returntotalrecordcount")?,
            has_page_number: number.is_some(),
            top,
            page_size,
            cookie: element
                .attribute("paging-cookie")
                .filter(|xml| !xml.is_empty())
                .map(str::to_owned),
            ..Self::default()
        })
    }
}

impl Reader<'_> {
    /// Adds the joins below `entity`. They come first, since any condition may name them.
    fn joins<'e>(
        &mut self,
        entity: &'e Element,
        parent: Option<usize>,
        entities: &mut Vec<(Option<usize>, &'e Element)>,
    ) -> Result<(), Refusal> {
        for link in entity.children.iter().filter(|child| child.name == "link-entity") {
            let (name, place) = (required(link, "name")?, self.aliases.len());
            let set = self.database.entity(name)?;
            if place == MOST_JOINS {
                return Err(Refusal::invalid_argument(
                    "Number of link entities in query exceeded maximum limit.",
                ));
            }
            if [set, self.root].iter().any(|&set| self.database.table(set).is_elastic()) {
                return Err(Refusal::elastic_join());
            }
            let (Some(from), Some(to)) = (link.attribute("from"), link.attribute("to")) else {
                return Err(Refusal::not_emulated("a link-entity without 'from' and 'to'"));
            };
            let kind = match link.attribute("link-type").unwrap_or("inner") {
                "inner" => JoinKind::Inner,
                "outer" => JoinKind::Outer,
                "exists" | "in" if link.children.iter().all(|child| child.name == "filter") => {
                    JoinKind::First
                }
                kind @ ("exists" | "in") => {
                    return Err(Refusal::not_emulated(format_args!(
                        "anything but filters in a link of type '{kind}'"
                    )));
                }
                other => {
                    return Err(Refusal::not_emulated(format_args!("the link-type '{other}'")));
                }
            };
            let (from, to) =
                (self.database.table(set).find_attribute(from)?, self.source(parent, to)?);
            self.fetch.selection.joins.push(Join {
                set,
                from,
                to,
                filter: Filter::default(),
                kind,
            });
            self.aliases.push(
                link.attribute("alias").map_or(format!("{name}{}", place + 1), str::to_owned),
            );
            entities.push((Some(place), link));
            self.joins(link, Some(place), entities)?;
        }
        Ok(())
    }

    /// Reads the columns, filters and order of the root, or of a join.
    fn entity(&mut self, entity: &Element, join: Option<usize>) -> Result<(), Refusal> {
        let (mut filters, mut plain, mut wants_all) = (Vec::new(), Vec::new(), false);
        for child in &entity.children {
            match child.name.as_str() {
                "all-attributes" => wants_all = true,
                "attribute" if child.attribute("alias").is_some() || self.fetch.is_aggregate => {
                    let output = self.aliased(child, join)?;
                    self.fetch.outputs.push(output);
                }
                "attribute" => plain.push(self.source(join, required(child, "name")?)?.column),
                "filter" => filters.push(self.filter(child, join)?),
                "link-entity" | "order" | "no-attrs" => {}
                _ => return Err(unexpected(child)),
            }
        }
        let names_none =
            entity.children.iter().all(|child| !["attribute", "no-attrs"].contains(&&*child.name));
        let is_whole_row = join.is_none() && !self.fetch.is_aggregate;
        let columns = if wants_all || is_whole_row && names_none {
            shown_columns(self.database, self.set(join), None)
        } else if is_whole_row && !self.fetch.is_distinct {
            shown_columns(self.database, self.root, Some(plain))
        } else {
            plain.sort_unstable();
            plain.dedup();
            plain
        };
        for column in columns {
            let field = &self.database.table(self.set(join)).fields[column];
            let name = match join {
                Some(join) => format!("{}.{}", self.aliases[join], field.logical_name),
                None => field.property.clone(),
            };
            self.fetch.outputs.push(Output {
                name,
                source: Source { join, column },
                function: None,
            });
        }
        let filter = Filter::All(filters).within_limit()?;
        match join {
            Some(join) => self.fetch.selection.joins[join].filter = filter,
            None => self.fetch.selection.filter = filter,
        }
        Ok(())
    }

    fn aliased(&self, attribute: &Element, join: Option<usize>) -> Result<Output, Refusal> {
        let source = self.source(join, required(attribute, "name")?)?;
        let is_distinct = flag(attribute, "distinct")?;
        let function =
            attribute.attribute("aggregate").map(|name| Function::named(name, is_distinct));
        if self.fetch.is_aggregate != (function.is_some() || flag(attribute, "groupby")?) {
            return Err(Refusal::invalid_argument(
                "In an aggregate, and only there, each attribute is grouped by or aggregated.",
            ));
        }
        let function = function.transpose()?;
        let kind = self.database.table(self.set(join)).fields[source.column].kind;
        if matches!(function, Some(Function::Sum | Function::Average)) && !kind.is_number() {
            return Err(Refusal::invalid_argument("Only numbers have a sum or an average."));
        }
        Ok(Output { name: required(attribute, "alias")?.to_owned(), source, function })
    }

    fn order(&mut self, element: &Element, join: Option<usize>) -> Result<(), Refusal> {
        let is_descending = flag(element, "descending")?;
        let by = if self.fetch.is_aggregate || element.attribute("alias").is_some() {
            let alias = required(element, "alias")?;
            let place = self.fetch.outputs.iter().position(|output| output.name == alias);
            let place = place.ok_or_else(|| {
                Refusal::invalid_argument(format_args!("No attribute has the alias '{alias}'."))
            })?;
            if self.fetch.is_aggregate {
                self.fetch.output_order.push(Order { is_descending, ..Order::by(place) });
                return Ok(());
            }
            self.fetch.outputs[place].source
        } else {
            self.source(self.named_join(element)?.or(join), required(element, "attribute")?)?
        };
        let kind = self.database.table(self.set(by.join)).fields[by.column].kind;
        let is_choice = matches!(kind, Kind::Picklist | Kind::State | Kind::Status);
        let is_by_label = kind.is_lookup() || is_choice && self.orders_by_label;
        self.fetch.selection.order.push(Order { by, is_descending, is_by_label });
        Ok(())
    }

    fn filter(&self, element: &Element, join: Option<usize>) -> Result<Filter, Refusal> {
        let mut terms = Vec::new();
        for child in &element.children {
            match child.name.as_str() {
                "condition" => terms.push(match self.named_join(child)? {
                    Some(other) => {
                        Filter::Joined(other, Box::new(self.condition(child, Some(other))?))
                    }
                    None => self.condition(child, join)?,
                }),
                // An empty filter says nothing, even as an alternative.
                "filter" => {
                    terms.extend(Some(self.filter(child, join)?).filter(|one| !one.is_empty()))
                }
                "link-entity" => return Err(Refusal::not_emulated("a link-entity in a filter")),
                _ => return Err(unexpected(child)),
            }
        }
        match element.attribute("type").unwrap_or("and") {
            "or" if !terms.is_empty() => Ok(Filter::Any(terms)),
            "and" | "or" => Ok(Filter::All(terms)),
            other => {
                Err(Refusal::invalid_argument(format_args!("'{other}' is not a type of filter.")))
            }
        }
    }

    fn condition(&self, element: &Element, join: Option<usize>) -> Result<Filter, Refusal> {
        let column = self.source(join, required(element, "attribute")?)?.column;
        let on = Conditions {
            database: self.database,
            request: self.request,
            set: self.set(join),
            column,
        };
        let name = required(element, "operator")?;
        let listed = || element.children.iter().map(|value| value.text.as_str());
        let value = || required(element, "value").or_else(|missing| listed().next().ok_or(missing));
        if let Some(operator) = Operator::named(if name == "neq" { "ne" } else { name }) {
            return match element.attribute("valueof") {
                Some(other) if other.contains('.') => {
                    Err(Refusal::not_emulated("comparing two tables' columns"))
                }
                Some(other) => on.compare_column(operator, self.source(join, other)?.column),
                None => on.compare(operator, on.cell(value()?)?),
            };
        }
        let positive = name.strip_prefix("not-");
        let filter = match positive.unwrap_or(name) {
            "null" => on.test(Test::Null),
            "like" => on.like(value()?)?,
            "begins-with" | "begin-with" => on.like(&format!("{}%", value()?))?,
            "ends-with" | "end-with" => on.like(&format!("%{}", value()?))?,
            _ => {
                let values: Vec<_> = element
                    .attribute("value")
                    .into_iter()
                    .chain(listed())
                    .map(str::to_owned)
                    .collect();
                return on.named(name, &values);
            }
        };
        Ok(if positive.is_some() { filter.negated() } else { filter })
    }

    /// The join that the element's `entityname` names.
    fn named_join(&self, element: &Element) -> Result<Option<usize>, Refusal> {
        let Some(name) = element.attribute("entityname") else { return Ok(None) };
        let is_table = |join: &Join| self.database.table(join.set).logical_name == name;
        let place = self.aliases.iter().position(|alias| alias == name);
        let place = place.or_else(|| self.fetch.selection.joins.iter().position(is_table));
        if place.is_none() && self.database.table(self.root).logical_name == name {
            return Ok(None);
        }
        place.map(Some).ok_or_else(|| {
            Refusal::invalid_argument(format_args!("No link-entity is named '{name}'."))
        })
    }

    fn set(&self, join: Option<usize>) -> usize {
        join.map_or(self.root, |join| self.fetch.selection.joins[join].set)
    }

    fn source(&self, join: Option<usize>, name: &str) -> Result<Source, Refusal> {
        Ok(Source { join, column: self.database.table(self.set(join)).find_attribute(name)? })
    }
}

fn check_attributes(element: &Element) -> Result<(), Refusal> {
    let known = KNOWN_ATTRIBUTES.iter().find(|(name, _)| *name == element.name);
    let is_known = |name: &str| {
        name.starts_with("xmlns")
            || known.is_some_and(|(_, list)| list.split(' ').any(|known| known == name))
    };
    if let Some((name, _)) = element.attributes.iter().find(|(name, _)| !is_known(name)) {
        return Err(Refusal::not_emulated(format_args!(
            "'{name}' on FetchXML's '{}'",
            element.name
        )));
    }
    element.children.iter().try_for_each(check_attributes)
}

fn unexpected(element: &Element) -> Refusal {
    Refusal::invalid_argument(format_args!("The element '{}' is not valid here.", element.name))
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
