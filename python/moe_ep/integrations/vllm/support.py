"""Which of vLLM's MoE layers the kernels compute, in which format and with which formula."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import (
    FORMATS_OF_VARYING_SIZE,
    IN_PLACE_FORMATS,
    UnservedError,
    fp8_format,
    integer_format,
)
from moe_ep.integrations.serving import asks_to_own
from moe_ep.integrations.vllm.settings import Options
from moe_ep.weights import Formula

# vLLM's methods whose parameters, as loaded, are a pack in checkpoint layout.
_FORMATS = {
    "UnquantizedFusedMoEMethod": "bf16",
    "Fp8MoEMethod": "fp8",
    "Fp8PerTensorOnlineMoEMethod": "fp8",
    "Fp8PerBlockOnlineMoEMethod": "fp8",
    "Fp8PtpcOnlineMoEMethod": "fp8_channel",
    "ModelOptFp8MoEMethod": "fp8",
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "ModelOptNvFp4FusedMoE": "nvfp4",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "CompressedTensorsW8A8Int8MoEMethod": "int8",
    "CompressedTensorsWNA16MoEMethod": "int",
    "AutoAWQMoEMethod": "int",
    "AutoGPTQMoEMethod": "int",
}
_INTEGER_LAYOUTS = {"AutoAWQMoEMethod": "awq", "AutoGPTQMoEMethod": "gptq"}
# vLLM's name, and ours with the order of w13 and the only constants that we compute it with.
_OAI = {"swiglu_alpha": (None, 1.702), "swiglu_beta": (None, 1.0)}
_SITU = {"activation_situ_beta": (4.0,), "activation_situ_linear_beta": (25.0,)}
_ACTIVATIONS: dict[str, tuple[str, str, Any]] = {
    "silu": ("swiglu", "gate_up", {"swiglu_alpha": (None, 1.0), "swiglu_beta": (None, 0.0)}),
    "gelu_tanh": ("geglu", "gate_up", {}),
    "relu2_no_mul": ("relu2", "gate_up", {}),
    "situ": ("situ", "gate_up", _SITU),
    "swigluoai": ("swiglu_oai", "interleaved", _OAI),
    "swigluoai_uninterleave": ("swiglu_oai", "gate_up", _OAI),
}


def format_of(method: Any) -> str:
    """The format of the weights that one of vLLM's methods serves."""
    if (name := type(method).__name__) not in _FORMATS:
        raise UnservedError(f"its method is {name}, and not one of {', '.join(_FORMATS)}")
    if getattr(method, "requantization_source", None) is not None:
        raise UnservedError("it is requantised from another quantised format")
    scheme = getattr(method, "weight_quant", None)  # That of compressed-tensors.
    if _FORMATS[name] == "fp8":
        return fp8_format(getattr(method, "weight_block_size", None), scheme)
    if _FORMATS[name] != "int":
        return _FORMATS[name]
    if scheme is not None and scheme.actorder in ("group", "dynamic"):
        raise UnservedError(f"its columns are reordered, with actorder={scheme.actorder}")
    bits = method.quant_config.weight_bits if scheme is None else scheme.num_bits
    group, has_zero_points = integer_scheme(method)
    return integer_format(bits, group, has_zero_points=has_zero_points)


def integer_scheme(method: Any) -> tuple[int | None, bool]:
    """The size of its groups of integers, if it has any, and whether they have zero points."""
    if _FORMATS[type(method).__name__] != "int":
        return None, False
    if (scheme := getattr(method, "weight_quant", None)) is None:
        return method.quant_config.group_size, integer_layout(method) == "awq"
    return scheme.group_size, not scheme.symmetric


def integer_layout(method: Any) -> str:
    return _INTEGER_LAYOUTS.get(type(method).__name__, "compressed")


def formula_of(experts: Any) -> tuple[Formula, str]:
    """What the experts compute, and the order of their gate and up rows."""
    if (name := experts.activation.value) not in _ACTIVATIONS:
        raise UnservedError(f"its activation is {name!r}, and not one of {', '.join(_ACTIVATIONS)}")
    activation, order, constants = _ACTIVATIONS[name]
    for field, allowed in constants.items():
        if (value := getattr(experts.moe_config, field)) not in allowed:
            raise UnservedError(f"its {field} is {value}, and not {allowed[-1]}")
    return Formula(activation, experts.swiglu_limit, experts.apply_router_weight_on_input), order


def dispatches(moe_config: Any) -> bool:
    """Whether tokens travel. Where every rank has every token, none needs to."""
    parallel = moe_config.moe_parallel_config
    return bool(parallel.use_ep and (parallel.dp_size > 1 or parallel.is_sequence_parallel))


def reads_in_place(weight_format: str, experts: Any, config: Any, options: Options) -> bool:
    """Packed weights decode faster. But trainers and offloaders use vLLM's parameters directly."""
    if not options.weights_in_place:
        can = weight_format in IN_PLACE_FORMATS and not asks_to_own(options.kernel)
        is_useful = uses_parameters(config) or _is_plain_gpt_oss(experts)
        return options.weights_in_place is None and can and is_useful
    # Options that contradict each other are a mistake, and no reason to leave a layer to vLLM.
    as_given = {
        "weight_format": (None, weight_format),
        "activation_format": ("auto", "fp8" if "fp8" in weight_format else "bf16"),
        "spare_slots": (0,),
    }
    for name, values in as_given.items():
        if (value := options.kernel.get(name)) not in (None, *values):
            raise MoEEpConfigError(
                f"{name}={value!r} needs packed weights, and weights_in_place is true, which reads "
                f"the model's {weight_format} experts as they are. Leave one of the two out."
            )
    if weight_format not in IN_PLACE_FORMATS:
        raise UnservedError(
            f"weights_in_place is true, which takes {', '.join(IN_PLACE_FORMATS)} weights, and "
            f"not its {weight_format}"
        )
    return True


def uses_parameters(config: Any) -> bool:
    """Whether these settings have vLLM or its user move or write the parameters directly."""
    model, offload = config.model_config, config.offload_config
    return bool(
        config.weight_transfer_config is not None
        or (model is not None and model.enable_sleep_mode)
        or config.load_config.load_format == "dummy"
        or offload.uva.cpu_offload_gb > 0
        or offload.prefetch.offload_group_size > 0
    )


def is_plain_linear(module: Any) -> bool:
    """Whether it only multiplies by its whole weight."""
    return (
        type(module).__name__ in ("GateLinear", "ReplicatedLinear")
        and type(module.quant_method).__name__ == "UnquantizedLinearMethod"
        and module.bias is None
    )


def _is_plain_gpt_oss(experts: Any) -> bool:
    """Packed layers reload layer by layer, which vLLM's loader of these checkpoints skips."""
    return type(experts).__name__ == "GptOssRoutedExperts" and experts.quant_config is None


def require_features(
    weight_format: str,
    experts: Any,
    config: Any,
    options: Options,
    *,
    in_place: bool,
    is_quantized: bool,
) -> None:
    """Refuses the settings, and the experts classes, that the plug-in does not serve."""
    moe, kind = experts.moe_config, type(experts)
    parallel, placement = moe.moe_parallel_config, experts.expert_placement_strategy
    # float16 tokens are converted. Weights that a checkpoint has in float16 would be rounded.
    dtypes = (torch.bfloat16, torch.float16) if is_quantized else (torch.bfloat16,)
    if parallel.enable_eplb:
        asked = options.kernel.get("weight_format")
        if options.kernel.get("spare_slots"):
            raise MoEEpConfigError(
                "spare_slots cannot be used with --enable-eplb, which places the replicas itself. "
                "Leave it out, and set num_redundant_experts in --eplb-config."
            )
        if asked in FORMATS_OF_VARYING_SIZE:
            raise MoEEpConfigError(
                f"EPLB cannot exchange experts with weight_format={asked!r}, whose size depends on "
                "their values. Leave that option or --enable-eplb out."
            )
    unsupported = {
        f"{kind.__name__}'s own way to run the experts": any(
            getattr(kind, name) is not getattr(RoutedExperts, name)
            for name in ("forward_modular", "forward_monolithic", "_get_quant_method")
        ),
        f"the dtype {moe.in_dtype}, in place of --dtype bfloat16,": moe.in_dtype not in dtypes,
        "LoRA": moe.is_lora_enabled,
        "dual-batch overlap": config.parallel_config.use_ubatching,
        "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
        "prefill context parallelism": parallel.pcp_size > 1,
        "fusing the shared experts": experts.expert_map_manager.num_fused_shared_experts > 0,
        f"EPLB with {weight_format} weights, whose size depends on their values,": (
            parallel.enable_eplb
            and (options.kernel.get("weight_format") or weight_format) in FORMATS_OF_VARYING_SIZE
        ),
        "packing unquantised gpt-oss, unless VLLM_RELOAD_MODE=layerwise,": (
            _is_plain_gpt_oss(experts) and direct_reload_enabled() and not in_place
        ),
        f"the expert placement {placement!r}": dispatches(moe) and placement != "linear",
    }
    for feature, is_asked in unsupported.items():
        if is_asked:
            raise UnservedError(f"{feature} is not available")
    if dispatches(moe) and (lacking := -moe.num_experts % parallel.ep_size):
        redundant = moe.num_experts - moe.num_logical_experts + lacking
        raise UnservedError(
            f"its {moe.num_experts} experts do not divide among the {parallel.ep_size} ranks of "
            "data times tensor parallelism (they would with --enable-eplb --eplb-config "
            f"""'{{"num_redundant_experts": {redundant}}}')"""
        )
