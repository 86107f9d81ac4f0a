// What several of the team's pages share.

import { type ReactNode, useState } from "react";
import { setQuery, useLocation } from "../../app/router";
import { Button } from "../../ui/controls";
import { Dialog, FormDialog } from "../../ui/Dialog";
import { toast, toastFailure } from "../../ui/Toasts";

/** A filter whose value is in the URL. Its first choice has the empty value. */
export function Filter({ name, label, choices }: { name: string; label: string; choices: [string, string][] }) {
  return (
    <select
      aria-label={label}
      value={useLocation().query.get(name) ?? ""}
      onChange={(event) => setQuery({ [name]: event.target.value })}
    >
      {choices.map(([value, text]) => (
        <option key={value} value={value}>
          {text}
        </option>
      ))}
    </select>
  );
}

/** A button for what cannot be undone, which asks first. */
export function Confirm({
  verb,
  title,
  onConfirm,
  children,
}: {
  verb: string;
  title: string;
  onConfirm: () => Promise<unknown>;
  children: ReactNode;
}) {
  const [isAsking, setIsAsking] = useState(false);
  return (
    <>
      <Button tone="quiet" onClick={() => setIsAsking(true)}>
        {verb}
      </Button>
      {isAsking && (
        <FormDialog title={title} verb={verb} isDanger onClose={() => setIsAsking(false)} onSubmit={onConfirm}>
          <p>{children}</p>
        </FormDialog>
      )}
    </>
  );
}

export function SecretDialog({ title, secret, onClose }: { title: string; secret: string; onClose: () => void }) {
  const copy = () => navigator.clipboard.writeText(secret).then(() => toast("Copied."), toastFailure);
  return (
    <Dialog title={title} onClose={onClose}>
      <p>It is shown only now.</p>
      <pre className="exact secret">{secret}</pre>
      <footer>
        {isSecureContext && <Button onClick={copy}>Copy</Button>}
        <Button tone="primary" onClick={onClose}>
          Done
        </Button>
      </footer>
    </Dialog>
  );
}

export function Two({ first, second }: { first: ReactNode; second: ReactNode }) {
  return (
    <span className="texts">
      <strong className="cut">{first}</strong>
      <small className="cut">{second}</small>
    </span>
  );
}
