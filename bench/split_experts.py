"""The time of one rank's split experts, beside a lone rank's mega call with as many routes.

python -m bench.split_experts [--shapes NAME ...] [--ranks N] [--tokens N] [--json FILE]

Thread ranks make one call of a split layer. Rank 0's experts are then timed on the rows that they
received, with the whole device to themselves.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from bench.program import Program
from moe_ep import (
    AutoExpertsConfig,
    BootstrapConfig,
    MoEEpConfigError,
    MoEEpSplitLayer,
    SplitConfig,
    SplitKernelContext,
    run_ranks,
)
from moe_ep.backends.split.kernels import AutoExpertsKernel
from moe_ep.bench.checked import Workload, expect
from moe_ep.bench.overhead import balanced_routing, calls_of
from moe_ep.bench.timing import Timer, Timing
from moe_ep.console.arguments import whole_number
from moe_ep.console.terminal import device_name
from moe_ep.core.kernel.registry import register_split_kernel
from moe_ep.reference import ERROR_BOUNDS
from moe_ep.workload.formats import FORMATS
from moe_ep.workload.shapes import fleet_params, parse_shape, random_batch, uniform_routing

SECONDS = 0.1  # For each measurement.
TIMEOUT_S = 30.0  # The ranks' one call also loads the kernels.
LAYOUTS = ("rank_major", "high_throughput")  # Those in which the experts sort their rows.


@dataclass(frozen=True)
class Cell:
    """Median times. Each rank has `tokens` in room for `max_tokens`, and receives `routes`."""

    shape: str
    format: str
    layout: str
    ranks: int
    tokens: int
    max_tokens: int
    routes: int
    mega_us: float
    split_us: float


@dataclass
class Kept:
    """The experts' last call in a layer."""

    compute: Callable[[SplitKernelContext], torch.Tensor] = field(init=False)
    context: SplitKernelContext = field(init=False)
    results: torch.Tensor = field(init=False)

    def again(self) -> torch.Tensor:
        return self.compute(self.context)


@dataclass
class KeepingConfig(AutoExpertsConfig):
    kernel_name: str = "keeping_experts"
    kept: Kept = field(default_factory=Kept, kw_only=True, repr=False)


@register_split_kernel("keeping_experts")
class KeepingKernel(AutoExpertsKernel):
    """The built-in experts. With a `compute` of its own, a layer calls it as a separate step."""

    config_class = KeepingConfig

    def compute(self, ctx: SplitKernelContext) -> torch.Tensor:
        kept: Kept = self._config.kept
        kept.compute, kept.context = super().compute, ctx
        results: torch.Tensor = kept.compute(ctx)
        kept.results = results
        return results


def time_mega(workload: Workload, max_tokens: int, timer: Timer) -> float:
    """Raises if the output is wrong."""
    ((batch, expected),) = workload.cells
    with ExitStack() as stack:
        layer = workload.build(BootstrapConfig(1, 0), max_tokens)
        stack.callback(layer.destroy)
        calls = [partial(layer.forward, batch)]
        timing = timer.measure(calls, tokens=batch.num_tokens, check=layer.check)
        return expected.require(timing, f"{workload.shape.name} on the mega path").us


def time_split(
    workload: Workload, layout: str, ranks: int, max_tokens: int, timer: Timer
) -> tuple[int, float]:
    """Rank 0's routes and time. Every rank holds the workload's experts, under ids of its own."""
    shape, device, tokens = workload.shape, timer.device, workload.cells[0][0].num_tokens
    whole, name = replace(shape, experts=ranks * shape.experts), f"{shape.name} in {layout}"
    batch = random_batch(whole, balanced_routing(whole, ranks * tokens, ranks), device)
    activations, kept = workload.format.activations, [Kept() for _ in range(ranks)]
    as_local = replace(batch, topk_ids=batch.topk_ids % shape.experts)
    (expected,) = expect(workload.weights, shape, [as_local], ERROR_BOUNDS[activations])

    def build(bootstrap: BootstrapConfig) -> MoEEpSplitLayer:
        kernel = KeepingConfig(
            shape.intermediate,
            top_k=shape.top_k,
            activation_format=activations,
            timeout_s=TIMEOUT_S,
            kept=kept[bootstrap.rank],
        )
        params, backend = fleet_params(whole, max_tokens, layout), SplitConfig("peer", kernel)
        layer = MoEEpSplitLayer(bootstrap, params, workload.weights, backend=backend)
        stack.callback(layer.destroy)
        stack.callback(vars(kernel.kept).clear)  # Or its cycle would hold the experts' memory.
        return layer

    def call(bootstrap: BootstrapConfig) -> torch.Tensor:
        output = calls[bootstrap.rank]()
        layers[bootstrap.rank].check()
        return output

    with ExitStack() as stack:
        _synchronize(device)
        layers = run_ranks(build, ranks, device)
        calls = calls_of(layers, batch)
        _synchronize(device)
        expected.require(Timing(0, 1, run_ranks(call, ranks, device)), name)
        first = kept[0]
        assert first.context.recv_topk_idx is not None
        is_routed = first.context.recv_topk_idx.flatten(0, -2) >= 0
        used = is_routed.any(dim=1)
        in_layer = first.results.flatten(0, -2)[used]
        timing = timer.measure([first.again], tokens=tokens, check=layers[0].check)
        if not torch.equal(timing.outputs[0].flatten(0, -2)[used], in_layer):
            raise RuntimeError(f"With {name}, the experts gave other results than in the layer.")
        return int(is_routed.sum()), timing.us


def _synchronize(device: torch.device) -> None:
    """The ranks have streams of their own, and allocate outside torch's cache."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def measure(
    name: str, format: str, ranks: int, tokens: int, max_tokens: int, timer: Timer
) -> Iterator[Cell]:
    """A cell for each layout. Raises if an output is wrong."""
    shape = parse_shape(name)
    workload = Workload(shape, FORMATS[format], [uniform_routing(shape, tokens)], timer.device)
    mega_us = time_mega(workload, max_tokens, timer)
    for layout in LAYOUTS:
        routes, split_us = time_split(workload, layout, ranks, max_tokens, timer)
        yield Cell(name, format, layout, ranks, tokens, max_tokens, routes, mega_us, split_us)


def table(cells: Sequence[Cell]) -> str:
    """Markdown."""
    lines = [
        "| Shape | Layout | Routes | Mega µs | Split experts µs | Ratio |",
        "|---|---|---:|---:|---:|---:|",
    ]
    lines += [
        f"| {c.shape} | {c.layout} | {c.routes:,} | {c.mega_us:,.1f} | {c.split_us:,.1f} | "
        f"{c.split_us / c.mega_us:.2f} |"
        for c in cells
    ]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    """Returns 0, or raises."""
    program = Program("split_experts", __doc__, measures=True)
    add = program.add_argument
    add("--shapes", nargs="+", help="each is one rank's share; the CPU's default is small")
    add("--format", choices=FORMATS, default="fp8_block")
    add("--ranks", type=whole_number(1, 64), default=8)
    add("--tokens", type=whole_number(1, 2**14), default=128, help="of each rank")
    add("--max-tokens", type=whole_number(1, 2**14), default=8192, help="each rank's room")
    with program.running(argv) as args:
        if args.tokens > args.max_tokens:
            raise MoEEpConfigError(
                f"--tokens is {args.tokens}, but --max-tokens is {args.max_tokens}. Raise that."
            )
        timer, sizes = Timer(args.device, SECONDS), (args.ranks, args.tokens, args.max_tokens)
        usual = ["dsv3", "2048x768x16x8"] if timer.device.type == "cuda" else ["256x128x4x2"]
        shapes = args.shapes or usual
        cells = [c for name in shapes for c in measure(name, args.format, *sizes, timer)]
    print(f"One rank's experts in {args.format} on {device_name(timer.device)}\n\n{table(cells)}")
    program.record(cells=cells)
    return 0


if __name__ == "__main__":
    sys.exit(main())
