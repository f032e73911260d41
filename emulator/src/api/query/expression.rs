//! Parses `$filter`.

use super::{
    filter::{DEEPEST, Filter, Test},
    like::Pattern,
};
use crate::api::{
    Column, NAMESPACE, Refusal, Table,
    cell::Cell,
    url::{Parameters, unquote},
};

const PUNCTUATION: [char; 3] = ['(', ')', ','];

pub(super) fn parse(
    text: &str,
    table: &Table,
    parameters: &Parameters<'_>,
) -> Result<Filter, Refusal> {
    let mut parser = Parser { rest: text, table, parameters };
    let filter = parser.disjunction(0)?;
    parser.expect("")?;
    filter.within_limit()
}

struct Parser<'a> {
    rest: &'a str,
    table: &'a Table,
    parameters: &'a Parameters<'a>,
}

impl<'a> Parser<'a> {
    fn disjunction(&mut self, depth: usize) -> Result<Filter, Refusal> {
        let mut any = Vec::new();
        while any.is_empty() || self.eat("or") {
            let mut all = Vec::new();
            while all.is_empty() || self.eat("and") {
                all.push(self.term(depth)?);
            }
            any.push(Filter::All(all));
        }
        Ok(Filter::Any(any))
    }

    fn term(&mut self, depth: usize) -> Result<Filter, Refusal> {
        if depth > DEEPEST {
            return Err(Refusal::bad_request("The recursion limit has been exceeded."));
        }
        match self.next() {
            "(" => {
                let filter = self.disjunction(depth + 1)?;
                self.expect(")").map(|()| filter)
            }
            // `not` binds more tightly than a comparison, so one after it needs parentheses.
            "not" if self.table.find(self.peek().0).is_ok() => Err(Refusal::syntax()),
            "not" => Ok(self.term(depth + 1)?.negated()),
            name if self.eat("(") => self.function(name),
            name => self.comparison(name),
        }
    }

    fn function(&mut self, name: &str) -> Result<Filter, Refusal> {
        let (before, after) = match name {
            "contains" => ("%", "%"),
            "startswith" => ("", "%"),
            "endswith" => ("%", ""),
            _ if name.strip_prefix(NAMESPACE) == Some("In") => return self.one_of(),
            _ if name.starts_with(NAMESPACE) || name.contains('/') => {
                return Err(Refusal::not_emulated(name));
            }
            _ => return Err(Refusal::syntax()),
        };
        let subject = self.next();
        let (column, kind) = self.column(subject)?;
        self.expect(",")?;
        let Cell::Text(text) = self.literal(kind)? else { return Err(Refusal::syntax()) };
        self.expect(")")?;
        let pattern = Pattern::new(&format!("{before}{text}{after}"));
        let filter = Filter::Column(column, Test::Like(pattern));
        match self.eat("eq").then(|| self.literal(Column::Boolean)).transpose()? {
            None | Some(Cell::Boolean(true)) => Ok(filter),
            Some(Cell::Boolean(false)) => Ok(filter.negated()),
            Some(_) => Err(Refusal::syntax()),
        }
    }

    /// The rest of `In(PropertyName='name',PropertyValues=["a","b"])`. Either may be an alias.
    fn one_of(&mut self) -> Result<Filter, Refusal> {
        let name = self.next().strip_prefix("PropertyName=").ok_or_else(Refusal::syntax)?;
        let name = unquote(self.parameters.resolve(name)).ok_or_else(Refusal::syntax)?;
        let unknown = || Refusal::no_attribute(self.table, &name);
        let (column, kind) = self.table.find_attribute(&name).ok_or_else(unknown)?;
        self.expect(",")?;
        let rest = self.rest.trim_start().strip_prefix("PropertyValues=");
        self.rest = rest.ok_or_else(Refusal::syntax)?;
        let values: Option<Vec<String>> = if self.rest.starts_with('@') {
            let alias = self.next();
            serde_json::from_str(self.parameters.resolve(alias)).ok()
        } else {
            let mut json = serde_json::Deserializer::from_str(self.rest).into_iter();
            let values = json.next().and_then(Result::ok);
            self.rest = &self.rest[json.byte_offset()..];
            values
        };
        let values = values.filter(|values| !values.is_empty()).ok_or_else(Refusal::syntax)?;
        self.expect(")")?;
        let cells = values.iter().map(|value| Cell::parse(value, kind)).collect::<Option<_>>();
        Ok(Filter::Column(column, Test::In(cells.ok_or_else(Refusal::syntax)?)))
    }

    fn comparison(&mut self, name: &str) -> Result<Filter, Refusal> {
        let (column, kind) = self.column(name)?;
        let operator = self.next();
        if self.table.find(self.peek().0).is_ok() && !self.table.is_metadata {
            return Err(Refusal::not_emulated("comparing two columns"));
        }
        let test = match (operator, self.literal(kind)?) {
            ("eq", Cell::Null) => Test::Null,
            ("ne", Cell::Null) => return Ok(Filter::Column(column, Test::Null).negated()),
            ("eq", value) if self.table.is_metadata => Test::Exactly(value),
            (_, value) => {
                Test::Compare(Filter::ordering(operator).ok_or_else(Refusal::syntax)?, value)
            }
        };
        Ok(Filter::Column(column, test))
    }

    fn column(&self, name: &str) -> Result<(usize, Column), Refusal> {
        self.table.find(name).map_err(|unknown| match name.split_once('/') {
            Some((first, _)) if self.table.lookup_named(first).is_some() => {
                Refusal::not_emulated(name)
            }
            _ if !name.starts_with(|c: char| c.is_alphabetic() || c == '_') => Refusal::syntax(),
            _ => unknown,
        })
    }

    fn literal(&mut self, kind: Column) -> Result<Cell, Refusal> {
        let text = self.next();
        Cell::from_url(self.parameters.resolve(text), kind)
    }

    /// The next token, empty at the end, and what follows it.
    fn peek(&self) -> (&'a str, &'a str) {
        let (text, mut quoted) = (self.rest.trim_start(), false);
        let end = text.find(|character: char| {
            quoted ^= character == '\'';
            !quoted && (character.is_whitespace() || PUNCTUATION.contains(&character))
        });
        text.split_at(if text.starts_with(PUNCTUATION) { 1 } else { end.unwrap_or(text.len()) })
    }

    fn next(&mut self) -> &'a str {
        let (token, rest) = self.peek();
        self.rest = rest;
        token
    }

    fn eat(&mut self, token: &str) -> bool {
        (self.peek().0 == token).then(|| self.next()).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), Refusal> {
        self.eat(token).then_some(()).ok_or_else(Refusal::syntax)
    }
}
