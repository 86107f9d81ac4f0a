//! The child process that checks one schema, or one answer against it. It is the `cairn` binary under another name.

use std::io;
use std::process::ExitCode;

use boon::{Compiler, Schemas, SchemeUrlLoader};
use cairn_shared::failure::chain;
use cairn_shared::limits::{KIB, MIB, truncate};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const PROGRAM_NAME: &str = "cairn-schema-checker";
pub const CPU_SECONDS: u64 = 5;
/// The checker's memory limit, which includes its stack.
pub const MEMORY_MIB: u64 = 160;
const STACK_BYTES: usize = 32 * MIB;
const MAX_CAUSE_BYTES: usize = 2 * KIB;
const SCHEMA_URI: &str = "urn:cairn:output_schema";

/// What to check. The checker reads it as JSON from standard input.
#[derive(Serialize, Deserialize)]
pub struct Question {
    pub schema: String,
    /// `None` asks only whether the schema is usable.
    pub answer: Option<String>,
}

/// The result, which the checker writes as JSON to standard output. An error says what is wrong.
pub type Verdict = Result<(), String>;

/// If this process was started as a checker, does the check and returns its exit code. Otherwise returns `None`.
pub fn main_if_checker() -> Option<ExitCode> {
    let is_checker = std::env::args_os().next().is_some_and(|name| name == PROGRAM_NAME);
    is_checker.then(|| if answer_question().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn answer_question() -> io::Result<()> {
    limit_this_process()?;
    let question: Question = serde_json::from_reader(io::stdin().lock())?;
    let judging = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || judge(&question))?;
    let mut verdict = judging.join().unwrap_or_else(|_| Err("the validator cannot handle this schema".to_owned()));
    if let Err(cause) = &mut verdict {
        truncate(cause, MAX_CAUSE_BYTES);
    }
    io::Write::write_all(&mut io::stdout(), format!("{}\n", serde_json::to_string(&verdict)?).as_bytes())
}

fn limit_this_process() -> io::Result<()> {
    for (resource, limit) in [(Resource::Cpu, CPU_SECONDS), (Resource::Data, MEMORY_MIB << 20), (Resource::Core, 0)] {
        let maximum = getrlimit(resource).maximum;
        setrlimit(resource, Rlimit { current: Some(limit.min(maximum.unwrap_or(limit))), maximum })?;
    }
    Ok(())
}

fn judge(Question { schema, answer }: &Question) -> Verdict {
    let schema: Value = serde_json::from_str(schema).map_err(|error| format!("it is not JSON: {error}"))?;
    if !schema.is_object() {
        return Err("it is not a JSON object, `true` or `false`".to_owned());
    }
    let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
    // The default loader would let a `$ref` read the coordinator's files.
    compiler.use_loader(Box::new(SchemeUrlLoader::new()));
    compiler.add_resource(SCHEMA_URI, schema).map_err(|error| chain(&error))?;
    let index = compiler.compile(SCHEMA_URI, &mut schemas).map_err(|error| chain(&error))?;

    let Some(answer) = answer else { return Ok(()) };
    let answer: Value = serde_json::from_str(answer).map_err(|error| format!("the answer is not JSON: {error}"))?;
    schemas.validate(&answer, index).map_err(|error| {
        let causes: Vec<_> = error.causes.iter().map(ToString::to_string).collect();
        format!("the answer does not match the schema: {}", causes.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(schema: &str, answer: Option<&str>) -> Verdict {
        judge(&Question { schema: schema.to_owned(), answer: answer.map(str::to_owned) })
    }

    #[test]
    fn answers_are_held_to_the_schema() {
        let schema =
            r##"{"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"type": "integer"}}}"##;
        assert_eq!(check(schema, Some(" {\"n\": 1}\n")), Ok(()));
        for answer in ["", "n is 1", "{}", r#"{"n": "1"}"#] {
            assert!(check(schema, Some(answer)).is_err(), "{answer}");
        }
    }

    #[test]
    fn a_schema_cannot_read_files() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("schema.json"), "{}").unwrap();
        assert!(check(&format!(r#"{{"$ref": "file://{}/schema.json"}}"#, folder.path().display()), None).is_err());
    }
}
