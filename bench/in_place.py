"""The time of layers that read their weights in place, beside that of packed ones.

python -m bench.in_place [--shapes NAME ...] [--tokens N ...] [--json FILE]
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from bench.program import VERSION, Program
from moe_ep import (
    AutoMegaMoeConfig,
    BootstrapConfig,
    FleetParams,
    MegaConfig,
    MoEEpMegaLayer,
    MoEWeightPack,
)
from moe_ep.bench.checked import DEADLINES_S, Workload
from moe_ep.bench.timing import Timer
from moe_ep.console.arguments import whole_number
from moe_ep.console.terminal import device_name
from moe_ep.core.files import reading
from moe_ep.workload.formats import FORMATS
from moe_ep.workload.shapes import GRID, TOKENS, Shape, parse_shape, uniform_routing

SECONDS = 0.05  # For each cell and layer.
LAYOUTS = {"bf16": ("rows", "transposed", "transposed and interleaved"), "fp8_block": ("rows",)}


@dataclass(frozen=True)
class Cell:
    """The median time of one call on a lone rank, both ways."""

    shape: str
    format: str
    layout: str
    tokens: int
    packed_us: float
    in_place_us: float


def laid_out(weights: MoEWeightPack, layout: str) -> MoEWeightPack:
    """The same experts as a framework would hold them."""
    if layout == "rows":
        return weights
    w13, order = weights.w13, "gate_up"
    if layout.endswith("interleaved"):
        w13, order = w13.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2), "interleaved"
    w13, w2 = (matrices.mT.contiguous().mT for matrices in (w13, weights.w2))
    return replace(weights, w13=w13, w2=w2, w13_order=order)


def measure(shape: Shape, format: str, counts: Sequence[int], timer: Timer) -> Iterator[Cell]:
    """Raises if an output is wrong."""
    routings = [uniform_routing(shape, count) for count in counts]
    workload = Workload(shape, FORMATS[format], routings, timer.device)
    deadline_s = DEADLINES_S[timer.device.type]
    kernel = AutoMegaMoeConfig(shape.intermediate, shape.top_k, timeout_s=deadline_s)
    fleet = FleetParams(shape.experts, max(counts), shape.hidden)

    def times(pack: MoEWeightPack, in_place: bool) -> list[float]:
        config = MegaConfig(kernel, weights_in_place=in_place)
        with ExitStack() as stack:
            layer = MoEEpMegaLayer(BootstrapConfig(1, 0), fleet, pack, config)
            stack.callback(layer.destroy)
            found = []
            for batch, expected in workload.cells:
                calls = [partial(layer.forward, batch, weights=pack if in_place else None)]
                timing = timer.measure(calls, tokens=batch.num_tokens, check=layer.check)
                found.append(expected.require(timing, f"{shape.name} at {batch.num_tokens}").us)
        return found

    packed = times(workload.weights, False)
    for layout in LAYOUTS[format]:
        in_place = times(laid_out(workload.weights, layout), True)
        for cell in zip(counts, packed, in_place, strict=True):
            yield Cell(shape.name, format, layout, *cell)
        torch.cuda.empty_cache()


def table(cells: Sequence[Cell]) -> str:
    """Markdown: the extra time in place, as a geometric mean over the shapes, and the worst."""
    counts = list(dict.fromkeys(cell.tokens for cell in cells))
    lines = [
        "| Format | Layout | " + " | ".join(f"{count:,}" for count in counts) + " |",
        "|---|---|" + "---:|" * len(counts),
    ]
    for row in dict.fromkeys((cell.format, cell.layout) for cell in cells):
        own = [cell for cell in cells if (cell.format, cell.layout) == row]
        ratios = [[c.in_place_us / c.packed_us for c in own if c.tokens == n] for n in counts]
        texts = [f"{statistics.geometric_mean(r) - 1:+.1%} ({max(r) - 1:+.1%})" for r in ratios]
        lines.append("| " + " | ".join([*row, *texts]) + " |")
    return "\n".join(lines)


def load(path: Path) -> tuple[dict[str, str], list[Cell]]:
    """What `--json` wrote: the facts of the run, and its cells."""
    remedy = "Write it again with --json."
    with reading(path, VERSION, "a result of bench.in_place", remedy) as record:
        facts = {name: str(record[name]) for name in ("card", "commit", "command")}
        return facts, [Cell(**cell) for cell in record["cells"]]


def main(argv: list[str] | None = None) -> int:
    """Returns 0, or raises."""
    program = Program("in_place", __doc__, measures=True)
    add = program.add_argument
    add("--shapes", nargs="+", default=[shape.name for shape in GRID], help="as for `moe-ep bench`")
    add("--tokens", type=whole_number(1, 2**14), nargs="+", default=TOKENS)
    with program.running(argv) as args:
        timer, counts = Timer(args.device, SECONDS), list(dict.fromkeys(args.tokens))
        layers = [(parse_shape(name), format) for name in args.shapes for format in LAYOUTS]
        cells = [cell for layer in layers for cell in measure(*layer, counts, timer)]
    print(f"Extra time in place on {device_name(timer.device)}, by tokens\n\n{table(cells)}")
    program.record(cells=cells)
    return 0


if __name__ == "__main__":
    sys.exit(main())
