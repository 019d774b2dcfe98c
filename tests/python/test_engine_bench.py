"""The engine benchmark's report, and the guide's figures, from the stored results."""

import json

from bench.engine import report
from manual import ROOT

ROWS = json.loads((ROOT / "bench/results/engine/h100.json").read_text())["rows"]
STOCK = {row["model"]: row for row in ROWS if row["side"] == "stock"}


def test_the_report_divides_stocks_time_by_ours():
    rows = [
        {"model": "m", "experts": name, "ms": {"decode 1": ms}} for name, ms in [("a", 3), ("b", 2)]
    ]
    assert report(rows).split() == [
        "m:",
        "a",
        "against",
        "b",
        "decode",
        "1",
        "3.00",
        "ms",
        "2.00",
        "ms",
        "1.50x",
    ]


def test_the_guides_speed_ups_are_those_of_the_results():
    lines = (ROOT / "docs/serving.md").read_text().splitlines()
    ours = [row for row in ROWS if row["side"] != "stock"]
    assert ours
    for row in ours:
        ratios = [STOCK[row["model"]]["ms"][case] / ms for case, ms in row["ms"].items()]
        assert any(all(f"({ratio:.2f})" in line for ratio in ratios) for line in lines), row
