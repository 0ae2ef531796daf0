// Who writes to a run, how it was restarted, and whether it is tended.
import { Card } from "../card.js";
import { changed } from "../state.js";
import { ago, badge, el, link, linkIf, moment, plain, refill, table, whole } from "../ui.js";

const stepsOf = (first, last) => (last === null ? "–" : `${plain(first ?? 0)} to ${plain(last)}`);

function retention({ keep_steps, keep_for, keep_bytes }) {
  const limits = [keep_steps && `${whole(keep_steps)} steps`, keep_for && `${whole(keep_for / 3600)} hours`, keep_bytes && `${whole(keep_bytes / 1e6)} MB`];
  return limits.filter(Boolean).join(", ") || "everything";
}

export function jobPanel(run) {
  const writers = new Card({ chart: "writers", title: "Writers", note: "Those that are open come first", classes: "short", empty: "Nothing has been written yet." });
  const attempts = new Card({ chart: "attempts", title: "Attempts", note: "Each rewind begins one. The counts are as of the last rewind, or of opening this page.", classes: "span-6 short" });
  const upkeep = new Card({ chart: "upkeep", title: "Upkeep", classes: "span-6 short", empty: "This run has never been tended. See routelake upkeep." });
  const cards = [writers, attempts, upkeep];

  function update(state, context) {
    const { now } = context.lake;
    const toRequests = ({ source }, more) => ({ page: "requests", run: run.name, source, ...more });
    const ofWriters = [
      ["Source", (row) => [row.source ?? "–", " ", row.writer === state.writer && badge("silent", "warn")]],
      ["Writer", (row) => el("code", {}, row.writer)],
      ["State", (row) => (row.open ? badge("open", "on") : badge("closed"))],
      ["Attempt", (row) => plain(row.attempt), true],
      ["Steps", (row) => stepsOf(row.first_step, row.last_step), true],
      ["Segments", (row) => link(toRequests(row, { first_step: row.first_step, last_step: row.last_step }), whole(row.segments)), true],
      ["Stuck", (row) => linkIf(row.stuck, toRequests(row, { min_missing: 1 }), whole(row.stuck)), true],
      ["First capture", (row) => moment(row.first_capture), true],
      ["Last capture", (row) => link(toRequests(row, { sort: "-captured_at" }), ago(row.last_capture, now)), true],
    ];
    const nameOf = ({ attempt }) => (attempt === context.attempt ? run.name : `${run.of ?? run.name}@${attempt}`);
    const ofAttempts = [
      ["Attempt", (row) => link({ page: "health", run: nameOf(row) }, `attempt ${row.attempt}`)],
      ["Began", (row) => moment(row.rewound_at)],
      ["Steps", (row) => stepsOf(row.from_step, row.last_step), true],
      ["Requests", (row) => linkIf(row.requests, { page: "requests", run: nameOf(row), first_step: row.from_step }, whole(row.requests)), true],
      ["Superseded", (row) => linkIf(row.superseded_requests, { page: "requests", run: nameOf(row), first_step: row.superseded_from }, whole(row.superseded_requests)), true],
      ["", (row) => row.superseded_requests > 0 && link(changed({ overlay: row.attempt, show: "reward" }), "Lay over")],
    ];
    const ofUpkeep = [
      ["Last success", (row) => [ago(row.succeeded_at, now), " ", row.overdue && badge("overdue", "warn")]],
      ["Last error", (row) => (row.error === null ? "–" : `${row.error} (${ago(row.failed_at, now)})`)],
      ["Keeps", retention],
      ["Dropped through step", (row) => plain(row.dropped_through_step), true],
    ];
    const load = (card, columns, version = context.version) =>
      card.load({ run: run.name }, { ...context, version }, (rows) => refill(card.body, table(columns, rows)), `${location.search} ${Math.floor(now / 30)}`);
    return Promise.all([load(writers, ofWriters), load(attempts, ofAttempts, context.attempt), load(upkeep, ofUpkeep, context.renewal)]);
  }

  return { node: el("div", { class: "group" }, cards.map(({ node }) => node)), update, stop: () => cards.forEach((card) => card.stop()) };
}
