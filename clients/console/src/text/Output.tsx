// What a program printed.

const MAX_CHARACTERS = 200_000;
// biome-ignore lint/suspicious/noControlCharactersInRegex: it finds a terminal's colours and cursor moves.
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function Output({ text, className = "" }: { text: string; className?: string }) {
  const note = text.length > MAX_CHARACTERS ? "… (only the end is shown)\n" : "";
  return (
    <pre className={`output ${className}`}>
      {note + text.slice(-MAX_CHARACTERS).replace(TERMINAL_CODES, "").trimEnd()}
    </pre>
  );
}
