"""Converts weight packs between number formats, on the device that they are on."""

from __future__ import annotations

from functools import partial

from moe_ep import _core
from moe_ep.core.torch_support import current_stream, require_torch, torch
from moe_ep.core.validation.common import validate_pack
from moe_ep.weights import MoEWeightPack


def _allocate(tensors: list[tuple[str, list[int], str]], format: str | None) -> MoEWeightPack:
    require_torch("Converting weights")
    empty = (torch.empty(shape, dtype=getattr(torch, d), device=on) for d, shape, on in tensors)
    return MoEWeightPack(*empty, format=format)


def quantize(pack: MoEWeightPack, format: str, *, w13_order: str = "gate_up") -> MoEWeightPack:
    """Quantises bf16 or float32 weights to "fp8_block", or rounds them to "bf16".

    The result is in checkpoint layout, with the rows of `w13` in the order given.
    """
    validate_pack(pack)
    stream = current_stream(_core.gpu_of(pack))
    return _core.quantize(pack, format, w13_order, partial(_allocate, format=format), stream)


def dequantize(pack: MoEWeightPack, *, w13_order: str = "gate_up") -> MoEWeightPack:
    """The values of a pack in any format, as float32."""
    validate_pack(pack)
    stream = current_stream(_core.gpu_of(pack))
    return _core.dequantize(pack, w13_order, partial(_allocate, format=None), stream)
