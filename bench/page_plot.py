"""The performance page's plot: efficiency against tokens, ours and the fastest peer's."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.figure import Figure

from moe_ep.bench.plot import lay_out
from moe_ep.bench.results import Row
from moe_ep.bench.tables import OURS, distinct, efficiency
from moe_ep.core.files import replacing

_FORMATS = ("bf16", "fp8_block", "mxfp4")  # One for each width of weight.


def _means(rows: list[Row], ours: bool) -> dict[int, float]:
    """For each number of tokens at which every shape has a time."""
    means = {}
    for tokens in sorted({row.tokens for row in rows}):
        cells = [row for row in rows if row.tokens == tokens]
        found = [efficiency(row, OURS if ours else row.fastest_peer or "") or 0 for row in cells]
        if all(found):
            means[tokens] = geometric_mean(found)
    return means


def save_plot(rows: list[Row], card: str, path: Path) -> None:
    """Writes a PNG file. Each point is a geometric mean over the shapes."""
    measured = distinct(row.format for row in rows)
    with mpl.rc_context({"text.parse_math": False, "font.size": 11}):
        figure = Figure(figsize=(8, 4.8), layout="constrained")
        axes = figure.add_subplot()
        for colour, name in enumerate([name for name in _FORMATS if name in measured] or measured):
            for who, style in ((OURS, "o-"), ("fastest peer", ".--")):
                if means := _means([row for row in rows if row.format == name], who == OURS):
                    points = list(means), list(means.values())
                    axes.plot(*points, style, color=f"C{colour}", label=f"{name}, {who}")
        lay_out(axes, rows)
        axes.set(ylabel="Efficiency (floor / time)", title=card)
        axes.set_ylim(0, max(1, axes.get_ylim()[1]))
        if axes.lines:
            axes.legend(loc="lower center", ncols=3, fontsize=9)
        with replacing(path) as new:
            figure.savefig(new, format="png", dpi=110)
