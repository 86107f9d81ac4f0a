// One short message at a time, about what has just happened.

import { useEffect, useState } from "react";
import { Button, IconButton } from "./controls";
import { sentence } from "./format";

type Toast = { text: string; isError?: boolean; undo?: () => Promise<unknown> };

const SHOWN_MS = 6_000;
let show: (toast?: Toast) => void = () => {};

export function toast(text: string, undo?: Toast["undo"]): void {
  show({ text, undo });
}

export function toastFailure(error: Error): void {
  show({ text: sentence(error.message), isError: true });
}

export function Toasts() {
  const [shown, setShown] = useState<Toast>();
  show = setShown;
  useEffect(() => {
    // One that needs reading or a decision stays until it is closed.
    const timer = shown && !shown.undo && !shown.isError ? setTimeout(setShown, SHOWN_MS) : undefined;
    return () => clearTimeout(timer);
  }, [shown]);
  const undo = () => shown?.undo?.().then(() => toast("Undone."), toastFailure);
  return (
    <output className="toasts">
      {shown && (
        <span className={shown.isError ? "toast bad" : "toast"}>
          {shown.text}
          {shown.undo && <Button onClick={undo}>Undo</Button>}
          <IconButton icon="close" label="Dismiss" onClick={() => setShown(undefined)} />
        </span>
      )}
    </output>
  );
}
