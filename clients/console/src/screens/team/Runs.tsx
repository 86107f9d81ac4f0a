import { call } from "../../api/connect";
import { LIVE_MS, useList } from "../../api/hooks";
import { idOf, isUnfinished } from "../../api/names";
import type { Run, RunState } from "../../api/types";
import { useWorkspace } from "../../app/context";
import { Link, sessionUrl, useLocation } from "../../app/router";
import { RunBadge } from "../../runs/status";
import { dollars, duration, When } from "../../ui/format";
import { Empty } from "../../ui/states";
import { Table } from "../../ui/Table";
import { Confirm, Filter, Two } from "./parts";

const STATES = ["queued", "running", "completed", "failed", "cancelled"];

export function Runs() {
  const [{ caller, agents }, { query }] = [useWorkspace(), useLocation()];
  const filter = {
    states: STATES.filter((state) => state === query.get("state")).map(
      (state) => `RUN_STATE_${state.toUpperCase()}` as RunState,
    ),
    agent: query.get("agent") ?? "",
    allOwners: caller.isAdmin && query.get("whose") !== "own",
  };
  const runs = useList(
    JSON.stringify(filter),
    50,
    (page, signal) => call("SearchRuns", { ...page, filter }, { signal }).then((it) => [it.runs, it.nextPageToken]),
    { every: LIVE_MS },
  );
  const cancel = (run: Run) => call("CancelRun", { name: run.name }, { owner: run.owner }).then(runs.reload);
  return (
    <>
      <div className="filters">
        {caller.isAdmin && (
          <Filter
            name="whose"
            label="Whose"
            choices={[
              ["", "Everybody's"],
              ["own", "Mine"],
            ]}
          />
        )}
        <Filter
          name="state"
          label="State"
          choices={[["", "Any state"], ...STATES.map((state): [string, string] => [state, state])]}
        />
        <Filter
          name="agent"
          label="Agent"
          choices={[["", "Any agent"], ...(agents ?? []).map(({ name }): [string, string] => [idOf(name), idOf(name)])]}
        />
      </div>
      <Table
        list={runs}
        keyOf={(run) => run.owner + run.name}
        empty={<Empty icon="list" title="No run matches" />}
        columns={[
          [
            "Run",
            (run) => (
              <Link data-row to={sessionUrl(run.owner, run.session, "", { run: idOf(run.name) })}>
                <Two
                  first={run.prompt.slice(0, 200) || idOf(run.name)}
                  second={[idOf(run.session), run.activity].filter(Boolean).join(" · ")}
                />
              </Link>
            ),
            "main",
          ],
          ["State", (run) => <RunBadge run={run} />],
          ["Agent", (run) => idOf(run.agent)],
          ["By", (run) => run.author || run.owner],
          ["Cost", (run) => run.usage?.costUsd !== undefined && dollars(run.usage.costUsd), "number"],
          ["Took", (run) => duration(run.startTime, run.endTime), "number"],
          ["When", (run) => <When time={run.createTime} />],
          [
            "Actions",
            (run) =>
              caller.canWrite &&
              isUnfinished(run) && (
                <Confirm verb="Discard" title="Cancel this run?" onConfirm={() => cancel(run)}>
                  Its edits are discarded. To keep them, interrupt it in its conversation instead.
                </Confirm>
              ),
            "actions",
          ],
        ]}
      />
    </>
  );
}
