//! Decides how Codex gets a run's output schema. It always asks OpenAI for strict structured output, and the API
//! refuses most schemas for that. Those are described in the prompt instead, and only the coordinator enforces them.

use serde_json::Value;

use crate::harness::cli::list;

/// The keywords that strict mode is known to accept.
const KEYWORDS: [&str; 13] = [
    "$defs",
    "$ref",
    "$schema",
    "additionalProperties",
    "anyOf",
    "const",
    "description",
    "enum",
    "items",
    "properties",
    "required",
    "title",
    "type",
];

pub fn is_strict(schema: &Value) -> bool {
    schema["type"] == "object" && schema.get("anyOf").is_none() && is_strict_part(schema)
}

/// Every object must be closed and require all of its properties, and every part must have a type.
fn is_strict_part(schema: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return false };
    let has_type = |name: &str| schema["type"] == name || list(&schema["type"]).iter().any(|it| it == name);
    let members = |keyword: &str| schema[keyword].as_object().into_iter().flatten();
    let is_required = |name: &String| list(&schema["required"]).iter().any(|it| it == name);
    let is_closed = schema["additionalProperties"] == false
        && schema["properties"].is_object()
        && members("properties").all(|(name, _)| is_required(name));
    let mut parts = members("properties")
        .chain(members("$defs"))
        .map(|(_, part)| part)
        .chain(list(&schema["anyOf"]))
        .chain(schema.get("items"));
    keywords.keys().all(|keyword| KEYWORDS.contains(&keyword.as_str()))
        && (keywords.contains_key("type") || keywords.contains_key("anyOf") || keywords.keys().eq(["$ref"]))
        && (is_closed || !has_type("object"))
        && (keywords.contains_key("items") || !has_type("array"))
        && parts.all(is_strict_part)
}

pub fn instruction(schema: &str) -> String {
    format!("Your final message must be only JSON that matches this JSON schema: {schema}")
}

/// Removes the Markdown code fence that a model may put around JSON.
pub fn without_fence(answer: &str) -> &str {
    let inside = answer.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    inside.map_or(answer, |inside| inside.strip_prefix("json").unwrap_or(inside))
}
