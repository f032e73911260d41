//! `$select`, `$filter` and `$expand` on metadata.

use super::{
    attribute::NEEDING_A_CAST,
    item::{Item, Related},
};
use crate::api::{
    Database, NAMESPACE, Refusal,
    operations::literal,
    query::{
        Operator,
        expression::{self, Expression},
    },
    schema::standard,
    url::{Parameters, Segment, split_list},
};
use serde_json::{Map, Value};

#[derive(Clone, Copy)]
pub(super) struct Options<'a> {
    pub(super) database: &'a Database,
    pub(super) options: &'a Parameters<'a>,
    pub(super) aliases: &'a Parameters<'a>,
    /// Whether the URL has named the items' type.
    pub(super) is_cast: bool,
}

impl<'a> Options<'a> {
    pub(super) fn list(self, items: &[Item<'a>]) -> Result<Value, Refusal> {
        self.check_options()?;
        let filter = self.options.get("$filter").map(|text| expression::parse(text, self.aliases));
        let filter = filter.transpose()?.unwrap_or(Expression::All(Vec::new()));
        let mut shown = Vec::new();
        for item in items {
            if self.admits(item, &filter)? {
                shown.push(self.show(item)?);
            }
        }
        Ok(shown.into())
    }

    pub(super) fn show(self, item: &Item<'a>) -> Result<Map<String, Value>, Refusal> {
        self.check_options()?;
        let selected =
            self.options.get("$select").map(|list| split_list(list, ',').collect::<Vec<_>>());
        let mut object = item.properties(self.database, selected.as_deref());
        for name in selected.iter().flatten() {
            self.check_cast(item, name)?;
            if !object.contains_key(*name) && item.related(self.database, name).is_none() {
                return Err(unknown(item, name));
            }
        }
        let (key, id) = item.id();
        object.insert(key.to_owned(), id.to_string().into());
        if let Item::Attribute(..) | Item::Relationship(..) = item
            && !self.is_cast
        {
            object.insert("@odata.type".into(), format!("#{NAMESPACE}{}", item.type_name()).into());
        }
        for expansion in split_list(self.options.get("$expand").unwrap_or_default(), ',') {
            let Segment { name, arguments } = Segment::parse(expansion)?;
            self.check_cast(item, name)?;
            let options = Parameters::nested(arguments.unwrap_or_default())?;
            let inner = Options { options: &options, is_cast: false, ..self };
            let value =
                match item.related(self.database, name).ok_or_else(|| unknown(item, name))? {
                    Related::One(one) => one.map(|one| inner.show(&one)).transpose()?.into(),
                    Related::Many(many) => inner.list(&many)?,
                };
            object.insert(name.to_owned(), value);
        }
        Ok(object)
    }

    fn check_options(self) -> Result<(), Refusal> {
        let is_served = |name: &str| {
            !name.starts_with('$') || ["$select", "$filter", "$expand"].contains(&name)
        };
        match self.options.0.iter().find(|(name, _)| !is_served(name)) {
            Some((name, _)) => Err(Refusal::not_emulated(format_args!("'{name}' on metadata"))),
            None => Ok(()),
        }
    }

    fn check_cast(self, item: &Item<'_>, name: &str) -> Result<(), Refusal> {
        if matches!(item, Item::Attribute(..)) && !self.is_cast && NEEDING_A_CAST.contains(&name) {
            return Err(Refusal::no_property("AttributeMetadata", name));
        }
        Ok(())
    }

    fn admits(self, item: &Item<'a>, filter: &Expression<'_>) -> Result<bool, Refusal> {
        let each = |terms: &[Expression<'_>]| {
            terms.iter().map(|term| self.admits(item, term)).collect::<Result<Vec<_>, _>>()
        };
        match *filter {
            Expression::All(ref terms) => Ok(!each(terms)?.contains(&false)),
            Expression::Any(ref terms) => Ok(each(terms)?.contains(&true)),
            Expression::Not(ref term) => Ok(!self.admits(item, term)?),
            Expression::Compare(path, operator, right) => {
                let (left, right) = (self.value_at(item, path)?, literal(right)?);
                if operator == Operator::Eq && left != right {
                    self.check_present(item, path, &right)?;
                }
                // Names in metadata are compared to the letter.
                let order = match (left.as_f64(), right.as_f64()) {
                    (Some(left), Some(right)) => left.total_cmp(&right),
                    _ => left.to_string().cmp(&right.to_string()),
                };
                Ok(operator.holds(order))
            }
            Expression::Call(name, _) | Expression::Lambda { path: name, .. } => {
                Err(Refusal::not_emulated(format_args!("'{name}' in a filter on metadata")))
            }
        }
    }

    /// A search for a table that only the emulator lacks must not come back empty.
    fn check_present(self, item: &Item<'_>, path: &str, wanted: &Value) -> Result<(), Refusal> {
        let (Item::Entity(_), Some(name)) = (item, wanted.as_str()) else { return Ok(()) };
        let is_gap = self.database.named(name).is_none()
            && match path {
                "LogicalName" => standard::is_absent_table(name),
                "EntitySetName" => standard::is_absent_set(name),
                _ => false,
            };
        if is_gap { Err(Refusal::not_emulated(format_args!("the table '{name}'"))) } else { Ok(()) }
    }

    fn value_at(self, item: &Item<'a>, path: &str) -> Result<Value, Refusal> {
        let (name, rest) = path.split_once('/').unwrap_or((path, ""));
        self.check_cast(item, name)?;
        let Some(mut value) = item.properties(self.database, Some(&[name])).remove(name) else {
            return match item.related(self.database, name) {
                Some(Related::One(Some(one))) => self.value_at(&one, rest),
                _ => Err(unknown(item, name)),
            };
        };
        let pointer = if rest.is_empty() { String::new() } else { format!("/{rest}") };
        value.pointer_mut(&pointer).map(Value::take).ok_or_else(|| unknown(item, path))
    }
}

/// The emulator has only some of each type's properties, so it cannot tell a mistake from a gap.
pub(super) fn unknown(item: &Item<'_>, name: &str) -> Refusal {
    Refusal::not_emulated(format_args!("'{name}' of {}", item.type_name()))
}
