// How a run stands, in a word and a colour.

import { wordsOf } from "../api/names";
import type { Run, RunState } from "../api/types";
import { Badge, type Tone } from "../ui/controls";

const TONES: Partial<Record<RunState, Tone>> = {
  RUN_STATE_RUNNING: "working",
  RUN_STATE_COMPLETED: "good",
  RUN_STATE_FAILED: "bad",
};
const EARLY_STOPS: Partial<Record<Run["stopReason"], string>> = {
  STOP_REASON_INTERRUPTED: "interrupted",
  STOP_REASON_MAX_STEPS: "out of steps",
  STOP_REASON_BUDGET: "over budget",
  STOP_REASON_SPENDING_CAP: "capped",
};

export function earlyStop(run: Run): string | undefined {
  return EARLY_STOPS[run.stopReason];
}

export function StateBadge({ state }: { state: RunState }) {
  return <Badge tone={TONES[state]}>{wordsOf(state, "RUN_STATE_")}</Badge>;
}

export function RunBadge({ run }: { run: Run }) {
  const word = run.waiting ? "waiting" : earlyStop(run);
  return word ? <Badge tone="waiting">{word}</Badge> : <StateBadge state={run.state} />;
}
