"""SGLang's routed experts, computed by a mega layer. SGLang still loads the weights.

Where tokens travel, a result is complete. Otherwise it is this rank's part of a sum that SGLang
makes, and SGLang has turned the ids into this rank's own, with -1 for the others and for padding.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import is_cuda

from moe_ep.config import BootstrapConfig
from moe_ep.errors import MoEEpConfigError
from moe_ep.formats import quantize
from moe_ep.integrations.engines import (
    IN_PLACE_FORMATS,
    UNGROUPED_FORMATS,
    UnservedError,
)
from moe_ep.integrations.parameters import hand_over, make_room, pack_of
from moe_ep.integrations.serving import (
    asks_to_own,
    build_layer,
    forward_in_pieces,
    packed_shape,
    padding_for,
)
from moe_ep.integrations.sglang import integers
from moe_ep.integrations.sglang.settings import (
    OPTIONS,
    dispatches,
    kernel_defaults,
    max_tokens_per_rank,
    read_options,
    require_settings,
)
from moe_ep.integrations.sglang.support import (
    MX_GROUP,
    format_of,
    formula_of,
    refusal,
    require_experts,
    require_loaded,
)
from moe_ep.integrations.updates import Stored, parameters_of
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

_FREED = (
    "has packed them and freed SGLang's copy; "
    f"""start SGLang with {OPTIONS}='{{"keep_host_copy": true}}'"""
)


class Serving(FusedMoEMethodBase):
    """A layer's `quant_method`. SGLang's own method only makes the parameters and guides loading.

    Attributes:
        in_place: Each call reads SGLang's parameters. Otherwise a new one holds the packed weights.
        room: The memory of that one.
        layer: None until `build`.
        stored: How an update must bring the experts.
        is_routed: Our router chooses the experts.
    """

    def __init__(self, stock: Any) -> None:
        self.stock, self.options = stock, read_options()
        self.travels = dispatches()
        self.layer: MoEEpMegaLayer | None = None
        self.room: Tensor | None = None
        self.first_expert, self.is_routed = 0, False

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        if self.stock is None and layer.quant_config is not None:
            self.stock = layer.quant_config.get_quant_method(layer, layer.layer_name)
        self.stock = layer.weight_load_method = self.stock or UnquantizedFusedMoEMethod()
        self.stock.moe_runner_config = layer.moe_runner_config
        scheme = layer.scheme or self.stock
        width = layer.intermediate_size_per_partition * layer.moe_tp_size
        self.integer_layout = integers.LAYOUTS.get(type(scheme).__name__)
        try:
            require_experts(layer)
            self.weight_format, group = format_of(scheme, layer)
            self.formula, self.order = formula_of(layer.moe_runner_config)
            owns = asks_to_own(self.options.kernel)
            self.in_place = self.weight_format in IN_PLACE_FORMATS and not owns
            require_settings(self.options, self.weight_format, in_place=self.in_place)
            sizes["intermediate_size_per_partition"] = self._widen(layer, group)
        except UnservedError as reason:
            raise refusal(layer.layer_name or f"layer {layer.layer_id}", reason) from None
        self.stock.create_weights(layer=layer, **sizes)
        places = get_global_expert_location_metadata() if layer.uses_expert_location else None
        count = layer.num_global_routed_experts if places is None else places.num_logical_experts
        whole = count, layer.hidden_size, width
        traits = parameters_of(layer), layer.moe_runner_config.is_gated, layer.with_bias
        self.stored = Stored(*whole, self.weight_format, *traits, *integers.scheme_of(scheme))
        integers.transpose_zero_points(layer)
        if getattr(self.stock, "load_up_proj_weight_first", False):
            self.stock.load_up_proj_weight_first = False  # Its global scales stay gate first.
        if not self.in_place and not self._is_quantized_later(layer):
            shape = packed_shape(self._labelled_pack(layer), self.options.kernel)
            self.room = make_room(layer, shape)  # Here, the memory saver sees it.

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without a runner, SGLang routes before it calls the experts."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang calls this after its first load, and after every update."""
        if self.layer is not None and not self.in_place and self.options.keep_host_copy:
            self.layer.update_weights(self._labelled_pack(layer))

    def build(self, experts: Any) -> None:
        """Makes the layer, once the model is loaded."""
        require_loaded(experts, self.weight_format)
        if self._is_quantized_later(experts):
            self._quantize(experts)
        bootstrap = BootstrapConfig(1, 0)
        if self.travels:
            group = get_parallel().moe_ep_group
            group.barrier()  # Ranks load minutes apart, which `timeout_s` is not meant to cover.
            place = group.world_size, group.rank_in_group
            bootstrap = BootstrapConfig(*place, process_group=group.cpu_group)
            self.first_expert = group.rank_in_group * experts.num_local_experts
        self.max_tokens = self.options.max_tokens_per_rank or max_tokens_per_rank()
        # On a GPU, models expect the experts to apply this factor, unless tokens travel.
        factor = experts.moe_runner_config.routed_scaling_factor or 1
        self.scale = factor if is_cuda() and not self.travels else 1
        options = self.kernel_options = kernel_defaults() | self.options.kernel
        pack = self._labelled_pack(experts)
        self.layer = build_layer(
            bootstrap, self.max_tokens, experts.top_k, pack, options, in_place=self.in_place
        )
        del pack
        if not self.in_place:
            self.room = hand_over(
                experts, self.layer, self.room, to_host=self.options.keep_host_copy
            )
            if not self.options.keep_host_copy:
                _refuse_updates(experts, _FREED)
                experts.register_state_dict_pre_hook(_refuse_to_save)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        assert self.layer is not None
        routing = dispatch_output.topk_output
        weights = routing.topk_weights.float()
        on_input = self.formula.apply_weight_on_input
        if self.scale != 1 and not on_input:
            weights = weights * self.scale
        t = MoEEpTensors(dispatch_output.hidden_states.contiguous(), routing.topk_ids, weights)
        pack = pack_of(layer) if self.in_place else None
        y = forward_in_pieces(self.layer, t, pack, None if self.travels else self.max_tokens)
        if self.scale != 1 and on_input:
            y = y * self.scale
        return StandardCombineInput(y)

    def _is_quantized_later(self, experts: Any) -> bool:
        is_fp8 = self.weight_format == "fp8_tensor"
        return is_fp8 and experts.w2_weight.dtype == experts.params_dtype

    def _widen(self, experts: Any, group: int | None) -> int:
        """A width that the kernels take. SGLang's loaders fill what they add with zeros."""
        config, width = experts.moe_runner_config, experts.intermediate_size_per_partition
        if self.weight_format in UNGROUPED_FORMATS:
            width += padding_for(width, config.is_gated)
        elif group and (extra := -width % group):
            if experts.use_presharded_weights or experts.with_bias:
                raise UnservedError(f"its width on a rank, {width}, ends inside a group of {group}")
            # SGLang would cut the groups where a rank's width ends. We give each rank whole ones.
            width, experts.use_padded_loading = width + extra, True
        elif self.weight_format == "mxfp4":
            width += -width % MX_GROUP
        experts.intermediate_size_per_partition = config.intermediate_size_per_partition = width
        return int(width)

    def _labelled_pack(self, experts: Any) -> MoEWeightPack:
        """The ids are those that `apply` passes on. Under EPLB they name SGLang's slots."""
        pack = pack_of(experts)
        if self.integer_layout:
            pack = integers.in_order(pack, self.weight_format, self.integer_layout)
        return replace(
            pack,
            format=self.weight_format,
            expert_ids=tuple(self.first_expert + i for i in range(experts.num_local_experts)),
            w13_order=self.order,
            formula=self.formula,
        )

    def _quantize(self, experts: Any) -> None:
        """For `--quantization fp8`, under which SGLang loads bf16 weights."""
        plain = MoEWeightPack(experts.w13_weight.data, experts.w2_weight.data)
        pack = quantize(plain, self.weight_format, w13_order=self.order)
        for name in "w13", "w2":
            getattr(experts, f"{name}_weight").data = getattr(pack, name)
            getattr(experts, f"{name}_weight_scale").data = getattr(pack, f"{name}_scale")
        _refuse_updates(
            experts,
            "has quantised them for --quantization fp8; serve an FP8 checkpoint, or leave that out "
            'and pass the options "weight_format" and "keep_host_copy"',
        )


def _refuse_to_save(*_: Any) -> None:
    raise MoEEpConfigError(f"The experts cannot be saved, as moe_ep {_FREED}.")


def _refuse_updates(experts: Any, reason: str) -> None:
    """SGLang looks for this attribute before it writes any weight."""
    experts._derived_weight_cache_error = f"The experts cannot be updated, as moe_ep {reason}."
