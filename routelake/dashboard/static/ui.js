// Elements and formats. Text enters the page only as text nodes and attribute values, never as markup.
import { encode } from "./state.js";

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export const link = (state, ...children) => el("a", { href: encode(state) }, ...children);
// A number leads to what it counts. Where there is nothing to count, it is plain text.
export const linkIf = (exists, state, text) => (exists ? link(state, text) : text);
export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const blank = (title, ...children) => el("div", { class: "blank" }, el("h1", {}, title), el("p", {}, ...children));
export const warnings = (texts) => texts.map((text) => el("p", { class: "trouble" }, text));
export const leftOut = (unreadable) => warnings(Object.entries(unreadable).map(([run, cause]) => `Run “${run}” is left out: ${cause}`));

const format = (options) => {
  const formatter = new Intl.NumberFormat("en-US", options);
  return (value) => (value === null || value === undefined || Number.isNaN(value) ? "–" : formatter.format(value));
};
export const whole = format({ maximumFractionDigits: 0 });
export const plain = format({ useGrouping: false });
export const compact = format({ notation: "compact", maximumSignificantDigits: 3 });
const twoPlaces = format({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
// Only zero is shown as 0.00.
export const decimal = (value) => (value && Math.abs(value) < 0.01 ? value.toPrecision(1) : twoPlaces(value));
// Rounded down: a coverage of 100% means that nothing is missing.
export const percent = format({ style: "percent", maximumFractionDigits: 2, roundingMode: "floor" });
export const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
export const stepsText = (first, last) => (String(first) === String(last) ? `step ${first}` : `steps ${first} to ${last}`);
export const sum = (rows, name) => rows.reduce((total, row) => total + (row[name] ?? 0), 0);
export const shapeOf = (run) => `${run.moe_layers.length} MoE layers, ${run.num_experts} experts, top-${run.top_k}`;
export const pairs = (map) => Object.entries(map ?? {}).map(([name, value]) => `${name}=${value}`).join(", ");

// Plotly shows times as they are written, so they are written in the reader's zone.
export function localTime(time) {
  const date = new Date(time);
  return new Date(date - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, 19);
}

export const moment = (time) => (time ? localTime(time).slice(0, 16).replace("T", " ") : "–");

export function ago(time, now) {
  if (!time) return "–";
  const seconds = Math.max(now - Date.parse(time) / 1000, 0);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= each) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
}

// Each column is [title, row => text or node, whether it is a number].
export function table(columns, rows) {
  const cell = (tag, content, isNumber) => el(tag, { class: isNumber ? "number" : undefined }, content);
  const head = el("tr", {}, columns.map(([title, , isNumber]) => cell("th", title, isNumber)));
  const line = (row) => el("tr", {}, columns.map(([, show, isNumber]) => cell("td", show(row), isNumber)));
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map(line))));
}

// Replace the children only if they differ: with a node go its focus, its selection, and a click that has begun on it.
// So a listener on one must not hold what a later one would know better.
export function renew(parent, ...children) {
  const made = [...el("div", {}, ...children).childNodes];
  const isSame = made.length === parent.childNodes.length && made.every((node, index) => node.isEqualNode(parent.childNodes[index]));
  if (!isSame) parent.replaceChildren(...made);
}

// Replace a scrolling child, and keep the reader's place in it.
export function refill(parent, child) {
  const { scrollTop = 0, scrollLeft = 0 } = parent.firstChild ?? {};
  renew(parent, child);
  if (scrollTop || scrollLeft) parent.firstChild.scrollTo(scrollLeft, scrollTop);
}

export function tiles(...titles) {
  const nodes = titles.map((title) => el("div", { class: "tile" }, el("span", {}, title), el("b", {}, "…"), el("span")));
  // The value and the note are text or nodes. `to` is the state that the value leads to.
  const set = (title, value, note = "", { warn = false, to } = {}) => {
    const node = nodes[titles.indexOf(title)];
    renew(node.children[1], linkIf(to, to, value));
    renew(node.children[2], note);
    node.classList.toggle("warn", warn);
  };
  return { node: el("div", { class: "tiles" }, nodes), set };
}
