//! Turns a `$filter` into conditions on the columns of a table and of those related to it.

use super::{
    conditions::Conditions,
    expression::{self, Expression},
    filter::{Filter, Operator, Test},
};
use crate::api::{
    Database, NAMESPACE, Refusal, navigation::Navigation, operations::literal, request::Request,
    url::unquote, value::Cell,
};
use serde_json::Value;

const LONGEST_PATH: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Binder<'a> {
    database: &'a Database,
    request: &'a Request<'a>,
    set: usize,
    /// Inside `any` or `all`, what every path starts with.
    variable: Option<&'a str>,
}

impl<'a> Binder<'a> {
    pub(super) fn filter(
        database: &Database,
        request: &Request<'_>,
        set: usize,
        text: &str,
    ) -> Result<Filter, Refusal> {
        let expression = expression::parse(text, &request.parameters)?;
        Binder { database, request, set, variable: None }.bind(&expression)?.within_limit()
    }

    fn bind(self, expression: &Expression<'a>) -> Result<Filter, Refusal> {
        let each = |terms: &[Expression<'a>]| {
            terms.iter().map(|term| self.bind(term)).collect::<Result<_, _>>()
        };
        match *expression {
            Expression::All(ref terms) => each(terms).map(Filter::All),
            Expression::Any(ref terms) => each(terms).map(Filter::Any),
            Expression::Not(ref term) => self.bind(term).map(Filter::negated),
            Expression::Compare(left, operator, right) => {
                self.at(left, |binder, name| binder.compare(name, operator, right))
            }
            Expression::Call(name, arguments) => match name.rsplit_once(NAMESPACE) {
                Some((path, function)) => {
                    self.at(path, |binder, _| binder.query_function(function, arguments))
                }
                None => self.text_function(name, arguments),
            },
            Expression::Lambda { path, is_all, ref body } => self.at(path, |binder, name| {
                let Navigation::ToChildren(link) = binder.navigation(name)? else {
                    return Err(Refusal::syntax());
                };
                let filter = match body {
                    Some((variable, body)) => {
                        Self { set: link.child, variable: Some(variable), ..self }.bind(body)?
                    }
                    None => Filter::default(),
                };
                let quantify = if is_all { Filter::AllChildren } else { Filter::AnyChild };
                Ok(quantify(link, Box::new(filter)))
            }),
        }
    }

    /// Follows the lookups in `path`, and has `last` make a condition on the name at its end.
    fn at(
        mut self,
        path: &'a str,
        last: impl FnOnce(Self, &'a str) -> Result<Filter, Refusal>,
    ) -> Result<Filter, Refusal> {
        let path = self.own_path(path).ok_or_else(|| {
            Refusal::not_emulated(format_args!("'{path}' of an outer row inside 'any' or 'all'"))
        })?;
        let mut steps: Vec<_> = path.splitn(LONGEST_PATH, '/').collect();
        let (name, mut links) = (steps.pop().unwrap_or_default(), Vec::new());
        for step in steps {
            let Navigation::ToParent(link) = self.navigation(step)? else {
                return Err(Refusal::syntax());
            };
            self.set = link.parent_set()?;
            links.push(link);
        }
        let filter = last(self, name)?;
        Ok(links.into_iter().rfold(filter, |filter, link| Filter::Parent(link, Box::new(filter))))
    }

    /// Without the variable.
    fn own_path(self, path: &'a str) -> Option<&'a str> {
        match self.variable {
            Some(variable) if !path.is_empty() => path.strip_prefix(variable)?.strip_prefix('/'),
            _ => Some(path),
        }
    }

    fn navigation(self, name: &str) -> Result<Navigation, Refusal> {
        let unknown = || Refusal::no_column(self.database.table(self.set), name);
        self.database.navigation(self.set, name, unknown)
    }

    fn on(self, column: usize) -> Conditions<'a> {
        Conditions { database: self.database, request: self.request, set: self.set, column }
    }

    fn column(self, name: &str) -> Result<Conditions<'a>, Refusal> {
        if !name.starts_with(|first: char| first.is_alphabetic() || first == '_') {
            return Err(Refusal::syntax());
        }
        Ok(self.on(self.database.table(self.set).find(name)?))
    }

    fn compare(self, name: &str, operator: Operator, right: &'a str) -> Result<Filter, Refusal> {
        let table = self.database.table(self.set);
        if table.lookup_named(name).is_some() {
            return Err(Refusal::not_emulated(format_args!(
                "comparing '{name}'; use its '_value'"
            )));
        }
        if table.place(name).is_none() && table.place(right).is_some() && literal(name).is_ok() {
            return Err(Refusal::not_emulated("a value on the left of a comparison"));
        }
        let conditions = self.column(name)?;
        if let Some(other) = self.own_path(right).and_then(|name| table.place(name)) {
            return conditions.compare_column(operator, other);
        }
        match (operator, Cell::from_url(right, conditions.field())?) {
            (Operator::Eq, Cell::Null) => Ok(conditions.test(Test::Null)),
            (Operator::Ne, Cell::Null) => Ok(conditions.test(Test::Null).negated()),
            (_, value) => conditions.compare(operator, value),
        }
    }

    fn text_function(self, name: &str, arguments: &'a str) -> Result<Filter, Refusal> {
        let (before, after) = match name {
            "contains" => ("%", "%"),
            "startswith" => ("", "%"),
            "endswith" => ("%", ""),
            _ => return Err(Refusal::syntax()),
        };
        let operands = expression::operands(arguments, &self.request.parameters);
        let [path, text] = operands.ok_or_else(Refusal::syntax)?;
        let text = unquote(text).ok_or_else(Refusal::syntax)?;
        self.at(path, |binder, name| binder.column(name)?.like(&format!("{before}{text}{after}")))
    }

    /// One such as `In(PropertyName='name',PropertyValues=["a","b"])`.
    fn query_function(self, function: &str, arguments: &str) -> Result<Filter, Refusal> {
        let (mut property, mut values) = (None, Vec::new());
        for argument in self.request.parameters.arguments(arguments) {
            let (name, text) = argument?;
            match (name, literal(text)?) {
                ("PropertyName", Value::String(name)) => property = Some(name),
                ("PropertyValues", list) => {
                    values = serde_json::from_value(list).map_err(|_| Refusal::syntax())?;
                }
                (_, Value::String(value)) => values.push(value),
                (_, value) => values.push(value.to_string()),
            }
        }
        let column =
            self.database.table(self.set).find_attribute(&property.ok_or_else(Refusal::syntax)?)?;
        self.on(column).named(function, &values)
    }
}
