// All runs.
import { Card } from "../card.js";
import { colour, literal, plot } from "../plots.js";
import { changed, go, rangeOf, withGaps } from "../state.js";
import { ago, badge, compact, counted, decimal, el, link, linkIf, localTime, percent, plain, refill, shapeOf, sum, table, tiles, whole } from "../ui.js";
import { alertsCard, groupAlerts, loadAlerts } from "./alerts.js";

const RATE_SECONDS = 300;
const SERIES = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]; // Okabe and Ito's

// Tokens a second over the last five minutes, or since the first capture within them.
function rate(minutes, now) {
  const recent = minutes.filter(({ minute }) => Date.parse(minute) / 1000 > now - RATE_SECONDS);
  const began = Math.min(...recent.map((row) => Date.parse(row.first_capture) / 1000));
  const older = recent.length < minutes.length ? Math.ceil((now - RATE_SECONDS) / 60) * 60 : began;
  return recent.length ? sum(recent, "tokens") / Math.max(now - older, 10) : 0;
}

function drawIngest(node, rows) {
  const newest = rows.reduce((most, { minute }) => Math.max(most, Date.parse(minute)), 0);
  const recent = rows.filter(({ minute }) => Date.parse(minute) > newest - 3 * 3_600_000);
  const oldest = recent.reduce((least, { minute }) => Math.min(least, Date.parse(minute)), newest - 15 * 60_000);
  const names = [...new Set(recent.map(({ run }) => run))];
  const traces = names.map((run, index) => {
    const own = recent.filter((row) => row.run === run);
    return {
      type: "bar", name: literal(run), width: 50_000, hovertemplate: "%{y:,} tokens",
      x: own.map(({ minute }) => localTime(minute)), y: own.map(({ tokens }) => tokens), customdata: own.map(({ minute }) => minute),
      marker: { color: SERIES[index] ?? colour("muted") },
    };
  });
  const xaxis = { showgrid: false, type: "date", dtick: newest - oldest > 3_600_000 ? 3_600_000 : 900_000, range: [oldest - 60_000, newest + 60_000].map(localTime) };
  const onClick = ({ curveNumber, customdata }) => go({ page: "requests", run: names[curveNumber], ...rangeOf(customdata, "minute") });
  return plot(node, traces, { xaxis, barmode: "stack", hovermode: "closest", showlegend: true }, onClick);
}

export function overviewPage() {
  const totals = tiles("Runs", "Tokens", "Ingest rate", "Coverage", "Alerts");
  const runs = new Card({ chart: "runs", title: "Runs", empty: "There are no runs." });
  const ingest = new Card({ chart: "ingest", title: "Ingest", note: "Tokens captured in each minute", height: 250, classes: "span-4", empty: "Nothing has been captured yet." });
  const alerts = alertsCard("span-8");

  function drawRuns(rows, lake) {
    const shapes = new Map(lake.runs.map((run) => [run.name, shapeOf(run)]));
    const isActive = (row) => lake.now - Date.parse(row.captured_at) / 1000 < RATE_SECONDS;
    const columns = [
      ["Run", (row) => link({ page: "run", run: row.run }, el("b", {}, row.run))],
      ["State", (row) => (row.finished ? badge("finished") : isActive(row) ? badge("active", "on") : badge("idle"))],
      ["Model", (row) => [row.model, el("div", { class: "muted" }, shapes.get(row.run))]],
      ["Requests", ({ run, requests }) => linkIf(requests, { page: "requests", run }, whole(requests)), true],
      ["Tokens", ({ run, tokens }) => linkIf(tokens, { page: "requests", run, sort: "-tokens" }, whole(tokens)), true],
      ["Last step", ({ run, last_step: step }) => linkIf(step !== null, { page: "run", run, ...rangeOf(step, "step") }, plain(step)), true],
      ["Reward", ({ run, mean_reward: reward }) => linkIf(reward !== null, { page: "health", run }, decimal(reward)), true],
      ["Coverage", ({ run, coverage }) => linkIf(coverage !== null, coverage < 1 ? withGaps({ run }) : { page: "requests", run }, percent(coverage)), true],
      ["Last capture", ({ run, captured_at: time }) => linkIf(time, { page: "health", run, show: "writers" }, ago(time, lake.now)), true],
      ["", ({ run }) => link({ page: "health", run }, "Health →"), true],
    ];
    refill(runs.body, table(columns, rows));
  }

  async function update(state, { lake, theme }) {
    const context = { theme, version: lake.runs.map((run) => run.version).join(), renewal: lake.runs.map((run) => run.renewal).join() };
    const toCard = (show) => changed({ show });
    // A sum leads to the one run that makes it up, or else to the table of all.
    const toParts = (rows, to) => (rows.length === 1 ? to({ run: rows[0].run }) : toCard("runs"));
    totals.set("Runs", whole(lake.runs.length), `${lake.runs.filter((run) => run.finished).length} finished`, { to: toCard("runs") });
    await Promise.all([
      runs.load({}, context, (rows) => drawRuns(rows, lake), Math.floor(lake.now / 30)).then((rows) => {
        if (!rows) return;
        const [missing, routed] = [sum(rows, "missing_tokens"), sum(rows, "routed_tokens")];
        const toRequests = (sort) => toParts(rows.filter((row) => row.requests), (run) => ({ page: "requests", ...run, sort }));
        const toGaps = missing ? toParts(rows.filter((row) => row.missing_tokens), withGaps) : toCard("runs");
        totals.set("Tokens", compact(sum(rows, "tokens")), ["in ", link(toRequests(), counted(sum(rows, "requests"), "request"))], { to: toRequests("-tokens") });
        totals.set("Coverage", percent(routed / (routed + missing)), linkIf(missing, toGaps, `${counted(missing, "token")} without routing`), { warn: missing > 0, to: routed + missing && toGaps });
      }),
      ingest.load({}, context, (rows) => drawIngest(ingest.body, rows)).then((rows) => {
        if (rows) totals.set("Ingest rate", compact(rate(rows, lake.now)), "tokens a second, last 5 minutes", { to: toCard("ingest") });
      }),
      loadAlerts(alerts, undefined, context).then((rows) => {
        const affected = new Set(rows?.map(({ run }) => run)).size;
        if (rows) totals.set("Alerts", whole(groupAlerts(rows).length), `in ${affected} of ${counted(lake.runs.length, "run")}`, { warn: affected > 0, to: affected && toCard("alerts") });
      }),
    ]);
  }

  return { nodes: [totals.node, runs.node, alerts.node, ingest.node], parts: [runs, ingest, alerts], update };
}
