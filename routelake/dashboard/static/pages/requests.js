// A run's requests. The server filters, sorts and pages them.
import { Card, Feed } from "../card.js";
import { choice, labelOptions, numberField, rangeFields, runOptions, textField } from "../controls.js";
import { change, changed, rangeFilters, rangeOf, startOfHour, toPeers } from "../state.js";
import { badge, decimal, el, link, linkIf, moment, plain, refill, renew, table, whole } from "../ui.js";

const PAGE = 50;
const FILTERS = [
  "search", "group_id", "episode", "source", "label", "value", "status", "min_reward", "max_reward", "min_tokens", "max_tokens",
  "min_missing", "gap_step", "layer", "expert", "token_id", "phase", "all_conflicts",
];

// These filters take more than a request's row in the catalog, so new commits do not repeat them.
const scans = (state) => ("layer" in state && "expert" in state) || "all_conflicts" in state || ("source" in state && !("min_missing" in state));

// A column's title sorts by it, downwards and then upwards.
function sortLink(title, name, sort) {
  const arrow = { [name]: " ↑", [`-${name}`]: " ↓" }[sort] ?? "";
  return link(changed({ sort: sort === `-${name}` ? name : `-${name}` }), title + arrow);
}

function columnsOf(run, rows, { sort, layer, expert }) {
  const open = (row, text, more) => link({ page: "request", run, request: row.request_id, layer, expert, ...more }, text);
  const narrow = (values, text) => linkIf(Object.values(values).every((value) => value !== null), changed(values), text ?? "–");
  const toUse = (row) => ({ at: row.first_use && Math.max(row.first_use - 16, 0) });
  const labels = (row) => Object.entries(row.labels ?? {}).flatMap(([label, value], index) => [index ? ", " : "", narrow({ label, value }, `${label}=${value}`)]);
  const any = (name) => rows.some((row) => (row[name] ?? null) !== null);
  const columns = [
    ["Request", "request_id", (row) => open(row, row.request_id, toUse(row))],
    any("group_id") && ["Group", "group_id", ({ group_id }) => narrow({ group_id }, group_id)],
    any("episode") && ["Episode", "episode", ({ episode }) => narrow({ episode }, episode)],
    ["Labels", null, labels],
    ["Status", null, (row) => (row.status === "complete" ? ["complete", el("span", { class: "muted" }, row.finish_reason && ` (${row.finish_reason})`)] : badge(row.status, "warn"))],
    any("step") && ["Step", "step", ({ step }) => narrow(rangeOf(step, "step"), plain(step)), true],
    ["Captured", "captured_at", (row) => moment(row.captured_at), true],
    ["Tokens", "tokens", (row) => open(row, whole(row.tokens)), true],
    any("expert_tokens") && ["To this expert", "expert_tokens", (row) => open(row, whole(row.expert_tokens), toUse(row)), true],
    ["Without routing", "missing_tokens", (row) => (row.missing_tokens > 0 ? open(row, badge(whole(row.missing_tokens), "warn"), { at: "gap" }) : "0"), true],
    ["Segments", "segments", (row) => open(row, whole(row.segments), { show: "request_segments" }), true],
    ["Reward", "reward", (row) => (row.not_finite ? badge(row.not_finite, "warn") : linkIf(row.reward !== null, toPeers(run, row), decimal(row.reward))), true],
  ];
  return columns.filter(Boolean).map(([title, name, ...rest]) => [name ? sortLink(title, name, sort) : title, ...rest]);
}

function pager(offset, matches) {
  const last = Math.floor((matches - 1) / PAGE) * PAGE;
  const to = (text, target) => el("button", { disabled: target === offset && "", onclick: () => change({ offset: target || null }) }, text);
  const onchange = ({ target }) => target.value && target.reportValidity() && change({ offset: (target.valueAsNumber - 1) * PAGE || null });
  const number = el("input", { type: "number", min: 1, max: last / PAGE + 1, value: Math.floor(offset / PAGE) + 1, "aria-label": "Page", onchange });
  return [to("First", 0), to("← Previous", Math.max(offset - PAGE, 0)), number, `of ${whole(last / PAGE + 1)}`, to("Next →", Math.min(offset + PAGE, last)), to("Last", last)];
}

export function requestsPage(run) {
  const cleared = Object.fromEntries([...FILTERS, ...Object.keys(rangeFilters({})), "sort"].map((name) => [name, null]));
  const [runs, range, gaps, label] = [choice("Run", [], cleared), rangeFields(), choice("Routing"), choice("Label")];
  const statuses = ["complete", "open", "conflict"].map((name) => [name, { status: name }]);
  const status = choice("Status", [["Any", { status: null, all_conflicts: null }], ...statuses, ["conflict, by a scan", { all_conflicts: "1" }]], { status: null, all_conflicts: null });
  const real = { min: undefined, step: "any" };
  const fields = [
    status, textField("Id contains", "search"), textField("Group", "group_id"), textField("Episode", "episode"),
    numberField("Reward from", "min_reward", "any", real), numberField("Reward to", "max_reward", "any", real),
    numberField("Tokens from", "min_tokens", "any"), numberField("Tokens to", "max_tokens", "any"),
    numberField("In layer", "layer", "layer", { max: run.num_layers - 1 }), numberField("Uses expert", "expert", "id", { max: run.num_experts - 1 }),
  ];
  const [others, pages] = [el("div", { class: "chips" }), el("div", { class: "pager" })];
  const list = new Card({ chart: "requests", title: "Requests", classes: "long", empty: "No request matches." });
  const [labels, extents] = [new Feed(), new Feed()];
  let [labelRows, extent, paged] = [[]];

  // The filters that links bring, and that have no field.
  function showOthers(state, usesExpert) {
    const named = { source: `source ${state.source}`, ...(usesExpert && { token_id: `token #${state.token_id}`, phase: `the expert's use in the ${state.phase}` }) };
    const chips = Object.entries(named).filter(([name]) => name in state).map(([name, text]) => link(changed({ [name]: null }), `${text} ✕`));
    const isFiltered = Object.keys(cleared).some((name) => name !== "sort" && name in state);
    const hasRange = Object.values(rangeFilters(state)).some((value) => value !== undefined);
    const newest = extent && (extent.last_step === null ? extent.last_capture && rangeOf(startOfHour(extent.last_capture), "hour") : rangeOf(extent.last_step, "step"));
    const hints = [
      state.expert !== undefined && !usesExpert && "Choose a layer too. ",
      state.status === "conflict" && ["An older conflict that compaction has settled needs a scan. ", link(changed({ status: null, all_conflicts: 1 }), "Scan")],
      scans(state) && !hasRange && newest && ["This scans the whole run. ", link(changed(newest), `Only the newest ${"since" in newest ? "hour" : "step"}`)],
    ];
    renew(others, hints.flat().filter(Boolean), chips, isFiltered && link(changed(cleared), "Clear all filters"));
  }

  function showPager(offset, rows) {
    if (paged === (paged = `${offset} ${rows[0]?.matches}`)) return; // a refresh spares a page number that is being typed
    pages.replaceChildren(...(rows.length ? pager(offset, rows[0].matches) : offset ? [link(changed({}), "Go to the first page")] : []));
  }

  async function update(state, context) {
    const { gap_step } = state;
    const inStep = gap_step === undefined ? [] : [[`Missing in step ${gap_step}`, { min_missing: null, gap_step }]];
    runs.show(state, runOptions(context.lake));
    gaps.show(state, [["Any", { min_missing: null, gap_step: null }], ["Partly missing", { min_missing: "1", gap_step: null }], ...inStep]);
    label.show(state, labelOptions(state, labelRows));
    for (const control of [range, ...fields]) control.show(state);
    const usesExpert = state.layer !== undefined && state.expert !== undefined;
    showOthers(state, usesExpert);

    const sort = state.sort?.endsWith("expert_tokens") && !usesExpert ? undefined : state.sort;
    const offset = Number(state.offset ?? 0);
    const values = { run: run.name, ...rangeFilters(state), ...Object.fromEntries(FILTERS.map((name) => [name, state[name]])), sort, offset, limit: PAGE };
    const draw = (rows) => {
      list.remark(`${whole(offset + 1)} to ${whole(offset + rows.length)} of ${whole(rows[0].matches)} that match`);
      refill(list.body, table(columnsOf(run.name, rows, { ...state, sort }), rows));
    };
    const search = location.search;
    const listed = scans(state) ? list.scan(values, values, context, draw) : list.follow(values, context, draw);
    const paging = listed.then((rows) => search === location.search && showPager(offset, rows ?? []));
    if (!scans(state)) await paging; // the list goes first, unless it may take long
    const found = await Promise.all([labels.rows("labels", { run: run.name }, context.version), extents.rows("extent", { run: run.name }, context.version)]);
    if (search !== location.search) return;
    [labelRows, extent] = [found[0] ?? labelRows, found[1]?.[0] ?? extent];
    label.show(state, labelOptions(state, labelRows));
    range.show(state, extent);
    showOthers(state, usesExpert);
    await paging;
  }

  const bar = el("div", { class: "bar" }, [runs, range, gaps, label, ...fields].map(({ node }) => node), others);
  return { nodes: [bar, pages, list.node], parts: [list, labels, extents], update };
}
