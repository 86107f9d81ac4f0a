//! The JSON schema that a run's answer must match.

use boon::{Compiler, SchemaIndex, Schemas, SchemeUrlLoader};
use cairn_shared::failure::chain;
use cairn_shared::limits::{ANSWER_BYTES, KIB, truncate};
use cairn_shared::{Failure, Reason};
use serde_json::Value;

const SCHEMA_BYTES: usize = 64 * KIB;
const LOCATION: &str = "urn:cairn:output_schema";

pub fn check(schema: &str) -> Result<(), Failure> {
    compile(schema).map(drop)
}

/// Returns the output, trimmed.
pub fn validate(schema: &str, output: &str) -> Result<String, Failure> {
    let invalid = |mut cause: String| {
        truncate(&mut cause, 2 * KIB);
        Reason::OutputInvalid.because(format!("{cause}; the turn was not kept, so ask again or loosen the schema"))
    };
    if output.trim().is_empty() {
        return Err(invalid("the agent gave no structured answer".to_owned()));
    }
    if output.len() > ANSWER_BYTES {
        return Err(invalid("the structured answer is larger than 256 KiB".to_owned()));
    }
    let value: Value =
        serde_json::from_str(output).map_err(|error| invalid(format!("the answer is not JSON: {error}")))?;
    let (schemas, index) = compile(schema)?;
    schemas.validate(&value, index).map_err(|error| {
        let causes: Vec<_> = error.causes.iter().map(ToString::to_string).collect();
        invalid(format!("the answer does not match the schema: {}", causes.join(", ")))
    })?;
    Ok(output.trim().to_owned())
}

fn compile(text: &str) -> Result<(Schemas, SchemaIndex), Failure> {
    let invalid = |cause: String| Reason::SchemaInvalid.because(format!("the output schema is not usable: {cause}"));
    if text.len() > SCHEMA_BYTES {
        return Err(invalid("it is larger than 64 KiB".to_owned()));
    }
    let schema: Value = serde_json::from_str(text).map_err(|error| invalid(format!("it is not JSON: {error}")))?;
    if !schema.is_object() {
        return Err(invalid("it is not a JSON object".to_owned()));
    }
    let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
    // The default loader would let a `$ref` read the coordinator's files.
    compiler.use_loader(Box::new(SchemeUrlLoader::new()));
    compiler.add_resource(LOCATION, schema).map_err(|error| invalid(chain(&error)))?;
    let index = compiler.compile(LOCATION, &mut schemas).map_err(|error| invalid(chain(&error)))?;
    Ok((schemas, index))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_held_to_the_schema() {
        let schema =
            r##"{"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"type": "integer"}}}"##;
        assert_eq!(validate(schema, " {\"n\": 1}\n").unwrap(), "{\"n\": 1}");
        for output in ["", "n is 1", "{}", r#"{"n": "1"}"#] {
            assert_eq!(validate(schema, output).unwrap_err().reason, Reason::OutputInvalid, "{output}");
        }
    }

    #[test]
    fn a_schema_cannot_read_files() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("schema.json"), "{}").unwrap();
        let schema = format!(r#"{{"$ref": "file://{}/schema.json"}}"#, folder.path().display());
        assert_eq!(check(&schema).unwrap_err().reason, Reason::SchemaInvalid);
    }
}
