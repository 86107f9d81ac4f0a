import { useEffect, useRef } from "react";
import { call } from "../../../api/connect";
import { useList, useLoad } from "../../../api/hooks";
import { isUnfinished, referenceTo, sessionOf } from "../../../api/names";
import type { Checkpoint, Run } from "../../../api/types";
import { Link, sessionUrl, useLocation } from "../../../app/router";
import { Icon } from "../../../ui/Icon";
import { Await, More } from "../../../ui/states";
import { useSession } from "../context";
import { describeOrigin, lineTo } from "../turns/tree";
import { Composer, Queue } from "./Composer";
import { Exchange } from "./Exchange";

const FIRST_RUNS = 20;

export function Conversation() {
  const [{ session, id, owner, canWrite, version }, { query }] = [useSession(), useLocation()];
  const scroller = useRef<HTMLDivElement>(null);
  const runs = useList(
    id,
    FIRST_RUNS + session.unfinishedRuns,
    (page, signal) =>
      call("ListRuns", { ...page, parent: id }, { owner, signal }).then((it) => [it.runs, it.nextPageToken]),
    { version },
  );
  const checkpoints =
    useLoad(id, (signal) => call("ListCheckpoints", { parent: id }, { owner, signal }), { version: session.head }).data
      ?.checkpoints ?? [];

  const linkedRun = `runs/${query.get("run")}`;
  const seekLinked = query.has("run") && !runs.data?.some((run) => run.name === linkedRun) ? runs.loadMore : undefined;
  // biome-ignore lint/correctness/useExhaustiveDependencies: once for each load, until the run is among them.
  useEffect(() => seekLinked?.(), [runs.data, linkedRun]);

  const oldestFirst = runs.data?.toReversed() ?? [];
  const [live, ...queued] = oldestFirst.filter(isUnfinished);
  const [known, line] = [new Set(checkpoints.map((it) => it.name)), lineTo(session.head, checkpoints)];
  const isRewound = ({ checkpoint }: Run) =>
    known.has(session.head) && known.has(checkpoint?.name ?? "") && !line.has(checkpoint?.name ?? "");
  // A prompt that was taken out of the queue never was part of the conversation.
  const shown = oldestFirst.filter((run) => run === live || (!isUnfinished(run) && (run.startTime || run.error)));
  const start = checkpoints.at(-1);

  return (
    <>
      <div ref={scroller} className="conversation" data-scrolls>
        <div className="column">
          <Await loaded={runs}>
            {() => (
              <>
                <More list={runs}>Show earlier turns</More>
                {!runs.loadMore && start?.turn === "0" && <Start checkpoint={start} />}
                {shown.map((run) => (
                  <Exchange
                    key={run.name}
                    run={run}
                    isRewound={isRewound(run)}
                    linked={run.name === linkedRun ? Number(query.get("event")) : undefined}
                  />
                ))}
              </>
            )}
          </Await>
        </div>
      </div>
      <div className="composer column">
        {!canWrite && <Queue runs={queued} />}
        {/* Until the runs are known, a steer would be taken for the next prompt. */}
        {canWrite && runs.data && (
          <Composer live={live} queued={queued} onSent={() => scroller.current?.scrollTo({ top: 0 })} />
        )}
      </div>
    </>
  );
}

function Start({ checkpoint }: { checkpoint: Checkpoint }) {
  const { session } = useSession();
  const { parent } = checkpoint;
  return (
    <p className="note start">
      <Icon name="fork" />
      {checkpoint.origin === "ORIGIN_FORK" ? (
        <span>
          Forked from{" "}
          <Link to={sessionUrl(session.owner, sessionOf(parent), "turns", { at: referenceTo(parent) })}>
            {referenceTo(parent)}
          </Link>
        </span>
      ) : (
        describeOrigin(checkpoint)
      )}
    </p>
  );
}
