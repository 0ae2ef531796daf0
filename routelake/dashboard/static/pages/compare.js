// Two runs, two steps or two hours, side by side.
import { Card, Feed } from "../card.js";
import { choice, isStepless, labelOptions, numberField, phaseChoice, runOptions, timeField } from "../controls.js";
import { colour, colourBar, countAxis, expertMap, plot } from "../plots.js";
import { cellFilters, change, go, rangeOf, startOfHour } from "../state.js";
import { decimal, el, link, moment, refill, stepsText, sum, table, whole } from "../ui.js";
import { differencesPanel } from "./differences.js";

const NO_LOAD = "No routing matches these filters.";

const hasSteps = (extent) => (extent?.last_step ?? null) !== null;

function drawChange(node, rows, onClick) {
  const sizes = rows.map((row) => Math.abs(row.change)).sort((a, b) => a - b);
  const reach = Math.max(sizes[Math.floor(0.99 * sizes.length)], 0.05); // a few outliers would wash out the rest
  const scale = {
    value: (row) => row.change,
    hover: (row) => `from ${row.ratio_a.toFixed(2)}× to ${row.ratio_b.toFixed(2)}×`,
    zmin: -reach, zmax: reach, colorbar: colourBar({ tickformat: "+.2~f" }),
  };
  return expertMap(node, rows, { scale, onClick });
}

// `toRequests(side, row)` is the state that lists the requests of side 0 or 1 that use a row's expert.
function movedTable(rows, toRequests) {
  const load = (side, name) => (row) => link(toRequests(side, row), `${decimal(row[name])}×`);
  const columns = [
    ["Expert", (row) => `layer ${row.layer}, expert ${row.expert}`],
    ["In A", load(0, "ratio_a"), true],
    ["In B", load(1, "ratio_b"), true],
    ["Change", (row) => `${row.change > 0 ? "+" : ""}${decimal(row.change)}`, true],
  ];
  return table(columns, rows);
}

function perLayer(node, rows, series, yaxis) {
  const x = rows.map(({ layer }) => layer);
  const traces = series.map(({ column, ...trace }) => ({ x, y: rows.map((row) => row[column]), ...trace }));
  return plot(node, traces, { xaxis: { ...countAxis("layer"), showgrid: false }, yaxis, hovermode: "x unified", showlegend: series.length > 1 }, ({ x }) => change({ layer: x }));
}

export function comparePage(run) {
  const [runA, runB] = ["Run A", "Run B"].map((title) => choice(title, [], { step_a: null, step_b: null, first_step: null, hour_a: null, hour_b: null }));
  const [stepA, stepB] = [numberField("Step A", "step_a", "all"), numberField("Step B", "step_b", "all")];
  const [hourA, hourB] = [timeField("Hour A, from", "hour_a"), timeField("Hour B, from", "hour_b")];
  hourA.node.hidden = hourB.node.hidden = true;
  const [phase, label, layer] = [phaseChoice(), choice("Label"), numberField("Layer", "layer", "all", { max: run.num_layers - 1 })];
  const height = Math.max(360, 5 * run.moe_layers.length + 50);
  const [mapA, mapB] = [0, 1].map(() => new Card({ chart: "heatmap", note: "Tokens over the layer's mean", height, classes: "span-6", empty: NO_LOAD }));
  const difference = new Card({ chart: "difference", title: "B minus A", note: "The change of load, in units of the layer's mean", height, classes: "span-6 tall", empty: NO_LOAD });
  const drift = new Card({ chart: "drift", title: "Drift", note: "Jensen-Shannon divergence of the load, in nats", height: 160, classes: "span-6", empty: NO_LOAD });
  const agreement = new Card({ chart: "agreement", title: "Agreement on the same tokens", height: 160, classes: "span-6", empty: "These runs have no request id in common here." });
  const moved = new Card({ chart: "moved_experts", title: "The experts that moved most", note: "A load leads to the requests that make it up", classes: "short", empty: NO_LOAD });
  const differences = differencesPanel();
  const [labels, extents, otherExtents] = [new Feed(), new Feed(), new Feed()];

  function drawAgreement(rows) {
    const skipped = sum(rows, "skipped") ? `; ${whole(sum(rows, "skipped"))} skipped, as the tokens differ` : "";
    agreement.remark(`${whole(sum(rows, "compared"))} choices of routers, compared as sets${skipped}`);
    const line = (column, name, tone) => ({ column, name, mode: "lines+markers", line: { color: colour(tone) }, hovertemplate: "%{y:.2%}" });
    return perLayer(agreement.body, rows, [line("overlap", "experts in common", "blue"), line("same_set", "same set", "orange")], { tickformat: ".4~%" });
  }

  async function update(state, context) {
    const other = context.lake.offered.find(({ name }) => name === (state.other ?? run.name));
    const rowsOf = (feed, chart, { name, version }) => feed.rows(chart, { run: name }, version).then((rows) => rows ?? []);
    const own = { name: run.name, version: context.version };
    const search = location.search;
    const [labelRows, [a], [b]] = await Promise.all([rowsOf(labels, "labels", own), rowsOf(extents, "extent", own), other ? rowsOf(otherExtents, "extent", other) : []]);
    if (search !== location.search) return;
    // Until the reader chooses, a run's first step or hour stands against its newest, and two runs meet in the steps that both reach.
    const isOpen = ["step_a", "step_b", "hour_a", "hour_b"].every((name) => state[name] === undefined);
    const ends = hasSteps(a) ? { step_a: a.first_step, step_b: a.last_step } : a?.last_capture && { hour_a: startOfHour(a.first_capture), hour_b: startOfHour(a.last_capture) };
    if (state.other === undefined || (state.other === run.name && isOpen && ends)) return change({ other: run.name, ...ends, ...state }, true);
    const [first_step, last_step] = [Math.max(a?.first_step, b?.first_step, state.first_step ?? 0), Math.min(a?.last_step, b?.last_step)];
    const shared = isOpen && hasSteps(a) && hasSteps(b) && first_step <= last_step ? { first_step, last_step } : {};
    const hours = [state.hour_a, state.hour_b].map((hour) => (Date.parse(hour) ? rangeOf(hour, "hour") : {}));
    [stepA.node.hidden, stepB.node.hidden] = [isStepless(a) && !state.step_a, isStepless(b) && !state.step_b];
    [hourA.node.hidden, hourB.node.hidden] = [!isStepless(a) && !state.hour_a, !isStepless(b) && !state.hour_b];
    runA.show(state, runOptions(context.lake));
    runB.show(state, runOptions(context.lake, "other"));
    label.show(state, labelOptions(state, labelRows));
    for (const control of [stepA, stepB, hourA, hourB, phase, layer]) control.show(state);

    const both = { ...context, version: `${context.version} ${other?.version}` };
    const pair = { run: run.name, other: state.other, ...cellFilters(state) };
    const times = { since_a: hours[0].since, until_a: hours[0].until, since_b: hours[1].since, until_b: hours[1].until };
    const atSteps = { ...pair, ...shared, step_a: state.step_a, step_b: state.step_b, ...times };
    const sideFilters = (name, step, hour) => ({ run: name, first_step: step, last_step: step, ...shared, ...hour, ...cellFilters(state) });
    const filtersOf = [sideFilters(run.name, state.step_a, hours[0]), sideFilters(state.other, state.step_b, hours[1])];
    const toRequests = (side, { layer, expert }) => ({ page: "requests", ...filtersOf[side], layer, expert, sort: "-expert_tokens" });
    const side = (card, letter, filters) => {
      const ranges = [filters.first_step !== undefined && stepsText(filters.first_step, filters.last_step), filters.since && `the hour from ${moment(filters.since)}`];
      card.title.textContent = `${letter}: ${filters.run}, ${ranges.filter(Boolean).join(", ") || "all of it"}`;
      const onClick = ({ layer, expert }) => go({ page: "run", ...filters, layer, expert });
      return card.load(filters, both, (rows) => expertMap(card.body, rows, { onClick }));
    };
    const bar = { column: "js_divergence", type: "bar", name: "divergence", marker: { color: colour("blue") }, hovertemplate: "%{y:.3g}" };
    const sides = [side(mapA, "A", filtersOf[0]), side(mapB, "B", filtersOf[1])];
    if (other && other.num_experts !== run.num_experts) {
      differences.hide();
      for (const card of [difference, drift, agreement, moved]) card.rest(`A has ${run.num_experts} experts a layer and B has ${other.num_experts}, so they cannot be matched.`);
      return Promise.all(sides);
    }
    await Promise.all([
      ...sides,
      difference.load(atSteps, both, (rows) => drawChange(difference.body, rows, (row) => go(toRequests(Number(row.change > 0), row)))),
      moved.load({ ...atSteps, only_layer: state.layer }, both, (rows) => refill(moved.body, movedTable(rows, toRequests))),
      drift.load(atSteps, both, (rows) => perLayer(drift.body, rows, [bar], { rangemode: "tozero", exponentformat: "e" })),
    ]);
    if (search !== location.search) return;

    // These scan both runs' tokens, so they wait to be asked.
    const scanned = { ...pair, first_step: state.step_a ?? state.first_step, last_step: state.step_a, ...hours[0] };
    if (state.other === run.name || !state.tokens) differences.hide();
    if (state.other === run.name) agreement.rest("Choose two runs over the same tokens, such as a rollout and its trainer's pass.");
    else if (!state.tokens) agreement.rest(el("button", { onclick: () => change({ tokens: "1" }) }, "Compare token by token"));
    else {
      agreement.scan(scanned, scanned, both, drawAgreement);
      differences.update({ ...scanned, only_layer: state.layer }, both);
    }
  }

  const cards = [mapA, mapB, difference, drift, agreement, differences, moved];
  const bar = el("div", { class: "bar" }, [runA, stepA, hourA, runB, stepB, hourB, phase, label, layer].map(({ node }) => node));
  return { nodes: [bar, ...cards.map(({ node }) => node)], parts: [...cards, labels, extents, otherExtents], update };
}
