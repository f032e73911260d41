//! Parses `$filter`, without yet knowing what its names stand for.

use super::filter::{DEEPEST, Operator};
use crate::api::{
    Refusal,
    url::{Nesting, Parameters, split_list},
};

const PUNCTUATION: [char; 2] = ['(', ')'];

/// Its operands are names or literals, with their aliases resolved.
pub(crate) enum Expression<'a> {
    All(Vec<Self>),
    Any(Vec<Self>),
    Not(Box<Self>),
    Compare(&'a str, Operator, &'a str),
    /// A function, and all that stands between its parentheses.
    Call(&'a str, &'a str),
    /// `path/any(variable: body)`, or the same with `all`.
    Lambda {
        path: &'a str,
        is_all: bool,
        body: Option<(&'a str, Box<Self>)>,
    },
}

pub(crate) fn parse<'a>(
    text: &'a str,
    aliases: &'a Parameters<'_>,
) -> Result<Expression<'a>, Refusal> {
    let mut parser = Parser { rest: text, aliases };
    let expression = parser.disjunction(0)?;
    parser.expect("").map(|()| expression)
}

/// The two operands of `contains` and its kin.
pub(super) fn operands<'a>(text: &'a str, aliases: &'a Parameters<'_>) -> Option<[&'a str; 2]> {
    split_list(text, ',')
        .map(|operand| aliases.resolve(operand))
        .collect::<Vec<_>>()
        .try_into()
        .ok()
}

struct Parser<'a, 'p> {
    rest: &'a str,
    aliases: &'a Parameters<'p>,
}

impl<'a> Parser<'a, '_> {
    fn disjunction(&mut self, depth: usize) -> Result<Expression<'a>, Refusal> {
        let mut any = Vec::new();
        while any.is_empty() || self.eat("or") {
            let mut all = Vec::new();
            while all.is_empty() || self.eat("and") {
                all.push(self.term(depth)?);
            }
            any.push(Expression::All(all));
        }
        Ok(if any.len() == 1 { any.remove(0) } else { Expression::Any(any) })
    }

    fn term(&mut self, depth: usize) -> Result<Expression<'a>, Refusal> {
        if depth > DEEPEST {
            return Err(Refusal::bad_request("The recursion limit has been exceeded."));
        }
        match self.next() {
            "(" => {
                let inner = self.disjunction(depth + 1)?;
                self.expect(")").map(|()| inner)
            }
            "not" => match self.term(depth + 1)? {
                // `not` binds more tightly than a comparison, so one after it needs parentheses.
                Expression::Compare(..) => Err(Refusal::syntax()),
                term => Ok(Expression::Not(Box::new(term))),
            },
            name if self.eat("(") => match name.rsplit_once('/') {
                Some((path, kind @ ("any" | "all"))) => self.lambda(path, kind == "all", depth),
                _ => self.call(name),
            },
            left => self.comparison(left),
        }
    }

    fn comparison(&mut self, left: &'a str) -> Result<Expression<'a>, Refusal> {
        // A yes-or-no column can stand alone.
        if matches!(self.peek().0, "" | ")" | "and" | "or") {
            let is_true = Expression::Compare(self.aliases.resolve(left), Operator::Eq, "true");
            return Ok(Expression::All(vec![is_true]));
        }
        let operator = Operator::named(self.next()).ok_or_else(Refusal::syntax)?;
        let right = self.next();
        Ok(Expression::Compare(self.aliases.resolve(left), operator, self.aliases.resolve(right)))
    }

    fn lambda(
        &mut self,
        path: &'a str,
        is_all: bool,
        depth: usize,
    ) -> Result<Expression<'a>, Refusal> {
        if !is_all && self.eat(")") {
            return Ok(Expression::Lambda { path, is_all, body: None });
        }
        let variable;
        (variable, self.rest) = self.rest.split_once(':').ok_or_else(Refusal::syntax)?;
        // It counts for more, since each step of its path nests the filter further.
        let body = Some((variable.trim(), Box::new(self.disjunction(depth + 10)?)));
        self.expect(")").map(|()| Expression::Lambda { path, is_all, body })
    }

    fn call(&mut self, name: &'a str) -> Result<Expression<'a>, Refusal> {
        let mut nesting = Nesting::default();
        nesting.step('(');
        let arguments;
        (arguments, self.rest) =
            self.rest.split_once(|c| nesting.step(c) == Some(0)).ok_or_else(Refusal::syntax)?;
        let call = Expression::Call(name, arguments);
        if !self.eat("eq") {
            return Ok(call);
        }
        let truth = self.next();
        match self.aliases.resolve(truth) {
            "true" => Ok(call),
            "false" => Ok(Expression::Not(Box::new(call))),
            _ => Err(Refusal::syntax()),
        }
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
