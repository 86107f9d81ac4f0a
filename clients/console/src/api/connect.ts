// Calls the server by the Connect protocol, as JSON.

import { type Calls, SERVICES, type Streams } from "./types";

/** A message as a request may give it: any field can be left out. */
export type Sparse<T> = T extends (infer Item)[]
  ? Sparse<Item>[]
  : T extends object
    ? { [K in keyof T]?: Sparse<T[K]> }
    : T;

export type Options = {
  /** Whose session the call is about, if it is not the caller's. */
  owner?: string;
  signal?: AbortSignal;
  /** A token or a code, for signing in. */
  bearer?: string;
};

type WireError = { code?: string; message?: string; details?: { debug?: { reason?: string } }[] };

/** The script's half of a sign-in. The other half is a cookie that it cannot read. */
export const PAGE_KEY = "cairn-page-key";
export const SIGNED_OUT = "cairn-signed-out";
/** A connection can die without a sign, as when a phone changes networks. */
const READ_TIMEOUT_MS = 15_000;
const PREFIX_BYTES = 5;
const END_OF_STREAM = 2;

export class ApiError extends Error {
  constructor(
    message: string,
    readonly reason: string,
    /** Whether the same call may work a moment later. */
    readonly isTransient = false,
  ) {
    super(message);
  }
}

export function reasonOf(error: unknown): string {
  return error instanceof ApiError ? error.reason : "";
}

export async function call<Name extends keyof Calls>(
  name: Name,
  request: Sparse<Calls[Name][0]>,
  options: Options = {},
): Promise<Calls[Name][1]> {
  const attempt = new AbortController();
  options.signal?.addEventListener("abort", () => attempt.abort(), { signal: attempt.signal });
  const timer = /^(Get|List|Search)/.test(name) ? setTimeout(() => attempt.abort(), READ_TIMEOUT_MS) : undefined;
  try {
    const response = await post(name, "application/json", JSON.stringify(request), {
      ...options,
      signal: attempt.signal,
    });
    return await response.json().catch(unreachable);
  } finally {
    clearTimeout(timer);
    attempt.abort();
  }
}

/** Yields the replies in batches, as they arrive, so that a burst of them is drawn once. */
export async function* stream<Name extends keyof Streams>(
  name: Name,
  request: Sparse<Streams[Name][0]>,
  options: Options = {},
): AsyncGenerator<Streams[Name][1][]> {
  const message = new TextEncoder().encode(JSON.stringify(request));
  const prefix = new DataView(new ArrayBuffer(PREFIX_BYTES));
  prefix.setUint32(1, message.length);
  const response = await post(name, "application/connect+json", new Blob([prefix, message]), options);
  const reader = (response.body ?? unreachable()).getReader();
  let unread: Uint8Array = new Uint8Array();
  try {
    for (;;) {
      unread = concatenate([unread, (await reader.read().catch(unreachable)).value ?? unreachable()]);
      const batch: Streams[Name][1][] = [];
      while (unread.length >= PREFIX_BYTES) {
        const end = PREFIX_BYTES + new DataView(unread.buffer, unread.byteOffset).getUint32(1);
        if (unread.length < end) break;
        const reply = JSON.parse(new TextDecoder().decode(unread.subarray(PREFIX_BYTES, end)));
        if (unread[0] === END_OF_STREAM) {
          yield batch;
          if (reply.error) throw failure(reply.error, options);
          return;
        }
        batch.push(reply);
        unread = unread.subarray(end);
      }
      if (batch.length > 0) yield batch;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

export function concatenate(pieces: Uint8Array[]): Uint8Array<ArrayBuffer> {
  const whole = new Uint8Array(pieces.reduce((length, piece) => length + piece.length, 0));
  let at = 0;
  for (const piece of pieces) {
    whole.set(piece, at);
    at += piece.length;
  }
  return whole;
}

async function post(name: keyof typeof SERVICES, type: string, body: BodyInit, options: Options): Promise<Response> {
  const headers = new Headers({ "content-type": type, [PAGE_KEY]: localStorage.getItem(PAGE_KEY) ?? "" });
  if (options.owner) headers.set("cairn-owner", options.owner);
  if (options.bearer) headers.set("authorization", `Bearer ${options.bearer}`);
  const path = `/cairn.v1.${SERVICES[name]}/${name}`;
  const response = await fetch(path, { method: "POST", headers, body, signal: options.signal }).catch(unreachable);
  if (response.ok) return response;
  // An error that is not in Connect's form is a proxy's.
  const error: WireError = Object(await response.json().catch(unreachable));
  throw error.details ? failure(error, options) : unreachable();
}

function failure({ code = "", message = "", details }: WireError, options: Options): ApiError {
  if (code === "unauthenticated" && !options.bearer) dispatchEvent(new Event(SIGNED_OUT));
  const reason = details?.[0]?.debug?.reason ?? code;
  return new ApiError(message, reason, code === "unavailable" || reason === "server_busy");
}

function unreachable(): never {
  throw new ApiError("the server cannot be reached; check your connection", "server_unreachable", true);
}
