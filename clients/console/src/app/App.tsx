// Signs the browser in, and then shows the console.

import { Component, type ReactNode, useEffect, useState } from "react";
import { call, PAGE_KEY, reasonOf, SIGNED_OUT } from "../api/connect";
import { useLoad } from "../api/hooks";
import { Failure } from "../ui/states";
import type { Caller } from "./context";
import { Shell } from "./Shell";
import { SignIn, signIn } from "./SignIn";

/** The code in a sign-in link. It leaves the address bar at once, so that it is in no history or bookmark. */
function takeCode(): string | null {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code) history.replaceState(null, "", location.pathname + location.search);
  return code;
}

async function findCaller(): Promise<Caller | null> {
  const code = takeCode();
  // A link that has been used may be opened again in the browser that it signed in.
  if (code) await signIn(code).catch((error) => localStorage.getItem(PAGE_KEY) ?? Promise.reject(error));
  if (!localStorage.getItem(PAGE_KEY)) return null;
  const { owner, role } = await call("GetCaller", {});
  return { owner, canWrite: role !== "ROLE_READ_ONLY", isAdmin: role === "ROLE_ADMIN" };
}

export function App() {
  const [signIns, setSignIns] = useState(0);
  const caller = useLoad(String(signIns), findCaller);
  const startAgain = () => setSignIns((count) => count + 1);

  useEffect(() => {
    const stop = new AbortController();
    const again = () => setSignIns((count) => count + 1);
    if (caller.data) addEventListener(SIGNED_OUT, again, { signal: stop.signal });
    // Another tab has signed in or out, or a new link has been pasted into this one.
    addEventListener("storage", (event) => event.key === PAGE_KEY && again(), { signal: stop.signal });
    addEventListener("hashchange", () => location.hash.startsWith("#code=") && again(), { signal: stop.signal });
    return () => stop.abort();
  }, [caller.data]);

  if (caller.data === null || reasonOf(caller.error) === "unauthenticated")
    return <SignIn why={caller.error} onSignedIn={startAgain} />;
  if (caller.error)
    return (
      <main className="alone">
        <Failure error={caller.error} retry={caller.reload} />
      </main>
    );
  return caller.data ? (
    <Boundary>
      <Shell caller={caller.data} onSignedOut={startAgain} />
    </Boundary>
  ) : null;
}

/** Shows a fault of the console's own, in place of an empty page. */
class Boundary extends Component<{ children: ReactNode }, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error) {
    return { error };
  }

  render() {
    if (!this.state.error) return this.props.children;
    return (
      <main className="alone">
        <Failure error={this.state.error} retry={() => location.reload()} />
      </main>
    );
  }
}
