// Fetches the changes between checkpoints.

import { concatenate } from "../api/connect";
import { fromBase64, pathText } from "../api/names";
import type { DiffSessionResponse, FileChange } from "../api/types";
import { type FilePatch, parse } from "./parse";

export type ChangedFile = FilePatch & { change: FileChange };
export type Diff = { files: ChangedFile[]; isCut: boolean; checkpoint?: string };

const MAX_BYTES = 16 << 20;
const MAX_FILES = 3_000;

export async function collect(replies: AsyncIterable<DiffSessionResponse[]>): Promise<Diff> {
  const found: { change: FileChange; pieces: Uint8Array[] }[] = [];
  let [bytes, isCut, checkpoint] = [0, false, undefined as string | undefined];
  for await (const batch of replies) {
    for (const { header, change, patch } of batch) {
      checkpoint ??= header?.checkpoint?.name;
      if (change) found.push({ change, pieces: [] });
      if (patch) found.at(-1)?.pieces.push(fromBase64(patch));
      bytes += ((patch?.length ?? 0) * 3) / 4;
    }
    isCut = bytes > MAX_BYTES || found.length > MAX_FILES;
    if (isCut) break;
  }
  const read = ({ change, pieces }: (typeof found)[number]) => ({
    ...parse(pathText(change.path), new TextDecoder().decode(concatenate(pieces))),
    change,
  });
  return { files: found.map(read), isCut, checkpoint };
}
