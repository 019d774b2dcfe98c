"""Other implementations of the whole layer, timed beside ours in the same formats.

Their kernels come from their own packages, which are imported only when a peer is chosen.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from moe_ep import MoEEpConfigError, MoEEpTensors
from moe_ep.bench.checked import Expected, one_line
from moe_ep.bench.peers.problem import Prepare, Problem
from moe_ep.bench.results import Measurement, Results
from moe_ep.bench.timing import MOST_UNSETTLED_TOKENS, Call, Timer
from moe_ep.workload.formats import FORMATS

_NEARLY_AS_FAST = 1.03


@dataclass(frozen=True)
class Peer:
    """`module` has a function `build`, which does the work that a server would do once."""

    name: str
    package: str
    module: str
    formats: tuple[str, ...]
    needs_gpu: bool = True

    def build(self, problem: Problem) -> Prepare:
        """The peer's layer."""
        prepare: Prepare = importlib.import_module(self.module).build(problem)
        return prepare


_QUANTISED = tuple(name for name, each in FORMATS.items() if each.quantizer)
_WEIGHT_ONLY = tuple(name for name in _QUANTISED if FORMATS[name].activations == "bf16")
PEERS = {"torch": Peer("torch", "torch", f"{__name__}.grouped_mm", ("bf16",), needs_gpu=False)} | {
    name: Peer(name, package, f"{__name__}.{name}", formats)
    for name, package, formats in (
        ("deepgemm", "vllm", ("bf16", "fp8_block", "fp8_tensor")),
        ("deepgemm_mega", "vllm", ("fp8_block", "mxfp4_fp8")),
        ("humming", "humming-kernels", _QUANTISED),
        ("marlin", "vllm", _WEIGHT_ONLY),
        ("vllm", "vllm", ("bf16", "fp8_block")),
        ("flashinfer", "flashinfer-python", ("bf16", "fp8_block", "mxfp4_fp8")),
        ("flashinfer_12bit", "flashinfer-python", ("bf16", "bf16_12bit")),
    )
}


Entry = tuple[Peer, str]
"""A peer in one format."""


def choose_peers(choices: Sequence[str]) -> list[Entry]:
    """The entries of `NAME` or `NAME:FORMAT,FORMAT`, in the order given."""
    entries = []
    for choice in choices:
        name, colon, listed = choice.partition(":")
        if name not in PEERS:
            raise MoEEpConfigError(f"--peers holds {name!r}. Choose from {', '.join(PEERS)}.")
        peer = PEERS[name]
        for each in listed.split(",") if colon else peer.formats:
            if each not in peer.formats:
                raise MoEEpConfigError(
                    f"--peers holds {choice!r}, but {name} has no format {each!r}. "
                    f"Choose from {', '.join(peer.formats)}."
                )
            entries.append((peer, each))
    return list(dict.fromkeys(entries))


def load_peers(
    chosen: Sequence[Entry], formats: Sequence[str], device: torch.device, results: Results
) -> list[Entry]:
    """The entries in `formats` that can run. Records versions, and notes what will not run."""
    entries = [(peer, name) for peer, name in chosen if name in formats]
    for peer in dict.fromkeys(peer for peer, _ in chosen):
        left_out = [name for name in formats if (peer, name) not in entries]
        if len(left_out) < len(formats):
            if reason := _obstacle(peer, device):
                results.notes.append(f"{peer.name} was not run: {reason}.")
                entries = [entry for entry in entries if entry[0] != peer]
                continue
            results.peer_versions[peer.package] = importlib.metadata.version(peer.package)
        for has_them, reason in ((False, "it lacks them"), (True, "--peers left them out")):
            if names := [name for name in left_out if (name in peer.formats) == has_them]:
                results.notes.append(f"{peer.name} was not run in {', '.join(names)}: {reason}.")
    return entries


def _obstacle(peer: Peer, device: torch.device) -> str | None:
    if peer.needs_gpu and device.type != "cuda":
        return "it needs a GPU"
    try:
        version = importlib.metadata.version(peer.package)
    except importlib.metadata.PackageNotFoundError:
        return f"the package {peer.package} is not installed"
    try:
        importlib.import_module(peer.module)
    except Exception as error:
        return f"{peer.package} {version} does not load ({one_line(error)})"
    return None


def _pilots(settings: dict[str, Call], tokens: int, timer: Timer) -> list[tuple[str, float]]:
    """The settings and their rough times, fastest first. Settling takes long, so a large batch's
    settings first race. A time of 0 is unknown.
    """
    times = [0.0] * len(settings)
    if len(settings) > 1 and tokens > MOST_UNSETTLED_TOKENS:
        with suppress(Exception):  # Timing each setting then shows which one fails, and why.
            times = timer.race(list(settings.values()))
    return sorted(zip(settings, times, strict=True), key=lambda pair: pair[1])


class PeerLayer:
    """One peer's layer for one problem. Whatever goes wrong becomes a cell's failure."""

    def __init__(self, peer: Peer, problem: Problem) -> None:
        self._prepare: Prepare | str
        try:
            self._prepare = peer.build(problem)
        except Exception as error:
            self._prepare = one_line(error)

    def measure(self, batch: MoEEpTensors, expected: Expected, timer: Timer) -> Measurement:
        """The fastest of the peer's settings that pass the check."""
        if isinstance(self._prepare, str):
            return Measurement(failure=self._prepare)
        try:
            settings = self._prepare(batch)
        except Exception as error:
            return Measurement(failure=one_line(error))
        measure = partial(timer.measure, tokens=batch.num_tokens)
        tried: list[Measurement] = []
        slowest_us = math.inf
        for name, pilot_us in _pilots(settings, batch.num_tokens, timer):
            if pilot_us > slowest_us:
                break
            result = expected.judge(partial(measure, [settings[name]], pilot_us=pilot_us))
            tried.append(replace(result, setting=name))
            if pilot_us and not result.failure:
                slowest_us = min(slowest_us, pilot_us * _NEARLY_AS_FAST)
        best = min(tried, key=lambda each: each.valid_us or math.inf)
        failed = [f"{m.setting} failed: {m.failure}" for m in tried if m.failure and m is not best]
        return replace(best, setting="; ".join([str(best.setting), *failed]))
