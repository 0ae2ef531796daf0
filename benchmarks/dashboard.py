"""The dashboard in headless Chromium, on the lakes of sql_data.py: `python -m benchmarks.dashboard FOLDER`.

Each round has a new server, which has read nothing yet, and a browser context with an empty cache. Times are taken in
the page, up to the frame after the drawing. No filter is used twice, so no answer comes from the server's memory.
"""

import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from benchmarks import common, sql_data
from tests.dashboard.serving import chromium

ROUNDS = 3
FILTERS = [
    {"phase": "response"},
    {"phase": None, "label": "domain", "value": "code"},
    {"value": None, "first_step": 50},
]

# Resolves to the page's clock once the cards that the selector finds are drawn.
_WAIT = """window.drawn = (selector) => new Promise((resolve) => {
  const check = () => {
    const cards = [...document.querySelectorAll(selector)].filter((card) => card.offsetParent);
    const done = (card) => card.dataset.state !== "loading" && !card.hasAttribute("aria-busy");
    requestAnimationFrame(cards.length && cards.every(done) ? () => resolve(performance.now()) : check);
  };
  check();
});
window.firstChart = drawn("[data-chart=heatmap]");"""
_CHANGE = """async (values) => {
  const { change } = await import("./static/state.js");
  const began = performance.now();
  change(values);
  const heatmap = await drawn("[data-chart=heatmap]");
  return [heatmap - began, (await drawn(".card")) - began];
}"""


@contextmanager
def dashboard(lake: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "routelake", "dashboard", str(lake), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            urlopen(url).close()
            yield url
        finally:
            process.terminate()


def main(folder: Path) -> None:
    sql_data.prepare(folder, "compacted", "resent-10")
    times = defaultdict(list)
    with chromium() as browser:
        for lake, rounds in {"compacted": ROUNDS, "resent-10": 1}.items():
            for _ in range(rounds):
                with browser.new_page(viewport={"width": 1440, "height": 900}) as page, dashboard(folder / lake) as url:
                    page.add_init_script(_WAIT)
                    page.goto(f"{url}?page=run&run={sql_data.RUN}")
                    times[lake, "first chart"].append(page.evaluate("firstChart"))
                    page.evaluate("drawn('.card')")
                    for values in FILTERS:
                        heatmap, everything = page.evaluate(_CHANGE, values)
                        times[lake, "filter change, heatmap"].append(heatmap)
                        times[lake, "filter change, every chart"].append(everything)
                    assert page.locator(".card[data-state=error]").count() == 0
    rows = [
        {
            "lake": lake,
            "what": what,
            "seconds": statistics.median(each) / 1000,
            "worst": max(each) / 1000,
            "n": len(each),
        }
        for (lake, what), each in times.items()
    ]
    common.save("dashboard", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
