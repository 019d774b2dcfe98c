"""Where a layer's knobs come from: its config, the cache, or a search."""

from __future__ import annotations

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from moe_ep import _core
from moe_ep.config import FleetParams
from moe_ep.core import knob_cache
from moe_ep.core.caller import warn_caller
from moe_ep.errors import MoEEpConfigError
from moe_ep.options import AutoMegaMoeConfig


@dataclass(frozen=True)
class Search:
    """The core's `TuneOptions`."""

    warmup_calls: int = 3
    timed_calls: int = 10
    max_candidates: int | None = None
    keeps_blocks: bool = False


class Tuning(NamedTuple):
    """What a search found. Times are the slowest rank's median."""

    knobs: dict[str, int]
    p50_us: float
    start_us: float
    candidates: int


def validate_knobs(knobs: object) -> None:
    """Refuses what is no dict, None or "auto", and bad values of this package's knobs."""
    if isinstance(knobs, dict):
        _core.own_knobs(knobs)
    elif not (knobs is None or (isinstance(knobs, str) and knobs == "auto")):
        raise MoEEpConfigError(f"knobs is {knobs!r}; pass a dict, None or 'auto'.")


def given_knobs(knobs: dict[str, Any]) -> dict[str, int]:
    """Leaves out other programs' knobs, and warns of those that look like a slip."""
    for name in knobs.keys() - _core.KNOBS:
        if close := get_close_matches(str(name), _core.KNOBS, n=1, cutoff=0.8):
            warn_caller(f"The knob {name!r} is ignored. Did you mean {close[0]!r}?")
    return _core.own_knobs(knobs)


class CacheEntry:
    """A layer's entry in the knob cache."""

    def __init__(
        self,
        facts: dict[str, Any],
        gpu: int | None,
        world_size: int,
        fleet_params: FleetParams,
        options: AutoMegaMoeConfig,
    ) -> None:
        arithmetic = getattr(options, "arithmetic", None)
        dtype = getattr(arithmetic, "activations", "none")
        if dtype == "none":
            dtype = f"{facts['weight_format']}+{facts['activation_format']}"
        combine = getattr(arithmetic, "combine", options.combine_dtype)
        sizes = fleet_params.token_hidden_size, options.intermediate_size, fleet_params.num_experts
        hidden, intermediate, num_experts = map(int, sizes)
        self._gpu = gpu
        self._max_tokens = int(fleet_params.max_tokens_per_rank)
        self._key = knob_cache.Key(
            *("cpu", dtype, int(world_size), hidden, intermediate, num_experts, int(options.top_k)),
            combine_dtype="bf16" if combine == "none" else combine,
            kernel=facts["kernel"],
        )

    def read(self) -> dict[str, int]:
        """The cached knobs, or none, which leaves the defaults."""
        entries = knob_cache.read_entries()
        return knob_cache.choose(entries, self._on_card(), self._max_tokens) if entries else {}

    def write(self, tuning: Tuning, source: str) -> bool:
        """False if the cache is off, or warned that it cannot take the entry."""
        p50_us = round(tuning.p50_us, 1)
        return knob_cache.record(self._on_card(), self._max_tokens, tuning.knobs, p50_us, source)

    def _on_card(self) -> knob_cache.Key:
        """Asking for the card's name takes time, which a layer without a cache is spared."""
        if self._gpu is None:
            return self._key
        return self._key._replace(device=_core.card_name(self._gpu))
