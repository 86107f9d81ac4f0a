// Every open request that the caller can answer.

import { idOf } from "../api/names";
import { useWorkspace } from "../app/context";
import { Link, sessionUrl, useTitle } from "../app/router";
import { RequestCard } from "../runs/RequestCard";
import { When } from "../ui/format";
import { Await, Empty, More } from "../ui/states";

export function Inbox() {
  const { requests, sessions, caller } = useWorkspace();
  useTitle(requests.data?.length ? `(${requests.data.length}) Inbox` : "Inbox");
  return (
    <div className="page inbox" data-scrolls>
      <header className="page-head">
        <h1>Inbox</h1>
      </header>
      <Await loaded={requests}>
        {(open) =>
          open.length === 0 ? (
            <Empty icon="check" title="Nothing needs you">
              <p>Approvals, questions and plans appear here while an agent waits for them.</p>
            </Empty>
          ) : (
            open.map((request) => {
              const session = sessions.data?.find(
                (it) => it.session?.name === request.session && it.session.owner === request.owner,
              )?.session;
              const about = (
                <p className="about">
                  <Link data-row className="cut" to={sessionUrl(request.owner, request.session)}>
                    {session?.title || idOf(request.session)}
                  </Link>
                  <When time={request.createTime} />
                </p>
              );
              return (
                <RequestCard
                  key={request.name}
                  request={request}
                  owner={undefined}
                  canAnswer={caller.canWrite}
                  about={about}
                />
              );
            })
          )
        }
      </Await>
      <More list={requests} />
    </div>
  );
}
