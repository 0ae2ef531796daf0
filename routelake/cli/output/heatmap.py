"""Expert load as a heatmap in the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from routelake.cli.output.terminal import console

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_QUERY = "SELECT layer, list(tokens ORDER BY expert) FROM expert_totals($run) GROUP BY layer ORDER BY layer"
# An expert's load over its layer's mean picks a shade, and a colour of the viridis scale to go with it.
_LIMITS = (0.25, 0.75, 1.25, 2.0)
_SHADES = (("·", "#6a5a9c"), ("░", "#3b6c9b"), ("▒", "#21918c"), ("▓", "#5ec962"), ("█", "#fde725"))
_ASCII_SHADES = ".:+*#"
_MARGIN = 6


def print_heatmap(connection: "DuckDBPyConnection", run: str) -> None:
    rows = connection.execute(_QUERY, {"run": run}).fetchall()
    if not rows:
        console().print("This run holds no routing yet.")
        return
    _draw([layer for layer, _ in rows], np.array([tokens for _, tokens in rows], float))


def _draw(layers: Sequence[int], load: NDArray[np.float64]) -> None:
    out = console()
    marks = [mark for mark, _ in _SHADES] if out.encoding.startswith("utf") else list(_ASCII_SHADES)
    room = max(min(out.width, 160) - _MARGIN, 8)
    num_experts = load.shape[1]
    pooled, width = -(-num_experts // room), 2 if 2 * num_experts <= room else 1
    ratio = np.maximum.reduceat(load / load.mean(axis=1, keepdims=True), range(0, num_experts, pooled), axis=1)
    ticks = "".join(str(column * pooled).ljust(8) for column in range(0, ratio.shape[1], 8 // width))
    out.print(" " * _MARGIN + ("expert" if pooled == 1 else f"expert (each mark is the busiest of {pooled})"))
    out.print("layer".ljust(_MARGIN) + ticks.rstrip())
    for layer, levels in zip(layers, np.digitize(ratio, _LIMITS), strict=True):
        cells = ((marks[level] * width, _SHADES[level][1]) for level in levels)
        out.print(Text.assemble(f"{layer:>{_MARGIN - 1}} ", *cells))
    names = [f"<{limit:g}" for limit in _LIMITS] + [f">={_LIMITS[-1]:g}"]
    legend = (
        Text.assemble((mark, colour), f" {name}  ")
        for mark, (_, colour), name in zip(marks, _SHADES, names, strict=True)
    )
    out.print(Text.assemble(" " * _MARGIN, *legend, "times the layer's mean"))
