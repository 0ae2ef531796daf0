// One request: its text, and its tokens against the layers.
import { Card, Feed } from "../card.js";
import { byLayer, colour, colourBar, layerAxis, literal, plot, tokenLabel } from "../plots.js";
import { change } from "../state.js";
import { badge, blank, choice, decimal, el, numberField, pairs, plain, refill, table, tiles, whole } from "../ui.js";

const WINDOW = 96; // tokens in the chart: as many as leave room for their labels
const PAGE = 2048; // tokens in the text

// What begins at each position: a turn, a response, or the routing of other weights.
function marksOf(tokens, changes) {
  const marks = new Map();
  const add = (position, text) => marks.set(position, [...(marks.get(position) ?? []), text]);
  let turn = 1;
  if (changes.some(({ phase }) => phase === "prompt")) add(0, "turn 1");
  for (const { position, phase } of changes) add(position, phase === "prompt" ? `turn ${++turn}` : "response");
  tokens.filter((token) => token.valid && token.policy_version !== null).forEach(({ position, policy_version: version }, index, routed) => {
    const before = routed[index - 1]?.policy_version ?? version;
    if (version !== before) add(position, `policy ${before} → ${version}`);
  });
  return marks;
}

function drawText(node, tokens, marks, { at, isMissing }) {
  const spans = tokens.flatMap((token) => {
    const { position } = token;
    const classes = ["token", token.phase, position >= at && position < at + WINDOW && "shown", isMissing(token) && "missing"];
    const title = `position ${position}, id ${token.token_id ?? "unknown"}, logprob ${decimal(token.logprob)}`;
    const span = el("span", { class: classes.filter(Boolean).join(" "), title, "data-position": position }, token.text ?? `${tokenLabel(token)} `);
    return [...(marks.get(position) ?? []).map((text) => badge(text)), span];
  });
  const onclick = ({ target }) => target.dataset.position && change({ at: Math.max(target.dataset.position - WINDOW / 2, 0) });
  const flow = el("div", { class: "flow", onclick }, spans);
  refill(node, flow);
  if (node.dataset.at === String(at)) return; // only a move of the chart moves the text
  node.dataset.at = at;
  const top = flow.querySelector(".shown")?.offsetTop ?? 0;
  if (top < flow.scrollTop || top > flow.scrollTop + flow.clientHeight - 40) flow.scrollTop = top - 40;
}

// How a cell is coloured, from its experts and those of the token before.
function colouring(run, state) {
  const ramp = [[0, colour("even")], [0.5, colour("cold-1")], [1, colour("cold-2")]];
  const counting = (text, most) => ({ zmin: 0, zmax: most, colorbar: colourBar({ title: { text, side: "right" }, tickformat: "d", dtick: Math.ceil(most / 8) }) });
  if (state.expert !== undefined) {
    return { value: (experts) => Number(experts.includes(Number(state.expert))), colorscale: ramp, ...counting("routed to this expert", 1) };
  }
  if (state.colour === "top" && run.ranked) return { value: (experts) => experts[0], colorscale: "Viridis", ...counting("top expert", run.num_experts - 1) };
  const kept = (experts, before) => (before ? experts.filter((expert) => before.includes(expert)).length : null);
  return { value: kept, colorscale: ramp, ...counting("experts kept from the token before", run.top_k) };
}

function drawRouting(node, rows, tokens, marks, { value, ...scale }, isMissing) {
  const { y, lists } = byLayer(rows);
  const maps = lists.map((list) => new Map(list.map((row) => [row.position, row.experts])));
  const x = tokens.map(({ position }) => position);
  const cell = (show) => maps.map((map, index) => tokens.map((token) => show(map, token, y[index])));
  const describe = (map, token, layer) =>
    `${literal(tokenLabel(token))} at ${token.position}, layer ${layer}<br>experts: ${map.get(token.position)?.join(", ") ?? "none"}`;
  const trace = {
    type: "heatmap", x, y, xgap: 1, ygap: y.length > 48 ? 0 : 1, hovertemplate: "%{text}<extra></extra>", ...scale,
    z: cell((map, { position }) => (map.has(position) ? value(map.get(position), map.get(position - 1)) : null)),
    text: cell(describe),
  };
  const full = { yref: "paper", y0: 0, y1: 1 };
  const holes = tokens.filter(isMissing).map(({ position }) => position);
  const marked = [...marks].filter(([position]) => x.includes(position)).sort(([a], [b]) => a - b);
  const shapes = [
    ...holes.map((at) => ({ type: "rect", ...full, x0: at - 0.5, x1: at + 0.5, fillcolor: colour("hot-1"), opacity: 0.6, line: { width: 0 }, name: "missing" })),
    ...marked.map(([at]) => ({ type: "line", ...full, x0: at - 0.5, x1: at - 0.5, line: { color: colour("text"), width: 1.5 } })),
  ];
  const label = (at, text, place) => ({ x: at - 0.5, yref: "paper", text, showarrow: false, xanchor: "left", font: { color: colour("text") }, ...place });
  let raised = false; // a label close to the one before goes on the other line
  const annotations = [
    ...marked.map(([at, texts], index) => {
      raised = index > 0 && at - marked[index - 1][0] < 12 && !raised;
      return label(at, texts.join(", "), { y: 1, yanchor: "bottom", yshift: raised ? 13 : 0 });
    }),
    ...holes.filter((at) => !holes.includes(at - 1)).map((at) => label(at, "no routing", { y: 0.5, textangle: -90 })),
  ];
  const ticktext = tokens.map((token) => literal([...tokenLabel(token)].slice(0, 14).join("")));
  const xaxis = { tickvals: x, ticktext, tickangle: -90, range: [x[0] - 0.5, x[0] + Math.max(x.length, WINDOW / 2) - 0.5], showgrid: false };
  return plot(node, [trace], { xaxis, yaxis: layerAxis(y), shapes, annotations, margin: { l: 48, r: 12, t: 32, b: 90 } });
}

export function requestPage(run) {
  const [title, about] = [el("h1"), el("span", { class: "aside" })];
  const facts = tiles("Status", "Tokens", "Without routing", "Step", "Reward");
  const text = new Card({ chart: "request_tokens", title: "Text", empty: "There are no tokens at this position." });
  const modes = [["Experts kept", { colour: null }], ...(run.ranked ? [["Top expert", { colour: "top" }]] : [])];
  const mode = choice("Colour by", modes, { expert: null });
  const [expert, position] = [numberField("Find expert", "expert", "id", { max: run.num_experts - 1 }), numberField("From position", "at", "0")];
  const [earlier, later] = [el("button", {}, "← Earlier"), el("button", {}, "Later →")];
  const routing = new Card({ chart: "request_routing", title: "Routing", height: Math.max(440, 6 * run.moe_layers.length + 130), empty: "These tokens have no routing." });
  const segments = new Card({ chart: "request_segments", title: "Segments", empty: "It has none." });
  const [summary, turns] = [new Feed(), new Feed()];
  const controls = el("div", { class: "bar" }, position.node, earlier, later, mode.node, expert.node);
  const content = [facts.node, text.node, controls, routing.node, segments.node];
  const problem = el("div", { hidden: "" });
  const columns = [
    ["Positions", (row) => `${row.start} to ${row.stop - 1}`],
    ["Source", (row) => row.source ?? "–"],
    ["Ended by", (row) => row.finish_reason ?? "–"],
    ["Why routing is missing", (row) => row.missing_reason ?? "–"],
    ["Prompt tokens", (row) => whole(row.prompt_tokens), true],
    ["Routed tokens", (row) => whole(row.routed_tokens), true],
    ["Step", (row) => plain(row.step), true],
    ["Policy version", (row) => plain(row.policy_version), true],
  ];

  function showFacts(request) {
    const missing = request.missing_tokens;
    const notes = { open: "a segment has not arrived", conflict: "its segments disagree on the tokens", complete: request.finish_reason ?? "" };
    const { reward, ...others } = request.annotations;
    about.textContent = [run.name, pairs(request.labels)].filter(Boolean).join(" · ");
    facts.set("Status", request.status, notes[request.status], request.status === "conflict");
    facts.set("Tokens", whole(request.tokens), `in ${request.segments} segment${request.segments > 1 ? "s" : ""}`);
    facts.set("Without routing", whole(missing), "besides the last token", missing > 0);
    facts.set("Step", plain(request.step), request.policy_version === null ? "" : `policy version ${request.policy_version}`);
    facts.set("Reward", decimal(reward), pairs(others));
  }

  function fail(...message) {
    problem.hidden = !message.length;
    problem.replaceChildren(...(message.length ? [blank(...message)] : []));
    for (const node of content) node.hidden = message.length > 0;
  }

  async function update(state, context) {
    const key = { run: run.name, request: state.request };
    title.textContent = state.request;
    for (const control of [mode, expert, position]) control.show(state);
    let request, changes;
    try {
      const asked = [summary.get("request", key, context.version), turns.get("request_turns", key, context.version)];
      [{ rows: [request] }, { rows: changes }] = await Promise.all(asked);
    } catch (error) {
      return error.name === "AbortError" || fail("This request cannot be read", error.message);
    }
    if (!request) return fail("There is no such request", "It may not have arrived yet, or it was deleted.");
    fail();
    showFacts(request);

    const at = Math.min(Math.max(Math.floor(state.at) || 0, 0), request.tokens - 1);
    Object.assign(earlier, { disabled: at === 0, onclick: () => change({ at: Math.max(at - WINDOW, 0) }) });
    Object.assign(later, { disabled: at + WINDOW >= request.tokens, onclick: () => change({ at: at + WINDOW }) });
    const [start, stop] = [Math.max(at - (at % PAGE) - WINDOW, 0), at - (at % PAGE) + PAGE + WINDOW];
    const isMissing = (token) => !token.valid && token.position < request.tokens - 1;
    await segments.load(key, context, (rows) => refill(segments.body, table(columns, rows)));
    const draw = (rows) => {
      const part = rows.length < request.tokens ? `Positions ${start} to ${rows.at(-1).position}. ` : "";
      const hint = rows.some((token) => token.text !== null) ? "" : " To see text, start the dashboard with --tokenizer.";
      text.remark(`${part}Prompts are grey. Click a token to move the chart there.${hint}`);
      drawText(text.body, rows, marksOf(rows, changes), { at, isMissing });
    };
    const tokens = await text.load({ ...key, start, stop }, context, draw, at);
    if (!tokens) return routing.rest("The tokens could not be read.");
    const shown = tokens.filter((token) => token.position >= at && token.position < at + WINDOW);
    routing.note.textContent = `Positions ${at} to ${shown.at(-1)?.position}. Point at a cell to see its experts.`;
    const drawCells = (rows) => drawRouting(routing.body, rows, shown, marksOf(tokens, changes), colouring(run, state), isMissing);
    await routing.load({ ...key, start: Math.max(at - 1, 0), stop: at + WINDOW }, context, drawCells, [at, state.colour, state.expert].join());
  }

  return { nodes: [el("div", { class: "bar" }, title, about), problem, ...content], parts: [text, routing, segments, summary, turns], update };
}
