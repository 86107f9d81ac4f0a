// Numbers and times, for people.

import { useSyncExternalStore } from "react";

const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const DOLLARS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const SMALL_DOLLARS = new Intl.NumberFormat("en", { style: "currency", currency: "USD", minimumFractionDigits: 4 });
const clock = new EventTarget();
setInterval(() => clock.dispatchEvent(new Event("tick")), 20_000);
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** The server's messages are in lower case, with no full stop. */
export function sentence(message: string): string {
  return message.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).replace(/(?<![.!?:])(?=\n[A-Z]|$)/, ".");
}

export function count(number: number | string, noun: string): string {
  return `${Number(number).toLocaleString("en")} ${noun}${Number(number) === 1 ? "" : "s"}`;
}

export function compact(number: number | string): string {
  return COMPACT.format(Number(number));
}

export function dollars(amount = 0): string {
  return (amount > 0 && amount < 0.01 ? SMALL_DOLLARS : DOLLARS).format(amount);
}

export function size(bytes: number | string): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(Number(bytes), 1)) / 10), 4);
  return `${(Number(bytes) / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(from: string | undefined, to: string | undefined): string {
  if (!from || !to) return "";
  const seconds = (Date.parse(to) - Date.parse(from)) / 1000;
  return seconds < 60
    ? `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`
    : `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

export function date(time: string): string {
  return DATE.format(new Date(time));
}

function relative(time: string): string {
  const minutes = (Date.now() - Date.parse(time)) / 60_000;
  const apart = Math.abs(minutes);
  if (apart < 1) return "just now";
  const text =
    apart < 60
      ? `${Math.floor(apart)} min`
      : apart < 48 * 60
        ? `${Math.round(apart / 60)} h`
        : `${Math.round(apart / 1440)} days`;
  return minutes > 0 ? `${text} ago` : `in ${text}`;
}

function onEachTick(onTick: () => void): () => void {
  clock.addEventListener("tick", onTick);
  return () => clock.removeEventListener("tick", onTick);
}

export function When({ time }: { time: string | undefined }) {
  const text = useSyncExternalStore(onEachTick, () => time && relative(time));
  return time ? (
    <time dateTime={time} title={date(time)}>
      {text}
    </time>
  ) : null;
}
