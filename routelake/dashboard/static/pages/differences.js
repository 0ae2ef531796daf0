// The requests and the tokens that two runs route most differently.
import { Card } from "../card.js";
import { tokenLabel } from "../plots.js";
import { el, link, percent, plain, refill, table, whole } from "../ui.js";

export function differencesPanel() {
  const size = { classes: "span-6 short", empty: "The runs agree on every token that they have in common here." };
  const requests = new Card({ chart: "differing_requests", title: "The requests that differ most", ...size });
  const tokens = new Card({ chart: "differing_tokens", title: "The tokens that differ most", ...size });
  const node = el("div", { class: "group", hidden: "" }, requests.node, tokens.node);
  const stop = () => [requests, tokens].forEach((card) => card.stop());

  function update(values, context) {
    const { run, other, only_layer: layer } = values;
    const to = (row, text, more) => link({ page: "request", run, request: row.request_id, other, layer, ...more }, text);
    const toToken = (row, text) => to(row, text, { at: Math.max(row.position - 16, 0), token: row.position });
    const ofRequests = [
      ["Request", (row) => to(row, row.request_id)],
      ["Same set", (row) => to(row, percent(row.same_set)), true],
      ["Experts in common", (row) => to(row, percent(row.overlap)), true],
      ["Compared", (row) => to(row, whole(row.compared)), true],
      ["Skipped", (row) => whole(row.skipped), true],
    ];
    const ofTokens = [
      ["Token", (row) => toToken(row, el("code", {}, tokenLabel(row)))],
      ["Request", (row) => to(row, row.request_id)],
      ["Position", (row) => toToken(row, plain(row.position)), true],
      ["Layers", (row) => toToken(row, whole(row.layers)), true],
      ["Experts replaced", (row) => toToken(row, whole(row.replaced)), true],
    ];
    const isNew = node.hidden;
    node.hidden = false;
    for (const card of [requests, tokens]) card.note.textContent = layer === undefined ? "In all layers" : `In layer ${layer}`;
    requests.scan(values, values, context, (rows) => refill(requests.body, table(ofRequests, rows)));
    const scanned = tokens.scan(values, values, context, (rows) => refill(tokens.body, table(ofTokens, rows)));
    if (isNew) scanned.then(() => tokens.node.scrollIntoView({ block: "nearest" }));
  }

  const hide = () => {
    node.hidden = true;
    stop();
  };
  return { node, update, hide, stop };
}
