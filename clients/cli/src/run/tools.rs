//! Describes tool calls, their results and the agent's checklist, as lines that are clean and coloured for stderr.

use cairn_client::v1::{Checklist, ChecklistItem, ItemState, ToolCall, ToolResult};
use console::{Style, Term};
use serde_json::Value;

use crate::text;

/// The keys of a tool call's input that best summarise the call, in order of preference.
const SUMMARY_KEYS: &[&str] = &["command", "cmd", "file_path", "pattern", "path", "url", "query", "description"];
/// Claude Code's tools whose input is shown another way: as a checklist, or as a request.
const SHOWN_OTHERWISE: &[&str] = &["TodoWrite", "AskUserQuestion", "ExitPlanMode"];
/// The width to which a tool's call or result is cut when stderr is not a terminal.
const LOG_COLUMNS: usize = 200;

pub fn paint(style: Style, lines: &str) -> String {
    let style = style.for_stderr();
    let lines: Vec<String> = text::clean(lines).lines().map(|line| style.apply_to(line).to_string()).collect();
    lines.join("\n")
}

pub fn is_shown_otherwise(call: &ToolCall) -> bool {
    SHOWN_OTHERWISE.contains(&&*call.tool)
}

/// `margin` starts each line. It marks the work of a sub-agent.
pub fn call(margin: &str, call: &ToolCall, in_full: bool) -> String {
    let tool = text::one_line(&call.tool);
    let line = match in_full {
        true => format!("{margin}● {tool} {}", call.input),
        false => fit(&format!("{margin}● {tool} {}", text::one_line(&summarize_input(&call.input))), ""),
    };
    paint(Style::new().cyan(), &line)
}

pub fn result(margin: &str, result: &ToolResult, in_full: bool) -> Option<String> {
    let style = if result.is_error { Style::new().red() } else { Style::new().dim() };
    let mut lines = result.output.trim().lines();
    let first = lines.next().or(result.is_error.then_some("failed"))?;
    if in_full {
        let rest: String = lines.map(|line| format!("\n{margin}    {line}")).collect();
        return Some(paint(style, &format!("{margin}  └ {first}{rest}")));
    }
    Some(paint(style, &fit(&format!("{margin}  └ {}", text::one_line(first)), &more_lines(lines.count()))))
}

/// A unified diff, cut after `most` lines.
pub fn patch(margin: &str, patch: &str, most: usize) -> String {
    let patch = text::reveal(patch);
    let mut lines = patch.lines();
    let paint_line = |line: &str| {
        let style = match line.as_bytes() {
            [b'-', b'-', b'-', b' ', ..] | [b'+', b'+', b'+', b' ', ..] | [b'@', b'@', ..] => Style::new().dim(),
            [b'+', ..] => Style::new().green(),
            [b'-', ..] => Style::new().red(),
            _ => Style::new(),
        };
        format!("{margin}  {}", paint(style, line))
    };
    let mut painted: Vec<String> = lines.by_ref().take(most).map(paint_line).collect();
    if let left @ 1.. = lines.count() {
        painted.push(paint(Style::new().dim(), &format!("{margin}  …{}", more_lines(left))));
    }
    painted.join("\n")
}

pub fn checklist(checklist: &Checklist) -> String {
    let line = |item: &ChecklistItem| {
        let (mark, style) = match item.state() {
            ItemState::Completed => ("[x]", Style::new().dim()),
            ItemState::InProgress => ("[>]", Style::new().bold()),
            ItemState::Pending | ItemState::Unspecified => ("[ ]", Style::new()),
        };
        paint(style, &format!("  {mark} {}", text::one_line(&item.text)))
    };
    let heading = paint(Style::new().cyan(), "● Checklist");
    [heading].into_iter().chain(checklist.items.iter().map(line)).collect::<Vec<_>>().join("\n")
}

fn more_lines(count: usize) -> String {
    match count {
        0 => String::new(),
        1 => " (+1 line)".to_owned(),
        more => format!(" (+{more} lines)"),
    }
}

/// The part of a tool's input that a person wants to see.
fn summarize_input(input: &str) -> String {
    let Ok(parsed) = serde_json::from_str::<Value>(input) else { return input.to_owned() };
    let changed: Vec<&str> =
        parsed["changes"].as_array().into_iter().flatten().filter_map(|change| change["path"].as_str()).collect();
    match SUMMARY_KEYS.iter().find_map(|key| parsed[key].as_str()).or(parsed.as_str()) {
        Some(summary) => unwrap_shell(summary).to_owned(),
        None if changed.is_empty() => input.to_owned(),
        None => changed.join(", "),
    }
}

/// Codex reports `ls -l` as `/bin/bash -c 'ls -l'`.
pub fn unwrap_shell(command: &str) -> &str {
    let Some(script) = ["/bin/bash -c ", "/bin/bash -lc "].iter().find_map(|shell| command.strip_prefix(shell)) else {
        return command;
    };
    let quoted = script.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    quoted.filter(|inner| !inner.contains('\'')).unwrap_or(script)
}

/// `line` and then `ending`, with `line` cut so that both fit the width of stderr.
pub fn fit(line: &str, ending: &str) -> String {
    let columns = Term::stderr().size_checked().map_or(LOG_COLUMNS, |(_, columns)| columns.into());
    text::cut(line, columns.saturating_sub(ending.len()).max(20)).into_owned() + ending
}
