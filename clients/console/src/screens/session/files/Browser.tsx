// Any turn's files.

import { useState } from "react";
import { call } from "../../../api/connect";
import { useList, useLoad } from "../../../api/hooks";
import { pathFromUrl, pathText, pathToUrl, referenceTo } from "../../../api/names";
import type { File } from "../../../api/types";
import { Link, sessionUrl, setQuery, useLocation } from "../../../app/router";
import { FileName } from "../../../text/Revealed";
import { Button } from "../../../ui/controls";
import { Icon } from "../../../ui/Icon";
import { Await, Empty, More } from "../../../ui/states";
import { useSession } from "../context";
import { Download, Viewer } from "./Viewer";

export function Browser() {
  const [{ session, id, owner }, { query }] = [useSession(), useLocation()];
  const turns = useLoad(id, (signal) => call("ListCheckpoints", { parent: id }, { owner, signal }), {
    version: session.head,
  });
  const [at, path] = [
    query.get("at") ?? (session.head && referenceTo(session.head)),
    pathFromUrl(query.get("path") ?? ""),
  ];
  if (!at)
    return (
      <Empty icon="folder" title="No files yet">
        <p>They appear once the first turn has finished.</p>
      </Empty>
    );
  const kept = turns.data?.checkpoints.filter((turn) => !turn.expired).map((turn) => referenceTo(turn.name)) ?? [];
  return (
    <div className="panes" data-picked={path !== ""}>
      <nav className="side" aria-label="Files">
        <div className="spread chooser">
          <select aria-label="Turn" value={at} onChange={(event) => setQuery({ at: event.target.value })}>
            {[...new Set([...kept, at])].map((turn) => (
              <option key={turn} value={turn}>
                {turn.replace(`${id}@`, "Turn ")}
                {turn === referenceTo(session.head) ? " (head)" : ""}
              </option>
            ))}
          </select>
          <Download at={at} path="" name={`${id}.tar`} isFolder />
        </div>
        <div className="file-list">
          <Folder at={at} path="" chosen={path} />
        </div>
      </nav>
      <section className="detail" aria-label="The chosen file" data-scrolls>
        <Button className="narrow-only" icon="back" onClick={() => setQuery({ path: undefined })}>
          All files
        </Button>
        {path ? (
          <Viewer at={at} path={path} />
        ) : (
          <Empty icon="file" title="Pick a file">
            <p>Text and images are shown here, and anything can be downloaded.</p>
          </Empty>
        )}
      </section>
    </div>
  );
}

type Place = { at: string; chosen: string };

function Folder({ path, ...place }: Place & { path: string }) {
  const { owner } = useSession();
  const files = useList(
    path,
    500,
    (page, signal) =>
      call("ListFiles", { ...page, checkpoint: place.at, path }, { owner, signal }).then((it) => [
        it.files,
        it.nextPageToken,
      ]),
    { version: place.at },
  );
  const isFolder = (file: File) => Number(file.type === "FILE_TYPE_DIRECTORY");
  return (
    <Await loaded={files}>
      {(all) => (
        <>
          {all
            .toSorted((a, b) => isFolder(b) - isFolder(a))
            .map((file) => (
              <Entry key={file.path} file={file} {...place} />
            ))}
          {all.length === 0 && <small className="muted">Empty</small>}
          <More list={files} />
        </>
      )}
    </Await>
  );
}

function Entry({ file, ...place }: Place & { file: File }) {
  const [{ session, id }, { query }] = [useSession(), useLocation()];
  const [isOpen, setIsOpen] = useState(atob(place.chosen).startsWith(`${atob(file.path)}/`));
  const name = (
    <span className="cut">
      <FileName text={pathText(file.path).split("/").at(-1) ?? ""} />
    </span>
  );
  if (file.type === "FILE_TYPE_DIRECTORY") {
    return (
      <>
        <button type="button" data-row aria-expanded={isOpen} onClick={() => setIsOpen(!isOpen)}>
          <Icon name="chevron" />
          {name}
        </button>
        {isOpen && (
          <div className="children">
            <Folder path={file.path} {...place} />
          </div>
        )}
      </>
    );
  }
  const to = sessionUrl(session.owner, id, "files", { at: query.get("at") ?? undefined, path: pathToUrl(file.path) });
  return (
    <Link data-row to={to} aria-current={file.path === place.chosen ? "page" : undefined}>
      <Icon name={file.type === "FILE_TYPE_SYMLINK" ? "link" : "file"} />
      {name}
    </Link>
  );
}
