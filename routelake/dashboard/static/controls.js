// Controls. Each writes to the URL, and `show` brings it in line with the URL.
import { change } from "./state.js";
import { el, localTime } from "./ui.js";

// `read` gives the URL's value of what was typed, and `write` the reverse.
function field(title, name, attributes, read = (input) => input.value, write = (value) => value) {
  const onchange = () => input.reportValidity() && change({ [name]: input.value ? read(input) : null });
  const input = el("input", { name, onchange, ...attributes });
  let shown;
  const show = (state) => {
    if (state[name] !== shown) input.value = (shown = state[name]) === undefined ? "" : write(shown); // a refresh spares what is being typed
  };
  return { node: el("label", {}, title, input), input, show };
}

export const textField = (title, name) => field(title, name, { type: "search" });
export const numberField = (title, name, placeholder, attributes = {}) =>
  field(title, name, { type: "number", min: 0, placeholder, ...attributes }, (input) => input.valueAsNumber);

// People type their own zone's time, and the link holds UTC.
export const timeField = (title, name) =>
  field(title, name, { type: "datetime-local" }, (input) => new Date(input.value).toISOString(), (time) => (Date.parse(time) ? localTime(time).slice(0, 16) : ""));

// A range of steps where the run has steps, and a range of time where it has none. `extent` is a row of that chart.
export function rangeFields() {
  const steps = [numberField("From step", "first_step", "first"), numberField("To step", "last_step", "newest")];
  const times = [timeField("From time", "since"), timeField("Until", "until")];
  const spans = { "15 minutes": 15, hour: 60, "6 hours": 360, day: 1440, week: 10080 };
  const onchange = () => {
    const minutes = spans[recent.value];
    recent.selectedIndex = 0;
    change({ since: minutes ? new Date((Math.floor(Date.now() / 60_000) - minutes) * 60_000).toISOString() : null, until: null });
  };
  const options = Object.keys(spans).map((value) => el("option", { value }, `The last ${value}`));
  const recent = el("select", { onchange }, el("option", { hidden: "" }, "Choose…"), options, el("option", {}, "All time"));
  const ofSteps = el("div", { class: "group" }, steps.map(({ node }) => node));
  const ofTime = el("div", { class: "group", hidden: "" }, el("label", {}, "Recent", recent), times.map(({ node }) => node));
  const show = (state, extent) => {
    for (const each of [...steps, ...times]) each.show(state);
    if (!extent) return;
    ofTime.hidden = !(extent.has_stepless || state.since || state.until);
    ofSteps.hidden = isStepless(extent) && !state.first_step && !state.last_step;
  };
  return { node: el("div", { class: "group" }, ofSteps, ofTime), show };
}

export const isStepless = (extent) => Boolean(extent?.has_stepless) && extent.last_step === null;

// What a chart over time goes by, until the reader chooses.
export function periodOf(state, extent) {
  const seconds = (Date.parse(state.until ?? extent?.last_capture) - Date.parse(state.since ?? extent?.first_capture)) / 1000;
  return state.by ?? (!isStepless(extent) ? "step" : seconds > 12 * 3600 ? "hour" : "minute");
}

export const periodChoice = () => choice("Over", [["Steps", { by: "step" }], ["Minutes", { by: "minute" }], ["Hours", { by: "hour" }]]);

// An option is [text, the state that it stands for].
export function choice(title, options = [], alsoSet = {}) {
  const select = el("select", { "aria-label": title, onchange: () => change({ ...alsoSet, ...options[select.selectedIndex][1] }) });
  let drawn;
  const show = (state, offered = options) => {
    options = offered;
    if (drawn !== (drawn = JSON.stringify(options))) select.replaceChildren(...options.map(([text]) => el("option", {}, text)));
    const fits = ([, values]) => Object.entries(values).every(([name, value]) => (state[name] ?? null) === value);
    select.selectedIndex = Math.max(options.findIndex(fits), 0);
  };
  return { node: el("label", {}, title, select), select, show };
}

export const runOptions = (lake, name = "run") => lake.offered.map((run) => [run.name, { [name]: run.name }]);
export const phaseChoice = () =>
  choice("Phase", [["All tokens", { phase: null }], ["Prompt", { phase: "prompt" }], ["Response", { phase: "response" }]]);

export function labelOptions(state, rows) {
  const known = state.value === undefined || rows.some(({ key, value }) => key === state.label && value === state.value);
  const all = known ? rows : [...rows, { key: state.label, value: state.value }];
  return [["Any", { label: null, value: null }], ...all.map(({ key, value }) => [`${key} = ${value}`, { label: key, value }])];
}
