"""A known block's shared expert, packed with the routed ones and run in their launch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import FP8_BLOCK
from moe_ep.integrations.gate import ROW_MULTIPLE
from moe_ep.integrations.updates import UpdateError
from moe_ep.integrations.vllm.support import dispatches, is_plain_linear, uses_parameters
from moe_ep.tensors import Tensor
from moe_ep.weights import Formula, MoEWeightPack

# Only their runners call their shared experts, which are SwiGLU.
_BLOCKS = ("DeepseekV2MoE", "Qwen3MoeSparseMoeBlock", "Qwen3NextSparseMoeBlock")
_REMEDY = """start vLLM with --additional-config '{"moe_ep": {"fuse_block": false}}'"""


class SharedExpert(QuantizeMethodBase):
    """The `quant_method` of both its matrices. They are emptied, as the routed experts' are.

    Attributes:
        slots: Its pieces in the layer.
        width: Its channels, on all ranks together.
        matrix: If it has a gate, the memory of the router's weight, followed by that gate's.
        routed_scale: What the runner would have multiplied the routed experts' sum by.
    """

    @classmethod
    def take(cls, block: Any, runner: Any, config: Any) -> SharedExpert | None:
        """None, and no change, unless the layer can run it."""
        experts = runner.routed_experts
        method, moe = experts.quant_method, experts.moe_config
        if type(block).__name__ not in _BLOCKS or runner.shared_experts is None:
            return None
        mlp = runner.shared_experts._layer
        linears, gate = (mlp.gate_up_proj, mlp.down_proj), getattr(mlp, "expert_gate", None)
        if dispatches(moe):
            keeps_ids = moe.is_sequence_parallel or get_tp_group().world_size == 1
        else:
            keeps_ids = experts.expert_map is None
        if not (
            keeps_ids
            and not uses_parameters(config)
            # These two take every id for that of a routed expert.
            and not moe.moe_parallel_config.enable_eplb
            and not config.aux_output_config.enable_return_routed_experts
            and all(_format_of(linear) == method.weight_format for linear in linears)
            and (gate is None or is_plain_linear(gate))
        ):
            return None
        slots = method.slots_for(experts, _pack(map(_tensors, linears), method.weight_format))
        return cls(runner, linears, gate, slots) if slots else None

    def __init__(self, runner: Any, linears: tuple[Any, Any], gate: Any, slots: int) -> None:
        self._method, self._linears, self.slots = runner.routed_experts.quant_method, linears, slots
        self.width = linears[1].input_size
        self._reloaded: dict[Any, list[Tensor]] = {}
        for linear in linears:
            linear.quant_method = self
        self.routed_scale, runner.routed_scaling_factor = runner.routed_scaling_factor, 1.0
        runner._shared_experts = None
        runner._forward_entry = runner._select_forward()
        runner.process_weights_after_loading = self._require_whole_reload
        self.matrix = None
        if gate is not None:
            self.matrix = torch.nn.functional.pad(runner.gate.weight.data, (0, 0, 0, ROW_MULTIPLE))
            runner.gate.weight.data, rest = self.matrix.tensor_split([-ROW_MULTIPLE])
            gate.weight.data = rest[:1]

    def pack(self) -> MoEWeightPack:
        """As it was first loaded."""
        return _pack(map(_tensors, self._linears), self._method.weight_format)

    def release(self) -> None:
        """Once the layer has it."""
        for linear in self._linears:
            for parameter in _empty(linear):
                parameter.weight_loader = _refuse_to_load

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload brings one matrix at a time."""
        if self._method.layer is None or not layer.weight.numel():
            return
        self._reloaded[layer] = _tensors(layer)
        _empty(layer)
        if len(self._reloaded) == len(self._linears):
            matrices = [self._reloaded.pop(linear) for linear in self._linears]
            self._method.layer.update_shared_expert(_pack(matrices, self._method.weight_format))

    def forget_reload(self) -> None:
        """A matrix of a reload that failed must not pair with the next one's other matrix."""
        self._reloaded.clear()

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError

    def apply(self, layer: Any, *_: Any, **__: Any) -> Tensor:
        raise MoEEpConfigError(f"{layer.prefix} is packed, so it cannot run alone; {_REMEDY}.")

    def _require_whole_reload(self) -> None:
        if self._reloaded:
            linear, _ = self._reloaded.popitem()
            raise UpdateError(
                f"{linear.prefix} was reloaded without the shared expert's other matrix, and is "
                f"unchanged. Reload both, or {_REMEDY}."
            )


def _format_of(linear: Any) -> str | None:
    method = linear.quant_method
    if type(method).__name__ == "UnquantizedLinearMethod":
        return "bf16"
    is_fp8 = type(method).__name__ == "Fp8LinearMethod"
    return "fp8_block" if is_fp8 and list(method.weight_block_size or ()) == FP8_BLOCK else None


def _tensors(linear: Any) -> list[Tensor]:
    return [x.data[None] for x in _parameters(linear)]


def _parameters(linear: Any) -> list[Any]:
    return [getattr(linear, x) for x in ("weight", "weight_scale_inv") if hasattr(linear, x)]


def _empty(linear: Any) -> list[Any]:
    for parameter in (parameters := _parameters(linear)):
        parameter.data = parameter.data.new_empty(0)
    return parameters


def _pack(matrices: Iterable[list[Tensor]], weight_format: str) -> MoEWeightPack:
    tensors = (x for pair in zip(*matrices, strict=True) for x in pair)
    return MoEWeightPack(*tensors, format=weight_format, w13_order="gate_up", formula=Formula())


def _refuse_to_load(*_: Any, **__: Any) -> None:
    raise MoEEpConfigError(
        "The shared experts are packed, so load_weights cannot write to them. Use vLLM's "
        f"reload_weights, or {_REMEDY}."
    )
