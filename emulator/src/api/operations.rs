//! Custom actions and functions.

use super::{
    Answer, Database, NAMESPACE, Refusal,
    request::Request,
    url::{Segment, unquote},
    write::payload,
};
use crate::wire;
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use serde_json::{Map, Value};
use uuid::Uuid;

pub(crate) type Handler = Box<dyn Fn(&Value) -> Value + Send>;

impl Database {
    /// `target` is the row that the operation is bound to, unless it is bound to a table.
    pub(super) fn invoke_bound(
        &self,
        request: &Request<'_>,
        operation: Segment<'_>,
        target: Option<Uuid>,
    ) -> Answer {
        let name = operation.name.strip_prefix(NAMESPACE);
        match name.and_then(|name| self.operations.get(name)) {
            Some(handler) => request.invoke(handler, operation, target),
            None => Err(Refusal::not_emulated(format_args!("'{}'", operation.name))),
        }
    }
}

impl Request<'_> {
    pub(super) fn invoke(
        &self,
        handler: &Handler,
        operation: Segment<'_>,
        target: Option<Uuid>,
    ) -> Answer {
        let mut input = self.input(operation)?;
        input.extend(target.map(|id| ("Target".to_owned(), id.to_string().into())));
        Ok(self.output(operation, handler(&input.into())))
    }

    /// The body of an action, or the parameters of a function.
    pub(super) fn input(&self, operation: Segment<'_>) -> Result<Map<String, Value>, Refusal> {
        match (&self.call.method, operation.arguments) {
            (&Method::POST, None) if self.call.body.is_empty() => Ok(Map::new()),
            (&Method::POST, None) => payload::parse(self.call),
            (&Method::GET, None) => Ok(Map::new()),
            (&Method::GET, Some(arguments)) => (self.parameters.arguments(arguments))
                .map(|argument| argument.and_then(|(name, text)| Ok((name.into(), literal(text)?))))
                .collect(),
            (method, _) => Err(Refusal::method(method)),
        }
    }

    pub(super) fn output(&self, operation: Segment<'_>, result: Value) -> Response<Bytes> {
        let mut output = match result {
            Value::Null => return wire::empty(StatusCode::NO_CONTENT),
            Value::Object(output) => output,
            value => Map::from_iter([("value".to_owned(), value)]),
        };
        let name = operation.name.trim_start_matches(NAMESPACE);
        let context = self.context_url(format_args!("{NAMESPACE}{name}Response"));
        output.entry("@odata.context").or_insert(context.into());
        wire::json(StatusCode::OK, &output.into())
    }
}

/// A parameter of a function, as an action would have it in JSON.
pub(super) fn literal(text: &str) -> Result<Value, Refusal> {
    let is_date = text.get(..10).is_some_and(|date| {
        date.split('-').map(str::len).eq([4, 2, 2])
            && date.starts_with(|c: char| c.is_ascii_digit())
    });
    if is_date || Uuid::try_parse(text).is_ok() {
        return Ok(text.into());
    }
    // A member of an enumeration is quoted after the name of its type.
    let quoted = text.strip_prefix(NAMESPACE).map(|rest| rest.trim_start_matches(|c| c != '\''));
    let json =
        |text: &str| serde_json::from_str(text).ok().filter(|json: &Value| !json.is_string());
    (unquote(quoted.unwrap_or(text)).map(Value::from))
        .or_else(|| json(text))
        // Objects and arrays in a URL may quote in either way.
        .or_else(|| json(&text.replace('\'', "\"")))
        .ok_or_else(Refusal::syntax)
}
