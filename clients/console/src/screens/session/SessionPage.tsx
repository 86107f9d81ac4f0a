// One session: its heading, and the tab that the URL names.

import { useState } from "react";
import { call } from "../../api/connect";
import { LIVE_MS, useLoad } from "../../api/hooks";
import { idOf } from "../../api/names";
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

export function SessionPage({ owner: whose, id, tab }: { owner: string; id: string; tab: string }) {
  const { caller, agents } = useWorkspace();
  const owner = whose === caller.owner ? undefined : whose;
  // Naming the owner even if it is the caller keeps a shared session of the same name from being taken for this one.
  const loaded = useLoad(id, (signal) => call("GetSession", { name: id }, { owner: whose, signal }), {
    every: LIVE_MS,
  });
  const [current, , View] = TABS.find(([path]) => path === tab) ?? TABS[0];
  useTitle(loaded.data?.session?.title || id);
  useShortcuts(
    Object.fromEntries(TABS.map(([path], index) => [index + 1, () => navigate(sessionUrl(whose, id, path))])),
  );
  return (
    <Await loaded={loaded}>
      {({ session }) => {
        if (!session) return null;
        const harness = agents?.find((agent) => agent.name === session.agent)?.harness ?? session.harness;
        const version = [session.updateTime, session.unfinishedRuns, session.head].join();
        const canWrite = caller.canWrite && !session.readOnly;
        return (
          <SessionContext.Provider
            value={{
              session,
              id,
              owner,
              canWrite,
              isScript: harness === "HARNESS_SHELL",
              version,
              reload: loaded.reload,
            }}
          >
            <div className="session">
              <header className="session-head">
                <Heading />
                <Tabs
                  label="Session"
                  tabs={TABS.map(([path, text]) => ({
                    to: sessionUrl(whose, id, path),
                    text,
                    isCurrent: path === current,
                  }))}
                />
              </header>
              <View />
            </div>
          </SessionContext.Provider>
        );
      }}
    </Await>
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
