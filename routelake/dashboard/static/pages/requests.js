// A run's requests, to pick one from.
import { Card } from "../card.js";
import { change, stepFilters } from "../state.js";
import { badge, choice, decimal, el, link, numberField, pairs, plain, refill, runOptions, table, whole } from "../ui.js";

export function requestsPage(run) {
  const runs = choice("Run", [], { first_step: null, last_step: null, gap_step: null });
  const gaps = choice("Routing");
  const [first, last] = [numberField("From step", "first_step", "first"), numberField("To step", "last_step", "newest")];
  const search = el("input", { type: "search", name: "search", onchange: () => change({ search: search.value || null }) });
  const list = new Card({ chart: "requests", title: "Requests", empty: "No request matches." });
  const columns = [
    ["Request", (row) => link({ page: "request", run: run.name, request: row.request_id }, row.request_id)],
    ["Labels", (row) => pairs(row.labels)],
    ["Ended by", (row) => row.finish_reason ?? "–"],
    ["Step", (row) => plain(row.step), true],
    ["Tokens", (row) => whole(row.tokens), true],
    ["Without routing", (row) => (row.missing_tokens > 0 ? badge(whole(row.missing_tokens), "warn") : "0"), true],
    ["Segments", (row) => whole(row.segments), true],
    ["Reward", (row) => decimal(row.reward), true],
  ];
  let searched;

  function update(state, context) {
    runs.show(state, runOptions(context.lake));
    for (const control of [first, last]) control.show(state);
    if (state.search !== searched) search.value = (searched = state.search) ?? "";
    const { gap_step, min_missing } = state;
    const inStep = gap_step === undefined ? [] : [[`Missing in step ${gap_step}`, { min_missing: null, gap_step }]];
    gaps.show(state, [["Any", { min_missing: null, gap_step: null }], ["Partly missing", { min_missing: "1", gap_step: null }], ...inStep]);
    return list.load({ run: run.name, search: state.search, gap_step, min_missing, ...stepFilters(state) }, context, (rows) => {
      list.remark(`${rows.length < rows[0].matches ? `The newest ${rows.length} of ` : ""}${whole(rows[0].matches)} that match`);
      refill(list.body, table(columns, rows));
    });
  }

  const bar = el("div", { class: "bar" }, runs.node, first.node, last.node, gaps.node, el("label", {}, "Id contains", search));
  return { nodes: [bar, list.node], parts: [list], update };
}
