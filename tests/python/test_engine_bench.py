"""The engine benchmark's report, and the guide's figures, from the stored results."""

import json

import pytest

from bench.engine import report
from manual import ROOT

RUNS = sorted((ROOT / "bench/results/engine").glob("h100*.json"))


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


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.stem)
def test_the_guides_speed_ups_are_those_of_the_results(run):
    rows = json.loads(run.read_text())["rows"]
    stock = {row["model"]: row for row in rows if row["side"] == "stock"}
    lines = (ROOT / "docs/serving.md").read_text().splitlines()
    ours = [row for row in rows if row["side"] != "stock"]
    assert ours
    for row in ours:
        ratios = [stock[row["model"]]["ms"][case] / ms for case, ms in row["ms"].items()]
        assert any(all(f"({ratio:.2f})" in line for ratio in ratios) for line in lines), row
