// Shows text so that what a person reads is what a machine would run.

import { createElement, Fragment, type ReactNode } from "react";

/** Characters with no shape of their own, or that pass for a space. */
const HIDDEN = /(?![\t\n ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/u;
/** The blocks of the scripts that are written from right to left. */
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const SUSPECT = new RegExp(`(${HIDDEN.source}|(?:(?!${HIDDEN.source})${RIGHT_TO_LEFT.source})+)`, "u");

export function isSuspect(text: string): boolean {
  return SUSPECT.test(text);
}

/** The children as siblings, for a list that is replaced whole and so needs no keys. */
export function inOrder(children: ReactNode[]): ReactNode {
  // In groups, since a function takes only so many arguments.
  if (children.length <= 1000) return createElement(Fragment, null, ...children);
  return inOrder([inOrder(children.slice(0, children.length / 2)), inOrder(children.slice(children.length / 2))]);
}

/** Hidden characters become their code points. Right-to-left ones are marked, and stay in the order that they are stored. */
export function reveal(text: string): ReactNode {
  if (!isSuspect(text)) return text;
  return inOrder(
    text.split(SUSPECT).map((part, index) => {
      if (index % 2 === 0) return part;
      const codePoint = `U+${part.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}`;
      return HIDDEN.test(part)
        ? createElement("mark", { className: "hidden-character", title: "A hidden character" }, codePoint)
        : createElement("mark", { title: "Right-to-left text, in the order that it is stored" }, part);
    }),
  );
}

export function Revealed({ text }: { text: string }) {
  return <bdo dir="ltr">{reveal(text)}</bdo>;
}

/** A file's name, in which a line break is hidden too. */
export function FileName({ text }: { text: string }) {
  return <Revealed text={text.replaceAll("\n", "␊")} />;
}
