// The SQL box.
import { call } from "../api.js";
import { saveCsv } from "../download.js";
import { change } from "../state.js";
import { el, table, warnings, whole } from "../ui.js";

const MAX_ROWS = 1000;
const MAX_LINK = 8000; // characters; proxies refuse longer addresses
const DRAFT = "routelake-draft";
const VIEWS = [
  "runs", "steps", "step_metrics", "attempts", "upkeep", "requests", "conflicts", "segments", "tokens", "routing", "token_routing",
  "expert_load", "layer_balance", "layer_drift", "alerts",
];
const MACROS = {
  expert_totals: "RUN", balance: "RUN", balancedness: "RUN, 4", rank_load: "RUN, 4", drift: "RUN, RUN, step_a := 0, step_b := 1",
  label_specialization: "RUN, 'domain'", coactivation: "RUN, layer := LAYER", vocabulary_specialization: "RUN, layer := LAYER",
  repeat_rate: "RUN, layer := LAYER", reward_contrast: "RUN, layer := LAYER", compare_layers: "RUN, RUN, layer := LAYER",
};

export function sqlPage() {
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit();
  const box = el("textarea", { "aria-label": "Query", spellcheck: "false", placeholder: "FROM runs", onkeydown, oninput: keepDraft });
  const [status, output] = [el("span", { class: "aside", role: "status" }), el("div")];
  const cancel = el("button", { hidden: "", onclick: () => controller.abort() }, "Cancel");
  const download = el("button", { disabled: "", onclick: () => saveCsv("result", answer.columns, answer.rows) }, "Download CSV");
  const result = el("section", { class: "card result", hidden: "" }, output);
  let controller;
  let asked;
  let answer;
  let run;
  let draft = JSON.parse(sessionStorage.getItem(DRAFT)); // its `text`, and the query that it was edited `from`
  box.value = draft?.text ?? "";

  function keepDraft() {
    sessionStorage.setItem(DRAFT, JSON.stringify({ text: box.value, from: asked }));
  }

  function submit(query = box.value || box.placeholder) {
    asked = draft = undefined;
    if (new URLSearchParams({ query }).toString().length <= MAX_LINK) return change({ query });
    change({ query: null });
    start(query, "it is too long for the link to hold");
  }

  async function start(query, remark) {
    asked = query;
    box.value = draft?.from === query ? draft.text : query;
    draft = undefined;
    keepDraft();
    controller?.abort();
    const { signal } = (controller = new AbortController());
    [status.textContent, cancel.hidden] = ["Running…", false];
    let outcome;
    try {
      outcome = await execute(signal, remark);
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

  async function execute(signal, remark) {
    const began = performance.now();
    answer = await (await call("api/sql", { method: "POST", body: asked, signal })).json();
    const { columns, rows, truncated, warnings: texts } = answer;
    const cell = (index) => (row) => (row[index] === null ? el("span", { class: "muted" }, "NULL") : String(row[index]));
    const described = columns.map((name, index) => [name, cell(index), rows.some((row) => typeof row[index] === "number")]);
    show(el("div", {}, warnings(texts), table(described, rows.slice(0, MAX_ROWS))), true);
    const cuts = [truncated && "the result was cut there", rows.length > MAX_ROWS && `the first ${whole(MAX_ROWS)} are shown`, remark];
    const took = ((performance.now() - began) / 1000).toFixed(2);
    return [`${whole(rows.length)} row${rows.length === 1 ? "" : "s"} in ${took} s`, ...cuts].filter(Boolean).join("; ");
  }

  function update(state, { lake }) {
    run = lake.offered.find(({ name }) => name === state.run);
    if (state.query !== undefined && state.query !== asked) start(state.query);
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
