// Saves rows that the page holds as CSV, so a download is what was shown and no query runs again.
import { el } from "./ui.js";

// A leading apostrophe keeps a spreadsheet from running text as a formula. A long number arrives as text, and gets none.
function cell(value) {
  let text = value === null ? "" : typeof value === "object" ? JSON.stringify(value) : String(value);
  if (typeof value === "string" && /^ *[=+\-@\t\r\n]/.test(text) && !/^-\d+(\.\d+)?$/.test(text)) text = `'${text}`;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export function saveCsv(name, columns, rows) {
  const lines = [columns, ...rows].map((row) => `${row.map(cell).join(",") || '""'}\r\n`);
  saveFile(`${name}.csv`, lines, "text/csv");
}

export function saveFile(name, parts, type) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
