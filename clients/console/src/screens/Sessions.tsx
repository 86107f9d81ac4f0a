// The caller's sessions, grouped by what they need.

import { call } from "../api/connect";
import { LIVE_MS, type Listed, useList } from "../api/hooks";
import { idOf, isUnfinished } from "../api/names";
import type { Request, Run, SessionOverview } from "../api/types";
import { useWorkspace } from "../app/context";
import { Link, sessionUrl, setQuery, useLocation, useTitle } from "../app/router";
import { headingOf } from "../runs/RequestCard";
import { earlyStop } from "../runs/status";
import { unwrapShell } from "../runs/tools";
import { Revealed } from "../text/Revealed";
import { Badge } from "../ui/controls";
import { sentence, When } from "../ui/format";
import { Icon } from "../ui/Icon";
import { Await, Empty, More } from "../ui/states";

const GROUPS = { waiting: "Needs an answer", working: "Working", review: "Ready for review", recent: "Recent" };
/** Work that nobody has published or followed up for this long no longer asks for a review. */
const REVIEW_MS = 7 * 24 * 3600 * 1000;

export function needOf({ session, run, unpublishedChanges }: SessionOverview): keyof typeof GROUPS {
  if (run && isUnfinished(run)) return run.waiting ? "waiting" : "working";
  return unpublishedChanges && Date.now() - Date.parse(session?.updateTime ?? "") < REVIEW_MS ? "review" : "recent";
}

export function useSessions(text: string): Listed<SessionOverview> {
  return useList(
    "sessions",
    50,
    (page, signal) =>
      call("SearchSessions", { ...page, text }, { signal }).then((it) => [it.sessions, it.nextPageToken]),
    { every: LIVE_MS, version: text },
  );
}

export function Sessions() {
  const { sessions, caller } = useWorkspace();
  const text = useLocation().query.get("q") ?? "";
  useTitle("Sessions");
  const none = (
    <Empty icon="spark" title="No sessions yet">
      <p>A session is a conversation with an agent, and the files that it works on.</p>
      {caller.canWrite && (
        <Link to="/new" className="button primary">
          Start one
        </Link>
      )}
    </Empty>
  );
  return (
    <div className="page" data-scrolls>
      <header className="page-head">
        <h1>Sessions</h1>
        <label className="search">
          <Icon name="search" />
          <input
            data-primary
            type="search"
            aria-label="Search sessions"
            placeholder="Search"
            maxLength={60}
            value={text}
            onChange={(event) => setQuery({ q: event.target.value })}
          />
        </label>
      </header>
      {text ? <Found text={text} /> : <Groups list={sessions} none={none} />}
    </div>
  );
}

function Found({ text }: { text: string }) {
  return (
    <Groups
      list={useSessions(text)}
      none={
        <Empty icon="search" title="No session matches">
          <p>The search covers names and titles.</p>
        </Empty>
      }
    />
  );
}

function Groups({ list, none }: { list: Listed<SessionOverview>; none: JSX.Element }) {
  const group = (need: string, heading: string, all: SessionOverview[]) => {
    const members = all.filter((overview) => needOf(overview) === need);
    return (
      members.length > 0 && (
        <section key={need} className="group" aria-label={heading}>
          <h2>
            {heading}
            <span>{members.length}</span>
          </h2>
          <div className="card">
            {members.map((it) => (
              <Row key={`${it.session?.owner}/${it.session?.name}`} overview={it} />
            ))}
          </div>
        </section>
      )
    );
  };
  return (
    <Await loaded={list}>
      {(all) =>
        all.length === 0 ? (
          none
        ) : (
          <>
            {Object.entries(GROUPS).map(([need, heading]) => group(need, heading, all))}
            <More list={list} />
          </>
        )
      }
    </Await>
  );
}

function Row({ overview }: { overview: SessionOverview }) {
  const [{ session, run, published }, need] = [overview, needOf(overview)];
  const requests = useWorkspace().requests.data;
  if (!session) return null;
  const request = requests?.find((it) => it.run === run?.name && it.session === session.name);
  const stop = run && earlyStop(run);
  return (
    <Link data-row className="session-row" to={sessionUrl(session.owner, session.name)}>
      <span className={`dot ${run?.error ? "bad" : need}`} />
      <span className="texts">
        <strong className="cut">{session.title || idOf(session.name)}</strong>
        <span className="cut muted">{request ? <Revealed text={questionOf(request)} /> : newsOf(run)}</span>
      </span>
      <span className="marks">
        {session.sharedWithCaller && <Badge>from {session.owner}</Badge>}
        {run?.error && <Badge tone="bad">failed</Badge>}
        {stop && <Badge tone="waiting">{stop}</Badge>}
        {published && <Badge>published</Badge>}
      </span>
      <span className="facts">
        <When time={session.updateTime} />
        <span className="cut">
          {idOf(session.agent)} · {idOf(session.name)}
        </span>
      </span>
    </Link>
  );
}

function questionOf(request: Request): string {
  const command = request.approval?.command;
  return (command ? `Asks to run ${unwrapShell(command)}` : (request.question?.text ?? headingOf(request))).slice(
    0,
    200,
  );
}

function newsOf(run: Run | undefined): string {
  if (!run) return "No turn yet";
  if (run.error) return sentence(run.error.message);
  if (run.state === "RUN_STATE_CANCELLED") return "The last turn was cancelled";
  return isUnfinished(run)
    ? run.activity.replace(/^./, (first) => first.toUpperCase())
    : run.answer.replace(/^#+ |\*\*|`/g, "");
}
