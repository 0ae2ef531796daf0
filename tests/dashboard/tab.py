"""A browser's tab on a dashboard."""

from urllib.parse import parse_qsl, urlencode, urlsplit

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


class Tab:
    """One tab for all tests, because starting plotly takes a second."""

    def __init__(self, page):
        self.page, self.errors, self.strangers = page, [], []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and self.errors.append(message.text))
        page.on(
            "request",
            lambda sent: sent.url.startswith(("http://127.0.0.1", "data:", "blob:")) or self.strangers.append(sent),
        )

    def open(self, url, **state):
        if self.page.url.startswith(url + "/"):
            self.page.evaluate("async (to) => (await import('./static/state.js')).visit(to)", f"?{urlencode(state)}")
        else:
            self.page.goto(f"{url}/?{urlencode(state)}")

    def card(self, chart, state="ready", nth=0):
        card = self.page.locator(f"[data-chart={chart}]").nth(nth)
        expect(card.and_(self.page.locator(f"[data-state={state}]:not([aria-busy])"))).to_be_visible()
        return card

    def plotted(self, chart, axis, trace=0, nth=0):
        return self.card(chart, nth=nth).locator(".js-plotly-plot").evaluate(f"node => node.data[{trace}].{axis}")

    def tile(self, title):
        return self.page.locator(".tile").filter(has=self.page.get_by_text(title, exact=True)).locator("b")

    def state(self):
        return dict(parse_qsl(urlsplit(self.page.url).query))

    def column(self, chart, number=1):
        return self.card(chart).locator(f"tbody td:nth-child({number})")

    def place(self, chart, x, y=None):
        """Where a value of a chart's axes lies in the window."""
        plot = self.card(chart).locator(".js-plotly-plot")
        plot.scroll_into_view_if_needed()
        return plot.evaluate(
            """(node, [x, y]) => {
                const [{ left, top }, { xaxis, yaxis }] = [node.getBoundingClientRect(), node._fullLayout];
                return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + (y === null ? 20 : yaxis.d2p(y))];
            }""",
            [x, y],
        )

    def click_at(self, chart, x, y=None):
        self.page.mouse.move(*(place := self.place(chart, x, y)))
        expect(self.card(chart).locator(".hoverlayer > g").first).to_be_visible()
        self.page.mouse.click(*place)

    def click_cell(self, layer, column, shape=(24, 32)):
        area = self.card("heatmap").locator(".nsewdrag").bounding_box()
        x, y = area["width"] * (column + 0.5) / shape[1], area["height"] * (layer + 0.5) / shape[0]
        self.page.mouse.move(area["x"] + x, area["y"] + y)
        expect(self.page.locator(".hovertext")).to_contain_text(f"layer {layer},")
        self.page.mouse.click(area["x"] + x, area["y"] + y)
