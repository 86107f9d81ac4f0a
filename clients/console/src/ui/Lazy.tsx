// Long lists are drawn in chunks, and only the chunks near the screen have elements.

import { type ReactNode, type RefObject, useEffect, useRef, useState } from "react";

/** Whether the element is within two screens of what its pane shows. A pane that scrolls has `data-scrolls`. */
export function useIsNear(element: RefObject<HTMLElement>, atFirst = false): boolean {
  const [isNear, setIsNear] = useState(atFirst);
  useEffect(() => {
    if (!element.current) return;
    const observer = new IntersectionObserver((entries) => setIsNear(entries.at(-1)?.isIntersecting ?? false), {
      root: element.current.closest("[data-scrolls]"),
      rootMargin: "200% 0px",
    });
    observer.observe(element.current);
    return () => observer.disconnect();
  }, [element]);
  return isNear;
}

/** `height` is a guess, until the content has been drawn once. */
export function Lazy({
  height,
  atFirst,
  isPinned,
  children,
}: {
  height: number;
  atFirst?: boolean;
  isPinned?: boolean;
  children: () => ReactNode;
}) {
  const [element, measured] = [useRef<HTMLDivElement>(null), useRef(0)];
  const isDrawn = useIsNear(element, atFirst) || isPinned;
  if (!isDrawn && element.current?.hasChildNodes()) measured.current = element.current.offsetHeight;
  return (
    <div ref={element} style={isDrawn ? undefined : { height: measured.current || height }}>
      {isDrawn && children()}
    </div>
  );
}

export function chunks<T>(items: T[], size: number): { start: number; items: T[] }[] {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, index) => ({
    start: index * size,
    items: items.slice(index * size, (index + 1) * size),
  }));
}
