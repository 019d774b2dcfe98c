"""What the frameworks' adapters share."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from dataclasses import fields, replace
from typing import Any

import torch

from moe_ep import _core
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.validation.weights import settle
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.graphs import WatchedLayer
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

# With one of these, a layer holds weights that are not the framework's.
_OWNING_OPTIONS = ("weight_format", "activation_format", "spare_slots")
_MODELS_OWN = (
    "top_k",
    "intermediate_size",
    "activation",
    "clamp",
    "apply_weight_on_input",
    "w13_order",
)


def check_options(
    options: Iterable[str], others: Iterable[str] = (), *, without: Collection[str] = ()
) -> None:
    """Refuses a name that is neither a field of `AutoMegaMoeConfig` nor one of `others`."""
    known = [*(x.name for x in fields(AutoMegaMoeConfig) if x.name not in without), *others]
    for name in options:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            remedy = f"did you mean {nearest[0]!r}?" if nearest else f"use {', '.join(known)}."
            raise MoEEpConfigError(f"moe_ep has no option {name!r}; {remedy}")


def check_engine_options(options: Collection[str], others: Iterable[str]) -> None:
    """As `check_options`, for a layer whose sizes and formula are those of an engine's model."""
    for name in _MODELS_OWN:
        if name in options:
            raise MoEEpConfigError(
                f"{name} is not an option of the plug-in, since the model decides it; leave it "
                "out. To change the model, edit its config.json."
            )
    check_options(options, others, without=_MODELS_OWN)


def check_switches(switches: dict[str, Any]) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise MoEEpConfigError(f"{name} is {value!r}; pass true or false.")


def asks_to_own(options: dict[str, Any]) -> bool:
    """Whether these options need a layer that holds its own, converted weights."""
    return any(
        options.get(name) not in (None, getattr(AutoMegaMoeConfig, name))
        for name in _OWNING_OPTIONS
    )


def build_layer(
    bootstrap: BootstrapConfig,
    max_tokens: int,
    top_k: int,
    pack: MoEWeightPack,
    options: dict[str, Any],
    *,
    in_place: bool,
    shared: MoEWeightPack | None = None,
) -> WatchedLayer:
    """A layer of the pack's sizes and formula, whose errors surface under graph replay too."""
    local_experts, hidden_size = pack.w2.shape[:2]
    kernel = _kernel_for(pack, top_k, options)
    sizes = FleetParams(local_experts * bootstrap.world_size, max_tokens, hidden_size)
    config = MegaConfig(kernel, weights_in_place=in_place, shared_expert=shared)
    return WatchedLayer(bootstrap, sizes, pack, config)


def shared_slots(
    top_k: int, pack: MoEWeightPack, options: dict[str, Any], shared: MoEWeightPack
) -> int:
    """The pieces in which a packed layer would run this shared expert, or 0 if it would not."""
    local_experts, hidden_size = pack.w2.shape[:2]
    pack, sizes = replace(pack, expert_ids=None), FleetParams(local_experts, 1, hidden_size)
    kernel = settle(_kernel_for(pack, top_k, options), pack)
    return _core.shared_expert_slots(0, 1, None, sizes, pack, kernel, shared)


def packed_shape(pack: MoEWeightPack, options: dict[str, Any]) -> tuple[int, int]:
    """The slots and the bytes of each, of the layer that `build_layer` would pack."""
    local_experts, hidden_size = pack.w2.shape[:2]
    kernel = settle(_kernel_for(pack, 1, options), pack)
    sizes = FleetParams(local_experts, 1, hidden_size)
    expert_bytes = _core.packed_expert_bytes(sizes, pack, kernel)  # This checks the options too.
    return local_experts + kernel.spare_slots, expert_bytes


def _kernel_for(pack: MoEWeightPack, top_k: int, options: dict[str, Any]) -> AutoMegaMoeConfig:
    assert pack.formula is not None
    width = pack.w13.shape[1] // (1 if pack.formula.activation == "relu2" else 2)
    return replace(AutoMegaMoeConfig(width, top_k), **options)


def forward_in_pieces(
    layer: MoEEpMegaLayer, t: MoEEpTensors, weights: MoEWeightPack | None, piece: int | None
) -> Tensor:
    """The layer's result, from calls on at most `piece` tokens each. None makes one call."""
    if piece is None or t.hidden_states.shape[0] <= piece:
        return layer.forward(t, weights=weights)
    pieces = (x.split(piece) for x in (t.hidden_states, t.topk_ids, t.topk_weights))
    parts = zip(*pieces, strict=True)
    return torch.cat([layer.forward(MoEEpTensors(*part), weights=weights) for part in parts])


def padding_for(width: int, has_gate: bool) -> int:
    """The zero channels that experts of this width need, for a GPU to read them in place."""
    # Without a gate, a slab of 256 channels that is over half full takes them 64 at a time.
    return -width % (64 if not has_gate and width % 256 > 128 else 32)


def with_zeros(tensor: Tensor, axis: int, count: int) -> Tensor:
    """A contiguous copy, longer by `count` zeros along `axis`."""
    shape = list(tensor.shape)
    shape[axis] += count
    padded = tensor.new_zeros(shape)
    padded.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
    return padded
