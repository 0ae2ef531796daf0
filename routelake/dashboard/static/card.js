// A card holds one chart: its data, its query, its download, and its loading, empty and error states.
import { chartUrl, fetchChart } from "./api.js";
import { saveCsv } from "./download.js";
import { plotly } from "./plots.js";
import { el, leftOut, link, renew } from "./ui.js";

// Fetches a chart's rows. It asks again only when the question or `version` has changed.
export class Feed {
  #key;
  #controller;
  #pending;

  get(name, values, version) {
    const key = `${chartUrl(name, values)} ${version}`;
    if (key !== this.#key) {
      this.stop();
      this.#key = key;
      this.#controller = new AbortController();
      this.#pending = fetchChart(name, values, this.#controller.signal);
      this.#pending.catch(() => key === this.#key && (this.#key = undefined));
    }
    return this.#pending;
  }

  // The rows alone, or nothing on an error: for what a page can do without.
  rows(name, values, version) {
    return this.get(name, values, version).then(({ rows }) => rows, () => undefined);
  }

  stop() {
    this.#controller?.abort();
    this.#key = undefined;
  }
}

export class Card {
  drawsWithoutRows = false;
  #feed = new Feed();
  #options;
  #turn = 0;
  #url;
  #drawn;
  #remarked;
  #scan;
  #retry;
  #asOf = el("span");
  #refresh = el("button", {}, "Refresh");

  // With a `height` the body is a plot of at least that many pixels, else it is as high as its content.
  // With `command`, its rows come from a command of routelake and not from a query.
  constructor(options) {
    const { chart, title, note, height, classes = "", tools = [], command } = (this.#options = options);
    this.title = el("h2", {}, title);
    this.note = el("p", {}, note);
    this.body = el("div", { class: `body ${height ? "plot" : "flowing"}` });
    this.notice = el("div", { class: "notice" }, "Loading…");
    this.query = el("div", { class: "query", hidden: "" });
    this.warnings = el("div", { role: "alert" });
    this.download = el("a", { download: "", title: "Download this chart's data", onclick: (event) => this.#save(event) }, "CSV");
    this.age = el("p", { class: "trouble age", hidden: "" }, this.#asOf, this.#refresh);
    const toggle = el("button", { "aria-expanded": "false", title: "Show where this chart's data comes from" }, command ? "Command" : "SQL");
    toggle.onclick = () => toggle.setAttribute("aria-expanded", !(this.query.hidden = !this.query.hidden));
    this.node = el(
      "section",
      { class: `card ${classes}`, "data-chart": chart, "data-state": "loading", style: height && `--height: ${height}px` },
      el("header", {}, el("div", {}, this.title, this.note), tools, toggle, this.download),
      this.query,
      this.warnings,
      this.age,
      el("div", { class: "stage" }, this.body, this.notice),
    );
  }

  // `draw(rows, values)` runs when the rows, the theme or `look` have changed. The result is the rows, or nothing on an error.
  async load(values, { version, theme }, draw, look = "") {
    const { chart, empty, height, command } = this.#options;
    const turn = ++this.#turn;
    const url = chartUrl(chart, values);
    if (url !== this.#url) this.node.setAttribute("aria-busy", "true"); // new commits arrive without a flicker
    if (url !== this.#url && this.node.dataset.state !== "ready") this.#say("loading", "Loading…");
    this.#url = this.body.dataset.view = url;
    this.download.href = chartUrl(chart, { ...values, format: "csv" });
    try {
      const answer = await this.#feed.get(chart, values, version);
      const hasContent = answer.rows.length > 0 || this.drawsWithoutRows;
      if (height && hasContent) await plotly;
      if (turn !== this.#turn) return answer.rows;
      renew(this.warnings, leftOut(answer.unreadable));
      if (answer !== this.#drawn?.answer || `${theme} ${look}` !== this.#drawn.look) {
        const open = link({ page: "sql", query: answer.query.trim() }, "Open in the SQL box");
        renew(this.query, el("pre", {}, answer.query.trim()), command ? "" : open);
        this.#say(hasContent ? "ready" : "empty", empty);
        if (hasContent) await draw(answer.rows, values);
        this.#drawn = { answer, look: `${theme} ${look}` };
      }
      return answer.rows;
    } catch (error) {
      if (turn !== this.#turn || error.name === "AbortError") return undefined;
      this.#drawn = undefined;
      this.query.replaceChildren("There is no query to show.");
      this.#retry = () => this.load(values, { version, theme }, draw, look);
      this.#say("error", el("span", { role: "alert" }, error.message), el("button", { onclick: () => this.#retry() }, "Try again"));
    } finally {
      if (turn === this.#turn) this.node.removeAttribute("aria-busy");
    }
  }

  // Like `load`, for a chart that scans token files. New commits do not repeat it: it shows its age, and offers to.
  // Only another `question` does. `values` may move with the commits.
  scan(question, values, context, draw, look) {
    const key = JSON.stringify(question);
    if (this.#scan?.key !== key) this.#scan = { key, values, version: context.version, time: new Date() };
    const { version, time } = this.#scan;
    this.#refresh.onclick = () => {
      this.#scan = undefined;
      this.scan(question, values, context, draw, look);
    };
    this.age.hidden = version === context.version;
    renew(this.#asOf, `As of ${time.toLocaleString()}. The run has changed since. `);
    return this.load(this.#scan.values, { ...context, version }, draw, look);
  }

  // Like `load`, for a chart that may have been a `scan`.
  follow(...given) {
    [this.#scan, this.age.hidden] = [undefined, true];
    return this.load(...given);
  }

  #save(event) {
    if (!this.#drawn) return;
    event.preventDefault();
    const { columns, rows } = this.#drawn.answer;
    saveCsv(this.#options.chart, columns, rows.map((row) => columns.map((name) => row[name])));
  }

  // A note on the rows that are drawn. It goes when they do.
  remark(...text) {
    renew(this.note, ...text);
    this.#remarked = true;
  }

  // Show a message in place of the chart.
  rest(...message) {
    this.stop();
    this.#url = this.#drawn = undefined;
    this.age.hidden = true;
    this.node.removeAttribute("aria-busy");
    this.download.removeAttribute("href");
    this.query.replaceChildren("There is no query to show.");
    this.#say("empty", ...message);
  }

  stop() {
    this.#turn++;
    this.#feed.stop();
    this.#scan = undefined;
  }

  #say(state, ...message) {
    this.node.dataset.state = state;
    if (this.#remarked && state !== "ready") this.note.textContent = "";
    renew(this.notice, state === "ready" ? [] : message);
  }
}
