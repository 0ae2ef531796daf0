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

export const change = (values, inPlace) => visit(encode({ ...current(), ...values }), inPlace);

// The filters that several pages hand to their charts.
export const cellFilters = ({ phase, label, value }) => ({ phase, label, value });
export const stepFilters = ({ first_step, last_step }) => ({ first_step, last_step });
