// Where a person prompts, steers, interrupts and queues.

import { useRef } from "react";
import { ApiError, call, reasonOf } from "../../../api/connect";
import { useAction } from "../../../api/hooks";
import type { Run } from "../../../api/types";
import { draftKey, PromptBox, useDraft } from "../../../runs/PromptBox";
import { Button, Check, IconButton } from "../../../ui/controls";
import { Icon } from "../../../ui/Icon";
import { Problem } from "../../../ui/states";
import { useStored } from "../../../ui/stored";
import { toast, toastFailure } from "../../../ui/Toasts";
import { useSession } from "../context";

/** A draft as it was sent: as a steer to a run, or without one as the next prompt. */
type Attempt = { text: string; files: File[]; steered: Run | undefined };

export function Composer({ live, queued, onSent }: { live: Run | undefined; queued: Run[]; onSent: () => void }) {
  const { session, id, owner, isScript, reload } = useSession();
  const [draft, action, stopping] = [useDraft(draftKey(`${session.owner}/${id}`)), useAction(), useAction()];
  const [isPlan, setIsPlan] = useStored(`plan ${session.owner}/${id}`, false);
  const canSteer = live !== undefined && !isScript && draft.files.length === 0;
  /** An attempt whose reply was lost may have arrived. Sent again the same way, it has the same id, and counts once. */
  const unconfirmed = useRef<Attempt>();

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
      const [{ text, files }, earlier] = [draft, unconfirmed.current];
      const isRepeat = earlier?.text === text && earlier.files === files;
      const attempt = isRepeat ? earlier : { text, files, steered: canSteer && !isLater ? live : undefined };
      unconfirmed.current = undefined;
      try {
        if (attempt.steered && !(await steer(attempt.steered))) attempt.steered = undefined;
        if (!attempt.steered) await submit();
      } catch (error) {
        if (error instanceof ApiError && error.isTransient) unconfirmed.current = attempt;
        throw error;
      }
      draft.clear();
      reload();
      onSent();
    });
  const stop = (run: Run) => stopping.run(() => call("InterruptRun", { name: run.name }, { owner }).then(reload));
  /** Its text returns to an empty box, so that a queued prompt can be corrected. */
  const takeBack = async ({ name }: Run) => {
    const prompt = (await call("GetRun", { name }, { owner })).run?.prompt ?? "";
    await call("CancelRun", { name }, { owner });
    if (!draft.text) draft.setText(prompt);
    reload();
  };

  const isEmpty = !draft.text.trim();
  return (
    <>
      <Queue runs={queued} onRemove={(run) => takeBack(run).catch(toastFailure)} />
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

export function Queue({ runs, onRemove }: { runs: Run[]; onRemove?: (run: Run) => void }) {
  return runs.length === 0 ? null : (
    <ul className="queue" aria-label="Queued prompts">
      {runs.map((run) => (
        <li key={run.name}>
          <Icon name="clock" />
          <span className="cut">{run.prompt}</span>
          {onRemove && <IconButton icon="close" label="Remove from the queue" onClick={() => onRemove(run)} />}
        </li>
      ))}
    </ul>
  );
}
