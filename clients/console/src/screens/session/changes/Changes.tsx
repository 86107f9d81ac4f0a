// All that a session has changed since it began, to review and to publish.

import { stream } from "../../../api/connect";
import { useLoad } from "../../../api/hooks";
import { pathToUrl } from "../../../api/names";
import { Link, navigate, sessionUrl, setQuery, useLocation } from "../../../app/router";
import { Files, Letter, Summary, Tally } from "../../../diff/Files";
import { type ChangedFile, collect, type Diff } from "../../../diff/load";
import { draftKey } from "../../../runs/PromptBox";
import { FileName } from "../../../text/Revealed";
import { Button, Segments } from "../../../ui/controls";
import { count } from "../../../ui/format";
import { Icon } from "../../../ui/Icon";
import { Await, Empty } from "../../../ui/states";
import { readStored, store } from "../../../ui/stored";
import { useSession } from "../context";
import { asPrompt, useComments } from "./comments";
import { Publish } from "./Publish";

export function Changes() {
  const { session, id, owner } = useSession();
  const { head } = session;
  const loaded = useLoad<Diff>(
    id,
    async (signal) =>
      head ? collect(stream("DiffSession", { checkpoint: head }, { owner, signal })) : { files: [], isCut: false },
    { version: head },
  );
  const none = (
    <Empty icon="diff" title="Nothing has changed yet">
      <p>What the agent's finished turns change appears here, as git sees it.</p>
    </Empty>
  );
  return <Await loaded={loaded}>{(diff) => (diff.files.length === 0 ? none : <Review diff={diff} />)}</Await>;
}

function Review({ diff }: { diff: Diff }) {
  const { session, id, canWrite } = useSession();
  const view = useLocation().query.get("view") === "split" ? "split" : "unified";
  const { comments, notesOn, outdated, clear } = useComments(`comments ${session.owner}/${id}`);
  const gather = () => {
    const key = draftKey(`${session.owner}/${id}`);
    store(key, [readStored(key, ""), asPrompt(comments)].filter(Boolean).join("\n\n"));
    clear();
    navigate(sessionUrl(session.owner, id));
  };
  const linkTo = (file: ChangedFile) =>
    file.change.after && (
      <Link
        className="button quiet square"
        aria-label="Open the file"
        title="Open the file"
        to={sessionUrl(session.owner, id, "files", { path: pathToUrl(file.change.path) })}
      >
        <Icon name="file" />
      </Link>
    );
  return (
    <>
      <div className="toolbar">
        <Summary diff={diff} />
        <span className="wide-only">
          <Segments
            label="Layout"
            value={view}
            choices={[
              ["unified", "Unified"],
              ["split", "Split"],
            ]}
            onChange={(chosen) => setQuery({ view: chosen })}
          />
        </span>
        {comments.length > 0 && (
          <Button icon="comment" onClick={gather}>
            Add {count(comments.length, "comment")} to the prompt
          </Button>
        )}
        {canWrite && session.repository?.url && diff.checkpoint && <Publish checkpoint={diff.checkpoint} />}
      </div>
      <div className="panes" data-picked="true">
        <nav className="side file-list" aria-label="Changed files">
          {diff.files.map((file, index) => {
            const slash = file.path.lastIndexOf("/") + 1;
            return (
              <button
                key={file.change.path}
                type="button"
                data-row
                onClick={() => document.getElementById(`file-${index}`)?.scrollIntoView()}
              >
                <Letter file={file} />
                <span className="cut">
                  <FileName text={file.path.slice(slash)} />{" "}
                  <small>
                    <FileName text={file.path.slice(0, slash)} />
                  </small>
                </span>
                <Tally {...file} />
              </button>
            );
          })}
        </nav>
        <section className="detail" aria-label="The patch" data-scrolls>
          {outdated(diff.files)}
          <Files diff={diff} isSplit={view === "split"} notesOn={canWrite ? notesOn : undefined} linkTo={linkTo} />
        </section>
      </div>
    </>
  );
}
