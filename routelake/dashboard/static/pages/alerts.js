// The table of alerts, on the overview and on a run's page.
import { Card } from "../card.js";
import { badge, link, plain, refill, table } from "../ui.js";

const KINDS = { collapsing_layer: "Collapsing layer", dead_expert: "Dead expert", missing_routing: "Missing routing" };
const MAX_ROWS = 200;

export const alertsCard = (classes) =>
  new Card({ chart: "alerts", title: "Alerts", classes, empty: "No layer is collapsing, no expert has died, and no routing is missing." });

function target({ run, kind, step, layer, expert }) {
  if (kind === "missing_routing") return { page: "requests", run, first_step: step, last_step: step };
  return kind === "dead_expert" ? { page: "run", run, layer, expert } : { page: "run", run, first_step: step };
}

export function drawAlerts(card, rows, withRun) {
  const columns = [
    ["Kind", (row) => badge(KINDS[row.kind], "warn")],
    ...(withRun ? [["Run", (row) => row.run]] : []),
    ["Step", (row) => plain(row.step), true],
    ["What", (row) => link(target(row), row.message)],
  ];
  card.remark(rows.length > MAX_ROWS ? `The first ${MAX_ROWS} of ${rows.length}; the CSV has them all` : "");
  card.body.style.setProperty("--limit", "250px");
  refill(card.body, table(columns, rows.slice(0, MAX_ROWS)));
}
