"""What the plug-ins of vLLM and SGLang share. The two engines name their parameters alike."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import Tensor
from moe_ep.weights import MoEWeightPack

FP8_BLOCK = [128, 128]
IN_PLACE_FORMATS = ("bf16", "fp8_block", "fp8_tensor")
# Ranks compile minutes apart. Still we give up before the engine, so that the error names the rank.
SHARE_OF_TIMEOUT = 0.8
PACKED = "moe_ep_packed"  # The parameter that holds packed experts, one in each row.

_ALIGNMENT = 256
_PARAMETERS = {
    "weight": "",
    "weight_packed": "",
    "weight_scale": "_scale",
    "weight_scale_inv": "_scale",
    "weight_scale_2": "_global_scale",
    "weight_global_scale": "_global_scale",
    "bias": "_bias",
    "weight_bias": "_bias",
}
_FIELDS = {
    f"{matrix}_{theirs}": matrix + ours
    for matrix in ("w13", "w2")
    for theirs, ours in _PARAMETERS.items()
}


class UnservedError(MoEEpConfigError):
    """The reason why a layer cannot be served, as a clause."""


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise MoEEpConfigError(f"{variable} is {value!r}; set it to 1 or 0, or unset it.")
    return value == "1"


def fp8_format(block: Sequence[int] | None, scheme: Any) -> str:
    """The format of FP8 weights. `scheme` is that of compressed-tensors, or None."""
    if scheme is not None and scheme.strategy == "channel":
        raise UnservedError(
            "its FP8 weights have a scale for each channel, not for each block or matrix"
        )
    if block is None:
        return "fp8_tensor"
    if list(block) != FP8_BLOCK:
        raise UnservedError(f"its FP8 blocks are {block}, and not {FP8_BLOCK}")
    return "fp8_block"


def pack_of(experts: Any) -> MoEWeightPack:
    """Views of the parameters that an engine's experts have now."""
    tensors = {}
    for name, parameter in experts._parameters.items():
        if name in _FIELDS and parameter is not None:
            tensor = parameter.data
            if tensor.ndim == 2 and "scale" in name:
                tensor = tensor.squeeze(1)  # [L, 1] without a gate.
            # compressed-tensors divides by its global scale.
            tensors[_FIELDS[name]] = 1 / tensor if name.endswith("global_scale") else tensor
    return MoEWeightPack(**tensors)


def make_room(experts: Any, shape: tuple[int, int]) -> Tensor:
    """Memory for the packed weights. Until they are packed, it holds the parameters that fit.

    The pools that let an engine sleep free nothing while it loads, and would keep both copies.
    """
    parameters = sorted(_sources(experts), key=lambda parameter: -parameter.nbytes)
    room = parameters[0].new_empty(shape, dtype=torch.uint8)
    free = room.view(-1)
    for parameter in parameters:
        if (size := parameter.nbytes) <= len(free):
            place = free[:size].view(parameter.dtype).view(parameter.shape)
            parameter.data, free = place.copy_(parameter.data), free[size + -size % _ALIGNMENT :]
    return room


def release_weights(experts: Any, room: Tensor, *, to_host: bool = False) -> None:
    """Puts `room` in the place of the parameters that are packed: empties them, or moves them."""
    for parameter in _sources(experts):
        data = parameter.data
        parameter.data = data.to("cpu", copy=True) if to_host else data.new_empty(0)
    experts.register_parameter(PACKED, torch.nn.Parameter(room, requires_grad=False))
    torch.cuda.empty_cache()  # The next layer packs outside torch's cache.


def _sources(experts: Any) -> list[Any]:
    return [x for name, x in experts._parameters.items() if name in _FIELDS and x is not None]


def summarize(engine: str, methods: Iterable[Any], layer_count: int) -> list[str]:
    """The clauses of the log's line."""
    kernels: Counter[str] = Counter()
    for method in methods:
        facts = method.layer.describe()
        how = f"on {engine}'s weights in place" if method.in_place else "on packed weights"
        kernels[f"{facts['kernel']} ({facts['weight_format']}) {how}"] += 1
    clauses = [f"moe_ep serves {kernels.total()} of {layer_count} MoE layers"]
    return clauses + [f"{count} with {kernel}" for kernel, count in kernels.items()]
