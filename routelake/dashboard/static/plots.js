// Plotly, in the page's colours.
import { localTime } from "./ui.js";

// The bundle takes a while to start, and the first queries run meanwhile.
export const plotly = new Promise((resolve, reject) => {
  const script = Object.assign(document.createElement("script"), { src: "plotly.min.js", onload: resolve });
  script.onerror = () => reject(new Error("The chart library did not load. Reload the page."));
  document.head.append(script);
});

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads tags and entities in every label.
export const literal = (text) => String(text).replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

// A token's text, with its white space made visible.
export const tokenLabel = ({ text, token_id }) =>
  text?.replace(/\n/g, "↵").replace(/\t/g, "→").replace(/ /g, "·") ?? `#${token_id ?? "?"}`;

const resizes = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const { width, height } = target._fullLayout ?? {};
    const moved = Math.abs(contentRect.width - width) > 1 || Math.abs(contentRect.height - height) > 1;
    if (moved && contentRect.width) Plotly.Plots.resize(target);
  }
});

// On a short or zoomed axis plotly ticks between whole numbers, and their labels would repeat.
function wholeTicks(node) {
  const changes = {};
  for (const name of ["xaxis", "yaxis"]) {
    const { tickformat, range, dtick, tickmode, _length: pixels } = node._fullLayout[name];
    if (tickformat !== "d") continue;
    if (dtick < 1) Object.assign(changes, { [`${name}.tickmode`]: "linear", [`${name}.dtick`]: 1 });
    else if (tickmode === "linear" && pixels / Math.abs(range[1] - range[0]) < 20) changes[`${name}.tickmode`] = "auto";
  }
  if (Object.keys(changes).length) return Plotly.relayout(node, changes);
}

export async function plot(node, traces, { xaxis, yaxis, ...layout }, onClick, onZoom) {
  const axis = ({ title, ...given } = {}) => ({
    gridcolor: colour("grid"), zeroline: false, showline: false, ticks: "", ticklabelstandoff: 4, automargin: true,
    title: { text: title, standoff: 6 }, ...given,
  });
  await Plotly.react(
    node,
    traces,
    {
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") }, align: "left" },
      margin: { l: 48, r: 12, t: 8, b: 38 },
      showlegend: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      uirevision: `${node.dataset.view} ${xaxis?.title}`, // a zoom lasts while the chart shows the same thing
      xaxis: axis(xaxis),
      yaxis: axis(yaxis),
      ...layout,
    },
    { displayModeBar: false, showTips: false, doubleClick: onZoom ? false : "reset+autosize" },
  );
  resizes.observe(node);
  for (const event of ["plotly_click", "plotly_relayout"]) node.removeAllListeners(event);
  node.on("plotly_relayout", (changes) => {
    if (onZoom && "xaxis.range[0]" in changes) onZoom(changes["xaxis.range[0]"], changes["xaxis.range[1]"]);
    wholeTicks(node);
  });
  node.classList.toggle("leads", Boolean(onClick));
  await wholeTicks(node);
  if (onClick) node.on("plotly_click", ({ points }) => onClick(points.toSorted((a, b) => a.curveNumber - b.curveNumber)[0]));
}

export function purge(root) {
  for (const node of root.querySelectorAll(".js-plotly-plot")) {
    resizes.unobserve(node);
    Plotly.purge(node);
  }
}

export const countAxis = (title) => ({ title, tickformat: "d" });

// The rows' indexes, with a null wherever two rows lie further apart than is usual. A line breaks there.
function withBreaks(places) {
  const distances = places.slice(1).map((place, index) => place - places[index]);
  const usual = distances.toSorted((a, b) => a - b)[(distances.length - 1) >> 1];
  return places.flatMap((_, index) => (distances[index - 1] > 1.5 * usual ? [null, index] : [index]));
}

// Lines over steps or over time. Each is {name, rows, y: row => number, tone, dash, hover, customdata: row => any}, and
// each row has a `period`. `onClick` gets a row and its line. A line is drawn at the period `marked`. What else is
// given goes into the layout.
export function lines(node, series, { onClick, onZoom, xaxis, marked, shapes = [], ...layout } = {}) {
  const [{ rows }] = series;
  const inTime = typeof rows[0].period === "string";
  const ordered = series.map(({ rows }) => withBreaks(rows.map(({ period }) => (inTime ? Date.parse(period) : period))).map((index) => rows[index]));
  const traces = series.map(({ name, y, tone, dash, hover = "%{y:.3f}", customdata }, number) => {
    const own = ordered[number];
    const column = (value) => value && own.map((row) => (row ? value(row) : null));
    const size = own.map((_, at) => (own.length <= 30 || !(own[at - 1] ?? own[at + 1]) ? 5 : 0));
    return {
      x: column(({ period }) => (inTime ? localTime(period) : period)), y: column(y), customdata: column(customdata), name: literal(name),
      mode: size.some(Boolean) ? "lines+markers" : "lines",
      line: { color: colour(tone), width: 1.8, dash },
      marker: { size, opacity: 1, line: { width: 0 } },
      hovertemplate: hover,
    };
  });
  xaxis ??= { showgrid: false, ...(inTime ? {} : countAxis("step")) };
  // Around a lone time, plotly would show a millisecond.
  if (inTime && rows.length === 1) xaxis.range ??= [-300_000, 300_000].map((ms) => localTime(Date.parse(rows[0].period) + ms));
  const pick = onClick && ((point) => onClick(ordered[point.curveNumber][point.pointIndex], series[point.curveNumber]));
  if (marked !== undefined) shapes = [...shapes, uprightLine(inTime ? localTime(marked) : marked, "text")];
  return plot(node, traces, { xaxis, shapes, hovermode: "x unified", showlegend: series.length > 1, ...layout }, pick, onZoom);
}

export const levelLine = (y) => ({
  type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: colour("muted"), width: 1, dash: "dot" },
});

export const uprightLine = (x, tone, name = "mark") => ({
  type: "line", name, yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line: { color: colour(tone), width: 1.2, dash: "dash" },
});

export const colourBar = (given) => ({ thickness: 10, outlinewidth: 0, xpad: 6, ypad: 0, ...given });
const diverging = () => ["cold-2", "cold-1", "even", "hot-1", "hot-2"].map((name, n) => [n / 4, colour(name)]);

// Rows with a `layer`, as a list for each layer from the first to the last. A dense layer's is empty.
export function byLayer(rows) {
  const first = rows.reduce((least, { layer }) => Math.min(least, layer), Infinity);
  const lists = [];
  for (const row of rows) (lists[row.layer - first] ??= []).push(row);
  return { y: Array.from(lists, (_, index) => first + index), lists: Array.from(lists, (list) => list ?? []) };
}

export const layerAxis = (y) => ({ ...countAxis("layer"), range: [y.at(-1) + 0.5, y[0] - 0.5], showgrid: false });

export const layerFrame = (layer) => ({
  type: "rect", xref: "paper", x0: 0, x1: 1, y0: layer - 0.5, y1: layer + 0.5, line: { color: colour("text"), width: 1.5 },
});

// Layers by experts. Unless `scale` says otherwise, the colour is the load over the layer's mean, in doublings.
export function expertMap(node, rows, { sorted, chosen, onClick, scale } = {}) {
  const { y, lists } = byLayer(rows);
  if (sorted) for (const list of lists) list.sort((a, b) => b.tokens - a.tokens);
  const width = Math.max(...lists.map((list) => list.length));
  const gap = node.clientWidth / width >= 12 ? 1 : 0;
  const { value, hover, ...range } = scale ?? {
    value: ({ ratio }) => Math.log2(Math.max(ratio, 0.25)),
    hover: ({ ratio, tokens }) => `${ratio.toFixed(2)}× the layer's mean, ${tokens} tokens`,
    zmin: -2,
    zmax: 2,
    colorbar: colourBar({ tickvals: [-2, -1, 0, 1, 2], ticktext: ["≤ ¼×", "½×", "even", "2×", "≥ 4×"] }),
  };
  const cells = {
    type: "heatmap", y, xgap: gap, ygap: gap, colorscale: diverging(), hoverongaps: false, ...range,
    x: Array.from({ length: width }, (_, column) => column),
    z: lists.map((list) => list.map(value)),
    text: lists.map((list) => list.map((row) => `layer ${row.layer}, expert ${row.expert}<br>${hover(row)}`)),
    hovertemplate: "%{text}<extra></extra>",
  };
  // Where cells are slivers, crosses would hide them.
  const idle = gap ? lists.flatMap((list) => list.flatMap((row, x) => (row.tokens === 0 ? [[x, row.layer]] : []))) : [];
  const crosses = {
    x: idle.map(([x]) => x), y: idle.map(([, layer]) => layer), mode: "markers", hoverinfo: "skip",
    marker: { symbol: "x-thin", size: 6, line: { width: 1.5, color: colour("card") } },
  };
  const column = chosen ? (lists[chosen.layer - y[0]]?.findIndex((row) => row.expert === chosen.expert) ?? -1) : -1;
  const [reachX, reachY] = gap ? [0.5, 0.5] : [width / 200, 1];
  const shapes = column < 0 ? [] : [{
    type: "rect", x0: column - reachX, x1: column + reachX, y0: chosen.layer - reachY, y1: chosen.layer + reachY,
    line: { color: colour("text"), width: 2 },
  }];
  if (chosen && chosen.expert === undefined) shapes.push(layerFrame(chosen.layer));
  const xaxis = { ...countAxis(sorted ? "experts, busiest first" : "expert"), range: [-0.5, width - 0.5], showgrid: false };
  const pick = onClick && ((point) => onClick(lists[point.y - y[0]][point.x]));
  return plot(node, [cells, crosses], { xaxis, yaxis: layerAxis(y), shapes }, pick);
}
