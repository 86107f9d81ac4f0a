// The dialogs of a session's heading.

import { call } from "../../api/connect";
import { useWorkspace } from "../../app/context";
import { Button, Check, Field } from "../../ui/controls";
import { FormDialog, type Values } from "../../ui/Dialog";
import { toast, toastFailure } from "../../ui/Toasts";
import { useSession } from "./context";

export function RenameDialog({ onClose }: { onClose: () => void }) {
  const [{ session, owner, reload }, { refresh }] = [useSession(), useWorkspace()];
  const rename = (value: Values) =>
    call("SetSessionTitle", { name: session.name, title: value("title") }, { owner })
      .then(reload)
      .then(refresh);
  return (
    <FormDialog title="Set the title" verb="Save" onClose={onClose} onSubmit={rename}>
      <Field label="Title">
        <input name="title" required maxLength={200} defaultValue={session.title} />
      </Field>
    </FormDialog>
  );
}

export function ShareDialog({ onClose }: { onClose: () => void }) {
  const { session, owner, reload } = useSession();
  const { name } = session;
  const share = async (value: Values) => {
    await call("ShareSession", { name, share: { guest: value("guest"), write: Boolean(value("write")) } }, { owner });
    toast(`Shared with ${value("guest")}.`);
    reload();
  };
  return (
    <FormDialog title="Share this session" verb="Share" onClose={onClose} onSubmit={share}>
      {session.shares.map(({ guest, write }) => (
        <p key={guest} className="spread">
          <span>
            {guest} can {write ? "work in it" : "read it"}
          </span>
          <Button onClick={() => call("UnshareSession", { name, guest }, { owner }).then(reload, toastFailure)}>
            Take back
          </Button>
        </p>
      ))}
      <Field label="With" hint="The owner of their token">
        <input name="guest" required autoCapitalize="none" />
      </Field>
      <Check name="write" label="They may also prompt, answer, rewind and publish" />
    </FormDialog>
  );
}
