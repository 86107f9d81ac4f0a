//! Adapts a run's output schema for Claude Code. It collects a structured answer as the input of a tool, which must be
//! a plain object, so any other schema is wrapped in an object with one property.

use cairn_shared::request::is_tool_schema;
use cairn_shared::{Failure, Reason};
use serde_json::{Value, json};

const WRAPPER: &str = "answer";
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

pub struct Schema {
    /// The schema as it was submitted.
    pub source: String,
    /// The schema that is passed to Claude Code.
    pub adapted: Value,
    is_wrapped: bool,
}

impl Schema {
    pub fn adapt(source: &str) -> Result<Self, Failure> {
        let mut schema: Value = serde_json::from_str(source)
            .map_err(|error| Reason::SchemaInvalid.because(format!("the output schema is not JSON: {error}")))?;
        // Claude Code refuses a `$schema` newer than draft 7, so drop it. The coordinator validates the answer against
        // the original schema. Definitions are moved to the top of the result, where `$ref`s expect them.
        let is_wrapped = !is_tool_schema(&schema);
        if is_wrapped {
            move_references(&mut schema);
        }
        let mut remove = |key: &str| schema.as_object_mut()?.remove(key);
        remove("$schema");
        let definitions = DEFINITIONS.map(|key| (key, remove(key)));
        if is_wrapped {
            schema = wrap(schema);
        }
        for (key, found) in definitions {
            found.into_iter().for_each(|found| schema[key] = found);
        }
        Ok(Self { source: source.to_owned(), adapted: schema, is_wrapped })
    }

    /// The fallback for a schema with keywords that Claude Code refuses. The model gets the schema as a description,
    /// and only the coordinator enforces it.
    pub fn described(&self) -> Self {
        let mut adapted = json!({ "description": format!("It must match this JSON schema: {}", self.source) });
        if self.is_wrapped {
            adapted = wrap(adapted);
        }
        adapted["type"] = "object".into();
        Self { source: self.source.clone(), adapted, is_wrapped: self.is_wrapped }
    }

    /// The answer as JSON text, without the wrapper if one was added.
    pub fn answer_in(&self, tool_input: &Value) -> String {
        if self.is_wrapped { &tool_input[WRAPPER] } else { tool_input }.to_string()
    }
}

fn wrap(schema: Value) -> Value {
    json!({ "type": "object", "properties": { WRAPPER: schema }, "required": [WRAPPER] })
}

/// Points each reference into the schema itself, such as `#`, at where that will be once the schema is wrapped.
fn move_references(schema: &mut Value) {
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && let Some(pointer) = reference.strip_prefix('#').filter(|rest| rest.is_empty() || rest.starts_with('/'))
        && !pointer.split('/').nth(1).is_some_and(|first| DEFINITIONS.contains(&first))
    {
        *reference = format!("#/properties/{WRAPPER}{pointer}");
    }
    match schema {
        Value::Object(members) => members.values_mut().for_each(move_references),
        Value::Array(items) => items.iter_mut().for_each(move_references),
        _ => {}
    }
}
