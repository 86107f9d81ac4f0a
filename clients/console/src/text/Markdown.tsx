// An agent's Markdown. The parser gives tokens, and only the elements that are named here are made of them. HTML stays
// text, and an image becomes a link, so that nothing is loaded until a person asks.

import MarkdownIt from "markdown-it";
import type Token from "markdown-it/lib/token";
import { createElement, memo, type ReactNode } from "react";
import { Outside } from "../ui/controls";
import { highlight } from "./highlight";
import { Output } from "./Output";
import { inOrder } from "./Revealed";

const PARSER = new MarkdownIt({ html: false, linkify: false });
const CONTAINERS = new Set(["p", "ul", "li", "blockquote", "strong", "em", "s", "thead", "tbody", "tr", "th", "td"]);
/** Longer text is shown plain, since it is parsed again for each piece that arrives. */
const MAX_CHARACTERS = 100_000;
const MAX_DEPTH = 40;

export const Markdown = memo(({ text }: { text: string }) =>
  text.length > MAX_CHARACTERS ? (
    <Output text={text} />
  ) : (
    <div className="markdown">{build(PARSER.parse(text, {}))}</div>
  ),
);

function build(tokens: Token[]): ReactNode {
  const open: { token?: Token; children: ReactNode[] }[] = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting === 1) {
      open.push({ token, children: [] });
      continue;
    }
    const closed = token.nesting === -1 ? open.pop() : undefined;
    const siblings = open.at(-1)?.children;
    if (!closed?.token) siblings?.push(leaf(token));
    else if (open.length > MAX_DEPTH) for (const child of closed.children) siblings?.push(child);
    else siblings?.push(container(closed.token, inOrder(closed.children)));
  }
  return inOrder(open[0]?.children ?? []);
}

function container(token: Token, children: ReactNode): ReactNode {
  const { tag } = token;
  if (tag === "a") return <Outside href={token.attrGet("href") ?? ""}>{children}</Outside>;
  if (tag === "ol") return <ol start={Number(token.attrGet("start") ?? 1)}>{children}</ol>;
  if (tag === "table") return <table>{children}</table>;
  if (/^h\d$/.test(tag)) return createElement(tag <= "h2" ? "h3" : "h4", null, children);
  return CONTAINERS.has(tag) && !token.hidden ? createElement(tag, null, children) : children;
}

function leaf(token: Token): ReactNode {
  switch (token.type) {
    case "inline":
      return build(token.children ?? []);
    case "code_inline":
      return <code>{token.content}</code>;
    case "fence":
    case "code_block": {
      const lines = highlight(token.content.trimEnd().split("\n"), token.info.trim());
      return <pre>{inOrder(lines.flatMap((line) => [line, "\n"]))}</pre>;
    }
    case "image":
      return <Outside href={token.attrGet("src") ?? ""}>[image: {token.content || "no description"}]</Outside>;
    case "softbreak":
    case "hardbreak":
      return <br />;
    case "hr":
      return <hr />;
    default:
      return token.content;
  }
}
