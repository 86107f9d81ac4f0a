// Fork, rewind and recover.

import { useState } from "react";
import { call } from "../../../api/connect";
import { useAction } from "../../../api/hooks";
import { idOf, isSalvage, newId, referenceTo, sessionOf } from "../../../api/names";
import type { Checkpoint } from "../../../api/types";
import { useWorkspace } from "../../../app/context";
import { navigate, sessionUrl, setQuery } from "../../../app/router";
import { Button, Check, Field } from "../../../ui/controls";
import { FormDialog, type Values } from "../../../ui/Dialog";
import { toast, toastFailure } from "../../../ui/Toasts";
import { useSession } from "../context";

export function Actions({ checkpoint, isHead }: { checkpoint: Checkpoint; isHead: boolean }) {
  const [{ session, id, owner, reload }, action] = [useSession(), useAction()];
  const [isForking, setIsForking] = useState(false);
  const isOwn = sessionOf(checkpoint.name) === id;
  const moveHead = (to: string) => call("RewindSession", { checkpoint: to }, { owner }).then(reload);
  const rewind = async () => {
    const before = session.head;
    await moveHead(checkpoint.name);
    toast(`The files and the conversation are back at ${referenceTo(checkpoint.name)}.`, () => moveHead(before));
  };
  const recover = async () => {
    const recovered = (await call("RecoverRun", { name: idOf(checkpoint.name) }, { owner })).checkpoint;
    toast(`Recovered as turn ${recovered?.turn}.`);
    setQuery({ at: recovered && referenceTo(recovered.name) });
    reload();
  };
  const run = (work: () => Promise<void>) => () => action.run(() => work().catch(toastFailure));
  return (
    <>
      <Button icon="fork" onClick={() => setIsForking(true)}>
        Fork
      </Button>
      {isOwn && isSalvage(checkpoint) && (
        <Button tone="primary" icon="rewind" busy={action.isBusy} onClick={run(recover)}>
          Recover
        </Button>
      )}
      {isOwn && !isSalvage(checkpoint) && !isHead && (
        <Button icon="rewind" busy={action.isBusy} onClick={run(rewind)}>
          Rewind
        </Button>
      )}
      {isForking && <ForkDialog checkpoint={checkpoint} onClose={() => setIsForking(false)} />}
    </>
  );
}

function ForkDialog({ checkpoint, onClose }: { checkpoint: Checkpoint; onClose: () => void }) {
  const [{ session, owner }, { agents, refresh }] = [useSession(), useWorkspace()];
  const [name] = useState(() => `${sessionOf(checkpoint.name).slice(0, 100)}-${newId().slice(0, 4)}`);
  const fork = async (value: Values) => {
    const request = {
      checkpoint: checkpoint.name,
      session: value("name"),
      agent: value("agent"),
      filesOnly: Boolean(value("fresh")),
    };
    const made = await call("ForkSession", request, { owner });
    refresh();
    navigate(sessionUrl(session.owner, made.session?.name ?? ""));
  };
  return (
    <FormDialog title={`Fork ${referenceTo(checkpoint.name)}`} verb="Fork" onClose={onClose} onSubmit={fork}>
      <p className="muted">A new session with this turn's files and conversation. This one stays as it is.</p>
      <Field label="Name">
        <input name="name" required autoCapitalize="none" defaultValue={name} />
      </Field>
      <Field label="Agent">
        <select name="agent">
          <option value="">The same</option>
          {agents?.map((agent) => (
            <option key={agent.name}>{idOf(agent.name)}</option>
          ))}
        </select>
      </Field>
      <Check name="fresh" label="Take only the files, as another harness needs" />
    </FormDialog>
  );
}
