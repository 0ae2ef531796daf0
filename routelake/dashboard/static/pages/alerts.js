// The table of alerts, on the overview and on a run's pages.
import { Card } from "../card.js";
import { rangeOf, withGaps } from "../state.js";
import { badge, el, link, moment, refill, renew, table, whole } from "../ui.js";

// The most urgent first.
const KINDS = {
  steps_went_back: "Steps went back",
  collapsing_layer: "Collapsing layer",
  rising_mismatch: "Rising mismatch",
  stuck_rows: "Stuck rows",
  conflict: "Conflict",
  silent_writer: "Silent writer",
  upkeep_overdue: "Upkeep overdue",
  missing_routing: "Missing routing",
  dead_expert: "Dead expert",
};
const MAX_ROWS = 500;
const folded = new Map(); // the newest rows behind each entry, which are drawn only when it is opened

export const alertsCard = (classes) =>
  new Card({ chart: "alerts", title: "Alerts", classes, empty: "There are no alerts." });

// Where each kind's evidence is.
function target({ run, kind, step, since, layer, expert, value, request_id, source, writer, metric }) {
  const health = { page: "health", run, began: step ?? since };
  const targets = {
    steps_went_back: { ...health, show: "writers" },
    collapsing_layer: { ...health, layer, show: "layer_imbalance" },
    rising_mismatch: { ...health, layer, metrics: metric, show: "metric" },
    stuck_rows: { page: "requests", run, source, min_missing: 1, first_step: step, sort: "-missing_tokens" },
    conflict: { page: "request", run, request: request_id, at: Math.max(value - 16, 0) },
    silent_writer: { ...health, writer, show: "writers" },
    upkeep_overdue: { page: "health", run, show: "upkeep" },
    missing_routing: withGaps({ run, ...(step !== null && rangeOf(step, "step")) }),
    dead_expert: { page: "run", run, layer, expert },
  };
  return targets[kind] ?? health;
}

const sinceWhen = ({ step, since }) => (step === null ? moment(since) : `step ${step}`);

// One entry for each layer, and one for each other kind. The most urgent come first, then the largest entries.
export function groupAlerts(rows) {
  const urgency = ({ kind }) => Object.keys(KINDS).indexOf(kind);
  const worse = (a, b) => (a.kind === "collapsing_layer" ? a.value - b.value : (b.value ?? Infinity) - (a.value ?? Infinity));
  const groups = Map.groupBy(rows.toSorted((a, b) => urgency(a) - urgency(b) || worse(a, b)), ({ run, kind, layer }) => JSON.stringify([run, ["collapsing_layer", "dead_expert"].includes(kind) ? layer : kind]));
  return [...groups].sort(([, a], [, b]) => urgency(a[0]) - urgency(b[0]) || b.length - a.length);
}

function describe(key, [first, ...others], opened) {
  const line = (row) => link(target(row), row.message);
  if (!others.length) return line(first);
  const list = el("div");
  folded.set(key, others);
  const fill = () => {
    const shown = folded.get(key).slice(0, MAX_ROWS).map((row) => el("div", {}, (row.step ?? row.since) === null ? "" : `${sinceWhen(row)}: `, line(row)));
    renew(list, shown, others.length > MAX_ROWS ? "The CSV has the rest." : "");
  };
  const what = { missing_routing: "more step", dead_expert: "more dead expert", collapsing_layer: "dead expert" }[first.kind] ?? "more alert";
  const summary = el("summary", {}, `and ${whole(others.length)} ${what}${others.length > 1 ? "s" : ""}`);
  if (opened.has(key)) fill();
  return [line(first), el("details", { "data-key": key, open: opened.has(key) && "", ontoggle: fill }, summary, list)];
}

// Of one run, or of all. Some alerts come with time alone.
export const loadAlerts = (card, run, { renewal, theme }) => card.load({ run }, { version: renewal, theme }, (rows) => drawAlerts(card, rows, run === undefined));

function drawAlerts(card, rows, withRun) {
  const opened = new Set([...card.body.querySelectorAll("details[open]")].map((node) => node.dataset.key));
  const groups = groupAlerts(rows);
  const columns = [
    ["Kind", ([, [first]]) => badge(KINDS[first.kind], "warn")],
    ...(withRun ? [["Run", ([, [first]]) => first.run]] : []),
    ["Since", ([, [first]]) => sinceWhen(first), true],
    ["What", ([key, group]) => describe(key, group, opened)],
  ];
  card.remark(groups.length > MAX_ROWS ? `The first ${MAX_ROWS} of ${groups.length}; the CSV has them all` : groups.length > 1 ? `${groups.length}, the worst first` : "");
  card.body.style.setProperty("--limit", withRun ? "70vh" : "250px");
  refill(card.body, table(columns, groups.slice(0, MAX_ROWS)));
}
