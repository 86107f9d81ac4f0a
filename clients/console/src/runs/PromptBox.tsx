// The box in which a prompt is written, with its attachments.

import { type KeyboardEvent, type ReactNode, useLayoutEffect, useRef, useState } from "react";
import { ApiError } from "../api/connect";
import { newId, toBase64 } from "../api/names";
import type { Attachment } from "../api/types";
import { FileName } from "../text/Revealed";
import { IconButton } from "../ui/controls";
import { useStored } from "../ui/stored";

/** The most that any server takes. Its own limit may be lower, and it then says so. */
const MAX_ATTACHMENT_BYTES = 3 << 20;

/** Each draft's files, which outlive its view. Unlike its text, they cannot be stored across a reload. */
export const attached = new Map<string, File[]>();

export type Draft = ReturnType<typeof useDraft>;

export function draftKey(session: string): string {
  return `draft ${session}`;
}

export function useDraft(key: string) {
  const [text, setText] = useStored(key, "");
  const [files, showFiles] = useState(attached.get(key) ?? []);
  const setFiles = (next: File[]) => {
    attached.set(key, next);
    showFiles(next);
  };
  const sent = useRef({ content: "", id: "" });
  return {
    text,
    setText,
    files,
    setFiles,
    /** The same content gets the same id until the draft is cleared, so sending it again after an error runs it once. */
    idFor(content: unknown): string {
      const json = JSON.stringify(content);
      if (sent.current.content !== json) sent.current = { content: json, id: newId() };
      return sent.current.id;
    },
    async attachments(): Promise<Attachment[]> {
      if (files.reduce((bytes, file) => bytes + file.size, 0) > MAX_ATTACHMENT_BYTES) {
        throw new ApiError("the attachments have more than 3 MiB; send less", "attachments_too_large");
      }
      return Promise.all(
        files.map(async (file) => ({
          filename: file.name,
          content: toBase64(new Uint8Array(await file.arrayBuffer())),
        })),
      );
    },
    clear(): void {
      setText("");
      setFiles([]);
      sent.current = { content: "", id: "" };
    },
  };
}

type Props = {
  draft: Draft;
  placeholder: string;
  isBusy: boolean;
  /** `isLater` is set by Alt with Enter. */
  onSend: (isLater: boolean) => void;
  options?: ReactNode;
  buttons: ReactNode;
};

export function PromptBox({ draft, placeholder, isBusy, onSend, options, buttons }: Props) {
  const [box, picker] = [useRef<HTMLTextAreaElement>(null), useRef<HTMLInputElement>(null)];
  useLayoutEffect(() => {
    if (!box.current) return;
    box.current.style.height = "auto";
    box.current.style.height = `${box.current.scrollHeight}px`;
  });
  const attach = (added: FileList | null) => {
    const files = [...(added ?? [])];
    draft.setFiles([...draft.files.filter((old) => files.every((file) => file.name !== old.name)), ...files]);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    // On a phone's keyboard, Enter is the only way to begin a line.
    if (
      event.key !== "Enter" ||
      event.shiftKey ||
      event.nativeEvent.isComposing ||
      matchMedia("(pointer: coarse)").matches
    )
      return;
    event.preventDefault();
    if (draft.text.trim()) onSend(event.altKey);
  };
  return (
    <div className="prompt-box">
      <textarea
        ref={box}
        data-primary
        rows={1}
        aria-label="Prompt"
        placeholder={placeholder}
        readOnly={isBusy}
        value={draft.text}
        onChange={(event) => draft.setText(event.target.value)}
        onKeyDown={onKeyDown}
        onPaste={(event) => attach(event.clipboardData.files)}
        onDrop={(event) => {
          if (event.dataTransfer.files.length > 0) event.preventDefault();
          attach(event.dataTransfer.files);
        }}
      />
      <div className="attachments">
        {draft.files.map((file) => (
          <span key={file.name} className="chip">
            <FileName text={file.name} />
            <IconButton
              icon="close"
              label={`Remove ${file.name}`}
              onClick={() => draft.setFiles(draft.files.filter((other) => other !== file))}
            />
          </span>
        ))}
      </div>
      <footer>
        <input ref={picker} type="file" multiple hidden value="" onChange={(event) => attach(event.target.files)} />
        <IconButton icon="clip" label="Attach files" onClick={() => picker.current?.click()} />
        {options}
        <span className="buttons">{buttons}</span>
      </footer>
    </div>
  );
}
