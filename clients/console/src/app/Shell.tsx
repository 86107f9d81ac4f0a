// The frame around every view, and the choice of view.

import { useState } from "react";
import { call, PAGE_KEY } from "../api/connect";
import { fetchPages, LIVE_MS, useList, useLoad } from "../api/hooks";
import { idOf } from "../api/names";
import { attached } from "../runs/PromptBox";
import { Inbox } from "../screens/Inbox";
import { NewSession } from "../screens/NewSession";
import { needOf, Sessions, useSessions } from "../screens/Sessions";
import { SessionPage } from "../screens/session/SessionPage";
import { Team } from "../screens/team/Team";
import { IconButton } from "../ui/controls";
import { Icon, type IconName } from "../ui/Icon";
import { Empty } from "../ui/states";
import { Toasts, toastFailure } from "../ui/Toasts";
import { type Caller, useWorkspace, WorkspaceContext } from "./context";
import { Link, navigate, sessionUrl, useLocation } from "./router";
import { moveFocus, ShortcutHelp, useShortcuts } from "./shortcuts";
import { toggleTheme } from "./theme";

const RECENT_SESSIONS = 12;

export function Shell({ caller, onSignedOut }: { caller: Caller; onSignedOut: () => void }) {
  const { parts } = useLocation();
  const [showsHelp, setShowsHelp] = useState(false);
  const sessions = useSessions("");
  const requests = useList(
    "requests",
    100,
    (page, signal) =>
      call("ListRequests", { ...page, includeShared: true }, { signal }).then((it) => [it.requests, it.nextPageToken]),
    { every: LIVE_MS },
  );
  const agents = useLoad(
    "agents",
    (signal) =>
      fetchPages(
        Infinity,
        (page) => call("ListAgents", page, { signal }).then((it) => [it.agents, it.nextPageToken]),
        signal,
      ),
    { every: 60_000 },
  );
  const refresh = () => {
    sessions.reload();
    requests.reload();
  };
  const signOut = async () => {
    await call("SignOut", {});
    localStorage.removeItem(PAGE_KEY);
    sessionStorage.clear();
    attached.clear();
    onSignedOut();
  };
  useShortcuts({
    n: caller.canWrite ? () => navigate("/new") : undefined,
    "g s": () => navigate("/"),
    "g i": () => navigate("/inbox"),
    "g t": () => navigate("/team"),
    "/": () => document.querySelector<HTMLElement>("main [data-primary]")?.focus(),
    j: () => moveFocus(1),
    k: () => moveFocus(-1),
    "?": () => setShowsHelp(true),
  });

  return (
    <WorkspaceContext.Provider value={{ caller, agents: agents.data?.[0], sessions, requests, refresh }}>
      <div className="shell" data-in-session={parts[0] === "sessions"}>
        <aside className="sidebar">
          <Link to="/" className="brand">
            <img src="/icon.svg" alt="" width={22} height={22} />
            Cairn
          </Link>
          <nav className="places" aria-label="Main">
            {caller.canWrite && <Place to="/new" icon="plus" label="New session" />}
            <Place to="/" icon="list" label="Sessions" />
            <Place to="/inbox" icon="inbox" label="Inbox" count={requests.data?.length} />
            <Place to="/team" icon="people" label="Team" />
          </nav>
          <Recent />
          <div className="account">
            <span className="avatar" aria-hidden="true">
              {caller.owner[0]}
            </span>
            <span className="who">
              {caller.owner}
              <small>{caller.isAdmin ? "Administrator" : caller.canWrite ? "User" : "Read-only"}</small>
            </span>
            <IconButton
              icon="keyboard"
              label="Keyboard shortcuts"
              className="wide-only"
              onClick={() => setShowsHelp(true)}
            />
            <IconButton icon="contrast" label="Switch between light and dark" onClick={toggleTheme} />
            <IconButton icon="exit" label="Sign out" onClick={() => signOut().catch(toastFailure)} />
          </div>
        </aside>
        <main>
          {sessions.error && sessions.data && (
            <output className="offline">The server cannot be reached. Trying again…</output>
          )}
          <View />
        </main>
      </div>
      {showsHelp && <ShortcutHelp onClose={() => setShowsHelp(false)} />}
      <Toasts />
    </WorkspaceContext.Provider>
  );
}

function View() {
  const [place, first, second, third] = useLocation().parts;
  const { canWrite } = useWorkspace().caller;
  if (!place) return <Sessions />;
  if (place === "new" && canWrite) return <NewSession />;
  if (place === "inbox") return <Inbox />;
  if (place === "team") return <Team tab={first ?? "runs"} />;
  if (place === "sessions" && first && second)
    return <SessionPage key={`${first}/${second}`} owner={first} id={second} tab={third ?? ""} />;
  return (
    <Empty icon="search" title="There is no such page">
      <Link to="/">Go to your sessions</Link>
    </Empty>
  );
}

function Place({ to, icon, label, count }: { to: string; icon: IconName; label: string; count?: number }) {
  const isCurrent = `/${useLocation().parts[0] ?? ""}` === to;
  return (
    <Link to={to} aria-current={isCurrent ? "page" : undefined}>
      <Icon name={icon} />
      {label}
      {count ? <span className="count">{count}</span> : null}
    </Link>
  );
}

function Recent() {
  const { sessions } = useWorkspace();
  const [, owner, id] = useLocation().parts;
  return (
    <nav className="recent-sessions" aria-label="Recent sessions">
      {sessions.data?.length ? <h2>Recent</h2> : null}
      {sessions.data?.slice(0, RECENT_SESSIONS).map(
        ({ session, ...rest }) =>
          session && (
            <Link
              key={session.owner + session.name}
              to={sessionUrl(session.owner, session.name)}
              aria-current={session.owner === owner && idOf(session.name) === id ? "page" : undefined}
            >
              <span className={`dot ${rest.run?.error ? "bad" : needOf({ session, ...rest })}`} />
              <span className="cut">{session.title || idOf(session.name)}</span>
            </Link>
          ),
      )}
    </nav>
  );
}
