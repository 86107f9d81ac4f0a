// Reads the tool calls of both harnesses.

import type { ToolCall } from "../api/types";
import type { IconName } from "../ui/Icon";

/** The keys of a call's input that best say what it is about, in order of preference. */
const SUBJECT_KEYS = ["command", "cmd", "file_path", "pattern", "path", "url", "query", "description"];
/** Claude Code's tools that are shown another way: as a checklist, or as a request. */
const SHOWN_OTHERWISE = new Set(["TodoWrite", "AskUserQuestion", "ExitPlanMode"]);
const ICONS: [RegExp, IconName][] = [
  [/^(Bash|exec_command|exec)$/, "terminal"],
  [/^(Edit|Write|NotebookEdit|apply_patch)$/, "pencil"],
  [/^(Read|view_image)$/, "file"],
  [/^(Grep|Glob)$/, "search"],
  [/web_?(fetch|search)/i, "globe"],
];

export function isShownOtherwise(call: ToolCall): boolean {
  return SHOWN_OTHERWISE.has(call.tool);
}

export function iconOf(tool: string): IconName {
  return ICONS.find(([pattern]) => pattern.test(tool))?.[1] ?? "tool";
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

export function subjectOf({ input, patch }: ToolCall): string {
  const fields = Object(parseJson(input));
  const files = [...patch.matchAll(/^--- .*\n\+\+\+ (.*)$/gm)].map((match) => match[1]).join(", ");
  const subject = SUBJECT_KEYS.map((key) => fields[key]).find((value) => typeof value === "string") ?? (files || input);
  return unwrapShell(subject).replace(/^\/workspace\//, "");
}

/** The prompt of the call, if it is the one with which Claude Code starts this sub-agent. */
export function taskOf({ tool, input }: ToolCall, subAgent: string): string | undefined {
  const { description, prompt } = Object(tool === "Agent" && parseJson(input));
  return description === subAgent && typeof prompt === "string" ? prompt : undefined;
}

/** Codex reports `ls -l` as `/bin/bash -c 'ls -l'`. */
export function unwrapShell(command: string): string {
  return command.match(/^\/bin\/bash -l?c '([^']*)'$/)?.[1] ?? command;
}

export function indented(json: string): string {
  const value = parseJson(json);
  return value === undefined ? json : JSON.stringify(value, null, 2);
}
