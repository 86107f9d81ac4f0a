// Where a person prompts, steers, interrupts and queues.

import { useState } from "react";
import { call, reasonOf } from "../../../api/connect";
import { useAction } from "../../../api/hooks";
import type { Run } from "../../../api/types";
import { draftKey, PromptBox, useDraft } from "../../../runs/PromptBox";
import { Button, Check, IconButton } from "../../../ui/controls";
import { Icon } from "../../../ui/Icon";
import { Problem } from "../../../ui/states";
import { toast, toastFailure } from "../../../ui/Toasts";
import { useSession } from "../context";

export function Composer({ live, onSent }: { live: Run | undefined; onSent: () => void }) {
  const { session, id, owner, isScript, reload } = useSession();
  const [draft, action, stopping] = [useDraft(draftKey(`${session.owner}/${id}`)), useAction(), useAction()];
  const [isPlan, setIsPlan] = useState(false);
  const canSteer = live !== undefined && !isScript && draft.files.length === 0;

  /** Returns false if the agent has finished, so that the text must be the next prompt. */
  const steer = async (run: Run) => {
    try {
      const steer = { name: run.name, text: draft.text };
      const { delivered } = await call("SteerRun", { ...steer, steerId: draft.idFor(steer) }, { owner });
      if (!delivered) toast("The agent will get this as soon as it is working.");
      return true;
    } catch (error) {
      if (reasonOf(error) === "steer_too_late") return false;
      throw error;
    }
  };
  const submit = async () => {
    const mode = isPlan ? ("MODE_PLAN" as const) : undefined;
    const asked = { session: id, prompt: draft.text, attachments: await draft.attachments(), mode, interactive: true };
    await call("CreateRun", { submission: { ...asked, runId: draft.idFor(asked) } }, { owner });
    setIsPlan(false);
  };
  const send = (isLater: boolean) =>
    action.run(async () => {
      if (!(canSteer && !isLater && (await steer(live)))) await submit();
      draft.clear();
      reload();
      onSent();
    });
  const stop = (run: Run) => stopping.run(() => call("InterruptRun", { name: run.name }, { owner }).then(reload));

  const isEmpty = !draft.text.trim();
  return (
    <>
      <Problem error={action.error ?? stopping.error} />
      <PromptBox
        draft={draft}
        placeholder={canSteer ? "Steer the agent while it works" : isScript ? "A bash script" : "What next?"}
        isBusy={action.isBusy}
        onSend={send}
        options={
          !isScript &&
          !live && <Check label="Plan first" checked={isPlan} onChange={(event) => setIsPlan(event.target.checked)} />
        }
        buttons={
          <>
            {live && (
              <Button
                icon="stop"
                title="End the turn now, and keep its work"
                busy={stopping.isBusy}
                onClick={() => stop(live)}
              >
                Interrupt
              </Button>
            )}
            {canSteer && (
              <Button icon="clock" title="Send it after this turn" disabled={isEmpty} onClick={() => send(true)}>
                Queue
              </Button>
            )}
            <Button tone="primary" icon="arrow" busy={action.isBusy} disabled={isEmpty} onClick={() => send(false)}>
              {canSteer ? "Steer" : live ? "Queue" : "Send"}
            </Button>
          </>
        }
      />
    </>
  );
}

export function Queue({ runs }: { runs: Run[] }) {
  const { owner, canWrite, reload } = useSession();
  const cancel = (run: Run) => call("CancelRun", { name: run.name }, { owner }).then(reload, toastFailure);
  return runs.length === 0 ? null : (
    <ul className="queue" aria-label="Queued prompts">
      {runs.map((run) => (
        <li key={run.name}>
          <Icon name="clock" />
          <span className="cut">{run.prompt}</span>
          {canWrite && <IconButton icon="close" label="Remove from the queue" onClick={() => cancel(run)} />}
        </li>
      ))}
    </ul>
  );
}
