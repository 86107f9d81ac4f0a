// Loads the turns of a session, and of the sessions that are related to it by forks.

import { useMemo } from "react";
import { call } from "../../../api/connect";
import { fetchPages, type Loaded, useLoad } from "../../../api/hooks";
import { idOf } from "../../../api/names";
import type { Checkpoint, Run } from "../../../api/types";
import { limitTo } from "../../../api/waiting";
import { useSession } from "../context";

/** How many of each session's newest turns are drawn. */
const MAX_TURNS = 2_000;

export type Family = {
  checkpoints: Checkpoint[];
  heads: Set<string>;
  /** The run that made each checkpoint or salvage. These come a moment after the checkpoints. */
  runs: Map<string, Run>;
};

export function useFamily(): Loaded<Family> {
  const { session, id, owner, version } = useSession();
  const ofEach = async <T>(names: string[], load: (parent: string) => Promise<[T[], boolean]>) => {
    const loading = limitTo(2);
    return (await Promise.all(names.map((name) => loading(() => load(name))))).flatMap(([items]) => items);
  };
  const turns = useLoad(
    id,
    async (signal) => {
      const { sessions } = await call("SearchSessions", { familyOf: id }, { owner, signal });
      const members = [session, ...sessions.flatMap((it) => it.session ?? []).filter((it) => it.name !== session.name)];
      const names = members.map((member) => idOf(member.name));
      const checkpoints = await ofEach(names, (parent) =>
        fetchPages(
          MAX_TURNS,
          (page) =>
            call("ListCheckpoints", { ...page, parent }, { owner, signal }).then((it) => [
              it.checkpoints,
              it.nextPageToken,
            ]),
          signal,
        ),
      );
      return { names, checkpoints, heads: new Set(members.map((member) => member.head)) };
    },
    { version },
  );
  const names = turns.data?.names ?? [];
  const runs = useLoad(
    id,
    (signal) =>
      ofEach(names, (parent) =>
        fetchPages(
          MAX_TURNS,
          (page) => call("ListRuns", { ...page, parent }, { owner, signal }).then((it) => [it.runs, it.nextPageToken]),
          signal,
        ),
      ),
    { version: `${version} ${names}` },
  );

  const data = useMemo(() => {
    const made = (runs.data ?? []).flatMap((run) =>
      [run.checkpoint, run.salvage?.checkpoint].flatMap((it) => (it ? [[it, run] as const] : [])),
    );
    const salvages = made.flatMap(([checkpoint, run]) => (run.salvage ? [checkpoint] : []));
    return (
      turns.data && {
        ...turns.data,
        checkpoints: [...turns.data.checkpoints, ...salvages],
        runs: new Map(made.map(([it, run]) => [it.name, run])),
      }
    );
  }, [turns.data, runs.data]);
  return { ...turns, data };
}
