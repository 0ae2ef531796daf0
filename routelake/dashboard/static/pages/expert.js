// The expert that was clicked: its history, its labels and its tokens.
import { Card } from "../card.js";
import { colour, levelLine, lines, literal, plot, tokenLabel } from "../plots.js";
import { around, change, go, rangeOf } from "../state.js";
import { el, link, renew, stepsText, whole } from "../ui.js";

const SCANNED_TOKENS = 1_000_000; // the top tokens need a scan, which is kept to the newest steps

function bars(node, names, shares, notes, onClick) {
  const places = names.map((_, index) => index);
  const trace = {
    type: "bar", orientation: "h", x: shares, y: places, text: notes, marker: { color: colour("blue") }, cliponaxis: false, constraintext: "none",
    hovertemplate: "%{x:.1%} (%{text})<extra></extra>",
  };
  const ticktext = names.map((name) => literal(name.length > 24 ? `${name.slice(0, 23)}…` : name));
  const yaxis = { tickvals: places, ticktext, range: [Math.max(names.length, 5) - 0.5, -0.5], showgrid: false, ticklabelstandoff: 6 };
  return plot(node, [trace], { xaxis: { tickformat: ".2~%", rangemode: "tozero" }, yaxis, bargap: 0.3 }, onClick && (({ pointIndex }) => onClick(pointIndex)));
}

function firstScannedStep(steps) {
  let tokens = 0;
  return steps.findLast((row, index) => index > 0 && (tokens += row.routed_tokens) >= SCANNED_TOKENS)?.step;
}

export function expertPanel() {
  const size = { height: 230, classes: "span-4" };
  const close = el("button", { onclick: () => change({ layer: null, expert: null }), "aria-label": "Close this expert" }, "✕");
  const history = new Card({ chart: "expert_history", empty: "No routing matches these filters.", ...size });
  const labels = new Card({ chart: "expert_labels", title: "Its labels", empty: "No routing matches these filters.", ...size });
  const tokens = new Card({ chart: "expert_tokens", title: "Its top tokens", empty: "It got no token whose id is stored.", tools: [close], ...size });
  const cards = [history, labels, tokens];
  const node = el("div", { class: "group", hidden: "" }, cards.map((card) => card.node));
  const stop = () => cards.forEach((card) => card.stop());
  let shown;

  function update(chosen, overTime, context, steps, labelRows) {
    if (shown !== (shown = JSON.stringify(chosen)) && chosen) history.node.scrollIntoView({ block: "nearest", behavior: "smooth" });
    if (!chosen) return stop();
    const values = { ...overTime, ...chosen, by: null };
    const group = overTime.label ?? labelRows[0]?.key;
    const scanned = { ...values, first_step: firstScannedStep(steps) ?? values.first_step };
    const { values: widened, marked } = around(overTime);
    const toRequests = (filters) => ({ page: "requests", ...filters, sort: "-expert_tokens" });
    renew(history.note, "Its load over the layer's mean. ", link(toRequests(scanned), "The requests that use it →"));
    history.title.textContent = `Layer ${chosen.layer}, expert ${chosen.expert}`;
    labels.note.textContent = group === undefined ? "" : `The share of tokens that it gets, by ${group}`;
    if (group === undefined) labels.rest("This run keeps no labels in its rollups. See rollup_labels.");

    const drawHistory = (rows) => {
      const series = [{ name: "load", rows, tone: "blue", y: ({ ratio }) => ratio, hover: "%{y:.2f}×" }];
      const onClick = ({ period }) => go(toRequests({ ...values, ...rangeOf(period, overTime.by) }));
      return lines(history.body, series, { yaxis: { rangemode: "tozero", ticksuffix: "×" }, shapes: [levelLine(1)], marked, onClick });
    };
    const drawBars = (card, rows, name, note, filtersOf) =>
      bars(card.body, rows.map(name), rows.map(({ share }) => share), rows.map(note), (index) => go(toRequests(filtersOf(rows[index]))));
    const ofLabel = ({ value }) => (value === null ? scanned : { ...scanned, label: group, value });
    const drawLabels = (rows) => drawBars(labels, rows, ({ value }) => value ?? "(none)", (row) => `${whole(row.tokens)} tokens`, ofLabel);
    const drawTokens = (rows, asked) => {
      const { first_step, last_step } = asked;
      const within = last_step !== undefined ? `, in ${stepsText(first_step ?? 0, last_step)}` : first_step !== undefined ? `, from step ${first_step} on` : "";
      const tied = rows[0].ties > rows.length ? `. These are ${rows.length} of ${whole(rows[0].ties)} with the same counts` : "";
      tokens.remark(`The share of each that it gets${within}${tied}`);
      return drawBars(tokens, rows, tokenLabel, (row) => `${whole(row.tokens)} of ${whole(row.occurrences)}`, ({ token_id }) => ({ ...asked, token_id }));
    };
    return Promise.all([
      history.load({ ...widened, ...chosen }, context, drawHistory, marked),
      group !== undefined && labels.load({ ...values, label: null, value: null, group }, context, drawLabels),
      tokens.scan(values, scanned, context, drawTokens),
    ]);
  }

  return { node, update, stop };
}
