"""Runs four thread ranks for very many steps, then builds and destroys them again and again.

python -m bench.soak [--steps N] [--cycles N] [--hosts aabb] [--masks]
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from moe_ep import BootstrapConfig, FleetAlgoKnobFaultTolerance, MoEEpTensors, run_ranks
from moe_ep.console.arguments import whole_number
from moe_ep.reference import ERROR_BOUNDS, compare, reference_forward
from moe_ep.workload.formats import FORMATS, Format, random_weights
from moe_ep.workload.shapes import (
    Layer,
    Shape,
    build_layer,
    local_experts,
    random_batch,
    uniform_routing,
)

RANKS = 4
SHAPE = Shape("soak", 256, 128, 16, 4)
TOKEN_COUNTS = (0, 0, 1, 1, 2, 3, 5, 8, 9, 16, 17, 31, 64, 400)  # The last is pulled.
ROOM_TO_HOLD = 4096  # With masks and room for these, the pulled calls hold their results.
SHORT_TOKENS = 3  # A call is short on a GPU if no rank has more.
KINDS = 4  # Of routing. See `Subject`.
TOKENS_OF_A_KIND = 256
SCRIPTS = 3
MOST_STEPS_OF_A_SCRIPT = 101  # Odd, so that each step meets both sets of a rank's buffers.
TIMEOUT_S = {"cuda": 10.0, "cpu": 60.0}

M_ARENA_MAX = -8  # From malloc.h.

# Allocators round, and keep some of what is freed.
ALLOWED_GROWTH = {"host KiB": 8192, "GPU KiB": 2048, "open files": 0, "threads": 0}


def resources(device: torch.device) -> dict[str, int]:
    """What this process holds. The GPU's figure includes other processes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps megabytes that have been freed.
    pages = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[1])
    held = {"host KiB": pages * os.sysconf("SC_PAGE_SIZE") >> 10}
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        held["GPU KiB"] = (total - free) >> 10
    folders = {"open files": "/proc/self/fd", "threads": "/proc/self/task"}
    return held | {name: len(os.listdir(folder)) for name, folder in folders.items()}


def rows_of(t: MoEEpTensors, index: torch.Tensor | slice) -> MoEEpTensors:
    """Some of a batch's tokens."""
    return MoEEpTensors(t.hidden_states[index], t.topk_ids[index], t.topk_weights[index])


class Subject:
    """A layer, and a pool of tokens with the bits that each must give in any batch on any rank.

    The pool has four kinds of routing: uniform, all to one rank, with unused routes, and with
    every route on one expert. The bits are those of one rank, checked against the reference.
    """

    def __init__(
        self,
        path: str,
        weight_format: Format,
        device: torch.device,
        hosts: str = "aaaa",
        masks: bool = False,
    ) -> None:
        self.device, self._hosts, self._masks = device, hosts, masks
        self._bound = ERROR_BOUNDS[weight_format.activations]
        self.has_short_calls = (path, device.type, len(set(hosts)), masks) == (
            "mega",
            "cuda",
            1,
            False,
        )
        self._build = partial(
            build_layer,
            transport=None if path == "mega" else "peer",
            activation_format=weight_format.activations,
            timeout_s=TIMEOUT_S[device.type],
            max_sms=6,
            batch_invariant=len(set(hosts)) > 1,  # A host's sum would round once more.
        )
        self._shards = [
            random_weights(SHAPE, weight_format, local_experts(SHAPE, rank, RANKS), device)
            for rank in range(RANKS)
        ]
        routing = uniform_routing(SHAPE, KINDS * TOKENS_OF_A_KIND)
        _, crowded, sparse, repeated = routing.ids.chunk(KINDS)
        crowded %= SHAPE.experts // RANKS
        sparse[sparse % 3 > 0] = -1
        repeated[:] = repeated[:, :1].clone()
        t = self.pool = random_batch(SHAPE, routing, device)

        weights = random_weights(SHAPE, weight_format, range(SHAPE.experts), device)
        alone = self._build(BootstrapConfig(1, 0), SHAPE, weights, t.num_tokens)
        self.expected = alone(t)
        alone.destroy()
        reference = reference_forward(weights, t.hidden_states, t.topk_ids, t.topk_weights)
        accuracy = compare(self.expected, reference)
        if not accuracy.meets(self._bound):
            raise RuntimeError(f"One rank's output is not the reference's: {accuracy}.")

    def start(self, bootstrap: BootstrapConfig) -> tuple[Layer, torch.Tensor]:
        """This rank's layer, and its output for the pool's first tokens. Collective."""
        most = max(TOKEN_COUNTS)
        bootstrap = replace(bootstrap, host=self._hosts[bootstrap.rank])
        knobs = [FleetAlgoKnobFaultTolerance(enabled=self._masks)]
        room = ROOM_TO_HOLD if self._masks else most
        layer = self._build(bootstrap, SHAPE, self._shards[bootstrap.rank], room, knobs)
        y = layer(rows_of(self.pool, slice(most)))
        layer.check()
        return layer, y

    def wrong_tokens(
        self, y: torch.Tensor, index: torch.Tensor | slice, is_short: torch.Tensor | bool = False
    ) -> torch.Tensor:
        """How many rows of `y` lack the bits of those tokens of the pool.

        A short call sums in another order, so its rows need only be within the error bound.
        """
        expected = self.expected[index]
        differs = torch.ne(y.view(torch.int16), expected.view(torch.int16)).any(1)
        is_near = (y - expected).float().norm(dim=1) <= self._bound * expected.float().norm(dim=1)
        return torch.sum(differs & ~(is_near & is_short))


@dataclass
class Script:
    """One rank's steps. Their token counts are fixed; their tokens are drawn anew for each run."""

    subject: Subject
    layer: Layer
    counts: list[int]
    kinds: torch.Tensor
    short_steps: torch.Tensor

    def __post_init__(self) -> None:
        first = self.kinds.repeat_interleave(torch.tensor(self.counts)) * TOKENS_OF_A_KIND
        self._first = first.to(self.subject.device)
        self._is_short = self.short_steps.repeat_interleave(torch.tensor(self.counts)).to(
            self._first.device
        )
        self.picks = torch.zeros_like(self._first)
        self.wrong = self.picks.new_zeros(())

    def run(self) -> None:
        """Makes the steps back to back, and adds their wrong tokens to `wrong`."""
        index = self._first + self.picks
        t = rows_of(self.subject.pool, index)
        parts = (each.split(self.counts) for each in (t.hidden_states, t.topk_ids, t.topk_weights))
        outputs = [self.layer(MoEEpTensors(*step)) for step in zip(*parts, strict=True)]
        self.wrong += self.subject.wrong_tokens(torch.cat(outputs), index, self._is_short)

    def captured(self, stream: torch.cuda.Stream) -> Callable[[], None]:
        """`run`, as a graph that is replayed on `stream`."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.run()

        def replay() -> None:
            with torch.cuda.stream(stream):
                graph.replay()

        return replay


def soak(subject: Subject, steps: int) -> bool:
    """Runs at least `steps`, prints the result, and returns whether it is clean."""
    device, on_gpu = subject.device, subject.device.type == "cuda"
    layers = [layer for layer, _ in run_ranks(subject.start, RANKS, device)]
    length = min(MOST_STEPS_OF_A_SCRIPT, steps // (2 * SCRIPTS) | 1)
    choices = torch.tensor(TOKEN_COUNTS)
    scripts = []
    for kinds in torch.randint(KINDS, (SCRIPTS, length)):
        counts = choices[torch.randint(len(choices), (RANKS, length))]
        counts[:, ::5] %= SHORT_TOKENS + 1
        counts[:, 0] += counts[:, 0] == 0  # No rank's script is empty.
        short = (counts <= SHORT_TOKENS).all(0) & subject.has_short_calls
        pairs = zip(layers, counts.tolist(), strict=True)
        scripts.append([Script(subject, layer, own, kinds, short) for layer, own in pairs])
    streams = [torch.cuda.Stream(device) for _ in layers] if on_gpu else []
    runs = [
        [each.captured(streams[rank]) if on_gpu else each.run for rank, each in enumerate(script)]
        for script in scripts
    ]

    def play(turns: range) -> None:
        with ThreadPoolExecutor(RANKS) as threads:
            for turn in turns:
                for each in scripts[turn % SCRIPTS]:
                    each.picks.random_(TOKENS_OF_A_KIND)
                if on_gpu:
                    torch.cuda.synchronize(device)
                list(threads.map(lambda run: run(), runs[turn % SCRIPTS]))
                if on_gpu:
                    torch.cuda.synchronize(device)
                for layer in layers:
                    layer.check()

    turns, start = max(-(-steps // length), SCRIPTS), time.perf_counter()
    warm = max(SCRIPTS, turns // 100)
    play(range(warm))
    before = resources(device)
    play(range(warm, turns))
    growth = growth_since(before, device)
    wrong = sum(int(each.wrong) for script in scripts for each in script)
    routes = sum(int(layer.expert_load().sum()) for layer in layers)
    for layer in layers:
        layer.destroy()
    return report(f"{turns * length} steps of {routes} routes", start, wrong, growth)


def cycle(subject: Subject, cycles: int) -> bool:
    """Builds, calls and destroys all ranks' layers `cycles` times, after a tenth as many."""

    def live_once(bootstrap: BootstrapConfig) -> torch.Tensor:
        layer, y = subject.start(bootstrap)
        layer.destroy()
        return y

    def play(count: int) -> int:
        outputs = (y for _ in range(count) for y in run_ranks(live_once, RANKS, subject.device))
        return sum(int(subject.wrong_tokens(y, slice(len(y)))) for y in outputs)

    start = time.perf_counter()
    wrong = play(cycles // 10 + 1)
    before = resources(subject.device)
    wrong += play(cycles)
    return report(f"{cycles} cycles", start, wrong, growth_since(before, subject.device))


def growth_since(before: dict[str, int], device: torch.device) -> dict[str, int]:
    """How much more of each resource the process holds now."""
    return {name: held - before[name] for name, held in resources(device).items()}


def report(what: str, start: float, wrong: int, growth: dict[str, int]) -> bool:
    """Prints one line, and returns whether it tells of no fault."""
    clean = wrong == 0 and all(grown <= ALLOWED_GROWTH[name] for name, grown in growth.items())
    figures = ", ".join(f"{grown:+} {name}" for name, grown in growth.items())
    seconds, verdict = time.perf_counter() - start, "ok" if clean else "FAILED"
    print(f"{what} in {seconds:.1f} s: {wrong} wrong tokens; {figures}: {verdict}", flush=True)
    return clean


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a token was wrong or a resource grew."""
    parser = argparse.ArgumentParser("python -m bench.soak", description=__doc__)
    count, usual = whole_number(0, 10**12), "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--steps", type=count, default=10000)
    parser.add_argument("--cycles", type=count, default=100)
    parser.add_argument("--path", choices=("mega", "split"), default="mega")
    parser.add_argument("--hosts", choices=("aaaa", "aabb", "aaab", "abcd"), default="aaaa")
    parser.add_argument("--masks", action="store_true")
    parser.add_argument("--format", choices=FORMATS, default="bf16")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=usual)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    subject = Subject(
        args.path, FORMATS[args.format], torch.device(args.device), args.hosts, args.masks
    )
    print(f"{args.path} path, {args.format}, {RANKS} ranks on {args.device}", flush=True)
    parts = ((soak, args.steps), (cycle, args.cycles))
    return min(1, sum(not part(subject, size) for part, size in parts if size))


if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # malloc_trim leaves megabytes in a thread's arena.
    sys.exit(main())
