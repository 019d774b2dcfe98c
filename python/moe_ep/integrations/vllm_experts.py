"""vLLM's `RoutedExperts`, computed by a mega layer. vLLM still loads the weights and routes.

A result is this rank's part of a sum over the tensor-parallel group, as vLLM's own are.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.serving import forward_in_pieces
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

_logger = init_logger(f"vllm.{__name__}")

# The methods whose parameters, as loaded, are a pack in checkpoint layout.
_FORMATS = {
    "UnquantizedFusedMoEMethod": "bf16",
    "Fp8MoEMethod": None,
    "GptOssMxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "ModelOptNvFp4FusedMoE": "nvfp4",
}
_PARAMETERS = {
    "weight": "",
    "weight_scale": "_scale",
    "weight_scale_inv": "_scale",
    "weight_scale_2": "_global_scale",
    "bias": "_bias",
}
# vLLM's name, and ours with the order of w13 and the only constants that we compute it with.
_OAI = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0}
_ACTIVATIONS: dict[str, tuple[str, str, dict[str, float]]] = {
    "silu": ("swiglu", "gate_up", {"swiglu_alpha": 1.0, "swiglu_beta": 0.0}),
    "gelu_tanh": ("geglu", "gate_up", {}),
    "relu2_no_mul": ("relu2", "gate_up", {}),
    "swigluoai": ("swiglu_oai", "interleaved", _OAI),
    "swigluoai_uninterleave": ("swiglu_oai", "gate_up", _OAI),
}
_TIMEOUT_S = 600.0  # Ranks load and compile minutes apart.
_MX_BLOCK = 32


class _Serving(FusedMoEMethodBase):
    """Takes over one of vLLM's methods, but for its way of making and loading parameters."""

    _layer: MoEEpMegaLayer | None = None

    is_monolithic = supports_eplb = supports_pre_processed_weights = False
    skip_forward_padding = has_unpadded_output = accepts_quantized_input = False

    def plan(self, experts: Any, weight_format: str | None) -> None:
        config, parallel = get_current_vllm_config(), self.moe.moe_parallel_config
        # Where every rank has every token, nothing needs to travel.
        dispatches = parallel.use_ep and (parallel.dp_size > 1 or parallel.is_sequence_parallel)
        self._dispatches, self._format = bool(dispatches), weight_format
        self._options = {"timeout_s": _TIMEOUT_S, **_activation_of(experts)}
        self._options |= dict(config.additional_config).get("moe_ep", {})
        placement = experts.expert_placement_strategy
        unsupported = {
            f"The dtype {self.moe.in_dtype}": self.moe.in_dtype != torch.bfloat16,
            "LoRA": self.moe.is_lora_enabled,
            "Dual-batch overlap": config.parallel_config.use_ubatching,
            "Prefill context parallelism": parallel.pcp_size > 1,
            f"The expert placement {placement!r}": dispatches and placement != "linear",
        }
        for feature, is_asked in unsupported.items():
            if is_asked:
                raise _refusal(f"{feature} is not available")

    @property
    def supports_internal_mk(self) -> bool:
        """True keeps vLLM from gathering every rank's tokens."""
        return self._dispatches

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any
    ) -> tuple[int, int]:
        width = intermediate_size_per_partition
        return hidden_size, width + (-width % _MX_BLOCK if self._format == "mxfp4" else 0)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._layer is not None:
            raise _refusal("Reloading the weights is not available")
        names = {
            f"{matrix}_{theirs}": matrix + ours
            for matrix in ("w13", "w2")
            for theirs, ours in _PARAMETERS.items()
            if hasattr(layer, f"{matrix}_{theirs}")
        }
        tensors = {ours: getattr(layer, theirs).data for theirs, ours in names.items()}
        for name in ("w13_scale", "w13_global_scale"):  # [L, 1] without a gate.
            if name in tensors and tensors[name].ndim == 2:
                tensors[name] = tensors[name].squeeze(1)
        bootstrap, num_experts = BootstrapConfig(1, 0), layer.local_num_experts
        if self._dispatches:
            group, num_experts = get_ep_group(), layer.global_num_experts
            place = group.world_size, group.rank_in_group
            bootstrap = BootstrapConfig(*place, process_group=group.cpu_group)
        sizes = layer.intermediate_size_per_partition, layer.top_k
        built = MoEEpMegaLayer(
            bootstrap,
            FleetParams(num_experts, self.moe.max_num_tokens, layer.hidden_size),
            MoEWeightPack(**tensors, format=self._format),
            MegaConfig(AutoMegaMoeConfig(*sizes, **self._options)),
        )
        object.__setattr__(self, "_layer", built)  # Some methods are modules, and it is no child.
        for name, tensor in zip(names, tensors.values(), strict=True):
            getattr(layer, name).data = tensor.new_empty(0)
        if tensors["w13"].is_cuda:  # The next layer's copy is allocated outside torch's cache.
            del tensors, tensor
            torch.cuda.empty_cache()
        _logger.info_once("moe_ep serves the experts, as %s.", built.describe()["kernel"])

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        assert self._layer is not None
        if not self._dispatches:
            if layer.expert_map is not None:
                topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        elif not self.moe.is_sequence_parallel and (twins := get_tp_group()).world_size > 1:
            # These ranks hold the same tokens, so each sends only its share of them.
            share = slice(twins.rank_in_group, None, twins.world_size)
            everything, topk_ids = topk_ids, torch.full_like(topk_ids, -1)
            topk_ids[share] = everything[share]
        t = MoEEpTensors(x, topk_ids, topk_weights.float())
        piece = None if self._dispatches else self.moe.max_num_tokens
        return forward_in_pieces(self._layer, t, piece)


@cache
def _served(method: type) -> type:
    return type(f"MoeEp{method.__name__}", (_Serving, method), {})


def _activation_of(experts: Any) -> dict[str, Any]:
    if (name := experts.activation.value) not in _ACTIVATIONS:
        raise _refusal(f"The activation is {name!r}, and not one of {', '.join(_ACTIVATIONS)}")
    activation, order, constants = _ACTIVATIONS[name]
    for field, fixed in constants.items():
        if (value := getattr(experts, field)) not in (None, fixed):
            raise _refusal(f"{field} is {value}, and not {fixed}")
    return {
        "activation": activation,
        "w13_order": order,
        "clamp": experts.swiglu_limit,
        "apply_weight_on_input": experts.apply_router_weight_on_input,
    }


def _refusal(reason: str) -> MoEEpConfigError:
    return MoEEpConfigError(f"{reason}. Change that, or unset MOE_EP_VLLM to use vLLM's kernels.")


@RoutedExperts.register_oot
class MoeEpRoutedExperts(RoutedExperts):
    """What vLLM builds wherever a model asks for `RoutedExperts`."""

    def _get_quant_method(self, *arguments: Any, **keywords: Any) -> Any:
        method = super()._get_quant_method(*arguments, **keywords)
        stock: type = type(method)
        if (name := stock.__name__) not in _FORMATS:
            raise _refusal(f"The experts' method is {name}, and not one of {', '.join(_FORMATS)}")
        method.__class__ = _served(stock)
        method.plan(self, _FORMATS[name])
        return method
