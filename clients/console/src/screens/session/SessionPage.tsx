// One session: its heading, and the tab that the URL names.

import { useMemo, useState } from "react";
import { call } from "../../api/connect";
import { LIVE_MS, useLoad } from "../../api/hooks";
import { idOf } from "../../api/names";
import type { Session } from "../../api/types";
import { useWorkspace } from "../../app/context";
import { Link, navigate, sessionUrl, useTitle } from "../../app/router";
import { useShortcuts } from "../../app/shortcuts";
import { Badge, IconButton, Tabs } from "../../ui/controls";
import { Icon } from "../../ui/Icon";
import { Await } from "../../ui/states";
import { Changes } from "./changes/Changes";
import { SessionContext, useSession } from "./context";
import { Conversation } from "./conversation/Conversation";
import { Browser } from "./files/Browser";
import { RenameDialog, ShareDialog } from "./settings";
import { Turns } from "./turns/Turns";

const TABS = [
  ["", "Conversation", Conversation],
  ["turns", "Turns", Turns],
  ["changes", "Changes", Changes],
  ["files", "Files", Browser],
] as const;

export function SessionPage({ owner, id, tab }: { owner: string; id: string; tab: string }) {
  // Naming the owner even if it is the caller keeps a shared session of the same name from being taken for this one.
  const loaded = useLoad(id, (signal) => call("GetSession", { name: id }, { owner, signal }), { every: LIVE_MS });
  useTitle(loaded.data?.session?.title || id);
  useShortcuts(
    Object.fromEntries(TABS.map(([path], index) => [index + 1, () => navigate(sessionUrl(owner, id, path))])),
  );
  return (
    <Await loaded={loaded}>
      {({ session }) => session && <Opened session={session} tab={tab} reload={loaded.reload} />}
    </Await>
  );
}

function Opened({ session, tab, reload }: { session: Session; tab: string; reload: () => void }) {
  const { caller, agents } = useWorkspace();
  const [current, , View] = TABS.find(([path]) => path === tab) ?? TABS[0];
  const harness = agents?.find((agent) => agent.name === session.agent)?.harness ?? session.harness;
  const facts = {
    session,
    id: idOf(session.name),
    owner: session.owner === caller.owner ? undefined : session.owner,
    canWrite: caller.canWrite && !session.readOnly,
    isScript: harness === "HARNESS_SHELL",
    version: [session.updateTime, session.unfinishedRuns, session.head].join(),
    reload,
  };
  // biome-ignore lint/correctness/useExhaustiveDependencies: a poll that finds nothing new must not redraw every turn.
  const open = useMemo(() => facts, [JSON.stringify(facts)]);
  const tabs = TABS.map(([path, text]) => ({
    to: sessionUrl(session.owner, session.name, path),
    text,
    isCurrent: path === current,
  }));
  return (
    <SessionContext.Provider value={open}>
      <div className="session">
        <header className="session-head">
          <Heading />
          <Tabs label="Session" tabs={tabs} />
        </header>
        <View />
      </div>
    </SessionContext.Provider>
  );
}

function Heading() {
  const { session, id, owner, canWrite } = useSession();
  const [Dialog, setDialog] = useState<typeof RenameDialog>();
  const branch = session.repository?.branch;
  return (
    <div className="heading">
      <Link to="/" className="button quiet square narrow-only" aria-label="Back to sessions">
        <Icon name="back" />
      </Link>
      <div className="texts">
        <h1 className="cut">{session.title || id}</h1>
        <p className="cut muted">
          {[owner && `${owner}'s`, id, idOf(session.agent), branch].filter(Boolean).join(" · ")}
        </p>
      </div>
      {session.readOnly && <Badge>read-only</Badge>}
      {canWrite && <IconButton icon="pencil" label="Set the title" onClick={() => setDialog(() => RenameDialog)} />}
      {canWrite && !session.sharedWithCaller && (
        <IconButton icon="people" label="Share" onClick={() => setDialog(() => ShareDialog)} />
      )}
      {Dialog && <Dialog onClose={() => setDialog(undefined)} />}
    </div>
  );
}
