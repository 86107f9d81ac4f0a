// One run: its prompt, what the agent did, and how it ended.

import { memo, useEffect, useRef, useState } from "react";
import { call } from "../../../api/connect";
import { follow } from "../../../api/follow";
import { idOf, isUnfinished, referenceTo } from "../../../api/names";
import type { Phase, Run } from "../../../api/types";
import { limitTo } from "../../../api/waiting";
import { Link, sessionUrl } from "../../../app/router";
import { earlyStop } from "../../../runs/status";
import { Markdown } from "../../../text/Markdown";
import { Output } from "../../../text/Output";
import { Badge, Button } from "../../../ui/controls";
import { count, dollars, duration, When } from "../../../ui/format";
import { useIsNear } from "../../../ui/Lazy";
import { Problem } from "../../../ui/states";
import { toastFailure } from "../../../ui/Toasts";
import { useSession } from "../context";
import { Items } from "./Items";
import { Transcript } from "./transcript";

const PHASES: Partial<Record<Phase, string>> = {
  PHASE_QUEUED: "Queued",
  PHASE_STARTING: "Starting a sandbox",
  PHASE_RESTORING: "Restoring the files",
  PHASE_PREPARING: "Preparing",
  PHASE_CAPTURING: "Saving the turn",
  PHASE_WAITING: "Waiting for an answer",
};
/** Finished runs are read a few at a time, which leaves connections for the live one and for calls. */
const replaying = limitTo(2);

/** Reads the run's events while it is live or near the screen, and goes on from where it stopped. */
function useTranscript(run: Run, isWanted: boolean) {
  const { owner, reload } = useSession();
  const [transcript] = useState(() => new Transcript());
  const [, setCursor] = useState(0);
  const [isLost, setIsLost] = useState(false);
  const [error, setError] = useState<Error>();
  const [wasLive] = useState(isUnfinished(run));
  useEffect(() => {
    if (!isWanted || transcript.ended) return;
    const stop = new AbortController();
    const onEvents: Parameters<typeof follow>[1]["onEvents"] = (events) => {
      for (const event of events) transcript.add(event);
      setCursor(transcript.cursor);
      if (wasLive && transcript.ended) reload();
    };
    const read = () =>
      follow(run.name, { owner, signal: stop.signal, after: transcript.cursor, onEvents, onConnection: setIsLost });
    (wasLive ? read() : replaying(read)).catch(setError);
    return () => stop.abort();
  }, [run.name, owner, isWanted, wasLive, transcript, reload]);
  return { transcript, isLost, error, isReady: wasLive || Boolean(transcript.ended) };
}

/** `linked` is set if the URL names this run: to one of its events, or to 0. */
type Props = { run: Run; isRewound: boolean; linked?: number };

/** Each load makes new objects of all the runs, though few have changed. */
export const Exchange = memo(OneExchange, (old, next) => JSON.stringify(old) === JSON.stringify(next));

function OneExchange({ run: listed, isRewound, linked }: Props) {
  const [{ isScript }, element] = [useSession(), useRef<HTMLElement>(null)];
  const isNear = useIsNear(element);
  const { transcript, isLost, error, isReady } = useTranscript(
    listed,
    isNear || isUnfinished(listed) || linked !== undefined,
  );
  const run = isUnfinished(listed) ? (transcript.ended ?? listed) : listed;
  useEffect(() => {
    if (linked === 0) element.current?.scrollIntoView();
  }, [linked, element]);
  return (
    <article ref={element} className={isRewound ? "exchange rewound" : "exchange"}>
      <Prompt run={run} />
      {isReady ? (
        <Items thread={transcript.main} run={idOf(run.name)} isLive={isUnfinished(run)} linked={linked ?? 0} />
      ) : (
        run.answer && (
          <div className="entry">{isScript ? <Output text={run.answer} /> : <Markdown text={run.answer} />}</div>
        )
      )}
      {run.structuredOutput && <Output text={run.structuredOutput} />}
      <Problem error={error} />
      {isUnfinished(run) ? (
        <output className="ending">
          <span className={`dot ${transcript.phase === "PHASE_WAITING" ? "waiting" : "working"}`} />
          {isLost ? "Reconnecting" : (PHASES[transcript.phase] ?? "Working")}
        </output>
      ) : (
        <Ending run={run} isRewound={isRewound} />
      )}
    </article>
  );
}

function Prompt({ run }: { run: Run }) {
  const { owner, isScript } = useSession();
  const [whole, setWhole] = useState<string>();
  const showAll = () =>
    call("GetRun", { name: run.name }, { owner }).then((it) => setWhole(it.run?.prompt), toastFailure);
  return (
    <div className="said">
      <small>
        {run.author && `${run.author} · `}
        <When time={run.createTime} />
      </small>
      <p className={isScript ? "code" : ""}>{whole ?? (run.prompt || "Compact the conversation")}</p>
      {run.promptTruncated && !whole && (
        <Button tone="quiet" onClick={showAll}>
          Show all
        </Button>
      )}
    </div>
  );
}

function Ending({ run, isRewound }: { run: Run; isRewound: boolean }) {
  const { session } = useSession();
  const [{ checkpoint, salvage, usage }, stop] = [run, earlyStop(run)];
  const toTurn = (name: string) => sessionUrl(session.owner, session.name, "turns", { at: referenceTo(name) });
  const facts = [usage?.costUsd ? dollars(usage.costUsd) : "", duration(run.startTime, run.endTime)].filter(Boolean);
  return (
    <>
      <Problem error={run.error} />
      <footer className="ending">
        {checkpoint && (
          <Link to={toTurn(checkpoint.name)}>
            Turn {checkpoint.turn} · {count(checkpoint.changedFiles, "file")} changed
          </Link>
        )}
        {run.error && <Badge tone="bad">failed: {run.error.reason}</Badge>}
        {salvage?.checkpoint && (
          <Link to={toTurn(salvage.checkpoint.name)}>Its work was saved. Look at it, or recover it</Link>
        )}
        {run.state === "RUN_STATE_CANCELLED" && <Badge>cancelled</Badge>}
        {stop && <Badge tone="waiting">{stop}</Badge>}
        {isRewound && <Badge>rewound</Badge>}
        <span>{facts.join(" · ")}</span>
      </footer>
    </>
  );
}
