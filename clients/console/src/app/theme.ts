// Light or dark: the system's, until the user chooses.

const KEY = "cairn-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
system.addEventListener("change", applyTheme);

export function applyTheme(): void {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
}

export function toggleTheme(): void {
  localStorage.setItem(KEY, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
}
