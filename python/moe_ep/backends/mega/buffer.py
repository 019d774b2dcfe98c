"""The workspace of the built-in mega kernels, as Python sees it. The core pools the rest."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from moe_ep import _core
from moe_ep.backends.mega.packed import (
    LayerOptions,
    PackedExperts,
    can_read_in_place,
    construction_timeout,
    telling_peers,
)
from moe_ep.backends.mega.pairs import labels_of, pack_of_pairs
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core import arrays
from moe_ep.core.caller import warn_caller
from moe_ep.core.calls import await_current_stream, on_stream
from moe_ep.core.custom_op import with_weights
from moe_ep.core.torch_support import HAVE_TORCH, TorchTensor, torch
from moe_ep.core.validation.weights import with_order
from moe_ep.errors import MoEEpConfigError, MoEEpRoutingError, MoEEpTransportError
from moe_ep.options import AutoMegaMoeConfig
from moe_ep.tensors import EXTRAS, MoEEpTensors, Tensor

_USE_A_LAYER = (
    "This kernel cannot read these weights in place, so every call packs them again, in case they "
    "have changed. To pack them once, pass them to a layer as MegaConfig.transformed_weights."
)


@dataclass
class _Runner:
    """The core's layer for one set of weights. It lasts as long as their tensors."""

    experts: PackedExperts
    options: AutoMegaMoeConfig
    in_place: bool
    in_key: object  # Held, so that no other object takes one of their ids.
    watchers: list[weakref.ref[Any]] = field(default_factory=list)


class SymmBuffer:
    """Room for a result, and the core's layer for each set of weights that has run through it."""

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        gpu: int | None,
        *,
        with_output: bool,
    ) -> None:
        self._bootstrap, self._fleet_params = bootstrap, fleet_params
        self._runners: dict[Hashable, _Runner] = {}
        self._turn, self._has_warned = threading.RLock(), False
        self._output = None
        if with_output and HAVE_TORCH:
            shape = fleet_params.max_tokens_per_rank, fleet_params.token_hidden_size
            self._output = arrays.empty_matrix("bfloat16", *shape, gpu)

    def view_for(self, t: MoEEpTensors) -> tuple[MoEEpTensors, Tensor]:
        """The batch, moved out of the way if it is the last result, and rows for its own result."""
        if self._output is None:
            raise MoEEpConfigError("The output is None, but this kernel has no view; pass one.")
        x = t.hidden_states
        if x.untyped_storage().data_ptr() == self._output.data_ptr():
            t = replace(t, hidden_states=x.clone())
        return t, self._output[: len(x) if x.ndim else 0]

    def run(
        self,
        pairs: Any,
        config: Any,
        resolve: Callable[[Any], AutoMegaMoeConfig],
        t: MoEEpTensors,
        y: Tensor,
    ) -> None:
        """Fills `y` from the values that a preprocessor's result and `config` hold now. Collective.

        Nothing shows for certain that a tensor has changed. So the kernel reads the weights in
        place where it can, and otherwise they are packed for every call.
        """
        tensors = [x for x in _leaves(pairs) if x is not None]
        settings = tuple(map(_identity, vars(config).values()))
        key = tuple(map(id, tensors)), settings, _facts(pairs)
        with self._turn:
            if is_new := (runner := self._runners.get(key)) is None:
                runners = self._runners
                runner = runners[key] = self._build(pairs, config, resolve)
                runner.watchers = [
                    weakref.ref(x, lambda _: runners.pop(key, None)) for x in tensors
                ]
            assert runner is not None
            member = runner.experts.member
            try:
                if runner.in_place:
                    hidden_size = self._fleet_params.token_hidden_size
                    t = with_weights(t, pack_of_pairs(pairs, runner.options, hidden_size))
                elif not is_new:
                    self._pack_again(runner, pairs)
                with on_stream(member.stream, member.gpu):
                    runner.experts.launch(_with_factors(t, config, member.gpu), y)
            except (MoEEpRoutingError, MoEEpTransportError):
                raise
            except Exception:
                if member.core:
                    runner.experts.core.count_refusal(member.stream)
                raise

    def check(self) -> None:
        """Waits for the queued calls, and raises what the device recorded."""
        for runner in list(self._runners.values()):
            runner.experts.check()

    def destroy(self) -> None:
        """Waits for queued calls and frees the memory. Not collective; repeatable."""
        with ExitStack() as last:  # Each is destroyed, even if one raises a recorded error.
            while self._runners:
                last.callback(self._runners.popitem()[1].experts.destroy)
        self._output = None

    def _build(
        self, pairs: Any, config: Any, resolve: Callable[[Any], AutoMegaMoeConfig]
    ) -> _Runner:
        with telling_peers(self._bootstrap, config):
            options = resolve(config)
            pack = pack_of_pairs(pairs, options, self._fleet_params.token_hidden_size)
        arguments = self._bootstrap, self._fleet_params, pack, options
        in_place = can_read_in_place(*arguments)
        experts = PackedExperts(
            *arguments, construction_timeout(config), LayerOptions(weights_in_place=in_place)
        )
        return _Runner(experts, options, in_place, list(vars(config).values()))

    def _pack_again(self, runner: _Runner, pairs: Any) -> None:
        experts, fleet = runner.experts, self._fleet_params
        if experts.gpu is not None and HAVE_TORCH and torch.cuda.is_current_stream_capturing():
            raise MoEEpConfigError(f"The call cannot be captured in a CUDA graph. {_USE_A_LAYER}")
        if not self._has_warned:
            self._has_warned = True
            warn_caller(_USE_A_LAYER)
        local_experts = fleet.num_experts // self._bootstrap.world_size
        pack = pack_of_pairs(pairs, runner.options, fleet.token_hidden_size, local_experts)
        await_current_stream(_core.gpu_of(pack))
        experts.core.update_weights(
            with_order(pack, experts.usual_order), None, experts.member.stream
        )


def _with_factors(t: MoEEpTensors, config: Any, gpu: int | None) -> MoEEpTensors:
    """The batch with the config's tensors, of which the core would otherwise use its own copies."""
    for name in EXTRAS:
        if getattr(t, name) is None and (factors := getattr(config, name, None)) is not None:
            if isinstance(factors, TorchTensor):
                factors = factors.to("cpu" if gpu is None else gpu)
            t = replace(t, **{name: factors})
    return t


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _facts(pairs: Any) -> Hashable:
    labels = labels_of(pairs)
    return labels and (labels.expert_ids, labels.w13_order, labels.formula)


def _identity(value: Any) -> Hashable:
    return id(value) if hasattr(value, "__dlpack__") else f"{type(value)} {value!r}"
