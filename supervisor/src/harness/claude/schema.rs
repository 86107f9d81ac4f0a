//! Claude Code takes a structured answer as a tool's input, which must be an object.

use cairn_shared::{Failure, Reason};
use serde_json::{Value, json};

const WRAPPER: &str = "answer";

pub struct Schema {
    /// As the run gave it.
    pub source: String,
    /// As Claude Code takes it.
    pub adapted: Value,
    is_wrapped: bool,
}

impl Schema {
    pub fn adapt(source: &str) -> Result<Self, Failure> {
        let mut schema: Value = serde_json::from_str(source)
            .map_err(|error| Reason::SchemaInvalid.because(format!("the output schema is not JSON: {error}")))?;
        // It refuses a schema that names a draft newer than 7. The coordinator applies the real one.
        let mut remove = |key: &str| schema.as_object_mut()?.remove(key);
        remove("$schema");
        let definitions = ["$defs", "definitions"].map(|key| (key, remove(key)));

        let is_wrapped = schema["type"] != "object";
        if is_wrapped {
            schema = wrap(schema);
        }
        for (key, found) in definitions {
            found.into_iter().for_each(|found| schema[key] = found);
        }
        Ok(Self { source: source.to_owned(), adapted: schema, is_wrapped })
    }

    /// For a schema with keywords that Claude Code refuses: the model reads it, and only the coordinator enforces it.
    pub fn described(&self) -> Self {
        let mut adapted = json!({ "description": format!("It must match this JSON schema: {}", self.source) });
        if self.is_wrapped {
            adapted = wrap(adapted);
        }
        adapted["type"] = "object".into();
        Self { source: self.source.clone(), adapted, is_wrapped: self.is_wrapped }
    }

    /// The answer that the run asked for, as JSON text.
    pub fn answer_in(&self, tool_input: &Value) -> String {
        if self.is_wrapped { &tool_input[WRAPPER] } else { tool_input }.to_string()
    }
}

fn wrap(schema: Value) -> Value {
    json!({ "type": "object", "properties": { WRAPPER: schema }, "required": [WRAPPER] })
}
