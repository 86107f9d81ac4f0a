// What every view knows: who is signed in, and what is waiting for them.

import { createContext, useContext } from "react";
import type { Listed } from "../api/hooks";
import type { Agent, Request, SessionOverview } from "../api/types";

export type Caller = { owner: string; canWrite: boolean; isAdmin: boolean };

export type Workspace = {
  caller: Caller;
  agents: Agent[] | undefined;
  sessions: Listed<SessionOverview>;
  requests: Listed<Request>;
  /** Loads the sessions and the requests again, after a change. */
  refresh: () => void;
};

export const WorkspaceContext = createContext<Workspace | undefined>(undefined);

export function useWorkspace(): Workspace {
  const workspace = useContext(WorkspaceContext);
  if (!workspace) throw new Error("this view needs a signed-in caller");
  return workspace;
}
