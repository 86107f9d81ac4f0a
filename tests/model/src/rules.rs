//! The rules that the real APIs have for schemas.

use serde_json::Value;

use crate::script::items;

/// What is wrong with a request to either API, if anything.
pub fn broken_by(request: &Value) -> Option<String> {
    let format = &request["text"]["format"];
    let of_output = || (format["strict"] == true).then(|| of_strict_output(&format["schema"])).flatten();
    items(&request["tools"]).find_map(|tool| of_anthropic_tool(tool.get("input_schema")?)).or_else(of_output)
}

fn of_anthropic_tool(schema: &Value) -> Option<String> {
    let is_allowed = |key: &str| {
        (1..=64).contains(&key.len()) && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    let bad_key = schema["properties"].as_object().and_then(|keys| keys.keys().find(|key| !is_allowed(key)));
    let has_union = ["oneOf", "allOf", "anyOf"].iter().any(|keyword| schema.get(keyword).is_some());
    match bad_key {
        _ if schema["type"] != "object" || has_union => {
            Some("a tool's schema must be an object, with no union at the top".to_owned())
        }
        key => key.map(|key| format!("a tool's schema may not have the key {key:?}")),
    }
}

fn of_strict_output(schema: &Value) -> Option<String> {
    fn is_closed(part: &Value) -> bool {
        let is_required = |key: &String| items(&part["required"]).any(|required| required == key);
        let has_optional = part["properties"].as_object().is_some_and(|keys| !keys.keys().all(is_required));
        let is_open = part["type"] == "object" && (part["additionalProperties"] != false || has_optional);
        let mut inner = part.as_object().into_iter().flat_map(|members| members.values()).chain(items(part));
        !is_open && part.get("oneOf").is_none() && inner.all(is_closed)
    }
    (schema["type"] != "object" || !is_closed(schema)).then(|| {
        "a strict schema must be an object, and each object must be closed and require all its keys".to_owned()
    })
}
