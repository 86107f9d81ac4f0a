// Each view has a URL, and the URL is the only record of which view is shown.

import { type ComponentProps, type MouseEvent, useEffect, useMemo, useSyncExternalStore } from "react";
import { idOf } from "../api/names";

type Query = Record<string, string | undefined>;

function subscribe(onChange: () => void): () => void {
  addEventListener("popstate", onChange);
  return () => removeEventListener("popstate", onChange);
}

export function useLocation(): { parts: string[]; query: URLSearchParams } {
  const href = useSyncExternalStore(subscribe, () => location.href);
  return useMemo(() => {
    const url = new URL(href);
    return { parts: url.pathname.split("/").filter(Boolean), query: url.searchParams };
  }, [href]);
}

export function navigate(to: string, how: "pushState" | "replaceState" = "pushState"): void {
  history[how](null, "", to);
  dispatchEvent(new PopStateEvent("popstate"));
}

export function withQuery(path: string, query: Query): string {
  const given = Object.entries(query).flatMap(([name, value]) => (value ? [[name, value]] : []));
  const text = new URLSearchParams(given).toString().replace(/%40|%2F|%3A/g, decodeURIComponent);
  return text ? `${path}?${text}` : path;
}

/** Changes part of the current view's query, without a new entry in the history. */
export function setQuery(changes: Query): void {
  navigate(
    withQuery(location.pathname, { ...Object.fromEntries(new URLSearchParams(location.search)), ...changes }),
    "replaceState",
  );
}

export function sessionUrl(
  owner: string,
  session: string,
  tab: "" | "turns" | "changes" | "files" = "",
  query: Query = {},
): string {
  return withQuery(`/sessions/${owner}/${idOf(session)}${tab && `/${tab}`}`, query);
}

export function Link({ to, ...rest }: { to: string } & ComponentProps<"a">) {
  const onClick = (event: MouseEvent) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate(to);
  };
  return <a href={to} onClick={onClick} {...rest} />;
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · Cairn`;
  }, [title]);
}
