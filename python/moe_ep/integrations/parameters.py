"""The parameters of an engine's experts, as a pack. vLLM and SGLang name them alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from moe_ep.checkpoint.integers import pack_nibbles, unpack_rows
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import Tensor
from moe_ep.weights import MoEWeightPack

PACKED = "moe_ep_packed"  # The parameter that holds packed experts, one in each row.
_ALIGNMENT = 256
_PARAMETERS = {
    "weight": "",
    "weight_packed": "",
    "qweight": "",
    "weight_scale": "_scale",
    "weight_scale_inv": "_scale",
    "scales": "_scale",
    "weight_scale_2": "_global_scale",
    "weight_global_scale": "_global_scale",
    "weight_zero_point": "_zero_point",
    "qzeros": "_zero_point",
    "bias": "_bias",
    "weight_bias": "_bias",
}
_FIELDS = {
    f"{matrix}_{theirs}": matrix + ours
    for matrix in ("w13", "w2")
    for theirs, ours in _PARAMETERS.items()
}


def pack_of(experts: Any) -> MoEWeightPack:
    """Views of the parameters that an engine's experts have now."""
    tensors = {}
    for name, parameter in experts._parameters.items():
        if name in _FIELDS and parameter is not None:
            tensor = parameter.data
            if tensor.ndim == 2 and "scale" in name:
                tensor = tensor.squeeze(1)  # [L, 1] without a gate.
            if tensor.dtype == torch.float16 and "bias" in name:
                tensor = tensor.float()
            # compressed-tensors divides by its global scale.
            tensors[_FIELDS[name]] = 1 / tensor if name.endswith("global_scale") else tensor
    return MoEWeightPack(**tensors)


def with_integers_in_order(pack: MoEWeightPack, weight_format: str, layout: str) -> MoEWeightPack:
    """INT4 or INT8 as a pack holds it.

    Args:
        layout: "compressed" for that of compressed-tensors, "awq", or "gptq" for the first one
            transposed, where all zero points are in the middle.
    """
    tensors = {}
    for name in "w13", "w2":
        codes, scales, zeros = (getattr(pack, name + end) for end in ("", "_scale", "_zero_point"))
        if layout != "compressed":
            codes, scales = codes.mT, scales.mT.contiguous()
            zeros = zeros.mT if layout == "awq" else None
        if layout == "awq":
            codes = _by_expert(lambda words: pack_nibbles(unpack_rows(words, 8, True)), codes)
        if weight_format == "int8" and codes.dtype == torch.int32:
            codes = (codes.contiguous().view(torch.uint8) ^ 128).view(torch.int8)
        tensors[name], tensors[f"{name}_scale"] = codes.contiguous(), scales
        if zeros is not None:
            zeros = unpack_rows(zeros, 8, layout == "awq")
        tensors[f"{name}_zero_point"] = zeros
    return replace(pack, **tensors)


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


def hand_over(
    experts: Any, layer: MoEEpMegaLayer, room: Tensor | None, *, to_host: bool = False
) -> Tensor:
    """Makes a new layer's packed weights the engine's, in `room` if that fits. Returns them."""
    facts = layer.describe()
    if room is None or room.nbytes != facts["packed_weight_bytes"]:
        room = torch.empty(facts["packed_weight_bytes"], dtype=torch.uint8, device=facts["device"])
    room = room.view(layer.placement.shape[1] + facts["shared_slots"], -1)
    release_sources(experts, room, to_host=to_host)
    layer.move_weights_into(room)
    return room


def release_sources(experts: Any, packed: Tensor, *, to_host: bool = False) -> None:
    """Puts `packed` in the place of the parameters that it came from: empties or moves them."""
    for parameter in _sources(experts):
        data = parameter.data
        parameter.data = data.to("cpu", copy=True) if to_host else data.new_empty(0)
    experts.register_parameter(PACKED, torch.nn.Parameter(packed, requires_grad=False))
    torch.cuda.empty_cache()  # The next layer packs outside torch's cache.


def _sources(experts: Any) -> list[Any]:
    return [x for name, x in experts._parameters.items() if name in _FIELDS and x is not None]


def _by_expert(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """For a conversion that takes several times its result's memory."""
    return torch.stack([convert(expert) for expert in tensor])
