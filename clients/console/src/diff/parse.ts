// Reads unified diffs.

export type Line = { kind: "added" | "removed" | "same" | "note"; text: string; before?: number; after?: number };
export type FilePatch = { path: string; lines: Line[]; added: number; removed: number };

const HUNK = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/;

/**
 * A patch of one file. Lines outside its hunks are kept as notes if `keepsHeaders`, as they must be for one that is to be
 * approved. Otherwise only those are kept that say something new, such as a change of mode.
 */
export function parse(path: string, patch: string, keepsHeaders = false): FilePatch {
  const file: FilePatch = { path, lines: [], added: 0, removed: 0 };
  let [before, after, left] = [0, 0, 0];
  for (const line of patch.replace(/\n$/, "").split("\n")) {
    const hunk = line.startsWith("@@") ? line.match(HUNK) : null;
    const [sign, text] = [line[0], line.slice(1)];
    if (hunk) {
      [before, after, left] = [Number(hunk[1]), Number(hunk[3]), Number(hunk[2] ?? 1) + Number(hunk[4] ?? 1)];
      file.lines.push({ kind: "note", text: line });
    } else if (left > 0 && sign === " ") {
      file.lines.push({ kind: "same", text, before: before++, after: after++ });
      left -= 2;
    } else if (left > 0 && sign === "+") {
      file.lines.push({ kind: "added", text, after: after++ });
      [file.added, left] = [file.added + 1, left - 1];
    } else if (left > 0 && sign === "-") {
      file.lines.push({ kind: "removed", text, before: before++ });
      [file.removed, left] = [file.removed + 1, left - 1];
    } else if (!keepsHeaders && /^(GIT binary patch|Binary files)/.test(line)) {
      file.lines.push({ kind: "note", text: "This file is not text, or is too large to compare by lines." });
      break;
    } else if (keepsHeaders || /^(\\|old mode|new mode|rename from)/.test(line)) {
      file.lines.push({ kind: "note", text: line });
    }
  }
  return file;
}

/** Puts each run of removed lines beside the added lines that follow it. */
export function sideBySide(lines: Line[]): [Line | undefined, Line | undefined][] {
  const rows: [Line | undefined, Line | undefined][] = [];
  let unpaired = 0;
  for (const line of lines) {
    const partner = line.kind === "added" && unpaired < rows.length ? rows[unpaired++] : undefined;
    if (partner) partner[1] = line;
    else rows.push([line.kind === "added" ? undefined : line, line.kind === "removed" ? undefined : line]);
    if (!partner && line.kind !== "removed") unpaired = rows.length;
  }
  return rows;
}
