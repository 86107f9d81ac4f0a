import { type ComponentProps, type ReactNode, useEffect, useRef } from "react";
import { Link } from "../app/router";
import { Icon, type IconName } from "./Icon";

type ButtonProps = ComponentProps<"button"> & {
  tone?: "primary" | "danger" | "quiet";
  icon?: IconName;
  busy?: boolean;
};

export function Button({ tone, icon, busy, children, className = "", disabled, ...rest }: ButtonProps) {
  return (
    <button
      type="button"
      className={`button ${tone ?? ""} ${className}`}
      disabled={disabled || busy}
      aria-busy={busy}
      {...rest}
    >
      {busy ? <span className="spinner" /> : icon && <Icon name={icon} />}
      {children}
    </button>
  );
}

export function IconButton({ label, className = "", ...rest }: ButtonProps & { icon: IconName; label: string }) {
  return <Button tone="quiet" className={`square ${className}`} aria-label={label} title={label} {...rest} />;
}

/** One choice among a few, side by side. */
export function Segments<T extends string>({
  label,
  value,
  choices,
  onChange,
}: {
  label: string;
  value: T;
  choices: [T, string][];
  onChange: (value: T) => void;
}) {
  return (
    <fieldset className="segments" aria-label={label}>
      {choices.map(([choice, text]) => (
        <button key={choice} type="button" aria-pressed={choice === value} onClick={() => onChange(choice)}>
          {text}
        </button>
      ))}
    </fieldset>
  );
}

export function Tabs({ label, tabs }: { label: string; tabs: { to: string; text: string; isCurrent: boolean }[] }) {
  const [row, current] = [useRef<HTMLElement>(null), tabs.findIndex((tab) => tab.isCurrent)];
  // On a phone the row scrolls sideways.
  useEffect(() => {
    row.current?.children[current]?.scrollIntoView({ block: "nearest", inline: "center" });
  }, [row, current]);
  return (
    <nav ref={row} className="tabs" aria-label={label}>
      {tabs.map(({ to, text, isCurrent }) => (
        <Link key={to} to={to} aria-current={isCurrent ? "page" : undefined}>
          {text}
        </Link>
      ))}
    </nav>
  );
}

export function Field({ label, hint, children }: { label: string; hint?: string; children: ReactNode }) {
  return (
    // biome-ignore lint/a11y/noLabelWithoutControl: the control is among the children.
    <label className="field">
      <span>{label}</span>
      {children}
      {hint && <small>{hint}</small>}
    </label>
  );
}

export function Check({ label, ...rest }: { label: string } & ComponentProps<"input">) {
  return (
    <label className="check">
      <input type="checkbox" {...rest} />
      {label}
    </label>
  );
}

export type Tone = "good" | "bad" | "waiting" | "working" | "plain";

export function Badge({ tone = "plain", children }: { tone?: Tone; children: ReactNode }) {
  return <span className={`badge ${tone}`}>{children}</span>;
}

/** A link to another site. It is plain text unless it is one to a web page. */
export function Outside({ href, children }: { href: string; children: ReactNode }) {
  return /^https?:\/\//i.test(href) ? (
    <a href={href} title={href} target="_blank" rel="noopener noreferrer">
      {children}
    </a>
  ) : (
    <span title={href}>{children}</span>
  );
}
