// What a view shows when it has nothing else: loading, empty, or failed.

import type { ReactNode } from "react";
import { reasonOf } from "../api/connect";
import type { Listed, Loaded } from "../api/hooks";
import { Button } from "./controls";
import { sentence } from "./format";
import { Icon, type IconName } from "./Icon";

export function Empty({ icon, title, children }: { icon: IconName; title: string; children?: ReactNode }) {
  return (
    <div className="empty">
      <span className="emblem">
        <Icon name={icon} />
      </span>
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Failure({ error, retry }: { error: Error; retry: () => void }) {
  const isMissing = /not_found|expired/.test(reasonOf(error));
  return (
    <Empty icon={isMissing ? "search" : "alert"} title={isMissing ? "This is not there" : "This could not be loaded"}>
      <p role="alert">{sentence(error.message)}</p>
      <Button onClick={retry}>Try again</Button>
    </Empty>
  );
}

/** The error of a change, beside the control that asked for it. */
export function Problem({ error }: { error?: { message: string } }) {
  return error ? (
    <p className="problem" role="alert">
      <Icon name="alert" />
      <span>{sentence(error.message)}</span>
    </p>
  ) : null;
}

export function Loading() {
  return (
    <output className="skeleton" aria-label="Loading">
      <i />
      <i />
      <i />
    </output>
  );
}

export function Await<T>({ loaded, children }: { loaded: Loaded<T>; children: (data: T) => ReactNode }) {
  if (loaded.data !== undefined) return <>{children(loaded.data)}</>;
  return loaded.error ? <Failure error={loaded.error} retry={loaded.reload} /> : <Loading />;
}

export function More({ list, children = "Show more" }: { list: Listed<unknown>; children?: string }) {
  return list.loadMore ? (
    <Button className="more" onClick={list.loadMore}>
      {children}
    </Button>
  ) : null;
}
