import { useState } from "react";
import { call } from "../../api/connect";
import { useList } from "../../api/hooks";
import { idOf, wordsOf } from "../../api/names";
import type { Role, Token } from "../../api/types";
import { Badge, Button, Field } from "../../ui/controls";
import { FormDialog, type Values } from "../../ui/Dialog";
import { When } from "../../ui/format";
import { Empty } from "../../ui/states";
import { Table } from "../../ui/Table";
import { Confirm, SecretDialog, Two } from "./parts";

const DAY_MS = 24 * 3600 * 1000;

function stateOf({ revokeTime, expireTime }: Token): string {
  return revokeTime ? "revoked" : expireTime && Date.parse(expireTime) < Date.now() ? "expired" : "active";
}

export function Tokens() {
  const [isAdding, setIsAdding] = useState(false);
  const [secret, setSecret] = useState("");
  const list = useList("tokens", 1000, (page, signal) =>
    call("ListTokens", page, { signal }).then((it) => [it.tokens, it.nextPageToken]),
  );
  const add = async (value: Values) => {
    const expireTime = value("days") ? new Date(Date.now() + Number(value("days")) * DAY_MS).toISOString() : undefined;
    const token = { owner: value("owner"), role: value("role") as Role, description: value("description"), expireTime };
    setSecret((await call("CreateToken", { token })).secret);
    list.reload();
  };
  const revoke = (token: Token) =>
    stateOf(token) === "active" && (
      <Confirm
        verb="Revoke"
        title={`Revoke this token of ${token.owner}?`}
        onConfirm={() => call("RevokeToken", { name: token.name }).then(list.reload)}
      >
        Its streams, visits and browsers end at once. Its runs go on.
      </Confirm>
    );
  return (
    <>
      <div className="filters">
        <Button tone="primary" icon="plus" onClick={() => setIsAdding(true)}>
          New token
        </Button>
      </div>
      <Table
        list={{ ...list, data: list.data?.toSorted((a, b) => a.owner.localeCompare(b.owner)) }}
        keyOf={(token) => token.name}
        empty={
          <Empty icon="people" title="No tokens">
            <p>Give each person and each program one of their own.</p>
          </Empty>
        }
        columns={[
          ["Owner", (token) => <Two first={token.owner} second={token.description || idOf(token.name)} />, "main"],
          ["Role", (token) => wordsOf(token.role, "ROLE_")],
          ["State", (token) => <Badge tone={stateOf(token) === "active" ? "good" : "plain"}>{stateOf(token)}</Badge>],
          ["Made", (token) => <When time={token.createTime} />],
          ["Expires", (token) => (token.expireTime ? <When time={token.expireTime} /> : "never")],
          ["Actions", revoke, "actions"],
        ]}
      />
      {isAdding && (
        <FormDialog title="New token" verb="Make it" onClose={() => setIsAdding(false)} onSubmit={add}>
          <Field label="Owner" hint="Tokens with one owner see the same sessions">
            <input name="owner" required autoCapitalize="none" />
          </Field>
          <Field label="Role">
            <select name="role">
              <option value="ROLE_USER">User</option>
              <option value="ROLE_READ_ONLY">Read-only</option>
              <option value="ROLE_ADMIN">Administrator</option>
            </select>
          </Field>
          <Field label="Days until it expires">
            <input name="days" type="number" min={1} max={36500} placeholder="Never" />
          </Field>
          <Field label="What it is for">
            <input name="description" />
          </Field>
        </FormDialog>
      )}
      {secret && <SecretDialog title="The token's secret" secret={secret} onClose={() => setSecret("")} />}
    </>
  );
}
