// What a fitted placement of experts would gain, on load that it was not fitted to.
import { Card, Feed } from "../card.js";
import { choice, labelOptions, numberField, phaseChoice, rangeFields, runOptions } from "../controls.js";
import { saveFile } from "../download.js";
import { colour, countAxis, plot } from "../plots.js";
import { cellFilters, change, rangeFilters } from "../state.js";
import { el, link, refill, sum, table, tiles } from "../ui.js";

const KINDS = { before: ["Default", "muted"], round_robin: ["Round robin", "orange"], after: ["Fitted", "blue"] };
const CLEARED = { first_step: null, last_step: null, since: null, until: null, label: null, value: null, ranks: null, slots: null, layer: null };

export function placementPage(run) {
  const defaultRanks = Math.min(8, run.num_experts);
  const [runs, range, phase, label] = [choice("Run", [], CLEARED), rangeFields(), phaseChoice(), choice("Label")];
  const [ranks, slots] = [numberField("Ranks", "ranks", defaultRanks, { min: 1, max: run.num_experts }), numberField("Slots in all", "slots", "fewest", { min: run.num_experts })];
  const totals = tiles(...Object.values(KINDS).map(([title]) => title));
  const save = el("button", { class: "primary", disabled: "" }, "Download SGLang's map");
  const gain = new Card({ chart: "placement", title: "Balancedness by layer", command: true, height: 280 });
  const [heading, flags, holdings] = [el("h2"), el("p"), el("div")];
  const held = el("section", { class: "card", id: "holdings", hidden: "" }, el("header", {}, el("div", {}, heading, flags)), holdings);
  const [labels, extents] = [new Feed(), new Feed()];

  function draw(all, { ranks: numRanks, slots: _, ...filters }, layer) {
    const rows = all.filter(({ after }) => after !== null);
    const [{ fitted_to, judged_on, experts }] = rows;
    const worstOf = (column) => rows.reduce((a, b) => (b[column] < a[column] ? b : a));
    for (const [column, [title]] of Object.entries(KINDS)) {
      const worst = worstOf(column);
      const note = ["mean balancedness; ", link({ page: "run", ...filters, ranks: numRanks, layer: worst.layer }, `${worst[column].toFixed(3)} in layer ${worst.layer}`), " is the worst"];
      totals.set(title, (sum(rows, column) / rows.length).toFixed(3), note);
    }
    gain.remark(`The ranks' mean load over their highest, so 1 is even. Fitted to ${fitted_to}, and judged on ${judged_on}, which the fit did not see. Click a layer.`);
    save.disabled = held.hidden = false;
    save.onclick = () => saveFile("placement.json", [JSON.stringify({ physical_to_logical_map: all.map((row) => row.experts) })], "application/json");

    const shown = rows.find((row) => String(row.layer) === layer) ?? worstOf("before");
    const [each, spare] = [experts.length / numRanks, experts.length - run.num_experts];
    const toExpert = (expert, index) => [index ? ", " : "", link({ page: "run", ...filters, layer: shown.layer, expert }, expert)];
    const columns = [["Rank", (rank) => rank], ["Experts", (rank) => shown.experts.slice(rank * each, (rank + 1) * each).flatMap(toExpert)]];
    heading.textContent = `What each rank holds of layer ${shown.layer}`;
    flags.replaceChildren("Start SGLang with ", el("code", {}, `--ep-size ${numRanks} --init-expert-location placement.json${spare ? ` --ep-num-redundant-experts ${spare}` : ""}`));
    refill(holdings, table(columns, Array.from({ length: numRanks }, (_, rank) => rank)));

    const traces = Object.entries(KINDS).map(([column, [name, tone]]) => ({
      name, x: rows.map((row) => row.layer), y: rows.map((row) => row[column]), mode: "lines+markers", line: { color: colour(tone) }, hovertemplate: "%{y:.3f}",
    }));
    return plot(gain.body, traces, { xaxis: { ...countAxis("layer"), showgrid: false }, hovermode: "x unified", showlegend: true }, ({ x }) => change({ layer: x }));
  }

  async function update(state, context) {
    const search = location.search;
    runs.show(state, runOptions(context.lake));
    const ask = (feed, chart) => feed.rows(chart, { run: run.name }, context.version);
    const [labelRows = [], [extent] = []] = await Promise.all([ask(labels, "labels"), ask(extents, "extent")]);
    if (search !== location.search) return;
    label.show(state, labelOptions(state, labelRows));
    range.show(state, extent);
    for (const control of [phase, ranks, slots]) control.show(state);
    const values = { run: run.name, ...rangeFilters(state), ...cellFilters(state), ranks: state.ranks ?? defaultRanks, slots: state.slots };
    const rows = await gain.scan(values, values, context, (rows) => draw(rows, values, state.layer), state.layer);
    if (rows || search !== location.search) return;
    save.disabled = held.hidden = true;
    for (const [title] of Object.values(KINDS)) totals.set(title, "–");
  }

  const bar = el("div", { class: "bar" }, [runs, ranks, slots, range, phase, label].map(({ node }) => node), save);
  return { nodes: [bar, totals.node, gain.node, held], parts: [gain, labels, extents], update };
}
