import { useLayoutEffect, useRef } from "react";
import { Dialog } from "../ui/Dialog";

const HELP = [
  ["n", "New session"],
  ["g s", "Go to sessions"],
  ["g i", "Go to the inbox"],
  ["g t", "Go to the team's pages"],
  ["/", "Search, or write to the agent"],
  ["j k", "Next and previous in a list"],
  ["1 2 3 4", "Conversation, turns, changes, files"],
  ["Enter", "Send, or steer a working agent"],
  ["Alt Enter", "Queue for after this turn"],
  ["Esc", "Leave a text box"],
  ["?", "This list"],
] as const;

/** Binds keys, or `g` and then a key, while nothing is being typed. */
export function useShortcuts(bindings: Record<string, (() => void) | undefined>): void {
  const latest = useRef(bindings);
  latest.current = bindings;
  useLayoutEffect(() => {
    let prefix = "";
    const onKey = (event: KeyboardEvent) => {
      const field =
        event.target instanceof HTMLElement
          ? event.target.closest<HTMLElement>("input, textarea, select, dialog")
          : null;
      if (field && event.key === "Escape") field.blur();
      if (field || event.ctrlKey || event.metaKey || event.altKey) return;
      const bound = latest.current[prefix + event.key];
      prefix = event.key === "g" ? "g " : "";
      if (!bound) return;
      event.preventDefault();
      bound();
    };
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);
}

/** Moves the focus among the elements that have `data-row`. */
export function moveFocus(step: number): void {
  const rows = [...document.querySelectorAll<HTMLElement>("main [data-row]")];
  rows[Math.max(0, rows.findIndex((row) => row.contains(document.activeElement)) + step)]?.focus();
}

export function ShortcutHelp({ onClose }: { onClose: () => void }) {
  return (
    <Dialog title="Keyboard shortcuts" onClose={onClose}>
      <dl className="shortcuts">
        {HELP.map(([keys, meaning]) => (
          <div key={keys}>
            <dt>{meaning}</dt>
            <dd>
              {keys.split(" ").map((key) => (
                <kbd key={key}>{key}</kbd>
              ))}
            </dd>
          </div>
        ))}
      </dl>
    </Dialog>
  );
}
