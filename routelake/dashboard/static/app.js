// Shows the page that the URL names, and keeps it in step with the lake.
import { call } from "./api.js";
import { comparePage } from "./pages/compare.js";
import { healthPage } from "./pages/health.js";
import { overviewPage } from "./pages/overview.js";
import { placementPage } from "./pages/placement.js";
import { requestPage } from "./pages/request.js";
import { requestsPage } from "./pages/requests.js";
import { runPage } from "./pages/run.js";
import { sqlPage } from "./pages/sql.js";
import { purge } from "./plots.js";
import { change, current, visit } from "./state.js";
import { blank, el, leftOut, link, renew } from "./ui.js";

const POLL_MS = 2000;
// A page is made from its run, and has `nodes`, `parts` to stop when it is left, and `update(state, context)`.
const OF_A_RUN = { health: healthPage, run: runPage, requests: requestsPage, request: requestPage, compare: comparePage, placement: placementPage };
const PAGES = { overview: overviewPage, ...OF_A_RUN, sql: sqlPage };
const TABS = { overview: "Overview", health: "Health", run: "Run", requests: "Requests", compare: "Compare", placement: "Placement", sql: "SQL" };
const [root, nav, live, trouble, themes] = ["page", "nav", "live", "trouble", "theme"].map((id) => document.getElementById(id));
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

let lake;
let shown = {};
let updates = 0;
let hasPointed = false;

function create(name, state, run) {
  const still = (node) => ({ nodes: [node], parts: [], update() {} });
  if (!Object.hasOwn(PAGES, name)) return still(blank("There is no such page", link({}, "Go to the overview")));
  if (name !== "sql" && Object.hasOwn(lake.unreadable, state.run)) return still(blank(`Run “${state.run}” cannot be read`, lake.unreadable[state.run]));
  if (name !== "sql" && !lake.runs.length && Object.keys(lake.unreadable).length) return still(blank("No run of this lake can be read"));
  if (name === "sql" || (name === "overview" && lake.runs.length)) return PAGES[name]();
  if (!lake.runs.length) {
    const hint = ["This page fills in by itself once a run is written. To see one now, try ", el("code", {}, "routelake demo"), "."];
    return still(blank("This lake has no runs yet", ...hint));
  }
  return run ? PAGES[name](run) : still(blank(`There is no run “${state.run}”`, link({}, "See the lake's runs")));
}

// The runs, each followed by its abandoned attempts if the state names it or one of them. Those are runs named NAME@N.
function offeredRuns({ run, other }) {
  return lake.runs.flatMap((own) => {
    const all = Array.from({ length: own.attempt }, (_, attempt) => ({ ...own, name: `${own.name}@${attempt}`, attempt, of: own.name }));
    const attempts = all.filter(({ name }) => !lake.runs.some((each) => each.name === name));
    return [own, ...attempts].some(({ name }) => name === run || name === other) ? [own, ...attempts] : [own];
  });
}

async function render() {
  const theme = (document.documentElement.dataset.theme = themes.value || (prefersDark.matches ? "dark" : "light"));
  if (!lake) return;
  const state = current();
  const name = state.page ?? "overview";
  lake.offered = offeredRuns(state);
  const run = state.run === undefined ? lake.runs[0] : lake.offered.find((each) => each.name === state.run);
  // A link must name its run: the first run of the lake may be another tomorrow.
  if (state.run === undefined && run && Object.hasOwn(OF_A_RUN, name)) return change({ ...state, run: run.name }, true);
  const key = JSON.stringify([name, state.request, name === "sql" || [state.run, run?.uid, run ? null : lake.unreadable]]);
  if (key !== shown.key) {
    for (const part of shown.parts ?? []) part.stop();
    purge(root);
    shown = { key, ...create(name, state, run) };
    root.replaceChildren(...shown.nodes);
    nav.replaceChildren(...Object.entries(TABS).map(([page, text]) => link({ page, run: state.run }, text)));
    nav.children[Object.keys(TABS).indexOf(name === "request" ? "requests" : name)]?.setAttribute("aria-current", "page");
    document.title = [state.request, ["overview", "sql"].includes(name) ? null : run?.name, "routelake"].filter(Boolean).join(" · ");
    scrollTo(0, 0);
  }
  const search = location.search;
  updates++;
  try {
    await shown.update({ ...state, run: run?.name }, { lake, theme, version: run?.version, renewal: run?.renewal, attempt: run?.attempt });
  } finally {
    updates--;
  }
  if (search === location.search) point(state.show);
}

// Mark the card that a link has led to, and bring it into view once.
function point(chart) {
  const cards = [...root.querySelectorAll(".card")];
  const card = chart && cards.find((node) => node.dataset.chart === chart && !node.hidden);
  for (const node of cards) node.classList.toggle("pointed", node === card);
  if (!card || hasPointed) return;
  hasPointed = true;
  card.scrollIntoView({ block: "nearest" });
}

function report(problem) {
  live.textContent = problem ? "Not live" : "Live";
  live.classList.toggle("lost", Boolean(problem));
  trouble.hidden = !problem;
  trouble.textContent = problem ? `${problem} What is shown may be out of date. Trying again…` : "";
}

async function follow() {
  setTimeout(follow, await look());
}

// The result is the time until the next look. A page that is slow to fill is refreshed less often.
async function look() {
  if (lake && (document.hidden || updates)) return POLL_MS / 4;
  const began = performance.now();
  try {
    lake = await (await call("api/lake")).json();
  } catch (error) {
    report(error.message);
    return POLL_MS;
  }
  report(null);
  document.getElementById("lake").textContent = lake.name;
  renew(document.getElementById("unreadable"), leftOut(lake.unreadable));
  await render().catch(reportError);
  return Math.min(Math.max(POLL_MS, 2 * (performance.now() - began)), 15 * POLL_MS);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest?.("a[href^='?']");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(target.getAttribute("href"));
});
addEventListener("popstate", () => {
  hasPointed = false;
  render();
});
prefersDark.addEventListener("change", render);
themes.value = localStorage.getItem("routelake-theme") ?? "";
themes.addEventListener("change", () => {
  localStorage.setItem("routelake-theme", themes.value);
  render();
});
render();
follow();
