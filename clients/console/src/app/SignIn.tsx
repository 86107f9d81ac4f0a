import { type FormEvent, useState } from "react";
import { ApiError, call, PAGE_KEY } from "../api/connect";
import { useAction } from "../api/hooks";
import { Button } from "../ui/controls";
import { Problem } from "../ui/states";
import { useTitle } from "./router";

export async function signIn(secret: string): Promise<void> {
  if (!/^[!-~]+$/.test(secret))
    throw new ApiError("a token is one word of plain characters; copy it again", "unauthenticated");
  localStorage.setItem(PAGE_KEY, (await call("SignIn", {}, { bearer: secret })).pageKey);
}

export function SignIn({ why, onSignedIn }: { why?: Error; onSignedIn: () => void }) {
  const [token, setToken] = useState("");
  const action = useAction();
  useTitle("Sign in");
  const submit = (event: FormEvent) => {
    event.preventDefault();
    action.run(() => signIn(token.trim()).then(onSignedIn));
  };
  return (
    <main className="alone">
      <form className="sign-in" onSubmit={submit}>
        <img src="/icon.svg" alt="" width={48} height={48} />
        <h1>Sign in to Cairn</h1>
        <p className="muted">
          Run <code>cairn console</code> and open the link that it prints, or paste your token here.
        </p>
        <input
          type="password"
          aria-label="Token"
          placeholder="cairn_…"
          autoComplete="off"
          required
          value={token}
          onChange={(event) => setToken(event.target.value)}
        />
        <Button type="submit" tone="primary" busy={action.isBusy}>
          Sign in
        </Button>
        <Problem error={action.error ?? why} />
      </form>
    </main>
  );
}
