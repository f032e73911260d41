//! Custom actions and functions.

use super::{
    Answer, NAMESPACE, Refusal, payload,
    request::Request,
    url::{Segment, unquote},
};
use crate::wire;
use http::{Method, StatusCode};
use serde_json::{Map, Value};
use uuid::Uuid;

pub(crate) type Handler = Box<dyn Fn(&Value) -> Value + Send>;

impl Request<'_> {
    /// `target` is the row that the operation is bound to.
    pub(super) fn invoke(
        &self,
        handler: &Handler,
        operation: Segment<'_>,
        target: Option<Uuid>,
    ) -> Answer {
        let mut input = match (&self.call.method, operation.arguments) {
            (&Method::POST, None) if self.call.body.is_empty() => Map::new(),
            (&Method::POST, None) => payload::parse(self.call)?,
            (&Method::GET, None) => Map::new(),
            (&Method::GET, Some(arguments)) => (self.parameters.arguments(arguments))
                .map(|argument| argument.and_then(|(name, text)| Ok((name.into(), literal(text)?))))
                .collect::<Result<_, _>>()?,
            (method, _) => return Err(Refusal::method(method)),
        };
        input.extend(target.map(|id| ("Target".to_owned(), id.to_string().into())));
        let mut output = match handler(&input.into()) {
            Value::Null => return Ok(wire::empty(StatusCode::NO_CONTENT)),
            Value::Object(output) => output,
            value => Map::from_iter([("value".to_owned(), value)]),
        };
        let name = operation.name.trim_start_matches(NAMESPACE);
        let context = self.context(&format!("{NAMESPACE}{name}Response"));
        output.entry("@odata.context").or_insert(context.into());
        Ok(wire::json(StatusCode::OK, &output.into()))
    }
}

/// A parameter of a function, as an action would have it in JSON.
fn literal(text: &str) -> Result<Value, Refusal> {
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
