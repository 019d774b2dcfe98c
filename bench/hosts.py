"""What crossing hosts costs a call, on two thread ranks that meet over NIXL on loopback.

python -m bench.hosts [--shape HxIxExK ...] [--tokens N ...] [--sms N ...] [--json FILE]

The first shape on the first number of SMs takes every count of tokens. Fewer SMs and other shapes
change how long the products take beside the transfers, and take only the largest count.
"""

from __future__ import annotations

import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from bench.program import Program
from moe_ep import BootstrapConfig, MoEEpTensors, run_ranks
from moe_ep.console.arguments import whole_number
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import (
    Layer,
    build_layer,
    local_experts,
    parse_shape,
    random_batch,
    uniform_routing,
)

RANKS = 2
THIN = 128  # An intermediate size whose products take next to no time.


@dataclass(frozen=True)
class Cell:
    """Median microseconds of a call. `ratio` is `across` over the longer of the next two."""

    shape: str
    tokens: int
    sms: int
    across: float
    products: float
    transfers: float
    ratio: float


class Timing:
    """The ranks' threads take turns at whatever allocates, and start each call together."""

    def __init__(self, device: torch.device, calls: int) -> None:
        self.device, self.calls = device, calls
        self._barrier, self._turn = threading.Barrier(RANKS, timeout=120), threading.Lock()

    def stopwatch(self, layer: Layer, t: MoEEpTensors) -> Callable[[], float]:
        """Times a call in microseconds: on a GPU, in a graph with enough to hide its own launch."""
        repeats = 20 if t.num_tokens <= 256 and self.device.type == "cuda" else 1
        graph = torch.cuda.CUDAGraph() if self.device.type == "cuda" else None
        layer.warmup()
        self._barrier.wait()
        if graph is not None:
            stream = torch.cuda.current_stream()
            with self._turn, torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
                for _ in range(repeats):
                    layer(t)
        self._barrier.wait()

        def time_call() -> float:
            layer.warmup()  # Wakes the proxy, which has slept through the other layers' calls.
            self._barrier.wait()
            start = time.perf_counter()
            if graph is None:
                layer(t)
            else:
                graph.replay()
                torch.cuda.current_stream().synchronize()
            return 1e6 * (time.perf_counter() - start) / repeats

        return time_call

    def medians_us(self, layers: list[Layer], t: MoEEpTensors) -> list[float]:
        """The layers take turns, since the speed of TCP drifts."""
        stopwatches = [self.stopwatch(layer, t) for layer in layers]
        times = [[time_call() for time_call in stopwatches] for _ in range(self.calls + 1)]
        for layer in layers:
            layer.check()
        self._barrier.wait()
        return [statistics.median(each) for each in zip(*times[1:], strict=True)]


def measure(text: str, name: str, tokens: list[int], sms: int, timing: Timing) -> list[Cell]:
    """For each count of tokens, the slower rank's times in layers built for the largest.

    Products alone are the same ranks on one host. Transfers alone are those of thin experts, on as
    many SMs as a rank can have."""
    device, weight_format, shape = timing.device, FORMATS[name], parse_shape(text)
    thin = replace(shape, intermediate=THIN)
    weights = {
        (each, rank): random_weights(each, weight_format, local_experts(each, rank, RANKS), device)
        for each in (shape, thin)
        for rank in range(RANKS)
    }
    batches = [
        [random_batch(shape, uniform_routing(shape, n, seed=rank), device) for n in tokens]
        for rank in range(RANKS)
    ]

    def work(bootstrap: BootstrapConfig) -> list[list[float]]:
        rank = bootstrap.rank
        layers = [
            build_layer(
                replace(bootstrap, host=hosts[rank]),
                each,
                weights[each, rank],
                max(tokens),
                activation_format=weight_format.activations,
                max_sms=most,
                timeout_s=10.0 if device.type == "cuda" else 600.0,
            )
            for each, hosts, most in [(shape, "ab", sms), (shape, "aa", sms), (thin, "ab", None)]
        ]
        return [timing.medians_us(layers, t) for t in batches[rank]]

    cells = []
    for n, *times in zip(tokens, *run_ranks(work, RANKS, device), strict=True):
        across, products, alone = map(max, *times)
        cells.append(Cell(text, n, sms, across, products, alone, across / max(products, alone)))
        print(cells[-1], flush=True)
    return cells


def main(argv: list[str] | None = None) -> int:
    program, count = Program("hosts", __doc__, measures=True), whole_number(1, 131072)
    program.add_argument("--shape", nargs="+", default=["7168x2048x32x8", "7168x16384x16x8"])
    program.add_argument("--format", choices=FORMATS, default="fp8_block")
    program.add_argument("--tokens", type=count, nargs="+", default=[1, 128, 8192])
    program.add_argument("--sms", type=count, nargs="+", default=[64, 6, 4], help="of each rank")
    program.add_argument("--calls", type=count, default=5)
    with program.running(argv) as args:
        (shape, *other_shapes), (sms, *other_sms) = args.shape, args.sms
        timing = Timing(args.device, args.calls)
        cells = measure(shape, args.format, args.tokens, sms, timing)
        for text, most in [(s, sms) for s in other_shapes] + [(shape, n) for n in other_sms]:
            cells += measure(text, args.format, [max(args.tokens)], most, timing)
        program.record(cells=cells)
    return 0


if __name__ == "__main__":
    sys.exit(main())
