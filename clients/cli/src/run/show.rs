//! Describes a run in words.

use std::time::Duration;

use cairn_client::v1::{PhaseTime, Run, RunState, StopReason, Usage};

use crate::error::Result;
use crate::output::Output;
use crate::text;

/// How many processes or paths a remark names.
const NAMED_ITEMS: usize = 3;

pub fn print(run: &Run, output: Output) -> Result {
    if output.json {
        return output.message(run);
    }
    let checkpoint = run.checkpoint.as_ref().map(|checkpoint| {
        let (changed, stored) = (text::count(checkpoint.changed_files, "file"), text::size(checkpoint.stored_bytes));
        format!("{}, {changed} changed, {stored} stored", text::reference(&checkpoint.name))
    });
    let sandbox = format!("generation {}, {}", run.generation, if run.warm { "warm" } else { "cold" });
    let error = run.error.as_ref().map(|error| format!("{} ({})", error.message, error.reason));
    let is_uncommitted = matches!(run.state(), RunState::Failed | RunState::Cancelled);
    let only_if = |condition: bool, text: String| if condition { text } else { String::new() };
    let metadata: Vec<String> = run.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let fields = [
        ("Run", text::id(&run.name).to_owned()),
        ("Session", text::id(&run.session).to_owned()),
        ("Agent", text::id(&run.agent).to_owned()),
        ("Author", run.author.clone()),
        ("State", outcome(run)),
        ("Error", error.unwrap_or_default()),
        ("Effect", only_if(is_uncommitted, continuation(run))),
        ("Checkpoint", checkpoint.unwrap_or_default()),
        ("Sandbox", only_if(run.generation > 0, sandbox)),
        ("Attempts", only_if(run.attempts > 1, run.attempts.to_string())),
        ("Submitted", text::time(run.create_time)),
        ("Took", elapsed(run).map(text::duration).unwrap_or_default()),
        ("Phases", run.phases.iter().map(phase).collect::<Vec<_>>().join(", ")),
        ("Usage", run.usage.as_ref().map(usage).unwrap_or_default()),
        ("Notes", remarks(run).join("\n")),
        ("Metadata", metadata.join("\n")),
        ("Prompt", run.prompt.clone()),
        ("Answer", run.answer.clone() + &only_if(run.answer_truncated, "…".to_owned())),
        ("Output", run.structured_output.clone()),
    ];
    output.fields(&fields.map(|(label, value)| (label, text::clean(&value))))
}

pub fn state(state: RunState) -> String {
    text::variant(state.as_str_name(), "RUN_STATE_")
}

/// The run's state, or a more telling word for it.
pub fn outcome(run: &Run) -> String {
    match run.stop_reason() {
        StopReason::Interrupted => "interrupted".to_owned(),
        StopReason::SpendingCap => "capped".to_owned(),
        _ if run.waiting => "waiting".to_owned(),
        _ => state(run.state()),
    }
}

/// The line that is printed when a turn completes.
pub fn summary(run: &Run) -> String {
    let checkpoint = run.checkpoint.clone().unwrap_or_default();
    let cost = run.usage.as_ref().and_then(text::cost);
    let parts = [
        (run.stop_reason() == StopReason::Interrupted).then(|| "interrupted, and kept".to_owned()),
        Some(format!("turn {} of {}", checkpoint.turn, text::id(&run.session))),
        Some(format!("{} changed", text::count(checkpoint.changed_files, "file"))),
        Some(format!("{} stored", text::size(checkpoint.stored_bytes))),
        cost,
        elapsed(run).map(text::duration),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

/// Says what became of a finished run's edits, and which turn its session continues from.
pub fn continuation(run: &Run) -> String {
    let lost = if run.edits_discarded { "this turn's edits were discarded; " } else { "" };
    let head = match run.session_head.rsplit_once("/checkpoints/") {
        Some((_, turn)) => format!("continues from turn {turn}"),
        None => "has no completed turn yet".to_owned(),
    };
    let (id, session) = (text::id(&run.name), text::id(&run.session));
    match run.salvage {
        Some(_) => format!("session {session} {head}; `cairn recover {id}` makes the saved work its next turn"),
        None => format!("{lost}session {session} {head}"),
    }
}

/// Warnings about a completed run: a limit that it reached, background processes, and paths that were not kept.
pub fn remarks(run: &Run) -> Vec<String> {
    let limit = match run.stop_reason() {
        StopReason::MaxSteps => Some("the agent stopped at its max_steps limit; send another prompt to go on"),
        StopReason::Budget => Some("the agent stopped at its budget_usd limit; send another prompt to go on"),
        StopReason::SpendingCap => Some("the agent stopped at a cap on spending; `cairn usage` says when that resets"),
        StopReason::EndTurn | StopReason::Interrupted | StopReason::Unspecified => None,
    };
    let processes = run.left_processes.iter().map(|command| text::cut(&text::one_line(command), 40).into_owned());
    let paths = run.skipped_paths.iter().map(|path| text::one_line(&String::from_utf8_lossy(path)));
    let remarks = [
        limit.map(str::to_owned),
        first_few(processes).map(|named| format!("left in the background while the sandbox is warm: {named}")),
        first_few(paths).map(|named| format!("sockets and devices left out of the checkpoint: {named}")),
    ];
    remarks.into_iter().flatten().collect()
}

fn first_few(mut items: impl Iterator<Item = String>) -> Option<String> {
    let named = items.by_ref().take(NAMED_ITEMS).reduce(|named, item| format!("{named}, {item}"))?;
    Some(match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    })
}

fn elapsed(run: &Run) -> Option<Duration> {
    text::instant(run.end_time)?.duration_since(text::instant(run.create_time)?).try_into().ok()
}

fn phase(time: &PhaseTime) -> String {
    let duration = time.duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default();
    format!("{} {}", text::variant(time.phase().as_str_name(), "PHASE_"), text::duration(duration))
}

fn usage(usage: &Usage) -> String {
    let Usage { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, .. } = usage;
    let cost = text::cost(usage).map(|cost| format!(", {cost}")).unwrap_or_default();
    format!(
        "{input_tokens} tokens in, {output_tokens} out, {cache_read_tokens} read from the cache, \
         {cache_write_tokens} written to it{cost}"
    )
}
