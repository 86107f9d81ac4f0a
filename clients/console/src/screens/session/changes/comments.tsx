// Comments on a patch's lines, which gather into the next prompt.

import { useEffect, useRef, useState } from "react";
import type { Notes } from "../../../diff/Lines";
import type { FilePatch, Line } from "../../../diff/parse";
import { FileName } from "../../../text/Revealed";
import { Badge, Button, IconButton } from "../../../ui/controls";
import { useStored } from "../../../ui/stored";

export type Comment = { path: string; line: Line; text: string; isOpen: boolean };

const isOn = (comment: Comment, path: string, line: Line) =>
  comment.path === path &&
  comment.line.before === line.before &&
  comment.line.after === line.after &&
  comment.line.text === line.text;

export function useComments(key: string) {
  const [all, setAll] = useStored<Comment[]>(key, []);
  /** The comment that was just opened. It takes the focus once, and not each time that it scrolls into view. */
  const [toFocus] = useState<{ comment?: Comment }>({});
  const notesOn = ({ path }: { path: string }): Notes => {
    const put = (line: Line, comment?: Comment) =>
      setAll([...all.filter((it) => !isOn(it, path, line)), ...(comment ? [comment] : [])]);
    const find = (line: Line) => all.find((it) => isOn(it, path, line));
    const begin = (line: Line) => {
      toFocus.comment = { path, line, text: find(line)?.text ?? "", isOpen: true };
      put(line, toFocus.comment);
    };
    const below = (line: Line) => {
      const comment = find(line);
      if (comment?.isOpen)
        return <Editor comment={comment} toFocus={toFocus} onChange={(changed) => put(line, changed)} />;
      return (
        comment && (
          <div className="comment">
            <p>{comment.text}</p>
            <IconButton icon="pencil" label="Edit the comment" onClick={() => begin(line)} />
            <IconButton icon="close" label="Remove the comment" onClick={() => put(line)} />
          </div>
        )
      );
    };
    return { begin, below };
  };
  const comments = all.filter((comment) => comment.text.trim());
  /** The comments whose lines a later turn has changed or moved. They are still sent, so they must still be shown. */
  const outdated = (files: FilePatch[]) =>
    comments
      .filter((it) => !files.some(({ path, lines }) => path === it.path && lines.some((line) => isOn(it, path, line))))
      .map(({ path, line }) => (
        <section key={JSON.stringify([path, line])} className="patch">
          <header>
            <span className="path">
              <FileName text={`${path}:${line.after ?? line.before}`} />
            </span>
            <Badge>outdated</Badge>
          </header>
          {notesOn({ path }).below(line)}
        </section>
      ));
  return { comments, notesOn, outdated, clear: () => setAll([]) };
}

function Editor({
  comment,
  toFocus,
  onChange,
}: {
  comment: Comment;
  toFocus: { comment?: Comment };
  onChange: (comment?: Comment) => void;
}) {
  const box = useRef<HTMLTextAreaElement>(null);
  useEffect(() => {
    if (toFocus.comment !== comment) return;
    box.current?.focus();
    toFocus.comment = undefined;
  });
  const finish = () => onChange(comment.text.trim() ? { ...comment, isOpen: false } : undefined);
  return (
    <div className="comment">
      <textarea
        ref={box}
        rows={2}
        aria-label="Comment"
        placeholder="What should change here?"
        value={comment.text}
        onChange={(event) => onChange({ ...comment, text: event.target.value })}
        onKeyDown={(event) => {
          if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
          event.preventDefault();
          finish();
        }}
      />
      <Button onClick={finish}>Done</Button>
    </div>
  );
}

export function asPrompt(comments: Comment[]): string {
  const inOrder = comments.toSorted(
    (a, b) =>
      a.path.localeCompare(b.path) || (a.line.after ?? a.line.before ?? 0) - (b.line.after ?? b.line.before ?? 0),
  );
  const describe = ({ path, line, text }: Comment) =>
    `${path}, ${line.after ? `line ${line.after}` : `removed line ${line.before}`}:\n> ${line.text.trim().slice(0, 200)}\n${text.trim()}`;
  return ["Address these comments on your changes.", ...inOrder.map(describe)].join("\n\n");
}
