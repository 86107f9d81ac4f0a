// One file. An image is drawn from its bytes by an `img`, in which even an SVG runs nothing and loads nothing. All else,
// HTML too, is shown as text.

import { type ReactNode, useMemo } from "react";
import { ApiError, call, concatenate, stream } from "../../../api/connect";
import { useAction, useLoad } from "../../../api/hooks";
import { fromBase64, pathText, toBase64 } from "../../../api/names";
import { LINE_HEIGHT } from "../../../diff/Lines";
import { highlight } from "../../../text/highlight";
import { FileName, inOrder } from "../../../text/Revealed";
import { IconButton } from "../../../ui/controls";
import { size } from "../../../ui/format";
import { chunks, Lazy } from "../../../ui/Lazy";
import { Await, Empty } from "../../../ui/states";
import { toastFailure } from "../../../ui/Toasts";
import { useSession } from "../context";

const IMAGES = new Map(
  Object.entries({ png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp", avif: "avif", svg: "svg+xml" }),
);
const [MAX_TEXT_BYTES, MAX_IMAGE_BYTES, MAX_DOWNLOAD_BYTES] = [2 << 20, 16 << 20, 1 << 30];
const CHUNK_LINES = 200;

async function read(replies: AsyncIterable<{ data?: string }[]>): Promise<Uint8Array<ArrayBuffer>[]> {
  const pieces = [];
  let bytes = 0;
  for await (const batch of replies) {
    for (const piece of batch.map((reply) => fromBase64(reply.data ?? ""))) {
      pieces.push(piece);
      bytes += piece.length;
    }
    if (bytes > MAX_DOWNLOAD_BYTES)
      throw new ApiError("a browser downloads at most 1 GiB; use `cairn export`", "checkpoint_too_large");
  }
  return pieces;
}

export function Viewer({ at, path }: { at: string; path: string }) {
  const [{ owner }, name] = [useSession(), pathText(path)];
  const image = IMAGES.get(name.toLowerCase().split(".").at(-1) ?? "");
  const limit = image ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES;
  const loaded = useLoad(`${at} ${path}`, async (signal) => {
    const entry = (await call("ListFiles", { checkpoint: at, path, pageSize: 1 }, { owner, signal })).files.find(
      (file) => file.path === path,
    );
    const replies = () => stream("ReadFile", { checkpoint: at, path, length: String(limit) }, { owner, signal });
    return { entry, bytes: entry?.type === "FILE_TYPE_FILE" ? concatenate(await read(replies())) : undefined };
  });
  return (
    <Await loaded={loaded}>
      {({ entry, bytes }) => {
        const isCut = Number(entry?.sizeBytes) > limit;
        const isText = bytes && !bytes.includes(0);
        return (
          <section className="patch">
            <header>
              <span className="path">
                <FileName text={name} />
              </span>
              {bytes && (
                <>
                  <small>{size(entry?.sizeBytes ?? 0)}</small>
                  <Download at={at} path={path} name={name.split("/").at(-1) ?? ""} />
                </>
              )}
            </header>
            {bytes && image && !isCut && (
              <div className="picture">
                <img alt={name} src={`data:image/${image};base64,${toBase64(bytes)}`} />
              </div>
            )}
            {isText && <Source bytes={bytes} name={name} />}
            {isText && isCut && <p className="note">Only the first {size(limit)} are shown.</p>}
            {bytes && !isText && (!image || isCut) && (
              <Empty icon="file" title="This file cannot be shown">
                <p>Download it to open it.</p>
              </Empty>
            )}
            {entry?.linkTarget && (
              <p className="note">
                A link to{" "}
                <code>
                  <FileName text={pathText(entry.linkTarget)} />
                </code>
              </p>
            )}
            {!bytes && !entry?.linkTarget && <p className="note">This is not a file.</p>}
          </section>
        );
      }}
    </Await>
  );
}

function Source({ bytes, name }: { bytes: Uint8Array; name: string }) {
  const parts = useMemo(
    () =>
      chunks(
        new TextDecoder()
          .decode(bytes)
          .replace(/\r?\n$/, "")
          .split(/\r?\n/),
        CHUNK_LINES,
      ),
    [bytes],
  );
  return (
    <div className="lines">
      {parts.map(({ start, items }) => (
        <Lazy key={start} height={items.length * LINE_HEIGHT} atFirst={start === 0}>
          {() => <Chunk start={start} lines={items} name={name} />}
        </Lazy>
      ))}
    </div>
  );
}

function Chunk({ start, lines, name }: { start: number; lines: string[]; name: string }) {
  const draw = (line: ReactNode, index: number) => (
    <div className="line">
      <span className="number">{start + index + 1}</span>
      <span className="sign" />
      <bdo dir="ltr">{line}</bdo>
    </div>
  );
  const painted = useMemo(() => highlight(lines, name), [lines, name]);
  return <>{inOrder(painted.map(draw))}</>;
}

export function Download({ at, path, name, isFolder }: { at: string; path: string; name: string; isFolder?: boolean }) {
  const [{ owner }, action] = [useSession(), useAction()];
  const download = async () => {
    const pieces = await read(stream(isFolder ? "ExportCheckpoint" : "ReadFile", { checkpoint: at, path }, { owner }));
    // With this type, a browser saves the file and never shows it.
    const href = URL.createObjectURL(new Blob(pieces, { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return (
    <IconButton
      icon="download"
      label={isFolder ? "Download all files" : "Download"}
      busy={action.isBusy}
      onClick={() => action.run(() => download().catch(toastFailure))}
    />
  );
}
