// The axis that the charts of the Health page share, with its marks: restarts, retention, and when an alert began.
import { byLayer, colour, colourBar, layerAxis, layerFrame, lines, plot, uprightLine } from "./plots.js";
import { change } from "./state.js";
import { localTime } from "./ui.js";

const MAX_COLUMNS = 200;
const SECONDS = { minute: 60, hour: 3600 };
const MARGIN = { l: 64, r: 76, t: 20, b: 24, autoexpand: false }; // the same in every chart, so that they line up

export class Timeline {
  // `first` and `last` are steps, or seconds since 1970. A mark is {at, text, tone}, and what retention has dropped lies before `keptFrom`.
  constructor(by, first, last, marks, keptFrom) {
    Object.assign(this, { by, first, last, marks, keptFrom, unit: SECONDS[by] ?? 1 });
    this.stride = this.unit * Math.max(Math.ceil((last - first) / this.unit / MAX_COLUMNS), 1);
    this.look = JSON.stringify(this);
  }

  #x = (place) => (this.by === "step" ? place : localTime(1000 * place));

  #onZoom = (from, to) => {
    // The load and the tiles know only the minute, and must count what the list of requests does.
    const minute = (time, round) => new Date(60_000 * round(new Date(time.replace(" ", "T")) / 60_000)).toISOString();
    if (this.by !== "step") return change({ since: minute(from, Math.floor), until: minute(to, Math.ceil) });
    const first_step = Math.max(Math.round(from), 0);
    change({ first_step, last_step: Math.max(Math.round(to), first_step) });
  };

  #layout(yaxis, more = []) {
    const [from, to] = [this.first - this.unit / 2, this.last + this.unit / 2];
    const full = { yref: "paper", y0: 0, y1: 1 };
    const marks = this.marks.filter(({ at }) => at >= from && at <= to);
    const shapes = marks.map(({ at, tone }) => uprightLine(this.#x(at), tone));
    const label = (at, text, tone, xanchor = "left") => ({ x: this.#x(at), y: 1, yref: "paper", yanchor: "bottom", xanchor, text, showarrow: false, font: { color: colour(tone), size: 10 } });
    // Labels that would overlap are left to the table of attempts.
    const apart = marks.toSorted((a, b) => a.at - b.at).filter((mark, index, all) => !all[index + 1] || all[index + 1].at - mark.at > (to - from) / 16);
    const annotations = apart.map(({ at, text, tone }) => label(at, text, tone));
    if (this.keptFrom > from) {
      const end = Math.min(this.keptFrom, to);
      shapes.push({ type: "rect", ...full, x0: this.#x(from), x1: this.#x(end), name: "retention", fillcolor: colour("muted"), opacity: 0.12, line: { width: 0 } });
      annotations.push({ ...label(from, "dropped by retention", "muted"), y: 0 });
    }
    const xaxis = { range: [from, to].map(this.#x), autorange: false, showgrid: false, automargin: false, ...(this.by === "step" ? { tickformat: "d" } : { type: "date" }) };
    const margin = { ...MARGIN, b: this.by === "step" ? MARGIN.b : 38 };
    return { xaxis, yaxis: { ...yaxis, fixedrange: true, automargin: false }, margin, shapes: [...shapes, ...more], annotations, uirevision: this.look };
  }

  lines(node, series, yaxis, onClick) {
    const broken = series.flatMap(({ rows }) => rows.filter((row) => row.not_finite).slice(0, MAX_COLUMNS));
    const marks = broken.map(({ period }) => uprightLine(period, "hot-2", "not finite"));
    return lines(node, series, { ...this.#layout(yaxis, marks), showlegend: false, onClick, onZoom: this.#onZoom });
  }

  // Layers over time. A row has a `layer`, a `value`, the `period` at which its cell begins, and its `worst_period`.
  layers(node, rows, { format, chosen, onClick }) {
    const { y, lists } = byLayer(rows);
    const [from, to] = [rows[0].period, rows.at(-1).period];
    const starts = Array.from({ length: (to - from) / this.stride + 1 }, (_, index) => from + index * this.stride);
    const cells = lists.map((list) => new Map(list.map((row) => [row.period, row]))).map((map) => starts.map((start) => map.get(start)));
    const periodOf = ({ worst_period }) => (this.by === "step" ? worst_period : new Date(1000 * worst_period).toISOString());
    const when = (row) => (this.by === "step" ? `step ${row.worst_period}` : localTime(periodOf(row)).slice(0, 16).replace("T", " "));
    const trace = {
      type: "heatmap", y, hoverongaps: false, colorbar: colourBar({ tickformat: format.replace(/(?=[f%])/, "~"), nticks: 5 }),
      x: [...starts, to + this.stride].map((start) => this.#x(start - this.unit / 2)), // the cells' edges
      z: cells.map((list) => list.map((row) => row?.value ?? null)),
      text: cells.map((list) => list.map((row) => row && `layer ${row.layer}, ${when(row)}`)),
      zmin: 0, zmax: rows.reduce((most, { value }) => Math.max(most, value), 0) || 1,
      colorscale: [[0, colour("even")], [0.5, colour("hot-1")], [1, colour("hot-2")]],
      hovertemplate: `%{text}<br>%{z:${format}}<extra></extra>`,
    };
    const pick = ({ pointIndex: [layer, column] }) => cells[layer][column] && onClick({ layer: y[layer], period: periodOf(cells[layer][column]) });
    return plot(node, [trace], this.#layout(layerAxis(y), chosen === undefined ? [] : [layerFrame(chosen)]), pick, this.#onZoom);
  }
}
