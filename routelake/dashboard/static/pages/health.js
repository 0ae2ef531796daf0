// A run's health on one axis of steps or time. A point leads to the layer or the requests behind it.
import { Card, Feed } from "../card.js";
import { choice, labelOptions, periodChoice, periodOf, rangeFields, runOptions } from "../controls.js";
import { cellFilters, changed, go, rangeFilters, rangeOf, withGaps } from "../state.js";
import { Timeline } from "../timeline.js";
import { badge, counted, el, link, renew } from "../ui.js";
import { alertsCard, loadAlerts } from "./alerts.js";
import { jobPanel } from "./job.js";
import { balanceLines } from "./run.js";

const HEIGHT = 115;
const NO_LOAD = "No routing matches these filters.";
const NO_RANGE = { first_step: null, last_step: null, since: null, until: null };
const CLEARED = { ...NO_RANGE, label: null, value: null, layer: null, by: null, overlay: null, metrics: null, began: null };
const USUAL_METRICS = ["routelake/k3_kl", "routelake/router_mismatch"];
const SEPARATOR = "\n"; // between the metrics' names in the address

const seconds = (time) => Date.parse(time) / 1000;

function timelineOf(state, by, { extent, names, attempts, overlaid, loadBegins }) {
  // A job may rewind its empty run at its first start.
  const restarts = attempts.filter(({ attempt, from_step }) => from_step > 0 || attempts.some((before) => before.attempt < attempt && before.requests > 0));
  const restart = ({ attempt }, at) => ({ at, text: `restart ${attempt}`, tone: "text" });
  const alert = (at) => (Number.isFinite(at) ? [{ at, text: "alert since", tone: "orange" }] : []);
  if (by === "step") {
    const known = [extent, ...names, ...(overlaid ? [overlaid] : [])].filter(({ last_step }) => last_step !== null);
    const first = Number(state.first_step ?? Math.min(...known.map((row) => row.first_step ?? Infinity), extent.last_step ?? Infinity));
    const last = Number(state.last_step ?? Math.max(...known.map((row) => row.last_step), 0));
    const marks = [...restarts.map((row) => restart(row, row.from_step - 0.5)), ...alert(state.began - 0.5)];
    return new Timeline(by, Math.min(first, last), last, marks, extent.expired_through === null ? undefined : extent.expired_through + 0.5);
  }
  const unit = by === "hour" ? 3600 : 60;
  const floor = (time) => Math.floor(seconds(time) / unit) * unit || 0;
  const [first, last] = [floor(state.since ?? loadBegins ?? extent.first_capture), floor(state.until ?? extent.last_capture ?? loadBegins)];
  const marks = [...restarts.map((row) => restart(row, seconds(row.rewound_at))), ...alert(isNaN(state.began) ? seconds(state.began) : NaN)];
  const hasDropped = extent.has_retention && !(floor(extent.first_capture) && floor(loadBegins) >= floor(extent.first_capture));
  return new Timeline(by, Math.min(first, last), last, marks, hasDropped ? (floor(extent.first_capture) || last + unit) - unit / 2 : undefined);
}

// A card of lines, over which an abandoned attempt's can be laid.
function trend(options) {
  const [card, before] = [new Card({ height: HEIGHT, ...options, classes: "trend" }), new Feed()];

  // `lines(rows)` gives its lines, `yaxis(rows)` their axis, and `to(row, range)` the state that a point leads to.
  async function load(values, view, lines, yaxis, to) {
    const { context, timeline, overlaid, isCurrent } = view;
    const past = overlaid && (await before.rows(options.chart, { ...values, run: overlaid.name }, context.version));
    if (!isCurrent()) return;
    const lost = (past ?? []).filter(({ period }) => timeline.by !== "step" || period >= overlaid.superseded_from - 1);
    const ghost = lost.length ? [{ ...lines(lost)[0], name: `attempt ${overlaid.attempt}`, tone: "muted", dash: "dot", run: overlaid.name }] : [];
    const onClick = (row, line) => go({ ...to(row, rangeOf(row.period, timeline.by)), run: line.run ?? values.run });
    const draw = (rows) => {
      const broken = rows.filter((row) => row.not_finite);
      if (options.chart === "metric") card.remark(broken.length > 0 && badge(`${broken[0].not_finite} in step ${broken[0].period}${broken.length > 1 ? `, and not finite in ${counted(broken.length - 1, "later step")}` : ""}`, "warn"));
      return timeline.lines(card.body, [...(rows.length ? lines(rows) : []), ...ghost], yaxis([...rows, ...lost]), onClick);
    };
    card.drawsWithoutRows = ghost.length > 0;
    return card.load(values, context, draw, `${timeline.look} ${overlaid?.name} ${JSON.stringify(lost)}`);
  }

  return { node: card.node, card, load, stop: () => [card, before].forEach((part) => part.stop()) };
}

export function healthPage(run) {
  const [runs, range, label, by, overlay] = [choice("Run", [], CLEARED), rangeFields(), choice("Label"), periodChoice(), choice("Lay over")];
  const [actions, picker] = [el("div", { class: "chips" }), el("div", { class: "chips", "aria-label": "The trainer's metrics" })];
  const alerts = alertsCard();
  const reward = trend({ chart: "reward", title: "Mean reward", note: "Click a point for its requests, the worst first", empty: "No request here is annotated with a reward." });
  const balance = trend({ chart: "balance", empty: NO_LOAD });
  const coverage = trend({ chart: "coverage_history", title: "Coverage", note: "The share of tokens with routing. Click a point for the requests with gaps.", empty: "There are no tokens here." });
  const byLayer = { height: Math.max(200, 4 * run.moe_layers.length + 44), classes: "trend" };
  const mismatch = new Card({ chart: "layer_mismatch", title: "Mismatch by layer", note: "How often the trainer's router would choose other experts than the rollout's. Click a cell.", empty: "The trainer has logged no routelake/router_mismatch/LAYER here.", ...byLayer });
  const imbalance = new Card({ chart: "layer_imbalance", title: "Imbalance by layer", note: "MaxVio. Click a cell for that layer's experts.", empty: NO_LOAD, ...byLayer });
  const job = jobPanel(run);
  const [metrics, metricNodes] = [new Map(), el("div", { class: "group" })];
  const feeds = { extent: new Feed(), metric_names: new Feed(), attempts: new Feed(), labels: new Feed(), balance: new Feed() };

  // A card for each chosen metric, and a link for each that adds or removes it.
  function showMetrics(state, names) {
    const usual = USUAL_METRICS.filter((name) => names.includes(name));
    const asked = state.metrics?.split(SEPARATOR).filter(Boolean);
    const chosen = [...new Set(asked ?? [...usual, ...names.filter((name) => !name.startsWith("routelake/")).slice(0, 3 - usual.length)])];
    const toggle = (name) => (chosen.includes(name) ? chosen.filter((each) => each !== name) : [...chosen, name]);
    const chip = (name) => Object.assign(link(changed({ metrics: toggle(name).join(SEPARATOR) }), name), { className: chosen.includes(name) ? "on" : "" });
    const offered = [...new Set([...names, ...chosen])];
    renew(picker, offered.length ? "The trainer's metrics:" : "The trainer has logged no metrics. See writer.log.", ...offered.map(chip));
    for (const [name, each] of metrics) if (!chosen.includes(name)) each.stop();
    for (const name of chosen) if (!metrics.has(name)) metrics.set(name, trend({ chart: "metric", title: name, empty: "It was not logged in these steps." }));
    const nodes = chosen.map((name) => metrics.get(name).node);
    for (const [name, each] of metrics) each.node.hidden = !chosen.includes(name);
    metricNodes.append(...nodes.filter((node) => !node.parentNode));
    return chosen;
  }

  function showActions(state, lake, overlaid) {
    const audits = lake.runs.filter((each) => each.audit_of === run.name);
    renew(
      actions,
      [
        Object.keys(NO_RANGE).some((name) => name in state) && link(changed(NO_RANGE), "Whole run"),
        state.layer !== undefined && link(changed({ layer: null }), `layer ${state.layer} ✕`),
        overlaid && `The dotted lines are attempt ${overlaid.attempt}.`,
        overlaid && link({ page: "compare", run: run.name, other: overlaid.name, first_step: overlaid.superseded_from }, `Compare with attempt ${overlaid.attempt} →`),
        ...audits.map(({ name }) => link({ page: "compare", run: run.name, other: name, tokens: 1 }, `Compare with ${name} →`)),
      ].filter(Boolean),
    );
  }

  async function update(state, context) {
    const search = location.search;
    const isCurrent = () => search === location.search;
    const ask = (chart, version = context.version, more = {}) => feeds[chart].rows(chart, { run: run.name, ...more }, version);
    runs.show(state, runOptions(context.lake));
    const alerted = loadAlerts(alerts, run.name, context);
    // What an earlier attempt wrote hardly changes, and to count it takes every request.
    const [[extent] = [], names = [], attempts = [], labels = []] = await Promise.all([ask("extent"), ask("metric_names"), ask("attempts", context.attempt), ask("labels")]);
    const period = periodOf(state, extent);
    const loadBegins = period !== "step" && extent?.has_retention ? (await ask("balance", context.version, { by: period }))?.[0]?.period : undefined;
    if (!isCurrent()) return;

    const abandoned = attempts.filter((row) => row.superseded_requests > 0 && row.superseded_from !== null).map((row) => ({ ...row, name: `${run.of ?? run.name}@${row.attempt}` }));
    const overlaid = abandoned.find(({ attempt }) => String(attempt) === state.overlay);
    overlay.show(state, [["No attempt", { overlay: null }], ...abandoned.map((row) => [`Attempt ${row.attempt}, to step ${row.last_step}`, { overlay: String(row.attempt) }])]);
    overlay.node.hidden = !abandoned.length;
    range.show(state, extent);
    label.show(state, labelOptions(state, labels));
    by.show({ by: period });
    showActions(state, context.lake, overlaid);
    const known = { extent: extent ?? { last_step: null, expired_through: null }, names, attempts, overlaid, loadBegins };
    const timeline = timelineOf(state, period, known);
    const view = { context, timeline, overlaid, isCurrent };
    const filters = { run: run.name, ...rangeFilters(state), ...cellFilters(state) };
    const [overTime, layer] = [{ ...filters, by: period }, state.layer === undefined ? undefined : Number(state.layer)];
    const inSteps = { run: run.name, first_step: state.first_step, last_step: state.last_step };

    const audit = context.lake.runs.find((each) => each.audit_of === run.name);
    const toLayer = (row) => ({ page: "run", ...filters, ...rangeOf(row.period, period), layer: row.layer });
    const toTokens = (row) => ({ page: "compare", run: run.name, other: audit.name, step_a: row.period, step_b: row.period, layer: row.layer, tokens: 1 });
    const loadLayers = (card, values, format, to) => {
      const draw = (rows) => timeline.layers(card.body, rows, { format, chosen: layer, onClick: (row) => go(to(row)) });
      return card.load({ ...values, stride: timeline.stride }, context, draw, `${timeline.look} ${layer}`);
    };
    const line = (name, column, hover) => (rows) => [{ name, rows, tone: "blue", y: (row) => row[column], hover }];
    // The trainer logs by step.
    const hasMetrics = period === "step";
    const chosen = showMetrics(hasMetrics ? state : { metrics: "" }, hasMetrics ? names.map(({ name }) => name) : []);
    picker.hidden = mismatch.node.hidden = !hasMetrics;
    balance.card.title.textContent = layer === undefined ? "Imbalance" : `Imbalance of layer ${layer}`;
    balance.card.note.textContent = `MaxVio: the busiest expert's excess over the mean${layer === undefined ? ". Orange is the worst layer, and blue the mean of layers." : ""}`;
    const ofBalance = layer === undefined ? balanceLines : line(`layer ${layer}`, "worst_max_vio", "%{y:.2f}");
    const toGaps = (row, range) => (row.missing_tokens ? withGaps({ ...filters, ...range }) : { page: "requests", ...filters, ...range });
    const shares = (rows) => {
      const reach = rows.reduce((most, row) => Math.max(most, 1 - row.coverage), 0.01);
      return { tickformat: ".4~%", range: [1 - 1.1 * reach, 1 + 0.1 * reach] };
    };
    await Promise.all([
      alerted,
      reward.load(overTime, view, line("mean reward", "mean_reward"), () => ({}), (_, range) => ({ page: "requests", ...filters, ...range, sort: "reward" })),
      ...chosen.map((name) =>
        metrics.get(name).load({ ...inSteps, metric: name }, view, line(name, "value", "%{y:.4g}"), () => ({ exponentformat: "e" }), (_, range) => ({ page: "run", ...range, layer })),
      ),
      hasMetrics && loadLayers(mismatch, inSteps, ".1%", audit ? toTokens : toLayer),
      balance.load({ ...overTime, only_layer: layer }, view, ofBalance, () => ({ rangemode: "tozero" }), (row) => toLayer({ ...row, layer: row.worst_layer })),
      loadLayers(imbalance, overTime, ".2f", toLayer),
      coverage.load(overTime, view, line("coverage", "coverage", "%{y:.3%}"), shares, toGaps),
      job.update(state, context),
    ]);
  }

  const bar = el("div", { class: "bar" }, [runs, range, label, by, overlay].map(({ node }) => node), actions);
  const charts = el("div", { class: "stack" }, reward.node, metricNodes, mismatch.node, balance.node, imbalance.node, coverage.node);
  const parts = [alerts, reward, mismatch, balance, imbalance, coverage, job, ...Object.values(feeds), { stop: () => metrics.forEach((each) => each.stop()) }];
  return { nodes: [bar, alerts.node, picker, charts, job.node], parts, update };
}
