// The lines of one file's patch, unified or side by side.

import { Fragment, memo, type ReactNode, useMemo } from "react";
import { highlight } from "../text/highlight";
import { inOrder, reveal } from "../text/Revealed";
import { chunks, Lazy } from "../ui/Lazy";
import { type FilePatch, type Line, sideBySide } from "./parse";

export const LINE_HEIGHT = 20;
const CHUNK_ROWS = 50;
const SIGNS = { added: "+", removed: "−", same: "", note: "" };

type Row = (Line | undefined)[];

/** Makes lines commentable. */
export type Notes = { begin: (line: Line) => void; below: (line: Line) => ReactNode };

export function Lines({ file, isSplit = false, notes }: { file: FilePatch; isSplit?: boolean; notes?: Notes }) {
  const parts = useMemo(
    () => chunks<Row>(isSplit ? sideBySide(file.lines) : file.lines.map((line) => [line]), CHUNK_ROWS),
    [file, isSplit],
  );
  return (
    <div className={isSplit ? "lines split" : "lines"}>
      {parts.map(({ start, items }) => (
        <Lazy key={start} height={items.length * LINE_HEIGHT} atFirst={start === 0}>
          {() => <Chunk rows={items} path={file.path} notes={notes} />}
        </Lazy>
      ))}
    </div>
  );
}

const Chunk = memo(({ rows, path, notes }: { rows: Row[]; path: string; notes?: Notes }) => {
  const painted = useMemo(() => paint(rows, path), [rows, path]);
  const number = (line: Line | undefined, value: number | undefined) =>
    line && value && notes ? (
      <button
        type="button"
        className="number"
        aria-label={`Comment on line ${value}`}
        onClick={() => notes.begin(line)}
      >
        {value}
      </button>
    ) : (
      <span className="number">{value}</span>
    );
  const half = (line: Line | undefined, numbers: ReactNode) => (
    <div className={`line ${line?.kind ?? "blank"}`}>
      {numbers}
      <span className="sign">{line && SIGNS[line.kind]}</span>
      <bdo dir="ltr">{line && painted.get(line)}</bdo>
    </div>
  );
  const draw = (row: Row) => {
    const [left, right] = row;
    if (left?.kind === "note")
      return (
        <div className="line note">
          <bdo dir="ltr">{reveal(left.text)}</bdo>
        </div>
      );
    return (
      <Fragment>
        {row.length === 1 ? (
          half(
            left,
            <>
              {number(left?.after ? undefined : left, left?.before)}
              {number(left, left?.after)}
            </>,
          )
        ) : (
          <div className="pair">
            {half(left, number(left, left?.before))}
            {half(right, number(right, right?.after))}
          </div>
        )}
        {left && notes?.below(left)}
        {right && right !== left && notes?.below(right)}
      </Fragment>
    );
  };
  return <>{inOrder(rows.map(draw))}</>;
});

/** Each side is coloured by itself, so that a string or a comment can span its lines. */
function paint(rows: Row[], path: string): Map<Line, ReactNode> {
  const [all, painted] = [[...new Set(rows.flat())], new Map<Line, ReactNode>()];
  for (const changed of ["removed", "added"]) {
    const side = all.filter((line) => line?.kind === changed || line?.kind === "same") as Line[];
    const nodes = highlight(
      side.map((line) => line.text.replace(/\r$/, "")),
      path,
    );
    for (const [index, line] of side.entries()) painted.set(line, nodes[index]);
  }
  return painted;
}
