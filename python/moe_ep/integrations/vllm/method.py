"""vLLM's routed experts, computed by a mega layer. vLLM still loads the weights.

A result is this rank's part of a sum over the tensor-parallel group, as vLLM's own are.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.utils import replace_parameter

from moe_ep.config import BootstrapConfig
from moe_ep.errors import MoEEpConfigError
from moe_ep.formats import quantize
from moe_ep.integrations.engines import (
    FP8_BLOCK,
    INTEGER_FORMATS,
    UNGROUPED_FORMATS,
)
from moe_ep.integrations.parameters import (
    hand_over,
    make_room,
    pack_of,
    release_sources,
    with_integers_in_order,
)
from moe_ep.integrations.serving import (
    build_layer,
    forward_in_pieces,
    packed_shape,
    padding_for,
    shared_slots,
    with_zeros,
)
from moe_ep.integrations.vllm.reloads import require_all_loaded
from moe_ep.integrations.vllm.settings import Options
from moe_ep.integrations.vllm.shared import SharedExpert
from moe_ep.integrations.vllm.support import (
    dispatches,
    format_of,
    formula_of,
    integer_layout,
    reads_in_place,
    require_features,
)
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import Formula, MoEWeightPack

_MX_GROUP = 32


def take_over(method: Any, experts: Any, config: Any, options: Options) -> Any:
    """A `Serving` in place of `method`. If it refuses the layer, `method` can still serve it."""
    weight_format, (formula, order) = format_of(method), formula_of(experts)
    in_place = reads_in_place(weight_format, experts, config, options)
    is_quantized = weight_format != "bf16" and not method.uses_meta_device
    require_features(
        weight_format, experts, config, options, in_place=in_place, is_quantized=is_quantized
    )
    if weight_format == "fp8_block" and not method.uses_meta_device:
        # vLLM would cut the blocks where a rank's width ends. We give each rank whole ones.
        pad_tp_shard_to_weight_blocks(method.moe, FP8_BLOCK)
        method.weight_scale_refine, method.moe_block_shape = None, FP8_BLOCK
    stock: type = type(method)
    state, method = vars(method), object.__new__(_serving(stock))
    vars(method).update(state)
    method.experts_cls = MoEEpMegaLayer  # What vLLM's log names as the back end.
    method.in_place, method.weight_format, method.options = in_place, weight_format, options.kernel
    method.formula, method.order = formula, order
    return method


def _explaining(load: Any) -> Any:
    """The loader of an emptied parameter. Even a reload calls it, for other ranks' experts."""

    @wraps(load)
    def load_or_explain(*arguments: Any, **keywords: Any) -> Any:
        try:
            return load(*arguments, **keywords)
        except IndexError as error:
            if (arguments[0] if arguments else keywords["param"]).numel():
                raise
            raise MoEEpConfigError(
                "The experts are packed, so load_weights cannot write to them. Use vLLM's "
                "reload_weights, or for bf16 or FP8 experts start it with --additional-config "
                """'{"moe_ep": {"weights_in_place": true}}'."""
            ) from error

    return load_or_explain


@cache
def _serving(stock: type) -> type:
    return type(stock.__name__, (Serving, stock), {})  # vLLM's weight loaders go by the name.


class Serving(FusedMoEMethodBase):
    """Takes over one of vLLM's methods, but for its way of making and loading parameters.

    Attributes:
        in_place: Each call reads vLLM's parameters. Otherwise they are emptied, and a new one
            holds the packed weights.
        room: The memory of that one.
        is_routed: Our router chooses the experts.
    """

    in_place: bool
    weight_format: str
    options: dict[str, Any]
    formula: Formula
    order: str
    layer: MoEEpMegaLayer | None = None
    room: Tensor | None = None
    is_routed = False
    shared: SharedExpert | None = None

    is_monolithic = supports_pre_processed_weights = False
    skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    supports_eplb = True

    @property
    def supports_internal_mk(self) -> bool:
        """True keeps vLLM from gathering every rank's tokens."""
        return dispatches(self.moe)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any
    ) -> tuple[int, int]:
        """vLLM deals out MXFP4 in whole groups. Other widths are padded once they are loaded."""
        width, is_padded = intermediate_size_per_partition, self.weight_format == "mxfp4"
        return hidden_size, width + (-width % _MX_GROUP if is_padded else 0)

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        super().create_weights(layer, *arguments, **keywords)
        if not self.in_place and not self.uses_meta_device and not self._padding(layer):
            self.room = make_room(layer, packed_shape(self._labelled_pack(layer), self.options))

    def slots_for(self, experts: Any, shared: MoEWeightPack) -> int:
        """The pieces in which the layer would run this shared expert, or 0 if it would not."""
        if self.in_place or self.uses_meta_device or self._padding(experts):
            return 0
        return shared_slots(experts.top_k, self._labelled_pack(experts), self.options, shared)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this again whenever it has reloaded the weights."""
        if not pack_of(layer).w2.numel():
            return  # They were emptied, and the layer has them already.
        is_gated = self.formula.activation != "relu2"
        require_all_loaded(layer, is_gated=is_gated, loads_scales=not self.uses_meta_device)
        self._pad(layer)
        if self.uses_meta_device and layer.w2_weight.dtype == torch.bfloat16:
            self._quantize(layer)
            if self.layer is None:
                return  # Ranks finish their layers in any order. vLLM calls again in the model's.
        if self.layer is None:
            built = self._build(layer)
            object.__setattr__(self, "layer", built)  # Some methods are modules.
            if not self.in_place:
                self.room = hand_over(layer, built, self.room)
                for parameter in layer.parameters():
                    if not parameter.numel() and hasattr(parameter, "weight_loader"):
                        parameter.weight_loader = _explaining(parameter.weight_loader)
        elif self.room is not None:
            self.layer.update_weights(self._labelled_pack(layer))
            release_sources(layer, self.room)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """vLLM pads with the id -1, as we do."""
        assert self.layer is not None
        travels = dispatches(self.moe)
        if not travels:
            if layer.expert_map is not None:
                topk_ids = torch.where(topk_ids < 0, topk_ids, layer.expert_map[topk_ids])
        elif not self.moe.is_sequence_parallel and (twins := get_tp_group()).world_size > 1:
            # These ranks hold the same tokens, so each sends only its share of them.
            share = slice(twins.rank_in_group, None, twins.world_size)
            everything, topk_ids = topk_ids, torch.full_like(topk_ids, -1)
            topk_ids[share] = everything[share]
        t = MoEEpTensors(x, topk_ids, topk_weights.float())
        pack = pack_of(layer) if self.in_place else None
        return forward_in_pieces(self.layer, t, pack, None if travels else self.moe.max_num_tokens)

    def _build(self, experts: Any) -> MoEEpMegaLayer:
        bootstrap = BootstrapConfig(1, 0)
        if dispatches(self.moe):
            group = get_ep_group()
            group.barrier()  # Ranks load minutes apart, which `timeout_s` is not meant to cover.
            place = group.world_size, group.rank_in_group
            bootstrap = BootstrapConfig(*place, process_group=group.cpu_group)
        sizes = self.moe.max_num_tokens, experts.top_k
        pack = self._labelled_pack(experts)
        shared = None if self.shared is None else self.shared.pack()
        layer = build_layer(
            bootstrap, *sizes, pack, self.options, in_place=self.in_place, shared=shared
        )
        layer.launch_early(self.is_routed)
        if self.shared is not None:
            self.shared.release()
        return layer

    def _labelled_pack(self, experts: Any) -> MoEWeightPack:
        """The ids are those that `apply` passes on. Under EPLB they name vLLM's slots."""
        count = experts.local_num_experts
        first = get_ep_group().rank_in_group * count if dispatches(self.moe) else 0
        pack = pack_of(experts)
        if self.weight_format in INTEGER_FORMATS:
            pack = with_integers_in_order(pack, self.weight_format, integer_layout(self))
        return replace(
            pack,
            format=self.weight_format,
            expert_ids=tuple(range(first, first + count)),
            w13_order=self.order,
            formula=self.formula,
        )

    def _padding(self, experts: Any) -> int:
        if self.weight_format not in UNGROUPED_FORMATS and not self.uses_meta_device:
            return 0
        return padding_for(pack_of(experts).w2.shape[2], self.moe.is_act_and_mul)

    def _pad(self, experts: Any) -> None:
        """Widens the experts with zeros to a width that the kernels take."""
        pack = pack_of(experts)
        width = pack.w2.shape[2]
        if not (extra := self._padding(experts)):
            return
        replace_parameter(experts, "w2_weight", with_zeros(pack.w2, 2, extra))
        by_row = {"w13_weight": pack.w13, "w13_bias": pack.w13_bias}
        if self.weight_format == "fp8_channel":
            by_row["w13_weight_scale"] = pack.w13_scale
        for name, rows in by_row.items():
            if rows is not None:
                shape = (1, width, -1) if self.order == "interleaved" else (-1, width, 1)
                padded = with_zeros(rows.unflatten(1, shape), 2, extra)
                replace_parameter(experts, name, padded.flatten(1, 3))

    def _quantize(self, experts: Any) -> None:
        """For `--quantization fp8`, under which vLLM loads bf16 weights a layer at a time."""
        pack = quantize(pack_of(experts), self.weight_format, w13_order=self.order)
        for name in "w13", "w2":
            replace_parameter(experts, f"{name}_weight", getattr(pack, name))
            replace_parameter(experts, f"{name}_weight_scale", getattr(pack, f"{name}_scale"))
