import { useState } from "react";
import { call, stream } from "../../api/connect";
import { LIVE_MS, useList, useLoad } from "../../api/hooks";
import { idOf } from "../../api/names";
import type { Build, Environment } from "../../api/types";
import { useWorkspace } from "../../app/context";
import { Link, setQuery, useLocation, withQuery } from "../../app/router";
import { StateBadge } from "../../runs/status";
import { Output } from "../../text/Output";
import { Badge, Button } from "../../ui/controls";
import { duration, size, When } from "../../ui/format";
import { Empty, Problem } from "../../ui/states";
import { Table } from "../../ui/Table";
import { toastFailure } from "../../ui/Toasts";
import { Two } from "./parts";

const MAX_LOG_CHARACTERS = 1 << 20;

const urlOf = (name: string, build?: string) => withQuery("/team/environments", { name: idOf(name), build });

export function Environments() {
  const [{ caller }, { query }] = [useWorkspace(), useLocation()];
  const list = useList(
    "environments",
    100,
    (page, signal) => call("ListEnvironments", page, { signal }).then((it) => [it.environments, it.nextPageToken]),
    { every: LIVE_MS },
  );
  const chosen = query.get("name") ?? idOf(list.data?.[0]?.name ?? "");
  const build = ({ name }: Environment) =>
    call("BuildEnvironment", { name }).then(
      (it) => setQuery({ name: idOf(name), build: it.build?.number }),
      toastFailure,
    );
  return (
    <>
      <div className="filters" />
      <Table
        list={list}
        keyOf={({ name }) => name}
        empty={
          <Empty icon="tool" title="No environments">
            <p>
              Give an agent a <code>setup</code> script, and its dependencies are installed once for all of its
              sessions.
            </p>
          </Empty>
        }
        columns={[
          [
            "Agent",
            ({ name, current }) => (
              <Link data-row to={urlOf(name)}>
                <Two first={idOf(name)} second={current?.repository?.url} />
              </Link>
            ),
            "main",
          ],
          [
            "State",
            ({ current, outdated }) =>
              !current ? (
                <Badge>not built</Badge>
              ) : outdated ? (
                <Badge tone="waiting">outdated</Badge>
              ) : (
                <Badge tone="good">ready</Badge>
              ),
          ],
          ["Last build", ({ builds: [last] }) => last && <StateBadge state={last.state} />],
          ["Size", ({ current }) => current && size(current.sizeBytes), "number"],
          ["Built", ({ current }) => <When time={current?.endTime} />],
          [
            "Actions",
            (environment) =>
              caller.canWrite && (
                <Button tone="quiet" onClick={() => build(environment)}>
                  Build now
                </Button>
              ),
            "actions",
          ],
        ]}
      />
      {chosen && <Builds name={chosen} number={query.get("build")} />}
    </>
  );
}

function Builds({ name, number }: { name: string; number: string | null }) {
  const builds = useLoad(
    name,
    (signal) => call("GetEnvironment", { name }, { signal }).then((it) => it.environment?.builds ?? []),
    { every: LIVE_MS, version: `${number}` },
  );
  const shown = builds.data?.find((build) => build.number === number) ?? builds.data?.[0];
  return (
    <>
      <section className="group">
        <h2>The builds of {name}</h2>
        <Table
          list={builds}
          keyOf={(build) => build.number}
          empty={
            <Empty icon="tool" title="It has not been built yet">
              <p>Its first session will build it.</p>
            </Empty>
          }
          columns={[
            [
              "Build",
              (build) => (
                <Link to={urlOf(name, build.number)}>
                  <Two first={`Build ${build.number}`} second={build.cause} />
                </Link>
              ),
              "main",
            ],
            ["State", (build) => <StateBadge state={build.state} />],
            ["Commit", ({ repository }) => repository && <code>{repository.commit.slice(0, 10)}</code>],
            ["Took", (build) => duration(build.createTime, build.endTime), "number"],
            ["When", (build) => <When time={build.createTime} />],
          ]}
        />
      </section>
      {shown && <Log key={`${name} ${shown.number}`} build={shown} />}
    </>
  );
}

function Log({ build: { environment: name, number, error } }: { build: Build }) {
  const [text, setText] = useState("");
  const reading = useLoad("log", async (signal) => {
    let log = "";
    for await (const batch of stream("ReadBuildLog", { name, number, follow: true }, { signal })) {
      log = (log + batch.map((reply) => reply.text ?? "").join("")).slice(-MAX_LOG_CHARACTERS);
      setText(log);
    }
    return true;
  });
  return (
    <section className="group">
      <h2>The log of build {number}</h2>
      <Problem error={reading.error ?? error} />
      <Output text={text || (reading.data ? "It printed nothing." : "…")} />
    </section>
  );
}
