//! Checks the options of one turn against its agent and its session.

use std::collections::HashSet;

use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::KIB;
use cairn_shared::request::{CLIENT_SERVER, ClientTool, is_tool_schema};
use cairn_shared::turn::Mode;
use cairn_shared::{Failure, Reason};

use crate::model::{Agent, Checkpoint, Submission};

const MAX_MODEL_BYTES: usize = 256;
const MAX_CLIENT_TOOLS: usize = 64;
/// With the prefix `mcp__client__`, it stays within the 64 characters that the model APIs allow.
const MAX_TOOL_NAME_BYTES: usize = 48;
const MAX_DESCRIPTION_BYTES: usize = 16 * KIB;
const MAX_SCHEMA_BYTES: usize = 64 * KIB;
const MAX_ALL_TOOLS_BYTES: usize = 512 * KIB;

pub fn check(submission: &Submission, agent: &Agent, head: Option<&Checkpoint>) -> Result<(), Failure> {
    let (options, harness) = (&submission.options, agent.harness.kind);
    let needs_model = options.model.is_some()
        || options.reasoning_effort.is_some()
        || options.mode != Mode::Work
        || !options.client_tools.is_empty();
    require(
        !needs_model || harness != HarnessKind::Shell,
        "the shell harness has no model, so a model, an effort, a mode or client tools mean nothing to it; leave them out",
    )?;
    let is_name = |model: &String| model.len() <= MAX_MODEL_BYTES && model.bytes().all(|byte| byte.is_ascii_graphic());
    require(
        options.model.as_ref().is_none_or(is_name),
        "the model's name must be at most 256 ASCII characters, with no space",
    )?;
    let efforts = harness.reasoning_efforts();
    require(
        options.reasoning_effort.as_deref().is_none_or(|effort| efforts.contains(&effort)),
        &format!("the reasoning effort of {harness} must be one of {}", efforts.join(", ")),
    )?;
    if options.mode == Mode::Compact {
        let has_conversation = head.is_some_and(|head| head.harness().is_some()) && !options.new_conversation;
        require(has_conversation, "the session has no conversation to compact; send it a prompt first")?;
        let is_plain = submission.attachments.is_empty() && submission.output_schema.is_none();
        require(is_plain, "compacting takes no attachments and no schema; leave them out")?;
    }
    require(
        options.client_tools.is_empty() || !agent.harness.mcp_servers.contains_key(CLIENT_SERVER),
        "the agent has an MCP server named \"client\", which client tools use; have it renamed",
    )?;
    check_client_tools(&options.client_tools)
}

fn check_client_tools(tools: &[ClientTool]) -> Result<(), Failure> {
    let bytes: usize = tools.iter().map(|tool| tool.description.len() + tool.input_schema.len()).sum();
    require(
        tools.len() <= MAX_CLIENT_TOOLS && bytes <= MAX_ALL_TOOLS_BYTES,
        "a run can have at most 64 client tools, and 512 KiB of them in all; send fewer",
    )?;
    let mut names = HashSet::new();
    for ClientTool { name, description, input_schema } in tools {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        require(
            is_plain && (1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) && names.insert(name),
            &format!("the client tool {name:.64?} needs a name of its own, of 1 to 48 letters, digits, '_' and '-'"),
        )?;
        require(
            description.len() <= MAX_DESCRIPTION_BYTES && input_schema.len() <= MAX_SCHEMA_BYTES,
            &format!("the client tool {name} can have at most 16 KiB of description and 64 KiB of schema"),
        )?;
        if !input_schema.is_empty() && !serde_json::from_str(input_schema).is_ok_and(|schema| is_tool_schema(&schema)) {
            return Err(Reason::SchemaInvalid.because(format!(
                "the input_schema of the client tool {name} must be JSON with \"type\": \"object\", no oneOf, anyOf or \
                 allOf at the top, and property names of letters, digits, '_', '.' and '-'"
            )));
        }
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Reason::InvalidArgument.because(otherwise)) }
}
