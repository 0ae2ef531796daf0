// Elements and formats. Text enters the page only as text nodes and attribute values, never as markup.
import { change, encode } from "./state.js";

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
export const decimal = format({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
// Rounded down: a coverage of 100% means that nothing is missing.
export const percent = format({ style: "percent", maximumFractionDigits: 2, roundingMode: "floor" });
export const sum = (rows, name) => rows.reduce((total, row) => total + (row[name] ?? 0), 0);
export const shapeOf = (run) => `${run.moe_layers.length} MoE layers, ${run.num_experts} experts, top-${run.top_k}`;
export const pairs = (map) => Object.entries(map ?? {}).map(([name, value]) => `${name}=${value}`).join(", ");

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

// Replace the children only if their text differs, which keeps a selection and spares a screen reader.
export function renew(parent, children) {
  if (parent.textContent !== children.map((child) => child.textContent).join("")) parent.replaceChildren(...children);
}

// Replace a scrolling child, and keep the reader's place in it.
export function refill(parent, child) {
  const { scrollTop = 0, scrollLeft = 0 } = parent.firstChild ?? {};
  parent.replaceChildren(child);
  if (scrollTop || scrollLeft) child.scrollTo(scrollLeft, scrollTop);
}

export function tiles(...titles) {
  const nodes = titles.map((title) => el("div", { class: "tile" }, el("span", {}, title), el("b", {}, "…"), el("span")));
  const set = (title, value, note = "", warn = false) => {
    const node = nodes[titles.indexOf(title)];
    [node.children[1].textContent, node.children[2].textContent] = [value, note];
    node.classList.toggle("warn", warn);
  };
  return { node: el("div", { class: "tiles" }, nodes), set };
}

// Controls. Each writes to the URL, and `show` brings it in line with the URL.

export function numberField(title, name, placeholder, attributes = {}) {
  const onchange = () => input.reportValidity() && change({ [name]: input.value ? input.valueAsNumber : null });
  const input = el("input", { type: "number", min: 0, name, placeholder, onchange, ...attributes });
  let shown;
  const show = (state) => {
    if (state[name] !== shown) input.value = (shown = state[name]) ?? ""; // a refresh spares what is being typed
  };
  return { node: el("label", {}, title, input), input, show };
}

// An option is [text, the state that it stands for].
export function choice(title, options = [], alsoSet = {}) {
  const select = el("select", { "aria-label": title, onchange: () => change({ ...alsoSet, ...options[select.selectedIndex][1] }) });
  let drawn;
  const show = (state, offered = options) => {
    options = offered;
    if (drawn !== (drawn = JSON.stringify(options))) select.replaceChildren(...options.map(([text]) => el("option", {}, text)));
    const fits = ([, values]) => Object.entries(values).every(([name, value]) => (state[name] ?? null) === value);
    select.selectedIndex = Math.max(options.findIndex(fits), 0);
  };
  return { node: el("label", {}, title, select), select, show };
}

export const runOptions = (lake, name = "run") => lake.runs.map((run) => [run.name, { [name]: run.name }]);
export const phaseChoice = () =>
  choice("Phase", [["All tokens", { phase: null }], ["Prompt", { phase: "prompt" }], ["Response", { phase: "response" }]]);

export function labelOptions(state, rows) {
  const known = state.value === undefined || rows.some(({ key, value }) => key === state.label && value === state.value);
  const all = known ? rows : [...rows, { key: state.label, value: state.value }];
  return [["Any", { label: null, value: null }], ...all.map(({ key, value }) => [`${key} = ${value}`, { label: key, value }])];
}
