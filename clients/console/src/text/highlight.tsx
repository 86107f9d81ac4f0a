// Colours code. Prism only finds the tokens, and the elements are made here, so no text ever becomes HTML.

import Prism from "prismjs";
import { createElement, type ReactNode } from "react";
import { inOrder, reveal } from "./Revealed";
import "prismjs/components/prism-bash";
import "prismjs/components/prism-c";
import "prismjs/components/prism-cpp";
import "prismjs/components/prism-csharp";
import "prismjs/components/prism-docker";
import "prismjs/components/prism-go";
import "prismjs/components/prism-java";
import "prismjs/components/prism-json";
import "prismjs/components/prism-jsx";
import "prismjs/components/prism-kotlin";
import "prismjs/components/prism-makefile";
import "prismjs/components/prism-python";
import "prismjs/components/prism-ruby";
import "prismjs/components/prism-rust";
import "prismjs/components/prism-sql";
import "prismjs/components/prism-toml";
import "prismjs/components/prism-typescript";
import "prismjs/components/prism-tsx";
import "prismjs/components/prism-yaml";

const BY_EXTENSION: Record<string, string> = {
  cc: "cpp",
  cjs: "js",
  cs: "csharp",
  h: "c",
  hpp: "cpp",
  mjs: "js",
  pyi: "python",
  rs: "rust",
  zsh: "bash",
};
/** Prism's patterns can be slow on made-up text, so it gets only this much at once. */
const MAX_CHARACTERS = 20_000;
const MAX_LINE_CHARACTERS = 500;

/** `name` is a file's, or a language's. */
function grammarOf(name: string): Prism.Grammar | undefined {
  const extension = name.toLowerCase().split(/[./]/).at(-1) ?? "";
  const language = Object.hasOwn(BY_EXTENSION, extension) ? String(BY_EXTENSION[extension]) : extension;
  const grammar = Object.hasOwn(Prism.languages, language) ? Prism.languages[language] : undefined;
  return typeof grammar === "object" ? grammar : undefined;
}

export function highlight(lines: string[], name: string): ReactNode[] {
  const [grammar, text] = [grammarOf(name), lines.join("\n")];
  if (!grammar || text.length > MAX_CHARACTERS || lines.some((line) => line.length > MAX_LINE_CHARACTERS))
    return lines.map(reveal);
  const painted: ReactNode[][] = [[]];
  const paint = (token: Prism.TokenStream, kind: string): void => {
    if (typeof token === "string") {
      for (const [index, part] of token.split("\n").entries()) {
        if (index > 0) painted.push([]);
        if (part)
          painted
            .at(-1)
            ?.push(kind ? createElement("span", { className: `code-${kind}` }, reveal(part)) : reveal(part));
      }
    } else if (Array.isArray(token)) {
      for (const each of token) paint(each, kind);
    } else {
      paint(token.content, token.type);
    }
  };
  paint(Prism.tokenize(text, grammar), "");
  return painted.map(inOrder);
}
