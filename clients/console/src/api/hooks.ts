// Loading and changing the server's data from a component.

import { useCallback, useEffect, useRef, useState } from "react";
import { ApiError } from "./connect";
import { sleep, untilVisible } from "./waiting";

/** How often a live view asks again. */
export const LIVE_MS = 2_000;

/** After an error, `data` is still what was last loaded. */
export type Loaded<T> = { data?: T; error?: Error; reload: () => void };
export type Listed<T> = Loaded<T[]> & { loadMore?: () => void };

type Refresh = {
  every?: number;
  /** When this changes, the data is loaded again, and the old stays until then. */
  version?: string;
};

/** `key` says what is loaded. When it changes, the old data goes at once. */
export function useLoad<T>(
  key: string,
  load: (signal: AbortSignal) => Promise<T>,
  { every, version }: Refresh = {},
): Loaded<T> {
  const [state, setState] = useState<{ key: string; data?: T; error?: Error }>({ key });
  const [reloads, setReloads] = useState(0);
  const latest = useRef(load);
  latest.current = load;

  // biome-ignore lint/correctness/useExhaustiveDependencies: `version` and `reloads` are there to cause a load.
  useEffect(() => {
    const stop = new AbortController();
    const { signal } = stop;
    const loop = async () => {
      while (!signal.aborted) {
        try {
          const data = await latest.current(signal);
          if (!signal.aborted) setState({ key, data });
          if (!every) return;
        } catch (error) {
          if (signal.aborted) return;
          // A live view goes on after the server's own faults too, or it would stop without a sign.
          const isTransient =
            error instanceof ApiError && (error.isTransient || (!!every && error.reason === "internal"));
          setState((old) => ({
            key,
            data: isTransient && old.key === key ? old.data : undefined,
            error: error as Error,
          }));
          if (!isTransient) return;
        }
        await sleep(every ?? LIVE_MS, signal);
        await untilVisible(signal);
      }
    };
    loop();
    return () => stop.abort();
  }, [key, every, version, reloads]);

  const reload = useCallback(() => setReloads((count) => count + 1), []);
  return state.key === key ? { data: state.data, error: state.error, reload } : { reload };
}

export type PageRequest = { pageSize: number; pageToken: string };
type FetchPage<T> = (page: PageRequest, signal: AbortSignal) => Promise<[T[], string]>;

/** At least `count` items of a listing, if it has as many, and whether more follow. */
export async function fetchPages<T>(
  count: number,
  fetchPage: FetchPage<T>,
  signal: AbortSignal,
): Promise<[T[], boolean]> {
  const items: T[] = [];
  let pageToken = "";
  do {
    const [page, next] = await fetchPage({ pageSize: Math.min(count - items.length, 1000), pageToken }, signal);
    items.push(...page);
    pageToken = next;
  } while (pageToken && items.length < count);
  return [items, pageToken !== ""];
}

/** The first `count` items of a listing. `loadMore` doubles them, and is unset at the listing's end. */
export function useList<T>(
  key: string,
  count: number,
  fetchPage: FetchPage<T>,
  { every, version }: Refresh = {},
): Listed<T> {
  const [grown, setGrown] = useState({ key, count });
  const wanted = grown.key === key ? Math.max(grown.count, count) : count;
  const { data, ...rest } = useLoad(key, (signal) => fetchPages(wanted, fetchPage, signal), {
    every,
    version: `${version} ${wanted}`,
  });
  const loadMore = data?.[1] ? () => setGrown({ key, count: 2 * data[0].length }) : undefined;
  return { ...rest, data: data?.[0], loadMore };
}

export type Action = { run: (work: () => Promise<unknown>) => Promise<void>; isBusy: boolean; error?: Error };

/** Runs one change at a time, and keeps its error. */
export function useAction(): Action {
  const [state, setState] = useState<{ isBusy: boolean; error?: Error }>({ isBusy: false });
  const running = useRef(false);
  const run = async (work: () => Promise<unknown>) => {
    if (running.current) return;
    running.current = true;
    setState({ isBusy: true });
    const error = await work().then(
      () => undefined,
      (error: Error) => error,
    );
    running.current = false;
    setState({ isBusy: false, error });
  };
  return { ...state, run };
}
