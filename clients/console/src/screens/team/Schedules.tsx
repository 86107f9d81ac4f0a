import { useState } from "react";
import { call } from "../../api/connect";
import { LIVE_MS, useList } from "../../api/hooks";
import { idOf } from "../../api/names";
import type { Firing, Schedule } from "../../api/types";
import { useWorkspace } from "../../app/context";
import { Link, navigate, sessionUrl, setQuery, useLocation, withQuery } from "../../app/router";
import { StateBadge } from "../../runs/status";
import { Badge, Button, Field, Outside } from "../../ui/controls";
import { FormDialog, type Values } from "../../ui/Dialog";
import { sentence, When } from "../../ui/format";
import { Empty } from "../../ui/states";
import { Table } from "../../ui/Table";
import { toast, toastFailure } from "../../ui/Toasts";
import { Confirm, Two } from "./parts";

export function Schedules() {
  const { canWrite } = useWorkspace().caller;
  const chosen = useLocation().query.get("name");
  /** The schedule that is being edited, or null for a new one. */
  const [edited, setEdited] = useState<Schedule | null>();
  const list = useList("schedules", 100, (page, signal) =>
    call("ListSchedules", page, { signal }).then((it) => [it.schedules, it.nextPageToken]),
  );
  const trigger = async ({ name }: Schedule) => {
    const { firing } = await call("TriggerSchedule", { name });
    toast(firing?.skipped ? sentence(firing.skipped.message) : "It has fired.");
    setQuery({ name: idOf(name) });
  };
  const toggle = ({ name, disabled }: Schedule) =>
    call("UpdateSchedule", { schedule: { name, disabled: !disabled }, updateMask: "disabled" }).then(list.reload);
  const actions = (schedule: Schedule) =>
    canWrite && (
      <>
        <Button tone="quiet" onClick={() => trigger(schedule).catch(toastFailure)}>
          Run now
        </Button>
        <Button tone="quiet" onClick={() => setEdited(schedule)}>
          Edit
        </Button>
        <Button tone="quiet" onClick={() => toggle(schedule).catch(toastFailure)}>
          {schedule.disabled ? "Enable" : "Disable"}
        </Button>
        <Confirm
          verb="Remove"
          title={`Remove ${idOf(schedule.name)}?`}
          onConfirm={() => call("DeleteSchedule", { name: schedule.name }).then(list.reload)}
        >
          Its history goes too. Its sessions and runs stay.
        </Confirm>
      </>
    );
  return (
    <>
      <div className="filters">
        {canWrite && (
          <Button tone="primary" icon="plus" onClick={() => setEdited(null)}>
            New schedule
          </Button>
        )}
      </div>
      <Table
        list={list}
        keyOf={(schedule) => schedule.name}
        empty={
          <Empty icon="clock" title="No schedules">
            <p>A schedule sends a prompt at set times, or on demand.</p>
          </Empty>
        }
        columns={[
          [
            "Schedule",
            ({ name, prompt }) => (
              <Link data-row to={withQuery("/team/schedules", { name: idOf(name) })}>
                <Two first={idOf(name)} second={prompt.slice(0, 200)} />
              </Link>
            ),
            "main",
          ],
          ["Agent", ({ agent }) => idOf(agent) || "The usual one"],
          [
            "Fires",
            ({ cron, timeZone }) =>
              cron ? (
                <>
                  <code>{cron}</code> {timeZone}
                </>
              ) : (
                "On demand"
              ),
          ],
          ["Next", ({ disabled, nextTimes }) => (disabled ? <Badge>disabled</Badge> : <When time={nextTimes[0]} />)],
          ["Actions", actions, "actions"],
        ]}
      />
      {chosen && list.data?.some(({ name }) => idOf(name) === chosen) && <History name={chosen} />}
      {edited !== undefined && <Editor schedule={edited} onSaved={list.reload} onClose={() => setEdited(undefined)} />}
    </>
  );
}

function Editor({
  schedule,
  onSaved,
  onClose,
}: {
  schedule: Schedule | null;
  onSaved: () => void;
  onClose: () => void;
}) {
  const { agents } = useWorkspace();
  const save = async (value: Values) => {
    const given = {
      name: schedule?.name ?? value("name"),
      agent: value("agent"),
      prompt: value("prompt"),
      cron: value("cron"),
      timeZone: value("zone"),
    };
    await (schedule
      ? call("UpdateSchedule", { schedule: given, updateMask: "agent,prompt,cron,timeZone" })
      : call("CreateSchedule", { schedule: given }));
    onSaved();
  };
  return (
    <FormDialog
      title={schedule ? `Edit ${idOf(schedule.name)}` : "New schedule"}
      verb="Save"
      onClose={onClose}
      onSubmit={save}
    >
      {!schedule && (
        <Field label="Name">
          <input name="name" required autoCapitalize="none" />
        </Field>
      )}
      <Field label="Prompt">
        <textarea name="prompt" required rows={4} defaultValue={schedule?.prompt} />
      </Field>
      <Field label="Agent">
        <select name="agent" defaultValue={idOf(schedule?.agent ?? "")}>
          <option value="">The usual one</option>
          {agents?.map(({ name }) => (
            <option key={name}>{idOf(name)}</option>
          ))}
        </select>
      </Field>
      <Field label="Cron expression" hint="Leave it empty to fire only on demand">
        <input name="cron" placeholder="0 9 * * MON-FRI" defaultValue={schedule?.cron} />
      </Field>
      <Field label="Time zone">
        <input name="zone" defaultValue={schedule?.timeZone ?? Intl.DateTimeFormat().resolvedOptions().timeZone} />
      </Field>
    </FormDialog>
  );
}

function History({ name: parent }: { name: string }) {
  const { owner } = useWorkspace().caller;
  const list = useList(
    parent,
    20,
    (page, signal) => call("ListFirings", { ...page, parent }, { signal }).then((it) => [it.firings, it.nextPageToken]),
    { every: LIVE_MS },
  );
  const open = (name: string) =>
    call("GetRun", { name }).then(
      ({ run }) => navigate(sessionUrl(owner, run?.session ?? "", "", { run: idOf(name) })),
      toastFailure,
    );
  const outcome = ({ skipped, publication }: Firing) => {
    const problem = skipped ?? publication?.error;
    return problem
      ? sentence(problem.message)
      : publication?.branch && <Outside href={publication.pullRequestUrl}>Published to {publication.branch}</Outside>;
  };
  return (
    <section className="group">
      <h2>The history of {parent}</h2>
      <Table
        list={list}
        keyOf={(firing, index) => `${firing.dueTime} ${index}`}
        empty={<Empty icon="clock" title="It has not fired yet" />}
        columns={[
          ["When", ({ dueTime }) => <When time={dueTime} />],
          ["State", ({ run, runState }) => (run ? <StateBadge state={runState} /> : <Badge>skipped</Badge>)],
          ["Outcome", outcome, "main"],
          [
            "Actions",
            ({ run }) =>
              run && (
                <Button tone="quiet" onClick={() => open(run)}>
                  Open
                </Button>
              ),
            "actions",
          ],
        ]}
      />
    </section>
  );
}
