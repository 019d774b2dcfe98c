"""The time of a whole block on a lone rank, beside that of its layer alone.

python -m bench.block [--shape HxIxExK] [--tokens N ...] [--no-overlap] [--json FILE]
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from bench.program import Program
from moe_ep import AutoMegaMoeConfig, BootstrapConfig, FleetParams, MoEEpTensors, MoEWeightPack
from moe_ep.bench.ceilings import matrix_rate, read_bandwidth, readers
from moe_ep.bench.checked import DEADLINES_S, expect
from moe_ep.bench.timing import Timer
from moe_ep.checkpoint.block_parts import BlockParts
from moe_ep.checkpoint.routers import BlockRule
from moe_ep.console.arguments import whole_number
from moe_ep.console.terminal import device_name
from moe_ep.integrations.block.build import build_block
from moe_ep.reference import ERROR_BOUNDS
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import Shape, build_layer, parse_shape

SECONDS = 0.05  # For each cell.
RULE = BlockRule(shared=True, shared_gate=True)  # Qwen3.5's.


@dataclass(frozen=True)
class Cell:
    """Median times. The layer has the shared expert as one more routed one, and the same routes."""

    tokens: int
    block_us: float
    layer_us: float
    router_floor_us: float


def routed_by(rows: torch.Tensor, x: torch.Tensor, ids: torch.Tensor) -> MoEEpTensors:
    """The rule in float64. It takes the block's `ids`, once they have proved to be the best."""
    logits = x.double() @ rows.double().T
    chosen = logits.gather(1, ids.long())
    torch.testing.assert_close(chosen, logits[:, :-1].topk(ids.shape[1])[0], rtol=0, atol=1e-4)
    weights = torch.cat([chosen.softmax(1), logits[:, -1:].sigmoid()], 1).float()
    return MoEEpTensors(x, torch.nn.functional.pad(ids, (0, 1), value=len(rows) - 1), weights)


def measure(shape: Shape, counts: Sequence[int], timer: Timer, overlaps: bool) -> Iterator[Cell]:
    """Raises if an output is wrong."""
    device, alone, most = timer.device, BootstrapConfig(1, 0), max(counts)
    bandwidth = max(read_bandwidth(timer, reader) for reader in readers(device).values())
    rate = matrix_rate(timer, "bf16")
    whole = replace(shape, experts=shape.experts + 1, top_k=shape.top_k + 1)
    weights = random_weights(whole, FORMATS["bf16"], range(whole.experts), device)
    routed, shared = (
        MoEWeightPack(weights.w13[part], weights.w2[part]) for part in (slice(-1), slice(-1, None))
    )
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(whole.experts, shape.hidden, generator=random) / shape.hidden**0.5
    rows = rows.bfloat16().to(device)
    parts = BlockParts(rows[:-1], None, None, None, None, shared, rows[-1:])
    deadline_s = DEADLINES_S[device.type]
    kernel = AutoMegaMoeConfig(shape.intermediate, shape.top_k, timeout_s=deadline_s)
    with ExitStack() as stack:
        sizes = FleetParams(shape.experts, most, shape.hidden)
        block = build_block(RULE, parts, routed, alone, sizes, kernel)
        stack.callback(block.destroy)
        block.experts.launch_early(overlaps)
        layer = build_layer(alone, whole, weights, most, timeout_s=deadline_s)
        stack.callback(layer.destroy)
        inputs = (torch.randn(n, shape.hidden, generator=random).bfloat16() for n in counts)
        batches = [
            routed_by(rows, x, block(x, return_routing=True)[1])
            for x in (each.to(device) for each in inputs)
        ]
        references = expect(weights, whole, batches, ERROR_BOUNDS["bf16"])
        for batch, expected in zip(batches, references, strict=True):
            x, tokens = batch.hidden_states, batch.num_tokens
            block_us, layer_us = (
                expected.require(
                    timer.measure([partial(module, given)], tokens=tokens, check=module.check),
                    f"{type(module).__name__} at {tokens}",
                ).us
                for module, given in ((block, x), (layer, batch))
            )
            floor_s = max((rows.nbytes + x.nbytes) / bandwidth, 2 * tokens * rows.numel() / rate)
            yield Cell(tokens, block_us, layer_us, floor_s * 1e6)


def table(cells: Sequence[Cell]) -> str:
    """Markdown."""
    lines = [
        "| Tokens | Block, µs | Layer, µs | Router's floor, µs | Block over both |",
        "|---:|---:|---:|---:|---:|",
    ]
    lines += [
        f"| {c.tokens:,} | {c.block_us:.1f} | {c.layer_us:.1f} | {c.router_floor_us:.1f} | "
        f"{c.block_us / (c.layer_us + c.router_floor_us) - 1:+.1%} |"
        for c in cells
    ]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    """Returns 0, or raises."""
    program = Program("block", __doc__, measures=True)
    add = program.add_argument
    add("--shape", default="2048x512x256x8", help="of the routed experts, as for `moe-ep bench`")
    add("--tokens", type=whole_number(1, 2**14), nargs="+", default=(1, 16, 128, 2048))
    add("--no-overlap", action="store_true", help="launch the layer only once the router has ended")
    with program.running(argv) as args:
        timer, shape = Timer(args.device, SECONDS), parse_shape(args.shape)
        cells = list(measure(shape, list(dict.fromkeys(args.tokens)), timer, not args.no_overlap))
    print(f"A block of {args.shape} on {device_name(timer.device)}\n\n{table(cells)}")
    program.record(cells=cells)
    return 0


if __name__ == "__main__":
    sys.exit(main())
