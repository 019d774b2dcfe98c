"""Fits the constants of `moe-ep plan` to benchmark results, and prints the fit's error.

python -m moe_ep.planning.calibrate bench/results --output FILE
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moe_ep import MoEEpConfigError
from moe_ep.bench.results import UNIFORM, Results, Row, Transfer
from moe_ep.bench.tables import GROUPS, MAX_DECODE_TOKENS, group_of
from moe_ep.console.outputs import check_outputs
from moe_ep.console.terminal import Table, markdown
from moe_ep.planning.forecast import (
    KERNEL_CONSTANTS,
    RATES,
    SHIPPED,
    SPLIT_CONSTANTS,
    Calibration,
    Deployment,
    Scenario,
)
from moe_ep.workload.shapes import Shape

Constants = dict[str, float]
_MAX_STEPS = 30
_NUDGE = 1e-4
_PULL = 1e-3  # Towards the starting values, which hold where the cells say little.
_LEAST_US = 0.1


@dataclass(frozen=True)
class _Cell:
    us: float
    predict: Callable[[Constants], float]
    group: str
    sizes: tuple[int, int] = (0, 0)

    def error(self, constants: Constants) -> float:
        return abs(self.predict(constants) / self.us - 1)


def _fit(cells: Sequence[_Cell], names: Sequence[str], start: Constants) -> Constants:
    """Gauss-Newton on the logarithms of times and constants, so that errors count as ratios."""

    def constants(logs: NDArray[np.float64]) -> Constants:
        return start | dict(zip(names, np.exp(logs).tolist(), strict=True))

    def misses(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        trial = constants(logs)
        return np.log([cell.predict(trial) / cell.us for cell in cells])

    first, unit = np.log([start[name] for name in names]), np.eye(len(names))
    logs = first.copy()
    for _ in range(_MAX_STEPS):
        now = misses(logs)
        slopes = np.array([misses(logs + _NUDGE * axis) - now for axis in unit]) / _NUDGE
        step = np.linalg.solve(
            slopes @ slopes.T + _PULL * unit, _PULL * (first - logs) - slopes @ now
        )
        logs += step / max(1, 2 * np.abs(step).max())
        if np.abs(step @ slopes).max() < 1e-4:
            break
    return constants(logs)


def _one_rank(row: Row, max_tokens: int) -> Scenario:
    name, _, activation = row.format.partition("+")
    sizes = row.hidden, row.intermediate, row.experts, row.top_k
    shape = Shape(row.shape, *sizes, activation or "swiglu")
    return Scenario(shape, name, Deployment(1, row.tokens, max_tokens))


def _mega_us(scenario: Scenario, constants: Constants) -> float:
    return float(scenario.predict(constants)["us"])


def _split_us(scenario: Scenario, layout: str, mega_us: float, constants: Constants) -> float:
    """From the measured mega layer, so that the kernel's misfit is not fitted a second time."""
    split_us: float = scenario.predict(constants, "peer", layout)["us"]
    return mega_us + split_us - _mega_us(scenario, constants)


def _transfer_us(cell: Transfer, step: str, constants: Constants) -> float:
    """The ranks shared one GPU's memory, and no link."""
    shape = Shape("", cell.hidden, cell.hidden, cell.experts, cell.top_k)
    site = Deployment(cell.ranks, cell.tokens, cell.tokens, cell.ranks, link_gb_per_s=np.inf)
    shared = constants | {"copy_bytes_per_s": constants["copy_bytes_per_s"] / cell.ranks}
    return float(Scenario(shape, "bf16", site).predict(shared, "peer", cell.layout)[f"{step}_us"])


def _split_cells(run: Results) -> list[_Cell]:
    rows = {(row.shape, row.format, row.tokens): row for row in run.rows}
    cells = []
    for split in run.splits:
        row = rows.get((split.shape, split.format, split.tokens))
        if row and split.mega.valid_us and split.split.valid_us:
            predict = partial(
                _split_us, _one_rank(row, row.tokens), split.layout, split.mega.valid_us
            )
            cells.append(
                _Cell(split.split.valid_us, predict, "Split layer, given the mega layer's time")
            )
    for cell in run.transfers:
        for step, measured in (("dispatch", cell.dispatch), ("combine", cell.combine)):
            if measured.valid_us:
                predict = partial(_transfer_us, cell, step)
                cells.append(
                    _Cell(measured.valid_us, predict, "Dispatch and combine, ranks sharing the GPU")
                )
    return cells


def _error_row(name: str, errors: Sequence[float]) -> list[str]:
    return [name, str(len(errors)), *(f"{q:.1%}" for q in np.quantile(errors, (0.5, 0.9, 1)))]


def calibrate(runs: Sequence[Results]) -> tuple[Calibration, Table, list[str]]:
    """The fit, its errors, and the constants that had no measurement and stay as shipped."""
    rows = [row for run in runs for row in run.rows if row.valid_us and row.routing == UNIFORM]
    cards = sorted({run.card for run in runs})
    if not rows or len(cards) > 1:
        raise MoEEpConfigError(
            f"the results hold {len(rows)} timed cells with uniform routing, from "
            f"{', '.join(cards) or 'no card'}. Give one card's files from moe-ep bench --json."
        )
    cells = [
        _Cell(
            row.valid_us or 0,
            partial(_mega_us, _one_rank(row, row.tokens)),
            group_of(row.tokens),
            (row.hidden, row.intermediate),
        )
        for row in rows
    ]
    measured = {row.format.partition("+")[0] for row in rows}
    fitted = [*KERNEL_CONSTANTS, *dict.fromkeys(RATES[name] for name in RATES if name in measured)]
    constants = _fit(cells, fitted, Calibration.load(SHIPPED).constants)
    errors = {
        f"Mega layer, {group.lower()}": [c.error(constants) for c in cells if c.group == group]
        for group in GROUPS
    }
    unseen = errors["Mega layer, each shape left out of the fit"] = []
    for sizes in sorted({cell.sizes for cell in cells}):
        if others := [cell for cell in cells if cell.sizes != sizes]:
            blind = _fit(others, fitted, constants)
            unseen += [cell.error(blind) for cell in cells if cell.sizes == sizes]

    if cells := [cell for run in runs for cell in _split_cells(run)]:
        has_ranks = any(cell.dispatch.valid_us for run in runs for cell in run.transfers)
        names = [name for name in SPLIT_CONSTANTS if has_ranks or name != "meeting_us"]
        constants = _fit(cells, names, constants)
        fitted += names
        for cell in cells:
            errors.setdefault(cell.group, []).append(cell.error(constants))

    # Longer calls mostly show how the ranks crowd each other on one GPU.
    pairs = [
        (cell.one.valid_us, cell.many.valid_us)
        for run in runs
        for cell in run.overheads
        if cell.tokens <= MAX_DECODE_TOKENS and cell.one.valid_us and cell.many.valid_us
    ]
    if pairs:
        extra = max(_LEAST_US, statistics.median(many - one for one, many in pairs))
        constants["mega_sync_us"] = extra
        fitted.append("mega_sync_us")
        errors["Decode on ranks sharing the GPU, given one rank's time"] = [
            abs((one + extra) / many - 1) for one, many in pairs
        ]

    rounded = {name: float(f"{value:.4g}") for name, value in constants.items()}
    commits = " ".join(sorted({row.commit for row in rows}))
    table = Table(
        f"Error of the fit to {cards[0]} at {commits}",
        ["Cells", "Count", "Median", "90th percentile", "Worst"],
        [_error_row(name, values) for name, values in errors.items() if values],
        labels=1,
    )
    kept = [name for name in constants if name not in fitted]
    return Calibration(cards[0], commits, rounded), table, kept


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 2 after one line that says what is wrong."""
    parser = argparse.ArgumentParser(
        prog="python -m moe_ep.planning.calibrate", description=__doc__.splitlines()[0]
    )
    add = parser.add_argument
    add("results", type=Path, nargs="+", help="files of moe-ep bench --json, or their folder")
    add("--output", type=Path, metavar="FILE", help="write the constants")
    args = parser.parse_args(argv)
    try:
        files = [f for p in args.results for f in (sorted(p.glob("*.json")) if p.is_dir() else [p])]
        check_outputs({"--output": args.output}, {f"the result {file}": file for file in files})
        calibration, errors, kept = calibrate([Results.load(file) for file in files])
        if args.output:
            calibration.save(args.output)
    except (ValueError, OSError) as error:
        sys.stderr.write(f"calibrate: error: {error}\n")
        return 2
    for name, value in calibration.constants.items():
        print(f"{name} = {value:.4g}{' (not measured: as shipped)' if name in kept else ''}")
    print(f"\n{markdown(errors)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
