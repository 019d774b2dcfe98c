"""Which of SGLang's MoE layers the kernels compute, in which format and with which formula."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_model

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import FP8_BLOCK, UnservedError, fp8_format
from moe_ep.integrations.sglang import integers
from moe_ep.integrations.sglang.settings import dispatches
from moe_ep.weights import Formula

MX_GROUP = 32

# SGLang's methods, and its schemes of compressed-tensors, whose parameters as loaded are a pack.
_FORMATS = {
    "UnquantizedFusedMoEMethod": "bf16",
    "Fp8MoEMethod": "fp8",
    "ModelOptFp8MoEMethod": "fp8",
    "CompressedTensorsW8A8Fp8MoE": "fp8",
    "Mxfp4MoEMethod": "mxfp4",
    "ModelOptNvFp4FusedMoEMethod": "nvfp4",
    "CompressedTensorsW4A16Nvfp4MoE": "nvfp4",
    "CompressedTensorsW4A4Nvfp4MoE": "nvfp4",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# These build a `FusedMoE`, and then give its parameters to kernels of their own.
_BYPASSING_MODELS = ("sglang.srt.models.beam", "sglang.srt.models.inkling")


def refusal(what: str, reason: object) -> MoEEpConfigError:
    return MoEEpConfigError(
        f"moe_ep cannot serve {what}: {reason}. Change that, or unset MOE_EP_SGLANG."
    )


def format_of(method: Any, experts: Any) -> tuple[str, int | None]:
    """The format of the weights that one of SGLang's methods or schemes serves.

    Beside it is the number of channels that share a scale, if we must keep those on one rank.
    """
    if (name := type(method).__name__) in integers.LAYOUTS:
        return integers.format_and_group(method, experts)
    if name not in _FORMATS:
        known = ", ".join([*_FORMATS, *integers.LAYOUTS])
        raise UnservedError(f"its method is {name}, and not one of {known}")
    config = getattr(method, "quant_config", None)
    is_mxfp8 = getattr(method, "use_mxfp8", False)
    is_quantized = _FORMATS[name] != "bf16" and getattr(
        config, "is_checkpoint_fp8_serialized", True
    )
    if not is_quantized and (is_mxfp8 or name == "ModelOptFp8MoEMethod"):
        kind = "MXFP8" if is_mxfp8 else "modelopt's FP8"
        raise UnservedError(f"{kind} needs a quantised checkpoint")
    if not getattr(config, "is_checkpoint_nvfp4_serialized", True):
        raise UnservedError("modelopt's NVFP4 needs a quantised checkpoint")
    if _FORMATS[name] == "bf16":
        integers.require_unquantized(experts)
    if not is_quantized and experts.params_dtype != torch.bfloat16:
        # float16 tokens are converted, but weights would be rounded.
        raise UnservedError(f"its weights are {experts.params_dtype}, so pass --dtype bfloat16")
    if _FORMATS[name] != "fp8":
        return _FORMATS[name], None
    if getattr(method, "is_fp4_expert", False):  # As in DeepSeek-V4.
        return "mxfp4", None
    if is_mxfp8:
        return "mxfp8", MX_GROUP
    weight_format = fp8_format(
        getattr(method, "weight_block_size", None), getattr(method, "weight_quant", None)
    )
    return weight_format, FP8_BLOCK[0] if weight_format == "fp8_block" else None


def formula_of(config: Any) -> tuple[Formula, str]:
    """What SGLang's Triton runner computes for a `MoeRunnerConfig`, and the order of w13's rows."""
    name, alpha, beta = config.activation, config.gemm1_alpha, config.gemm1_beta
    limit, clamp, order = config.gemm1_clamp_limit, None, "gate_up"
    match name, config.is_gated, alpha, beta, limit:
        case "silu", True, None, None, None:
            activation, clamp = "swiglu", config.swiglu_limit
        case "silu", True, 1.702, None | 1.0, int() | float():
            activation, clamp = "swiglu_oai", limit
            order = "interleaved" if config.gate_up_interleaved else order
        case "situ", True, None | 4.0, None, 25.0:
            activation = "situ"
        case "gelu_tanh", True, None, None, None:
            activation = "geglu"
        case "relu2", False, None, None, None:
            activation = "relu2"
        case _:
            raise UnservedError(
                f"no kernel computes its activation, {name!r} with is_gated={config.is_gated}, "
                f"gemm1_alpha={alpha}, gemm1_beta={beta} and gemm1_clamp_limit={limit}"
            )
    return Formula(activation, clamp, config.apply_router_weight_on_input), order


def require_experts(experts: Any) -> None:
    """Refuses the experts classes, and the uses of `FusedMoE`, that the plug-in does not serve."""
    kind = type(experts)
    if any(
        getattr(kind, name) is not getattr(FusedMoE, name)
        for name in ("forward", "forward_impl", "run_moe_core")
    ):
        raise UnservedError(f"{kind.__name__} has its own way to run the experts")
    if experts.params_dtype not in (torch.bfloat16, torch.float16):
        raise UnservedError(f"its dtype is {experts.params_dtype}, so pass --dtype bfloat16")
    if dispatches() and experts.reduce_results:
        raise UnservedError("the model sums it over the ranks, so leave --moe-a2a-backend out")
    if experts.moe_runner_config.no_combine:
        raise UnservedError("the model sums the experts' results itself")


def require_loaded(experts: Any, weight_format: str) -> None:
    """Most of SGLang's models skip compressed-tensors' MXFP4 without a word, and keep zeros."""
    if (
        weight_format == "mxfp4"
        and experts.quant_config.get_name() == "compressed_tensors"
        and get_model().load_format != "dummy"
        and not experts.w2_weight.any()
    ):
        raise refusal(experts.layer_name, "SGLang has not loaded this model's MXFP4 experts")


def require_model(model: Any, config: Any, *, is_whole: bool) -> None:
    """Refuses a model that would run its experts without us. A part of one may be dense."""
    modules = list(model.modules())
    counts = (getattr(config, name, None) for name in _EXPERT_COUNTS)
    has_experts = any(count not in (None, 0, 1) for count in counts) or hasattr(
        config, "ffn_config"
    )
    if any(type(module).__module__.startswith(_BYPASSING_MODELS) for module in modules) or (
        is_whole and has_experts and not any(isinstance(module, FusedMoE) for module in modules)
    ):
        raise refusal(type(model).__name__, "it runs its experts without SGLang's FusedMoE")
