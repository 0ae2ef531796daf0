// One request: its text, and its tokens against the layers.
import { Card, Feed } from "../card.js";
import { choice, numberField } from "../controls.js";
import { byLayer, colour, colourBar, layerAxis, layerFrame, literal, plot, tokenLabel } from "../plots.js";
import { change, changed, rangeOf, toPeers } from "../state.js";
import { badge, blank, counted, decimal, el, link, pairs, plain, refill, renew, tiles, whole } from "../ui.js";
import { partsPanel, requestStrip, toPosition, turnsOf } from "./request_parts.js";

const PAGE = 2048; // tokens in the text
const [FEWEST, MOST] = [24, 96]; // tokens in the chart

// As many as leave room for their labels.
const chartSize = () => Math.min(Math.max(Math.floor((innerWidth - 200) / 11), FEWEST), MOST);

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

function drawText(node, tokens, marks, { at, size, isMissing, highlights }) {
  const spans = tokens.flatMap((token) => {
    const { position } = token;
    const classes = ["token", token.phase, position >= at && position < at + size && "shown", isMissing(token) && "missing", ...highlights(position)];
    const title = `position ${position}, id ${token.token_id ?? "unknown"}, logprob ${decimal(token.logprob)}`;
    const span = el("span", { class: classes.filter(Boolean).join(" "), title, "data-position": position }, token.text ?? `${tokenLabel(token)} `);
    return [...(marks.get(position) ?? []).map((text) => badge(text)), span];
  });
  const onclick = ({ target }) => target.dataset.position && change({ at: Math.max(target.dataset.position - (chartSize() >> 1), 0), token: target.dataset.position });
  refill(node, el("div", { class: "flow", onclick }, spans));
  const flow = node.firstChild;
  if (node.dataset.at === String(at)) return; // only a move of the chart moves the text
  node.dataset.at = at;
  const top = flow.querySelector(".shown")?.offsetTop ?? 0;
  if (top < flow.scrollTop || top > flow.scrollTop + flow.clientHeight - 40) flow.scrollTop = top - 40;
}

// How a cell is coloured, from its experts, those of the token before, and the other run's row for it.
function colouring(run, state) {
  const ramp = [[0, colour("even")], [0.5, colour("cold-1")], [1, colour("cold-2")]];
  const counting = (text, most) => ({ zmin: 0, zmax: most, colorbar: colourBar({ title: { text, side: "right" }, tickformat: "d", dtick: Math.ceil(most / 8) }) });
  if (state.other !== undefined) {
    const warm = [[0, colour("even")], [0.3, colour("hot-1")], [1, colour("hot-2")]];
    const replaced = (experts, before, other) => ((other?.shared ?? null) === null ? null : experts.length - other.shared);
    return { value: replaced, colorscale: warm, ...counting("experts that the other run replaces", run.top_k) };
  }
  if (state.expert !== undefined) {
    return { value: (experts) => Number(experts.includes(Number(state.expert))), colorscale: ramp, ...counting("routed to this expert", 1) };
  }
  if (state.colour === "top" && run.ranked) return { value: (experts) => experts[0], colorscale: "Viridis", ...counting("top expert", run.num_experts - 1) };
  const kept = (experts, before) => (before ? experts.filter((expert) => before.includes(expert)).length : null);
  return { value: kept, colorscale: ramp, ...counting("experts kept from the token before", run.top_k) };
}

function drawRouting(node, rows, tokens, marks, { value, ...scale }, { size, isMissing, compared, layer, token }) {
  const others = new Map(compared.map((row) => [`${row.position} ${row.layer}`, row]));
  const otherAt = (position, layer) => others.get(`${position} ${layer}`);
  const { y, lists } = byLayer(rows);
  const maps = lists.map((list) => new Map(list.map((row) => [row.position, row.experts])));
  const x = tokens.map(({ position }) => position);
  const cell = (show) => maps.map((map, index) => tokens.map((token) => show(map, token, y[index])));
  const describe = (map, token, layer) => {
    const other = otherAt(token.position, layer);
    const own = `${literal(tokenLabel(token))} at ${token.position}, layer ${layer}<br>experts: ${map.get(token.position)?.join(", ") ?? "none"}`;
    return other ? `${own}<br>in the other run: ${other.experts_b.join(", ")}` : own;
  };
  const trace = {
    type: "heatmap", x, y, xgap: 1, ygap: y.length > 48 ? 0 : 1, hovertemplate: "%{text}<extra></extra>", showscale: size > FEWEST, ...scale,
    z: cell((map, { position }, layer) => (map.has(position) ? value(map.get(position), map.get(position - 1), otherAt(position, layer)) : null)),
    text: cell(describe),
  };
  const full = { yref: "paper", y0: 0, y1: 1 };
  const holes = tokens.filter(isMissing).map(({ position }) => position);
  const marked = [...marks].filter(([position]) => x.includes(position)).sort(([a], [b]) => a - b);
  const shapes = [
    ...holes.map((at) => ({ type: "rect", ...full, x0: at - 0.5, x1: at + 0.5, fillcolor: colour("hot-1"), opacity: 0.6, line: { width: 0 }, name: "missing" })),
    ...marked.map(([at]) => ({ type: "line", ...full, x0: at - 0.5, x1: at - 0.5, line: { color: colour("text"), width: 1.5 } })),
    ...(y.includes(layer) ? [layerFrame(layer)] : []),
    ...(x.includes(token) ? [{ type: "rect", ...full, x0: token - 0.5, x1: token + 0.5, line: { color: colour("blue"), width: 2 } }] : []),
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
  const xaxis = { tickvals: x, ticktext, tickangle: -90, range: [x[0] - 0.5, x[0] + Math.max(x.length, size / 2) - 0.5], showgrid: false };
  return plot(node, [trace], { xaxis, yaxis: layerAxis(y), shapes, annotations, margin: { l: 48, r: 12, t: 32, b: 90 } });
}

export function requestPage(run) {
  const [title, about] = [el("h1"), el("span", { class: "aside" })];
  const facts = tiles("Status", "Tokens", "Without routing", "Step", "Reward");
  const text = new Card({ chart: "request_tokens", title: "Text", empty: "There are no tokens at this position." });
  const modes = [["Experts kept", { colour: null }], ...(run.ranked ? [["Top expert", { colour: "top" }]] : [])];
  const mode = choice("Colour by", [], { expert: null, other: null });
  const [expert, position] = [numberField("Find expert", "expert", "id", { max: run.num_experts - 1 }), numberField("From position", "at", "0")];
  const [earlier, later] = ["← Earlier", "Later →"].map((text) => el("button", { disabled: "" }, text));
  const routing = new Card({ chart: "request_routing", title: "Routing", height: Math.max(440, 6 * run.moe_layers.length + 130), empty: "These tokens have no routing." });
  const parts = partsPanel(run);
  const feeds = { request: new Feed(), request_conflict: new Feed(), request_differences: new Feed(), request_comparison: new Feed() };
  const [strip, chips, conflict] = [requestStrip(), el("div", { class: "chips" }), el("p", { class: "trouble", id: "conflict", hidden: "" })];
  const controls = el("div", { class: "bar" }, position.node, earlier, later, mode.node, expert.node, chips);
  const content = [facts.node, strip.node, text.node, controls, routing.node, parts.node];
  const problem = el("div", { hidden: "" });

  function showFacts(request, gaps, place) {
    const missing = request.missing_tokens;
    const notes = { open: "a segment has not arrived", conflict: "its segments disagree on the tokens", complete: request.finish_reason ?? "" };
    const { reward, ...others } = request.annotations;
    const like = (filters) => ({ page: "requests", run: run.name, ...filters });
    const kin = [
      link({ page: "health", run: run.name }, run.name),
      request.group_id !== null && link(like({ group_id: request.group_id }), `group ${request.group_id}`),
      request.episode !== null && link(like({ episode: request.episode }), `episode ${request.episode}`),
      ...Object.entries(request.labels ?? {}).map(([label, value]) => link(like({ label, value }), `${label}=${value}`)),
    ];
    const inStep = request.step !== null && rangeOf(request.step, "step");
    renew(about, kin.filter(Boolean).flatMap((node, index) => [index ? " · " : "", node]));
    facts.set("Status", request.status, notes[request.status], { warn: Boolean(place), to: place && toPosition(place.start) });
    facts.set("Tokens", whole(request.tokens), ["in ", link(changed({ show: "request_segments" }), counted(request.segments, "segment"))], { to: changed({ show: "request_tokens" }) });
    facts.set("Without routing", whole(missing), "besides the last token", { warn: missing > 0, to: gaps[0] && toPosition(gaps[0].start) });
    facts.set("Step", plain(request.step), request.policy_version === null ? "" : `policy version ${request.policy_version}`, { to: inStep && like(inStep) });
    facts.set("Reward", decimal(reward), pairs(others), { to: reward !== undefined && toPeers(run.name, request) });
    conflict.hidden = !place;
    if (place) renew(conflict, `Its segments disagree ${place.message}. `, link(toPosition(place.start), `Go to position ${place.start}`));
  }

  function showChips({ other, layer }, problem) {
    const off = (name, text) => link(changed({ [name]: null }), `${text} ✕`);
    renew(chips, other === undefined ? "" : off("other", `against ${other}`), layer === undefined ? "" : off("layer", `layer ${layer}`), problem ?? "");
  }

  function fail(...message) {
    problem.hidden = !message.length;
    renew(problem, message.length > 0 && blank(...message));
    for (const node of content) node.hidden = message.length > 0;
    if (message.length) conflict.hidden = true;
  }

  async function update(state, context) {
    const [key, search] = [{ run: run.name, request: state.request }, location.search];
    const ask = async (chart, more, version = context.version) => (await feeds[chart].get(chart, { ...key, ...more }, version)).rows;
    renew(title, state.request);
    const special = state.other !== undefined ? ["The other run", { other: state.other }] : state.expert !== undefined && [`Expert ${state.expert}`, { expert: state.expert }];
    mode.show(state, special ? [special, ...modes] : modes);
    for (const control of [expert, position]) control.show(state);
    let request, place;
    try {
      [request] = await ask("request");
      if (request?.status === "conflict") [place] = await ask("request_conflict");
    } catch (error) {
      return error.name === "AbortError" || fail("This request cannot be read", error.message);
    }
    if (!request) return fail("There is no such request", "It may not have arrived yet, or it was deleted.");
    fail();
    const { needed, rest } = parts.update(key, request.tokens, context);
    const [changes = [], gaps = []] = await needed;
    if (search !== location.search) return;
    if (state.at === "gap") return change(gaps.length ? toPosition(gaps[0].start) : { at: null }, true);
    showFacts(request, gaps, place);

    const size = chartSize();
    const at = Math.min(Math.max(Math.floor(state.at) || 0, 0), request.tokens - 1);
    Object.assign(earlier, { disabled: at === 0, onclick: () => change({ at: Math.max(at - size, 0) }) });
    Object.assign(later, { disabled: at + size >= request.tokens, onclick: () => change({ at: at + size }) });
    const stretches = [
      ...turnsOf(changes, request.tokens).filter(({ phase }) => phase === "response").map((turn) => ({ ...turn, kind: "response" })),
      ...[...gaps, ...(place ? [place] : [])].map((gap) => ({ ...gap, kind: "gap" })),
      { start: at, stop: at + size, kind: "window" },
    ];
    strip.show(stretches, request.tokens, (to) => change({ at: Math.max(to - (size >> 1), 0) }));

    const [start, stop] = [Math.max(at - (at % PAGE) - MOST, 0), at - (at % PAGE) + PAGE + MOST];
    const cells = { start: Math.max(at - 1, 0), stop: at + size };
    let [differing, compared, failure] = [[], []];
    if (state.other !== undefined) {
      const both = `${context.version} ${context.lake.offered.find(({ name }) => name === state.other)?.version}`;
      const asked = [ask("request_differences", { other: state.other, only_layer: state.layer, start, stop }, both), ask("request_comparison", { other: state.other, ...cells }, both)];
      await Promise.all(asked).then((found) => ([differing, compared] = found), (error) => (failure = error.message));
      if (search !== location.search) return;
    }
    showChips(state, failure ?? (state.other !== undefined && !compared.length ? "The other run has no routing for these tokens." : null));

    const [differs, token] = [new Set(differing.map((row) => row.position)), Number(state.token)];
    const highlights = (each) => [differs.has(each) && "differs", each >= place?.start && each < place.stop && "conflict", each === token && "chosen"];
    const isMissing = (each) => !each.valid && each.position < request.tokens - 1;
    const draw = (rows) => {
      const part = rows.length < request.tokens ? `Positions ${start} to ${rows.at(-1).position}. ` : "";
      const hint = rows.some((each) => each.text !== null) ? "" : " To see text, start the dashboard with --tokenizer.";
      const against = state.other === undefined ? "" : ` Underlined tokens go to other experts in ${state.other}.`;
      text.remark(`${part}Prompts are grey. Click a token to move the chart there.${against}${hint}`);
      drawText(text.body, rows, marksOf(rows, changes), { at, size, isMissing, highlights });
    };
    const look = `${search} ${size} ${differing.length} ${compared.length}`;
    const tokens = await text.load({ ...key, start, stop }, context, draw, look);
    if (search !== location.search) return;
    if (!tokens) return Promise.all([routing.rest("The tokens could not be read."), rest()]);
    const shown = tokens.filter((each) => each.position >= at && each.position < at + size);
    routing.note.textContent = `Positions ${at} to ${shown.at(-1)?.position}. Point at a cell to see its experts.`;
    const more = { size, isMissing, compared, layer: Number(state.layer), token };
    const drawCells = (rows) => drawRouting(routing.body, rows, shown, marksOf(tokens, changes), colouring(run, state), more);
    await Promise.all([routing.load({ ...key, ...cells }, context, drawCells, look), rest()]);
  }

  return { nodes: [el("div", { class: "bar" }, title, about), problem, conflict, ...content], parts: [text, routing, parts, ...Object.values(feeds)], update };
}
