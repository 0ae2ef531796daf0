// The page's state is its URL's query string, so every view can be linked to, reloaded, and left with Back.

const MILLISECONDS = { minute: 60_000, hour: 3_600_000 };
const NEIGHBOURS = 25; // periods on each side

export const current = () => Object.fromEntries(new URLSearchParams(location.search));

export function encode(values) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined && value !== null);
  return `?${new URLSearchParams(given)}`;
}

export function visit(search, inPlace = false) {
  if (search !== location.search) history[inPlace ? "replaceState" : "pushState"](null, "", search);
  dispatchEvent(new Event("popstate"));
}

export const go = (state) => visit(encode(state));
// Another question starts at the first page of its answer, and points at no card.
export const changed = (values) => ({ ...current(), offset: null, show: null, ...values });
export const change = (values, inPlace) => visit(encode(changed(values)), inPlace);

// The range that one point of a chart stands for. `period` is a step, or the time at which a minute or an hour begins.
export function rangeOf(period, by) {
  if (by === "step") return { first_step: period, last_step: period };
  const since = new Date(period);
  return { since: since.toISOString(), until: new Date(+since + MILLISECONDS[by]).toISOString() };
}

export const startOfHour = (time) => new Date(Math.floor(Date.parse(time) / MILLISECONDS.hour) * MILLISECONDS.hour).toISOString();

// A line through one step, minute or hour would be a dot. These `values` take in its neighbours, and it is `marked`.
export function around(filters) {
  const { by, first_step, last_step, since, until } = filters;
  if (by === "step" && first_step !== undefined && first_step === last_step) {
    const step = Number(first_step);
    return { values: { ...filters, first_step: Math.max(step - NEIGHBOURS, 0), last_step: step + NEIGHBOURS }, marked: step };
  }
  const length = Date.parse(until) - Date.parse(since);
  if (length !== MILLISECONDS[by]) return { values: filters };
  const moved = (time, periods) => new Date(Date.parse(time) + periods * length).toISOString();
  return { values: { ...filters, since: moved(since, -NEIGHBOURS), until: moved(until, NEIGHBOURS) }, marked: since };
}

// The requests that lack routing under these filters. One with a gap in a step may itself end in a later one.
export function withGaps({ first_step, last_step, ...filters }) {
  const isOneStep = first_step !== undefined && first_step === last_step;
  return { page: "requests", ...filters, ...(isOneStep ? { gap_step: first_step } : { first_step, last_step, min_missing: 1 }), sort: "-missing_tokens" };
}

// A request's reward among those that it is judged against: its group's, or else its step's.
export const toPeers = (run, { step, group_id }) => ({ page: "requests", run, first_step: step, last_step: step, group_id, sort: "-reward" });

// The filters that several pages hand to their charts.
export const cellFilters = ({ phase, label, value }) => ({ phase, label, value });
export const rangeFilters = ({ first_step, last_step, since, until }) => ({ first_step, last_step, since, until });
