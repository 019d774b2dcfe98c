"""One rank's experts in the fused kernel's layout, and the launch that reads them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from moe_ep import _core
from moe_ep.algo_knobs import NO_MASKING, FleetAlgoKnobFaultTolerance
from moe_ep.backends.mega.tuning import CacheEntry, Search, Tuning, given_knobs
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.arrays import integers_of, launch_and_wait, new_output
from moe_ep.core.caller import warn_caller
from moe_ep.core.calls import (
    MAX_TOP_K,
    TOKEN_ALIGNMENT,
    choose_gpu,
    dense,
    on_stream,
    refuse_oversize,
    rendezvous_timeout,
)
from moe_ep.core.comm.member import Member
from moe_ep.core.torch_support import TorchTensor, current_stream
from moe_ep.core.validation.weights import settle
from moe_ep.errors import MoEEpConfigError
from moe_ep.options import AutoMegaMoeConfig
from moe_ep.tensors import EXTRAS, MoEEpTensors, Tensor, TensorsWithRouter, TensorsWithWeights
from moe_ep.weights import MoEWeightPack


class LayerOptions(NamedTuple):
    """What a layer's `MegaConfig` and fleet knobs add to the config of its kernel."""

    fault_tolerance: FleetAlgoKnobFaultTolerance = NO_MASKING
    capacity: int | None = None
    weights_in_place: bool = False
    shared_expert: MoEWeightPack | None = None


def construction_timeout(config: object) -> float:
    """Takes any `config`: a rank with a bad one must still reach its peers to tell them."""
    default = getattr(config, "timeout_s", AutoMegaMoeConfig.timeout_s)
    return rendezvous_timeout(getattr(config, "init_timeout_s", default))


def tell_peers(bootstrap: BootstrapConfig, config: object, reason: str) -> None:
    """Takes the place of this rank's `PackedExperts`, so that the others raise and do not wait."""
    Member(bootstrap, construction_timeout(config)).tell_peers(reason)


@contextmanager
def telling_peers(bootstrap: BootstrapConfig, config: object) -> Iterator[None]:
    """Does so for an error in this context."""
    try:
        yield
    except Exception as error:
        tell_peers(bootstrap, config, str(error))
        raise


def can_read_in_place(
    bootstrap: BootstrapConfig,
    fleet_params: FleetParams,
    weights: MoEWeightPack,
    options: AutoMegaMoeConfig,
) -> bool:
    """Asks the core, by preparing a layer that never connects."""
    try:
        stream = current_stream(choose_gpu(bootstrap, weights))
        alone = _core.Bootstrap().for_rank(bootstrap, stream, construction_timeout(options))
        options = settle(options, weights)
        _core.MegaLayer(alone, fleet_params, weights, options, False, weights_in_place=True)
    except MoEEpConfigError:
        return False
    return True


class PackedExperts:
    """Holds the core's layer. Building one is collective, and a failure reaches every rank."""

    cache: CacheEntry
    _must_tune: bool

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        weights: MoEWeightPack,
        options: AutoMegaMoeConfig,
        timeout_s: float,
        layer: LayerOptions = LayerOptions(),  # noqa: B008
    ) -> None:
        options = settle(options, weights)
        self.usual_order = options.w13_order or "gate_up"  # Of a later pack that names none.
        member = self.member = Member(bootstrap, timeout_s)
        member.fault_tolerance = layer.fault_tolerance
        with member.telling_peers():
            member.settle_on(choose_gpu(bootstrap, weights))
            place = member.place()
            if layer.shared_expert is not None:  # The core's top_k counts the routes to it.
                rank = bootstrap.rank, bootstrap.world_size, layer.capacity
                routed = fleet_params, weights, replace(options, top_k=1)
                pieces = _core.shared_expert_slots(*rank, *routed, layer.shared_expert)
                if options.top_k + pieces > MAX_TOP_K:
                    raise MoEEpConfigError(
                        f"top_k is {options.top_k}, and shared_expert takes {pieces} more routes, "
                        f"but a token has at most {MAX_TOP_K}; give the shared expert a layer of "
                        "its own, with one rank."
                    )
                options = replace(options, top_k=options.top_k + pieces)
        self._fleet_params, self._options = fleet_params, options
        self.gpu, self._must_connect = member.gpu, not member.can_join
        choices = bool(layer.fault_tolerance.enabled), layer.capacity, layer.weights_in_place
        self.core = _core.MegaLayer(
            place, fleet_params, weights, options, member.can_join, *choices, layer.shared_expert
        )
        if warning := self.core.describe()["warning"]:
            warn_caller(warning)
        self._choose_knobs()
        if self._must_connect:
            member.defer(self._connect)
        else:
            member.core = self.core

    def update_topology(self, bootstrap: BootstrapConfig, capacity: int | None) -> list[int]:
        """Collective in the new group. Returns the slots that lack their weights."""
        member = Member(bootstrap, self.member.timeout_s)
        member.settle_on(self.gpu)
        self.member.await_own_stream()
        missing = self.core.update_topology(member.rendezvous(), capacity)
        member.core, member.fault_tolerance = self.core, self.member.fault_tolerance
        self.member, self._must_connect = member, False
        self._choose_knobs()
        return missing

    def launch(self, t: MoEEpTensors, y: Tensor | None = None) -> Tensor:
        """Fills `y` or a new tensor, on the bootstrap's stream or else torch's. Collective."""
        if not (t.recv_count is t.num_tokens_per_expert is None):
            name = "num_tokens_per_expert" if t.recv_count is None else "recv_count"
            raise MoEEpConfigError(
                f"{name} is given, which is not available on the mega path; leave it out."
            )
        own, fleet, current = self.member.own_stream, self._fleet_params, current_stream(self.gpu)
        if y is None:
            if not isinstance(t.hidden_states, TorchTensor):
                with on_stream(own, self.gpu):
                    return launch_and_wait(self.launch, t, int(fleet.token_hidden_size), own)
            if own and own != current:
                with on_stream(own, self.gpu):
                    return self.launch(t, new_output(t, fleet))
            y = new_output(t, fleet)
        if self._must_connect:
            self.member.connect_deferred(t.hidden_states, "hidden_states")
        if self._must_tune and (found := self.tune(t, y, Search())):
            self._must_tune = False
            if self.member.bootstrap.rank == 0:
                self.cache.write(found, "auto")
        stream = own or current
        x, ids, weights, extras = t.hidden_states, t.topk_ids, t.topk_weights, None
        if not (t.scales is t.fc1_alpha is t.fc2_alpha is t.fc1_norm_const is None):
            extras = replace(t, **{name: dense(getattr(t, name)) for name in EXTRAS})
        elif type(t) is TensorsWithWeights or type(t) is TensorsWithRouter:
            extras = t
        elif self.core.forward_in_place(x, ids, weights, y, stream):
            return y
        refuse_oversize(t, fleet)
        self.core.forward(dense(x, TOKEN_ALIGNMENT), dense(ids), dense(weights), y, stream, extras)
        return y

    def tune(self, t: MoEEpTensors, y: Tensor, search: Search) -> Tuning | None:
        """Keeps the knobs that run `t` fastest. Collective. None if no rank has tokens."""
        others = {name: dense(getattr(t, name)) for name in ("topk_ids", "topk_weights", *EXTRAS)}
        t = replace(t, hidden_states=dense(t.hidden_states, TOKEN_ALIGNMENT), **others)
        found = self.core.tune(self.member.rendezvous(), t, y, self.member.stream, search)
        return None if found is None else Tuning(*found)

    def check(self) -> None:
        """Waits for queued calls, and raises what the device recorded."""
        self.core.check(self.member.stream)

    def destroy(self) -> None:
        """Waits for queued calls and frees the memory. Repeatable."""
        self._must_connect = False
        self.core.destroy()

    def set_placement(self, placement: Tensor) -> None:
        """Collective. If one rank's placement is bad, every rank raises."""
        rendezvous = self.member.rendezvous()
        with self.member.telling_peers():
            rows = integers_of(placement, "placement", (2,))
            if any(abs(expert) >= 2**31 for row in rows for expert in row):
                raise MoEEpConfigError("placement holds a value past int32; pass experts' ids.")
            arithmetic = getattr(self._options, "arithmetic", None)
            for name in EXTRAS:
                if getattr(arithmetic, name, None) is not None:
                    raise MoEEpConfigError(
                        f"{name} is given in the config, for experts that set_placement would "
                        "move; pass it with each call instead, or build a new layer."
                    )
        self.member.await_own_stream()
        self.core.set_placement(rendezvous, rows)

    def _choose_knobs(self) -> None:
        options, ranks = self._options, self.member.bootstrap.world_size
        self.cache = CacheEntry(self.core.describe(), self.gpu, ranks, self._fleet_params, options)
        self._must_tune = options.knobs == "auto"
        if isinstance(options.knobs, dict):
            self.core.set_knobs(given_knobs(options.knobs))
        elif options.knobs is None:
            self.core.set_knobs(self.cache.read())

    def _connect(self, gpu: int | None) -> None:
        if self._must_connect:
            self.core.connect(self.member.rendezvous())
            self.member.core, self._must_connect = self.core, False
