// Many files' patches, one below the other.

import { type ReactNode, useMemo, useState } from "react";
import { FileName } from "../text/Revealed";
import { count } from "../ui/format";
import { Icon } from "../ui/Icon";
import { Lazy } from "../ui/Lazy";
import { LINE_HEIGHT, Lines, type Notes } from "./Lines";
import type { ChangedFile, Diff } from "./load";
import { parse } from "./parse";

const HEADER_HEIGHT = 56;

export function Tally({ added, removed }: { added: number; removed: number }) {
  return (
    <span className="tally">
      {added > 0 && <ins>+{added}</ins>}
      {removed > 0 && <del>−{removed}</del>}
    </span>
  );
}

export function Summary({ diff: { files } }: { diff: Diff }) {
  const sum = (key: "added" | "removed") => files.reduce((total, file) => total + file[key], 0);
  return (
    <span className="summary">
      {count(files.length, "file")} changed <Tally added={sum("added")} removed={sum("removed")} />
    </span>
  );
}

export function Letter({ file }: { file: ChangedFile }) {
  const kind = file.change.type.replace("CHANGE_TYPE_", "").toLowerCase();
  return (
    <abbr className={`letter ${kind}`} title={kind}>
      {kind[0]?.toUpperCase()}
    </abbr>
  );
}

type Props = {
  diff: Diff;
  isSplit?: boolean;
  notesOn?: (file: ChangedFile) => Notes;
  linkTo?: (file: ChangedFile) => ReactNode;
};

export function Files({ diff, isSplit, notesOn, linkTo }: Props) {
  return (
    <div className="patches">
      {diff.files.map((file, index) => (
        <div key={file.change.path} id={`file-${index}`}>
          <Lazy height={HEADER_HEIGHT + file.lines.length * LINE_HEIGHT} atFirst={index < 3}>
            {() => <File file={file} isSplit={isSplit} notes={notesOn?.(file)} link={linkTo?.(file)} />}
          </Lazy>
        </div>
      ))}
      {diff.isCut && (
        <p className="muted">
          There is more than a browser can show. <code>cairn changes</code> and <code>cairn diff</code> have it all.
        </p>
      )}
    </div>
  );
}

function File({
  file,
  isSplit,
  notes,
  link,
}: {
  file: ChangedFile;
  isSplit?: boolean;
  notes?: Notes;
  link: ReactNode;
}) {
  const [isOpen, setIsOpen] = useState(true);
  // A file that is all new or all gone has only one side.
  const hasTwoSides = Boolean(file.change.before && file.change.after);
  return (
    <section className="patch">
      <header>
        <button type="button" className="fold" aria-expanded={isOpen} onClick={() => setIsOpen(!isOpen)}>
          <Icon name="chevron" />
          <Letter file={file} />
          <span className="path">
            <FileName text={file.path} />
          </span>
        </button>
        <Tally {...file} />
        {link}
      </header>
      {isOpen && <Lines file={file} isSplit={isSplit && hasTwoSides} notes={notes} />}
    </section>
  );
}

/** The patch of a tool call, which may have several files. No line of it is left out, but for headings that say nothing new. */
export function Edit({ patch, isNamed = false }: { patch: string; isNamed?: boolean }) {
  const file = useMemo(() => {
    const path = patch.match(/^\+\+\+ (.*)$/m)?.[1] ?? "";
    const parsed = parse(path, patch, true);
    const [old, , hunk] = parsed.lines;
    if (old?.text === `--- ${path}` && hunk?.kind === "note") {
      const isAlone = parsed.lines.every((line, index) => index < 3 || line.kind !== "note");
      parsed.lines.splice(0, 3, ...(isNamed && isAlone ? [] : [{ ...old, text: path }]));
    }
    return parsed;
  }, [patch, isNamed]);
  return (
    <div className="patch edit">
      <Lines file={file} />
    </div>
  );
}
