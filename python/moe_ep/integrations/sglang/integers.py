"""How SGLang holds the integer weights of each quantiser, as it loads them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.quantization.awq.awq import AWQConfig, is_layer_skipped_awq
from sglang.srt.layers.quantization.utils import get_dynamic_override

from moe_ep.integrations.engines import UnservedError, integer_format
from moe_ep.integrations.parameters import with_integers_in_order
from moe_ep.weights import MoEWeightPack

# SGLang's methods and schemes. "transposed" is compressed-tensors' layout with its axes swapped,
# "bytes" is that layout in uint8, and "signed" has nibbles in two's complement.
LAYOUTS = {
    "AWQMoEScheme": "awq",
    "GPTQMarlinMoEMethod": "gptq",
    "MoeWNA16Method": "bytes",  # For AWQ at widths that Marlin lacks, and --quantization moe_wna16.
    "CompressedTensorsWNA16TritonMoE": "transposed",
    "W4AFp8MoEMethod": "signed",
    "W8A8Int8MoEMethod": "compressed",
}
_SMALLEST_GROUP = 32


def format_and_group(method: Any, experts: Any) -> tuple[str, int]:
    """The format, and the channels that a rank's width must be a multiple of."""
    if experts.with_bias or not experts.moe_runner_config.is_gated:
        raise UnservedError("SGLang loads integer weights only for experts with a gate and no bias")
    layout, config = LAYOUTS[type(method).__name__], method.quant_config
    group, has_zero_points = scheme_of(method)
    if layout == "compressed":
        return "int8", _SMALLEST_GROUP
    if layout == "signed":
        return "int4", config.group_size
    if layout == "transposed":
        if (
            method.actorder == "group"
        ):  # Recent releases of compressed-tensors refuse it themselves.
            raise UnservedError("its columns are reordered, with actorder=group")
        bits = method.num_bits
    else:
        bits = config.weight_bits
        if not has_zero_points:
            _require_gptq(config if layout == "gptq" else config._get_gptq_config(), experts)
        if layout != "gptq" and group == -1:
            raise UnservedError(f"{type(method).__name__} cannot load a group_size of -1")
    weight_format = integer_format(bits, group, has_zero_points=has_zero_points)
    if layout != "bytes":
        return weight_format, max(group or 0, _SMALLEST_GROUP)
    # This method halves the groups until they divide a rank's width, and cannot pad it.
    width, unit = experts.intermediate_size_per_partition, 8 * bits
    if width % unit:
        raise UnservedError(
            f"its width on a rank, {width}, is no multiple of {unit}, so add --ep-size"
        )
    return weight_format, unit


def scheme_of(method: Any) -> tuple[int | None, bool]:
    """The size of its groups of integers, if it has any, and whether they have zero points."""
    if (layout := LAYOUTS.get(type(method).__name__)) in (None, "compressed"):
        return None, False
    if layout == "transposed":
        return method.group_size, not method.sym
    config = method.quant_config
    return config.group_size, getattr(config, "linear_quant_method", layout) == "awq"


def _require_gptq(config: Any, experts: Any) -> None:
    if config.desc_act and config.group_size != -1:
        raise UnservedError("its columns are reordered, with desc_act=true")
    if not getattr(config, "is_sym", False):
        raise UnservedError("its GPTQ weights are not symmetric")
    loaded_as = {"bits": config.weight_bits, "group_size": config.group_size, "sym": True}
    for matrix in "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3":
        rule = get_dynamic_override(config, f"{experts.layer_name}.0.{matrix}")
        if rule is False or (
            rule and (rule.get("desc_act") or loaded_as | rule != rule | loaded_as)
        ):
            raise UnservedError('"dynamic" in its config sets it apart, which SGLang would ignore')


def require_unquantized(experts: Any) -> None:
    """Plain AWQ has no method for experts, and would leave them as they were allocated."""
    config = experts.quant_config
    if type(config) is AWQConfig and not is_layer_skipped_awq(
        experts.layer_name,
        modules_to_not_convert=config.modules_to_not_convert,
        quant_config=config,
    ):
        raise UnservedError(
            "SGLang loads AWQ's experts only as awq_marlin, which it picks for 4 bits with zero "
            "points if you leave --quantization out"
        )


def transpose_zero_points(experts: Any) -> None:
    """SGLang transposes compressed-tensors' codes and scales as it loads them, but not these."""
    for name in "w13_weight_zero_point", "w2_weight_zero_point":
        if (parameter := getattr(experts, name, None)) is not None:
            parameter.weight_loader = partial(_load_transposed, parameter.weight_loader)


def _load_transposed(load: Any, parameter: Any, weight: Any, *more: Any, **keywords: Any) -> Any:
    return load(parameter, weight.mT, *more, **keywords)


def in_order(pack: MoEWeightPack, weight_format: str, layout: str) -> MoEWeightPack:
    """The parameters of one of `LAYOUTS`, as a pack holds them."""
    if layout == "signed":
        w13, w2 = ((x.view(torch.uint8) ^ 0x88).view(torch.int32) for x in (pack.w13, pack.w2))
        return replace(pack, w13=w13, w2=w2)
    if layout not in ("transposed", "bytes"):
        return with_integers_in_order(pack, weight_format, layout)
    tensors: dict[str, Any] = {}
    for name in "w13", "w2":
        codes, scales, zeros = (getattr(pack, name + end) for end in ("", "_scale", "_zero_point"))
        if layout == "transposed":
            codes, scales = codes.mT, scales.mT.contiguous()
            zeros = None if zeros is None else zeros.mT
        else:
            codes = codes.view(torch.int32)
            zeros = zeros if zeros is not None and zeros.numel() else None  # GPTQ's are empty.
        tensors |= {name: codes, f"{name}_scale": scales, f"{name}_zero_point": zeros}
    return with_integers_in_order(replace(pack, **tensors), weight_format, "compressed")
