import { createContext, useContext } from "react";
import type { Session } from "../../api/types";

export type OpenSession = {
  session: Session;
  id: string;
  /** For calls about it: its owner, unless that is the caller. */
  owner: string | undefined;
  canWrite: boolean;
  isScript: boolean;
  /** Changes whenever one of its runs begins or ends, or its head moves. */
  version: string;
  reload: () => void;
};

export const SessionContext = createContext<OpenSession | undefined>(undefined);

export function useSession(): OpenSession {
  const open = useContext(SessionContext);
  if (!open) throw new Error("this view needs a session");
  return open;
}
