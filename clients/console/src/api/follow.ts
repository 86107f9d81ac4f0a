// Streams a run's events, each once and in order, across lost connections.

import { ApiError, stream } from "./connect";
import type { Event } from "./types";
import { sleep, untilVisible } from "./waiting";

/** A connection can die without a sign, so one that has been silent for this long is made again. */
const SILENCE_MS = 45_000;
const LONGEST_RETRY_MS = 3_000;

export type Follower = {
  owner: string | undefined;
  signal: AbortSignal;
  /** The sequence number of the last event that the follower already has. */
  after: number;
  onEvents: (events: Event[]) => void;
  onConnection: (isLost: boolean) => void;
};

/** Returns after the run's last event, or once it is aborted. */
export async function follow(run: string, { owner, signal, after, onEvents, onConnection }: Follower): Promise<void> {
  let [cursor, failures] = [after, 0];
  while (!signal.aborted) {
    await untilVisible(signal);
    const attempt = new AbortController();
    const drop = () => attempt.abort();
    signal.addEventListener("abort", drop, { signal: attempt.signal });
    // Over HTTP/1.1 all of a browser's tabs share six connections, so a hidden one gives its own up.
    document.addEventListener("visibilitychange", drop, { signal: attempt.signal });
    let silence = setTimeout(drop, SILENCE_MS);
    const lasting = setTimeout(() => onConnection(false), LONGEST_RETRY_MS);
    try {
      for await (const batch of stream(
        "WatchRun",
        { name: run, afterSequence: String(cursor) },
        { owner, signal: attempt.signal },
      )) {
        const events = batch.flatMap((reply) => reply.event ?? []);
        if (signal.aborted) return;
        clearTimeout(silence);
        silence = setTimeout(drop, SILENCE_MS);
        if (events.length === 0) continue;
        [cursor, failures] = [Number(events.at(-1)?.sequence), 0];
        onConnection(false);
        onEvents(events);
      }
      return;
    } catch (error) {
      if (attempt.signal.aborted) continue;
      if (!(error instanceof ApiError && error.isTransient)) throw error;
      onConnection(true);
    } finally {
      clearTimeout(silence);
      clearTimeout(lasting);
      drop();
    }
    await sleep(Math.min(200 * 2 ** failures++, LONGEST_RETRY_MS), signal);
  }
}
