"""Efficiency against tokens, one panel for each shape."""

from __future__ import annotations

import math
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from moe_ep.bench.results import Results, Row
from moe_ep.bench.tables import OURS, distinct, efficiency, peer_names
from moe_ep.core.files import replacing

_COLUMNS = 3
_PEER_MARKERS = "s^vDx"


def save_plot(results: Results, path: Path, suffix: str | None = None) -> None:
    """Writes the plot in the format that `suffix` names, or else the file's own."""
    # Names are the user's text, never mathtext. The salt makes an SVG's ids repeatable.
    with mpl.rc_context({"text.parse_math": False, "svg.hashsalt": "moe_ep", "font.size": 9}):
        figure = _figure(results)
        with replacing(path) as new:
            figure.savefig(new, format=(suffix or path.suffix)[1:].lower(), dpi=110)


def lay_out(axes: Axes, rows: list[Row]) -> None:
    """Percentages against the rows' token counts."""
    tokens = sorted({row.tokens for row in rows})
    axes.set(xscale="log", xlabel="Tokens")
    axes.set_xticks(tokens, [f"{count:,}" for count in tokens])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)


def _figure(results: Results) -> Figure:
    panels = list(dict.fromkeys((row.layer, row.routing) for row in results.rows))
    formats = distinct(row.format for row in results.rows)
    layers = [OURS, *peer_names(results.rows)]
    columns = max(1, min(_COLUMNS, len(panels)))
    rows = max(1, math.ceil(len(panels) / columns))
    figure = Figure(figsize=(max(6, 3.6 * columns), 3 * rows + 1.2), layout="constrained")
    figure.suptitle(f"Efficiency (floor / time) on {results.card}")
    top = max((efficiency(row, who) or 0 for row in results.rows for who in layers), default=0)
    legend = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        cells = [row for row in results.rows if (row.layer, row.routing) == panel]
        for colour, name in enumerate(formats):
            for number, who in enumerate(layers):
                points = sorted(
                    (row.tokens, value)
                    for row in cells
                    if row.format == name
                    and who in (OURS, row.fastest_peer)
                    and (value := efficiency(row, who))
                )
                if points:
                    (line,) = axes.plot(
                        *zip(*points, strict=True),
                        color=f"C{colour}",
                        marker=_PEER_MARKERS[(number - 1) % len(_PEER_MARKERS)] if number else "o",
                        markersize=4,
                        linestyle="" if number else "-",
                    )
                    key = Line2D([], [], color="grey", marker=line.get_marker(), linestyle="")
                    legend[f"fastest peer: {who}" if number else name] = key if number else line
        lay_out(axes, cells)
        axes.set(title=", ".join(panel), ylim=(0, 1.05 * max(1, top)))
    if legend:
        figure.legend(
            legend.values(),
            legend.keys(),
            loc="outside lower center",
            ncols=5 if columns == _COLUMNS else 4,
        )
    return figure
