"""Converts weight packs between number formats, on the device that they are on."""

from __future__ import annotations

from typing import Any

from moe_ep import _core
from moe_ep.config import require_type
from moe_ep.core.torch_support import current_stream, require_torch, torch
from moe_ep.core.validation.weights import agreed
from moe_ep.weights import MoEWeightPack


def _convert(
    pack: MoEWeightPack, w13_order: str | None, **choices: Any
) -> tuple[MoEWeightPack, float]:
    """The result and its error. Without `choices`, it holds the values as float32."""

    def allocate(tensors: dict[str, tuple[str, list[int], str]]) -> MoEWeightPack:
        require_torch("Converting weights")
        empty = {
            field: torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for field, (dtype, shape, device) in tensors.items()
        }
        facts = {name: getattr(pack, name) for name in ("expert_ids", "w13_order", "formula")}
        return MoEWeightPack(**empty, **facts, format=choices.get("format"))

    require_type("pack", pack, MoEWeightPack)
    stream = current_stream(_core.gpu_of(pack))
    order = agreed("w13_order", w13_order, pack.w13_order)
    return _core.quantize(pack, choices, order, allocate, stream)


def quantize(
    pack: MoEWeightPack,
    format: str,
    *,
    w13_order: str | None = None,
    dtype: object = None,
    group_size: int | None = None,
    global_scale: bool | None = None,
) -> MoEWeightPack:
    """The values of a pack in any format, rounded to `format`, and a copy of its biases.

    The result is in checkpoint layout, with the pack's `expert_ids`, `w13_order` and `formula`.
    Its `quantization_error` says how far the values moved.

    Args:
        pack: Its `w13` has 2I rows, or I without a gate.
        format: "bf16", "fp8_block", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int4"
            or "int8".
        w13_order: The order of `w13`'s rows, if the pack does not name it and it is not "gate_up".
        dtype: For FP8 formats, `torch.float8_e4m3fn` (the default) or `torch.float8_e5m2`.
        group_size: For INT4, 32 (the default), 64 or 128. For INT8, 128 (the default) or 64.
        global_scale: For NVFP4, False leaves out the global scales, which keep the e4m3 scales of
            small weights from underflowing.
    """
    result, error = _convert(
        pack,
        w13_order,
        format=format,
        dtype=dtype,
        group_size=group_size,
        global_scale=global_scale,
    )
    object.__setattr__(result, "quantization_error", error)
    return result


def dequantize(pack: MoEWeightPack, *, w13_order: str | None = None) -> MoEWeightPack:
    """The values of a pack in any format, as float32, and a copy of its biases."""
    return _convert(pack, w13_order)[0]
