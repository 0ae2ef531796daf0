// The page's state is its URL's query string, so every view can be linked to, reloaded, and left with Back.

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
// Another question starts at the first page of its answer.
export const changed = (values) => ({ ...current(), offset: null, ...values });
export const change = (values, inPlace) => visit(encode(changed(values)), inPlace);

// The range that one point of a chart stands for. `period` is a step, or the time at which a minute or an hour begins.
export function rangeOf(period, by) {
  if (by === "step") return { first_step: period, last_step: period };
  const since = new Date(period);
  return { since: since.toISOString(), until: new Date(+since + (by === "hour" ? 3_600_000 : 60_000)).toISOString() };
}

// The requests that lack routing under these filters. One with a gap in a step may itself end in a later one.
export function withGaps({ first_step, last_step, ...filters }) {
  const isOneStep = first_step !== undefined && first_step === last_step;
  return { page: "requests", ...filters, ...(isOneStep ? { gap_step: first_step } : { first_step, last_step, min_missing: 1 }), sort: "-missing_tokens" };
}

// The filters that several pages hand to their charts.
export const cellFilters = ({ phase, label, value }) => ({ phase, label, value });
export const rangeFilters = ({ first_step, last_step, since, until }) => ({ first_step, last_step, since, until });
