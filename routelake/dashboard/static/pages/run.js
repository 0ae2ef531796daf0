// One run: load by layer and expert, and how it moves.
import { Card, Feed } from "../card.js";
import { choice, labelOptions, numberField, periodChoice, periodOf, phaseChoice, rangeFields, runOptions } from "../controls.js";
import { byLayer, colour, countAxis, expertMap, levelLine, lines, plot } from "../plots.js";
import { around, cellFilters, change, changed, go, rangeFilters, rangeOf, withGaps } from "../state.js";
import { compact, decimal, el, link, linkIf, percent, shapeOf, stepsText, sum, tiles, whole } from "../ui.js";
import { alertsCard, loadAlerts } from "./alerts.js";
import { expertPanel } from "./expert.js";
import { expertsCard } from "./experts.js";

const NO_LOAD = "No routing matches these filters.";
const WIDE = 128; // with more experts the heatmap takes the whole width
const CLEARED = { first_step: null, last_step: null, since: null, until: null, label: null, value: null, layer: null, expert: null, ranks: null, by: null };

export const balanceLines = (rows) => [
  { name: "worst layer", rows, tone: "orange", y: (row) => row.worst_max_vio, customdata: (row) => row.worst_layer, hover: "%{y:.2f} (layer %{customdata})" },
  { name: "mean of layers", rows, tone: "blue", y: (row) => row.mean_max_vio, hover: "%{y:.2f}" },
];

function drawRanks(card, rows, values) {
  const layers = byLayer(rows).lists.filter((list) => list.length);
  const overall = layers[0].map((_, rank) => layers.reduce((total, list) => total + list[rank].ratio, 0) / layers.length);
  const worst = layers[0].map((_, rank) => layers.map((list) => list[rank]).reduce((a, b) => (b.ratio > a.ratio ? b : a)));
  const balancedness = layers.reduce((total, list) => total + 1 / Math.max(...list.map((row) => row.ratio)), 0) / layers.length;
  card.remark(`Over the mean rank, placed contiguously. Mean balancedness is ${decimal(balancedness)}. `, link({ page: "placement", ...values }, "Try a placement →"));
  const traces = [
    { type: "bar", name: "all layers", y: overall, marker: { color: colour("blue") }, hovertemplate: "%{y:.2f}×" },
    {
      mode: "markers", name: "its busiest layer", y: worst.map((row) => row.ratio), customdata: worst.map((row) => row.layer),
      marker: { color: colour("orange"), size: 7, symbol: "diamond" }, hovertemplate: "%{y:.2f}× (layer %{customdata})",
    },
  ];
  const layout = { xaxis: { ...countAxis("rank"), showgrid: false }, yaxis: { ticksuffix: "×" }, shapes: [levelLine(1)], bargap: 0.35 };
  return plot(card.body, traces, { ...layout, hovermode: "x unified", showlegend: true }, ({ x }) => change({ layer: worst[x].layer, expert: null }));
}

export function runPage(run) {
  const wide = run.num_experts > WIDE;
  const runs = choice("Run", [], CLEARED);
  const range = rangeFields();
  const [phase, label] = [phaseChoice(), choice("Label")];
  const by = periodChoice();
  const defaultRanks = Math.min(8, run.num_experts);
  const numRanks = numberField("Ranks", "ranks", defaultRanks, { min: 1, max: run.num_experts });
  const order = choice("Order of experts", [["By id", { order: "id" }], ["By load", { order: "load" }]]);
  const about = el("span", { class: "aside" }, [run.model, shapeOf(run)].filter(Boolean).join(" · "));
  const totals = tiles("Routed tokens", "Requests", "Coverage", "Worst MaxVio", "Idle experts", "Hot experts");

  const heatmap = new Card({
    chart: "heatmap", title: "Expert load", note: "Tokens over the layer's mean. Click a cell to inspect it; drag to zoom.",
    height: Math.max(wide ? 420 : 470, 6 * run.moe_layers.length + 50), classes: wide ? "" : "span-8 tall", empty: NO_LOAD, tools: [order.select],
  });
  const side = { height: 200, classes: wide ? "span-6" : "span-4" };
  const balance = new Card({ chart: "balance", title: "Imbalance", note: "MaxVio: the busiest expert's excess over the mean", empty: NO_LOAD, ...side });
  const reward = new Card({ chart: "reward", title: "Mean reward", empty: "No request here is annotated with a reward.", ...side });
  const ranks = new Card({ chart: "ranks", title: "Load per rank", height: 250, classes: "span-6", empty: NO_LOAD });
  const alerts = alertsCard("span-6");
  const expert = expertPanel();
  const experts = expertsCard();
  const [steps, extents, labels, coverage] = [new Feed(), new Feed(), new Feed(), new Feed()];

  function showLoad(rows, filters) {
    const busiest = rows.reduce((a, b) => (b.ratio > a.ratio ? b : a), rows[0]);
    const count = (title, list, test, note) => {
      const number = rows.length ? rows.filter(test).length : null;
      totals.set(title, whole(number), note, { to: number && changed({ list, layer: null, expert: null }) });
    };
    const routed = sum(rows, "tokens") / run.top_k / run.moe_layers.length;
    totals.set("Routed tokens", compact(routed), "under these filters", { to: routed && { page: "requests", ...filters, sort: "-tokens" } });
    const to = busiest && changed({ layer: busiest.layer, expert: busiest.expert });
    totals.set("Worst MaxVio", decimal(busiest && busiest.ratio - 1), busiest && `layer ${busiest.layer}, expert ${busiest.expert}`, { to });
    count("Idle experts", "idle", (row) => row.tokens === 0, `of ${whole(run.num_experts * run.moe_layers.length)} got no token`);
    count("Hot experts", "hot", (row) => row.ratio > 2, "above twice the mean");
  }

  function showCoverage([{ requests, first_step, last_step, routed_tokens: routed, missing_tokens: missing }], filters) {
    const to = { page: "requests", ...filters };
    totals.set("Requests", whole(requests), first_step === null ? "" : `in ${stepsText(first_step, last_step)}`, { to: requests && to });
    const note = linkIf(missing, withGaps(filters), `${whole(missing)} tokens without routing`);
    totals.set("Coverage", percent(routed / (routed + missing)), note, { warn: missing > 0, to: routed + missing && { page: "health", ...filters, show: "coverage_history" } });
  }

  let labelRows = [];
  let extent;

  async function update(state, context) {
    const filters = { run: run.name, ...rangeFilters(state), ...cellFilters(state) };
    const layer = state.layer ? { layer: Number(state.layer) } : null;
    const chosen = layer && state.expert ? { ...layer, expert: Number(state.expert) } : null;
    runs.show(state, runOptions(context.lake));
    label.show(state, labelOptions(state, labelRows));
    for (const control of [range, phase, numRanks]) control.show(state);
    const sorted = state.order ? state.order === "load" : wide; // hundreds of experts in order of id look like noise
    order.show({ order: sorted ? "load" : "id" });
    expert.node.hidden = !chosen;

    // The heatmap goes first and alone: on a small machine the others would hold it up.
    const onClick = ({ layer, expert }) => change({ layer, expert });
    const drawLoad = (rows) => expertMap(heatmap.body, rows, { sorted, chosen: chosen ?? layer, onClick });
    const search = location.search;
    const load = await heatmap.load(filters, context, drawLoad, JSON.stringify([sorted, chosen, layer]));
    const rowsOf = (feed, chart, values = { run: run.name }) => feed.rows(chart, values, context.version);
    // Only an expert's top tokens need every step's size.
    const [extentRows, stepRows] = await Promise.all([rowsOf(extents, "extent"), chosen && rowsOf(steps, "steps")]);
    if (search !== location.search) return;
    if (load) showLoad(load, filters);
    experts.show(load ?? [], state);
    const within = ({ step }) => step !== null && step >= (state.first_step ?? 0) && step <= (state.last_step ?? Infinity);
    const numbered = stepRows?.filter(within) ?? [];
    extent = extentRows?.[0] ?? extent;
    range.show(state, extent);
    const overTime = { ...filters, by: periodOf(state, extent) };
    by.show(overTime);

    const toLayer = ({ period, worst_layer }) => change({ ...rangeOf(period, overTime.by), layer: worst_layer, expert: null });
    const toRequests = ({ period }) => go({ page: "requests", ...filters, ...rangeOf(period, overTime.by), sort: "reward" });
    const meanReward = (rows) => [{ name: "mean reward", rows, tone: "blue", y: (row) => row.mean_reward }];
    const { values: widened, marked } = around(overTime);
    await Promise.all([
      rowsOf(coverage, "coverage", filters).then((rows) => rows && search === location.search && showCoverage(rows, filters)),
      balance.load(widened, context, (rows) => lines(balance.body, balanceLines(rows), { yaxis: { rangemode: "tozero" }, marked, onClick: toLayer }), marked),
      reward.load({ ...widened, phase: null }, context, (rows) => lines(reward.body, meanReward(rows), { marked, onClick: toRequests }), marked),
      ranks.load({ ...filters, ranks: state.ranks ?? defaultRanks }, context, (rows, values) => drawRanks(ranks, rows, values)),
      loadAlerts(alerts, run.name, context),
      rowsOf(labels, "labels").then((rows) => {
        labelRows = rows ?? labelRows;
        if (search !== location.search) return;
        label.show(state, labelOptions(state, labelRows));
        return expert.update(chosen, overTime, context, numbered, labelRows);
      }),
    ]);
  }

  const bar = el("div", { class: "bar" }, [runs, range, phase, label, by, numRanks].map(({ node }) => node), about);
  const cards = wide ? [heatmap, expert, balance, reward, ranks, alerts] : [heatmap, balance, reward, expert, ranks, alerts];
  return { nodes: [bar, totals.node, experts.node, ...cards.map(({ node }) => node)], parts: [...cards, steps, extents, labels, coverage], update };
}
