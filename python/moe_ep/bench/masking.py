"""What fault masks cost while no rank fails: the same ranks with and without them.

python -m moe_ep.bench.masking [--ranks N] [--tokens N ...]
"""

from __future__ import annotations

import argparse
import statistics
import sys
from contextlib import ExitStack

import torch

from moe_ep import FleetAlgoKnobFaultTolerance, MoEEpConfigError
from moe_ep.bench.checked import expect
from moe_ep.bench.formats import FORMATS, random_weights
from moe_ep.bench.overhead import OverheadPlan, balanced_routing, build_ranks, measure_ranks
from moe_ep.bench.timing import Timer
from moe_ep.bench.workload import parse_shape, random_batch
from moe_ep.cli.arguments import whole_number
from moe_ep.reference import ERROR_BOUNDS

ROUNDS = 5  # The two sides take turns, so that a drift of the clocks reaches both.
SECONDS_PER_TIMING = 0.02


def compare_sides(plan: OverheadPlan, device: torch.device) -> None:
    """Prints a table with a row for each token count. Raises if an output is wrong."""
    shape, timer = plan.shape, Timer(device, SECONDS_PER_TIMING)
    weights = random_weights(shape, plan.format, range(shape.experts), device)
    print(f"{shape.name}, {plan.format.name}, {plan.ranks} ranks on {device}")
    print("| Tokens | Plain, us | With masks, us | Cost |\n|---:|---:|---:|---:|")
    with ExitStack() as stack:
        knobs = ((), (FleetAlgoKnobFaultTolerance(),))
        sides = [build_ranks(plan, weights, plan.ranks, stack, each) for each in knobs]
        for tokens in plan.tokens:
            batch = random_batch(shape, balanced_routing(shape, tokens, plan.ranks), device)
            (expected,) = expect(weights, shape, [batch], ERROR_BOUNDS[plan.format.activations])
            runs = [measure_ranks(layers, batch, expected, timer) for layers in sides * ROUNDS]
            if failures := [run.failure for run in runs if run.failure]:
                raise RuntimeError(f"With {tokens} tokens, {failures[0]}.")
            plain, masked = (statistics.median(r.us or 0 for r in runs[n::2]) for n in (0, 1))
            print(f"| {tokens} | {plain:.1f} | {masked:.1f} | {masked / plain - 1:+.1%} |")
        sizes = (layers[0].describe()["workspace_bytes"] / 2**20 for layers in sides)
        print("A rank's workspace: {:.1f} MiB, and {:.1f} MiB with masks".format(*sizes))


def main(argv: list[str] | None = None) -> int:
    """Returns 0, or raises."""
    parser = argparse.ArgumentParser("python -m moe_ep.bench.masking", description=__doc__)
    add, usual = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--shape", default="qwen3", help="as for `moe-ep bench --shapes`")
    add("--format", choices=FORMATS, default="fp8_block")
    add("--ranks", type=whole_number(2, 64), default=4)
    add("--tokens", type=whole_number(1, 2**17), nargs="+", default=[4, 128, 2048], help="in all")
    add("--device", choices=("cpu", "cuda"), default=usual)
    args = parser.parse_args(argv)
    if uneven := [tokens for tokens in args.tokens if tokens % args.ranks]:
        parser.error(f"--tokens holds {uneven[0]}. Give multiples of --ranks, {args.ranks}.")
    try:
        plan = OverheadPlan(parse_shape(args.shape), FORMATS[args.format], args.ranks, args.tokens)
        compare_sides(plan, torch.device(args.device))
    except MoEEpConfigError as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
