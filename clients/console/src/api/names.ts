// The API's names, and its bytes, which JSON has in base64.

import type { Checkpoint, Run } from "./types";

/** `app` for `sessions/app`. */
export function idOf(name: string): string {
  return name.slice(name.lastIndexOf("/") + 1);
}

/** The session that a checkpoint's full name is in. */
export function sessionOf(checkpoint: string): string {
  return checkpoint.split("/")[1] ?? "";
}

/** `app@3` or `salvage:7f3a`, which the API takes too. */
export function referenceTo(checkpoint: string): string {
  return checkpoint.includes("/salvages/")
    ? `salvage:${idOf(checkpoint)}`
    : `${sessionOf(checkpoint)}@${idOf(checkpoint)}`;
}

export function isSalvage(checkpoint: Checkpoint): boolean {
  return checkpoint.turn === "-1";
}

export function isUnfinished(run: Run): boolean {
  return !run.endTime;
}

/** `spending cap` for `STOP_REASON_SPENDING_CAP`, given its prefix. */
export function wordsOf(value: string, prefix: string): string {
  return value.slice(prefix.length).toLowerCase().replaceAll("_", " ");
}

/** A call that is sent twice with the same id takes effect once. */
export function newId(): string {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function fromBase64(text: string): Uint8Array<ArrayBuffer> {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

export function toBase64(bytes: Uint8Array): string {
  let binary = "";
  for (let start = 0; start < bytes.length; start += 8192)
    binary += String.fromCharCode(...bytes.subarray(start, start + 8192));
  return btoa(binary);
}

/** A file's path as text. */
export function pathText(path: string): string {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(fromBase64(path));
}

/** A path as a URL has it: as text if it is UTF-8, and otherwise in base64 after a slash, which no real one begins with. */
export function pathToUrl(path: string): string {
  return pathFromUrl(pathText(path)) === path ? pathText(path) : `/${path}`;
}

export function pathFromUrl(text: string): string {
  return /^\/([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$/.test(text)
    ? text.slice(1)
    : toBase64(new TextEncoder().encode(text));
}
