import { type FormEvent, type ReactNode, useEffect, useId, useRef } from "react";
import { useAction } from "../api/hooks";
import { Button, IconButton } from "./controls";
import { Problem } from "./states";

type Props = { title: string; onClose: () => void; children: ReactNode };

export function Dialog({ title, onClose, children }: Props) {
  const [dialog, id] = [useRef<HTMLDialogElement>(null), useId()];
  useEffect(() => {
    dialog.current?.showModal();
    dialog.current?.querySelector<HTMLElement>("input, textarea, select")?.focus();
  }, [dialog]);
  return (
    <dialog ref={dialog} aria-labelledby={id} onClose={onClose}>
      <header>
        <h2 id={id}>{title}</h2>
        <IconButton icon="close" label="Close" onClick={onClose} />
      </header>
      {children}
    </dialog>
  );
}

/** Gives a named field's text, which is empty for a box that is not checked. */
export type Values = (name: string) => string;

/** A dialog that makes one change. It closes if that works, and otherwise stays, with the error. */
export function FormDialog({
  verb,
  isDanger,
  onSubmit,
  children,
  ...rest
}: Props & { verb: string; isDanger?: boolean; onSubmit: (values: Values) => Promise<unknown> }) {
  const action = useAction();
  const submit = (event: FormEvent<HTMLFormElement>) => {
    event.preventDefault();
    const data = new FormData(event.currentTarget);
    action.run(() => onSubmit((name) => String(data.get(name) ?? "").trim()).then(rest.onClose));
  };
  return (
    <Dialog {...rest}>
      <form onSubmit={submit}>
        {children}
        <Problem error={action.error} />
        <footer>
          <Button onClick={rest.onClose}>Cancel</Button>
          <Button type="submit" tone={isDanger ? "danger" : "primary"} busy={action.isBusy}>
            {verb}
          </Button>
        </footer>
      </form>
    </Dialog>
  );
}
