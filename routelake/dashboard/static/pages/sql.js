// The SQL box.
import { call } from "../api.js";
import { change } from "../state.js";
import { el, table, warnings, whole } from "../ui.js";

const MAX_ROWS = 1000;
const VIEWS = ["runs", "steps", "requests", "segments", "tokens", "routing", "token_routing", "expert_load", "layer_balance", "layer_drift", "alerts"];
const MACROS = {
  expert_totals: "RUN", balance: "RUN", balancedness: "RUN, 4", rank_load: "RUN, 4", drift: "RUN, RUN, step_a := 0, step_b := 1",
  label_specialization: "RUN, 'domain'", coactivation: "RUN, layer := LAYER", vocabulary_specialization: "RUN, layer := LAYER",
  repeat_rate: "RUN, layer := LAYER", reward_contrast: "RUN, layer := LAYER", compare_layers: "RUN, RUN, layer := LAYER",
};

export function sqlPage() {
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit();
  const box = el("textarea", { "aria-label": "Query", spellcheck: "false", placeholder: "FROM runs", onkeydown });
  const [status, output] = [el("span", { class: "aside", role: "status" }), el("div")];
  const cancel = el("button", { hidden: "", onclick: () => controller.abort() }, "Cancel");
  const download = el("button", { disabled: "", onclick: () => attempt(save) }, "Download CSV");
  const result = el("section", { class: "card result", hidden: "" }, output);
  let controller;
  let asked;
  let run;

  function submit(query = box.value || box.placeholder) {
    asked = undefined;
    change({ query });
  }

  async function attempt(action) {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    [status.textContent, cancel.hidden] = ["Running…", false];
    let outcome;
    try {
      outcome = await action((suffix = "") => call(`api/sql${suffix}`, { method: "POST", body: asked, signal }));
    } catch (error) {
      outcome = signal.aborted ? "Cancelled" : "Failed";
      if (!signal.aborted) show(el("pre", { class: "failure", role: "alert" }, error.message), false);
    }
    if (signal === controller.signal) [status.textContent, cancel.hidden] = [outcome, true];
  }

  function show(node, canSave) {
    output.replaceChildren(node);
    [result.hidden, download.disabled] = [false, !canSave];
  }

  async function execute(send) {
    const began = performance.now();
    const { columns, rows, truncated, warnings: texts } = await (await send()).json();
    const text = (value) => (typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(6))) : String(value));
    const cell = (index) => (row) => (row[index] === null ? el("span", { class: "muted" }, "NULL") : text(row[index]));
    const described = columns.map((name, index) => [name, cell(index), rows.some((row) => typeof row[index] === "number")]);
    show(el("div", {}, warnings(texts), table(described, rows.slice(0, MAX_ROWS))), true);
    const cuts = [truncated && "the result was cut there", rows.length > MAX_ROWS && `the first ${whole(MAX_ROWS)} are shown`];
    const took = ((performance.now() - began) / 1000).toFixed(2);
    return [`${whole(rows.length)} row${rows.length === 1 ? "" : "s"} in ${took} s`, ...cuts].filter(Boolean).join("; ");
  }

  async function save(send) {
    const href = URL.createObjectURL(await (await send("?format=csv")).blob());
    el("a", { href, download: "result.csv" }).click();
    URL.revokeObjectURL(href);
    return "Downloaded";
  }

  function update(state, { lake }) {
    run = lake.runs.find(({ name }) => name === state.run);
    if (state.query === undefined || state.query === asked) return;
    box.value = asked = state.query;
    attempt(execute);
  }

  const fill = (word) => (word === "RUN" ? `'${(run?.name ?? "").replaceAll("'", "''")}'` : (run?.moe_layers[0] ?? 0));
  const sample = (name, source) => el("button", { onclick: () => submit(`FROM ${source()}\nLIMIT 100`) }, name);
  const heading = (text) => el("h2", {}, text);
  const editor = el("section", { class: "card span-8" }, box,
    el("div", { class: "bar" }, el("button", { class: "primary", title: "Ctrl+Enter", onclick: () => submit() }, "Run"), cancel, download, status));
  const names = el("section", { class: "card span-4" },
    heading("Views"), el("div", { class: "names" }, VIEWS.map((name) => sample(name, () => name))),
    heading("Macros"), el("div", { class: "names" }, Object.entries(MACROS).map(([name, given]) => sample(name, () => `${name}(${given.replace(/RUN|LAYER/g, fill)})`))));
  return { nodes: [editor, names, result], parts: [{ stop: () => controller?.abort() }], update };
}
