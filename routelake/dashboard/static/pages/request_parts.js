// What a request is made of: its turns, gaps, policy versions, branches and segments. Each position is a link.
import { Card } from "../card.js";
import { changed } from "../state.js";
import { decimal, el, link, moment, plain, refill, renew, table, whole } from "../ui.js";

const LEAD = 16; // tokens shown before the place that a link names

export const toPosition = (position) => changed({ at: Math.max(position - LEAD, 0), token: position, show: "request_tokens" });
const positions = ["Positions", ({ start, stop }) => link(toPosition(start), stop - start > 1 ? `${start} to ${stop - 1}` : start)];
const length = ["Tokens", ({ start, stop }) => whole(stop - start), true];

// The prompts and responses, each with its turn, from the places at which one follows the other.
export function turnsOf(changes, numTokens) {
  const starts = [{ position: 0, phase: changes[0]?.phase === "prompt" ? "response" : "prompt" }, ...changes];
  let turn = 1;
  return starts.map(({ position, phase }, index) => ({
    turn: index && phase === "prompt" ? ++turn : turn, phase, start: position, stop: starts[index + 1]?.position ?? numTokens,
  }));
}

// The whole request in one strip, however long it is.
export function requestStrip() {
  const node = el("div", { class: "strip", title: "The whole request: responses are blue, and gaps and conflicts orange. Click to go there." });

  // A stretch is {start, stop, kind}.
  function show(stretches, numTokens, onPick) {
    const share = (count) => `${(100 * count) / numTokens}%`;
    renew(node, stretches.map(({ start, stop, kind }) => el("i", { class: kind, style: `left: ${share(start)}; width: ${share(Math.min(stop, numTokens) - start)}` })));
    node.onclick = ({ clientX }) => {
      const { left, width } = node.getBoundingClientRect();
      onPick(Math.floor(((clientX - left) / width) * numTokens));
    };
  }

  return { node, show };
}

export function partsPanel(run) {
  const half = { classes: "span-6 short" };
  const turns = new Card({ chart: "request_turns", title: "Turns", empty: "It is all prompt, or all response.", ...half });
  const gaps = new Card({ chart: "request_gaps", title: "Gaps", empty: "Every token has routing.", ...half });
  const versions = new Card({ chart: "request_versions", title: "Policy versions", empty: "None was recorded.", ...half });
  const branches = new Card({ chart: "request_branches", title: "Branches", empty: "It has no parent, and no request branches from it.", ...half });
  const segments = new Card({ chart: "request_segments", title: "Segments", classes: "short", empty: "It has none." });
  const cards = [turns, gaps, versions, branches, segments];
  const ofTurns = [["Turn", (row) => row.turn], ["Phase", (row) => row.phase], positions, length];
  const ofGaps = [positions, ["Why", (row) => row.reason], ["Source", (row) => row.source ?? "–"], length];
  const ofVersions = [positions, ["Version", (row) => plain(row.policy_version)], ["As the engine names it", (row) => row.policy_text ?? "–"], length];
  const open = (row, text) => link({ page: "request", run: run.name, request: row.request_id }, text);
  const ofBranches = [
    ["Relation", (row) => row.relation],
    ["Request", (row) => open(row, row.request_id)],
    ["Step", (row) => plain(row.step), true],
    ["Tokens", (row) => open(row, whole(row.tokens)), true],
    ["Reward", (row) => decimal(row.reward), true],
  ];
  const ofSegments = [
    positions,
    ["Source", (row) => row.source ?? "–"],
    ["Captured", (row) => moment(row.captured_at)],
    ["Ended by", (row) => row.finish_reason ?? "–"],
    ["Why routing is missing", (row) => row.missing_reason ?? "–"],
    ["Prompt tokens", (row) => whole(row.prompt_tokens), true],
    ["Routed tokens", (row) => whole(row.routed_tokens), true],
    ["Step", (row) => plain(row.step), true],
    ["Attempt", (row) => plain(row.attempt), true],
    ["Policy version", (row) => row.policy_text ?? plain(row.policy_version), true],
  ];
  const load = (card, values, context, columns, listed = (rows) => rows) =>
    card.load(values, context, (rows) => refill(card.body, table(columns, listed(rows))), location.search);

  // `needed` is where the phase changes, and the gaps: the text waits for both. `rest` fills the other cards.
  function update(key, numTokens, context) {
    const counted = (rows) => {
      branches.remark(rows[0].matches > rows.length ? `The first ${rows.length} of ${whole(rows[0].matches)}` : "");
      return rows;
    };
    const needed = Promise.all([load(turns, key, context, ofTurns, (rows) => turnsOf(rows, numTokens)), load(gaps, key, context, ofGaps)]);
    const rest = () => Promise.all([
      load(versions, key, context, ofVersions),
      load(segments, key, context, ofSegments),
      load(branches, { run: key.run, relative: key.request }, context, ofBranches, counted),
    ]);
    return { needed, rest };
  }

  return { node: el("div", { class: "group" }, cards.map(({ node }) => node)), update, stop: () => cards.forEach((card) => card.stop()) };
}
