// The expert that was clicked: its history, its labels and its tokens.
import { Card } from "../card.js";
import { colour, levelLine, lines, literal, plot, tokenLabel } from "../plots.js";
import { change } from "../state.js";
import { el } from "../ui.js";

const SCANNED_TOKENS = 1_000_000; // the top tokens need a scan, which is kept to the newest steps

function bars(node, names, shares, notes) {
  const places = names.map((_, index) => index);
  const trace = {
    type: "bar", orientation: "h", x: shares, y: places, hovertext: notes, marker: { color: colour("blue") },
    hovertemplate: "%{x:.1%} %{hovertext}<extra></extra>",
  };
  const ticktext = names.map((name) => literal(name.length > 24 ? `${name.slice(0, 23)}…` : name));
  const yaxis = { tickvals: places, ticktext, range: [Math.max(names.length, 5) - 0.5, -0.5], showgrid: false, ticklabelstandoff: 6 };
  return plot(node, [trace], { xaxis: { tickformat: ".0%", rangemode: "tozero" }, yaxis, bargap: 0.3 });
}

function firstScannedStep(steps) {
  let tokens = 0;
  return steps.findLast((row, index) => index > 0 && (tokens += row.routed_tokens) >= SCANNED_TOKENS)?.step;
}

export function expertPanel() {
  const size = { height: 230, classes: "span-4" };
  const close = el("button", { onclick: () => change({ layer: null, expert: null }), "aria-label": "Close this expert" }, "✕");
  const history = new Card({ chart: "expert_history", note: "Its load over the layer's mean", empty: "No routing matches these filters.", ...size });
  const labels = new Card({ chart: "expert_labels", title: "Its labels", empty: "No routing matches these filters.", ...size });
  const tokens = new Card({ chart: "expert_tokens", title: "Its top tokens", empty: "It got no token whose id is stored.", tools: [close], ...size });
  const cards = [history, labels, tokens];
  const node = el("div", { class: "group", hidden: "" }, cards.map((card) => card.node));
  const stop = () => cards.forEach((card) => card.stop());
  let scan = {};

  function update(chosen, overTime, context, steps, labelRows) {
    if (!chosen) return stop();
    const values = { ...overTime, ...chosen, by: null };
    // A scan is not repeated for each new commit.
    if (scan.key !== JSON.stringify(values)) {
      if (scan.expert !== JSON.stringify(chosen)) history.node.scrollIntoView({ block: "nearest", behavior: "smooth" });
      scan = { key: JSON.stringify(values), expert: JSON.stringify(chosen), version: context.version, first: firstScannedStep(steps) };
    }
    const group = overTime.label ?? labelRows[0]?.key;
    history.title.textContent = `Layer ${chosen.layer}, expert ${chosen.expert}`;
    labels.note.textContent = group === undefined ? "" : `The share of tokens that it gets, by ${group}`;
    tokens.note.textContent = `The share of each that it gets${scan.first === undefined ? "" : `, from step ${scan.first} on`}`;
    if (group === undefined) labels.rest("This run keeps no labels in its rollups. See rollup_labels.");

    const drawHistory = (rows) => {
      const series = [{ name: "load", tone: "blue", y: rows.map(({ ratio }) => ratio), hover: "%{y:.2f}×" }];
      return lines(history.body, rows, series, { rangemode: "tozero", ticksuffix: "×" }, [levelLine(1)]);
    };
    const drawBars = (card, name) => (rows) =>
      bars(card.body, rows.map(name), rows.map(({ share }) => share), rows.map((row) => `(${row.tokens} tokens)`));
    const scanned = { ...values, first_step: scan.first ?? values.first_step };
    return Promise.all([
      history.load({ ...overTime, ...chosen }, context, drawHistory),
      group !== undefined && labels.load({ ...values, label: null, value: null, group }, context, drawBars(labels, ({ value }) => value ?? "(none)")),
      tokens.load(scanned, { ...context, version: scan.version }, drawBars(tokens, tokenLabel)),
    ]);
  }

  return { node, update, stop };
}
