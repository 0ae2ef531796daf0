// The experts behind a tile or a layer of the run's page, each a link.
import { change, changed } from "../state.js";
import { decimal, el, link, renew, whole } from "../ui.js";

const MAX_LISTED = 512;
const LISTS = { idle: ["Idle experts", (row) => row.tokens === 0], hot: ["Hot experts", (row) => row.ratio > 2] };

export function expertsCard() {
  const [title, note, list] = [el("h2"), el("p"), el("div", { class: "chips" })];
  const close = el("button", { onclick: () => change({ list: null, layer: null, expert: null }), "aria-label": "Close this list" }, "✕");
  const node = el("section", { class: "card", id: "experts", hidden: "" }, el("header", {}, el("div", {}, title, note), close), list);

  function show(rows, state) {
    const ofLayer = state.layer && !state.expert ? [`The experts of layer ${state.layer}`, (row) => row.layer === Number(state.layer)] : null;
    const [name, test] = ofLayer ?? (Object.hasOwn(LISTS, state.list) ? LISTS[state.list] : []);
    node.hidden = !name;
    if (!name) return;
    const found = rows.filter(test).sort((a, b) => b.ratio - a.ratio);
    const text = ({ layer, expert, ratio }) => `${ofLayer ? "" : `layer ${layer}, `}expert ${expert}: ${decimal(ratio)}×`;
    title.textContent = name;
    note.textContent = `${found.length > MAX_LISTED ? `The first ${MAX_LISTED} of ` : ""}${whole(found.length)}, busiest first, with their load over the layer's mean`;
    renew(list, found.slice(0, MAX_LISTED).map((row) => link(changed({ layer: row.layer, expert: row.expert }), text(row))));
  }

  return { node, show };
}
