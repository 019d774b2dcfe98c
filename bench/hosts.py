"""What crossing hosts costs a call, on two thread ranks that meet over NIXL on loopback.

python -m bench.hosts [--shape HxIxExK] [--tokens N ...] [--sms N ...] [--json FILE]
"""

from __future__ import annotations

import statistics
import sys
import threading
import time
from dataclasses import dataclass, replace

import torch

from bench.program import Program
from moe_ep import BootstrapConfig, MoEEpTensors, run_ranks
from moe_ep.console.arguments import whole_number
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import (
    Layer,
    Shape,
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

    def median_us(self, layer: Layer, t: MoEEpTensors) -> float:
        """On a GPU, of graphs that each hold enough calls to hide their own launch."""
        repeats = 20 if t.num_tokens <= 256 and self.device.type == "cuda" else 1
        graph = torch.cuda.CUDAGraph() if self.device.type == "cuda" else None
        layer.warmup()
        self._barrier.wait()
        if graph is not None:
            stream = torch.cuda.current_stream()
            with self._turn, torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
                for _ in range(repeats):
                    layer(t)
        times = []
        for _ in range(self.calls + 1):
            self._barrier.wait()
            start = time.perf_counter()
            if graph is None:
                layer(t)
            else:
                graph.replay()
                torch.cuda.current_stream().synchronize()
            times.append(time.perf_counter() - start)
        layer.check()
        self._barrier.wait()
        return 1e6 * statistics.median(times[1:]) / repeats


def measure(
    shape: Shape, name: str, hosts: str, tokens: list[int], sms: int, timing: Timing
) -> list[float]:
    """For each count of tokens, the slower rank's time in a layer built for the largest."""
    device, weight_format = timing.device, FORMATS[name]
    weights = [
        random_weights(shape, weight_format, local_experts(shape, rank, RANKS), device)
        for rank in range(RANKS)
    ]
    batches = [
        [random_batch(shape, uniform_routing(shape, n, seed=rank), device) for n in tokens]
        for rank in range(RANKS)
    ]

    def work(bootstrap: BootstrapConfig) -> list[float]:
        rank = bootstrap.rank
        layer = build_layer(
            replace(bootstrap, host=hosts[rank]),
            shape,
            weights[rank],
            max(tokens),
            activation_format=weight_format.activations,
            max_sms=sms,
            timeout_s=10.0 if device.type == "cuda" else 600.0,
        )
        return [timing.median_us(layer, t) for t in batches[rank]]

    return list(map(max, *run_ranks(work, RANKS, device)))


def main(argv: list[str] | None = None) -> int:
    """Products alone are the same ranks on one host, and transfers alone those of thin experts."""
    program, count = Program("hosts", __doc__, measures=True), whole_number(1, 131072)
    program.add_argument("--shape", default="7168x2048x32x8")
    program.add_argument("--format", choices=FORMATS, default="fp8_block")
    program.add_argument("--tokens", type=count, nargs="+", default=[1, 128, 8192])
    program.add_argument("--sms", type=count, nargs="+", default=[64, 8, 6, 4], help="of each rank")
    program.add_argument("--calls", type=count, default=5)
    with program.running(argv) as args:
        shape, timing = parse_shape(args.shape), Timing(args.device, args.calls)
        thin = replace(shape, intermediate=THIN)
        transfers = measure(thin, args.format, "ab", args.tokens, max(args.sms), timing)
        cells = []
        for sms in args.sms:
            times = (measure(shape, args.format, h, args.tokens, sms, timing) for h in ("ab", "aa"))
            for n, across, products, alone in zip(args.tokens, *times, transfers, strict=True):
                cells.append(Cell(n, sms, across, products, alone, across / max(products, alone)))
                print(cells[-1], flush=True)
        program.record(cells=cells)
    return 0


if __name__ == "__main__":
    sys.exit(main())
