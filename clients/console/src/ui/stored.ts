import { useState } from "react";

/** State that outlives its view and a reload, for as long as the tab is open. */
export function useStored<T>(key: string, initial: T): [T, (value: T) => void] {
  const [value, setValue] = useState<T>(() => readStored(key, initial));
  const set = (next: T) => {
    setValue(next);
    store(key, next);
  };
  return [value, set];
}

export function readStored<T>(key: string, initial: T): T {
  return JSON.parse(sessionStorage.getItem(key) ?? "null") ?? initial;
}

export function store(key: string, value: unknown): void {
  try {
    sessionStorage.setItem(key, JSON.stringify(value));
  } catch {
    // Storage is full. The view still has the value.
  }
}
