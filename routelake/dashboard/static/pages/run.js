// One run: load by layer and expert, and how it moves.
import { Card, Feed } from "../card.js";
import { byLayer, colour, countAxis, expertMap, levelLine, lines, plot } from "../plots.js";
import { cellFilters, change, stepFilters } from "../state.js";
import { choice, compact, decimal, el, labelOptions, numberField, percent, phaseChoice, runOptions, shapeOf, sum, tiles, whole } from "../ui.js";
import { alertsCard, drawAlerts } from "./alerts.js";
import { expertPanel } from "./expert.js";

const NO_LOAD = "No routing matches these filters.";
const WIDE = 128; // with more experts the heatmap takes the whole width
const CLEARED = { first_step: null, last_step: null, label: null, value: null, layer: null, expert: null, ranks: null, by: null };

function drawBalance(node, rows) {
  const worst = { name: "worst layer", tone: "orange", y: rows.map((row) => row.worst_max_vio) };
  const series = [
    { ...worst, customdata: rows.map((row) => row.worst_layer), hover: "%{y:.2f} (layer %{customdata})" },
    { name: "mean of layers", tone: "blue", y: rows.map((row) => row.mean_max_vio), hover: "%{y:.2f}" },
  ];
  return lines(node, rows, series, { rangemode: "tozero" });
}

function drawRanks(card, rows) {
  const layers = byLayer(rows).lists.filter((list) => list.length);
  const overall = layers[0].map((_, rank) => layers.reduce((total, list) => total + list[rank].ratio, 0) / layers.length);
  const worst = layers[0].map((_, rank) => layers.map((list) => list[rank]).reduce((a, b) => (b.ratio > a.ratio ? b : a)));
  const balancedness = layers.reduce((total, list) => total + 1 / Math.max(...list.map((row) => row.ratio)), 0) / layers.length;
  card.remark(`Over the mean rank, placed contiguously. Mean balancedness is ${decimal(balancedness)}.`);
  const traces = [
    { type: "bar", name: "all layers", y: overall, marker: { color: colour("blue") }, hovertemplate: "%{y:.2f}×" },
    {
      mode: "markers", name: "its busiest layer", y: worst.map((row) => row.ratio), customdata: worst.map((row) => row.layer),
      marker: { color: colour("orange"), size: 7, symbol: "diamond" }, hovertemplate: "%{y:.2f}× (layer %{customdata})",
    },
  ];
  const layout = { xaxis: { ...countAxis("rank"), showgrid: false }, yaxis: { ticksuffix: "×" }, shapes: [levelLine(1)], bargap: 0.35 };
  return plot(card.body, traces, { ...layout, hovermode: "x unified", showlegend: true });
}

export function runPage(run) {
  const wide = run.num_experts > WIDE;
  const runs = choice("Run", [], CLEARED);
  const [first, last] = [numberField("From step", "first_step", "first"), numberField("To step", "last_step", "newest")];
  const [phase, label] = [phaseChoice(), choice("Label")];
  const by = choice("Over", [["Steps", { by: "step" }], ["Minutes", { by: "minute" }], ["Hours", { by: "hour" }]]);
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
  const [steps, labels, coverage] = [new Feed(), new Feed(), new Feed()];

  function showLoad(rows) {
    const busiest = rows.reduce((a, b) => (b.ratio > a.ratio ? b : a), rows[0]);
    const count = (test) => whole(rows.length ? rows.filter(test).length : null);
    totals.set("Routed tokens", compact(sum(rows, "tokens") / run.top_k / run.moe_layers.length), "under these filters");
    totals.set("Worst MaxVio", decimal(busiest && busiest.ratio - 1), busiest && `layer ${busiest.layer}, expert ${busiest.expert}`);
    totals.set("Idle experts", count((row) => row.tokens === 0), `of ${whole(run.num_experts * run.moe_layers.length)} got no token`);
    totals.set("Hot experts", count((row) => row.ratio > 2), "above twice the mean");
  }

  function showCoverage([{ requests, first_step, last_step, routed_tokens: routed, missing_tokens: missing }]) {
    totals.set("Requests", whole(requests), first_step === null ? "" : `in steps ${first_step} to ${last_step}`);
    totals.set("Coverage", percent(routed / (routed + missing)), `${whole(missing)} tokens without routing`, missing > 0);
  }

  let labelRows = [];
  let stepless = false;

  async function update(state, context) {
    const filters = { run: run.name, ...stepFilters(state), ...cellFilters(state) };
    const chosen = state.layer && state.expert ? { layer: Number(state.layer), expert: Number(state.expert) } : null;
    runs.show(state, runOptions(context.lake));
    label.show(state, labelOptions(state, labelRows));
    for (const control of [first, last, phase, numRanks]) control.show(state);
    const sorted = state.order ? state.order === "load" : wide; // hundreds of experts in order of id look like noise
    order.show({ order: sorted ? "load" : "id" });
    expert.node.hidden = !chosen;

    // The heatmap goes first and alone: on a small machine the others would hold it up.
    const onClick = ({ layer, expert }) => change({ layer, expert });
    const drawLoad = (rows) => expertMap(heatmap.body, rows, { sorted, chosen, onClick });
    const search = location.search;
    const load = await heatmap.load(filters, context, drawLoad, JSON.stringify([sorted, chosen]));
    if (load) showLoad(load);
    const rowsOf = (feed, chart, values = { run: run.name }) => feed.get(chart, values, context.version).then(({ rows }) => rows, () => null);
    const stepRows = await rowsOf(steps, "steps");
    if (search !== location.search) return;
    const within = ({ step }) => step !== null && step >= (state.first_step ?? 0) && step <= (state.last_step ?? Infinity);
    const numbered = stepRows?.filter(within) ?? [];
    if (stepRows) stepless = stepRows.length > 0 && stepRows.every(({ step }) => step === null);
    const overTime = { ...filters, by: state.by ?? (stepless ? "minute" : "step") };
    by.show(overTime);

    const meanReward = (rows) => [{ name: "mean reward", tone: "blue", y: rows.map((row) => row.mean_reward) }];
    await Promise.all([
      rowsOf(coverage, "coverage", filters).then((rows) => rows && search === location.search && showCoverage(rows)),
      balance.load(overTime, context, (rows) => drawBalance(balance.body, rows)),
      reward.load({ ...overTime, phase: null }, context, (rows) => lines(reward.body, rows, meanReward(rows))),
      ranks.load({ ...filters, ranks: state.ranks ?? defaultRanks }, context, (rows) => drawRanks(ranks, rows)),
      alerts.load({ run: run.name }, context, (rows) => drawAlerts(alerts, rows, false)),
      rowsOf(labels, "labels").then((rows) => {
        labelRows = rows ?? labelRows;
        if (search !== location.search) return;
        label.show(state, labelOptions(state, labelRows));
        return expert.update(chosen, overTime, context, numbered, labelRows);
      }),
    ]);
  }

  const bar = el("div", { class: "bar" }, [runs, first, last, phase, label, by, numRanks].map(({ node }) => node), about);
  const cards = wide ? [heatmap, expert, balance, reward, ranks, alerts] : [heatmap, balance, reward, expert, ranks, alerts];
  return { nodes: [bar, totals.node, ...cards.map(({ node }) => node)], parts: [...cards, steps, labels, coverage], update };
}
