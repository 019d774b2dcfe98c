"""Routes SGLang's known blocks with our router, in place of its gate's matmul and its top-k.

SGLang still records the choice, maps it for EPLB and masks its padding.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sglang.srt.layers.moe.topk import TopK, fused_shared_expert_weight
from sglang.srt.runtime_context import get_exec

from moe_ep.integrations.gate import GateRouter, Rule, is_readable
from moe_ep.tensors import Tensor

# Each gives its gate's logits to its `topk`, and to nothing else.
_BLOCKS = ("DeepseekV2MoE", "MixtralMoE", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")


def fuse_blocks(model: Any) -> None:
    """For a model whose layers are built."""
    for block in model.modules():
        if type(block).__name__ in _BLOCKS and (rule := _rule_of(block)) is not None:
            _take_over(block, rule)


def _rule_of(block: Any) -> Rule | None:
    if type(block.topk) is not TopK or get_exec().moe.ep_dispatch_algorithm == "fake":
        return None
    config, gate, method = block.topk.topk_config, block.gate, block.experts.quant_method
    is_biased, is_grouped = config.correction_bias is not None, config.use_grouped_topk
    if (
        not is_readable(gate.weight)
        or getattr(gate, "e_score_correction_bias_vl", None) is not None
        or config.custom_routing_function is not None
        or config.apply_routed_scaling_factor_on_output
        or (is_biased and is_grouped and config.scoring_func != "sigmoid")  # SGLang ignores it.
    ):
        return None
    rule = Rule(
        len(gate.weight),
        config.top_k - config.num_shared_topk_slots,
        scoring=config.scoring_func,
        num_groups=config.num_expert_group if is_grouped else 1,
        top_groups=config.topk_group if is_grouped else 1,
        group_top_k=2 if is_biased else 1,
        renormalize=bool(config.renormalize),
        scale=method.scale,
        batch_invariant=method.kernel_options["batch_invariant"],
    )
    return rule if rule.is_known() else None


def _take_over(block: Any, rule: Rule) -> None:
    config, gate, method = block.topk.topk_config, block.gate, block.experts.quant_method
    router, is_linear = GateRouter(), hasattr(gate, "output_size")
    factor = config.routed_scaling_factor
    shared = rule.scale * fused_shared_expert_weight(
        routed_scaling_factor=factor, fused_in_topk=False
    )

    def skip_logits(x: Tensor, *_: Any, **__: Any) -> Any:
        unread = x.new_empty(x.shape[0], rule.num_experts)
        return (unread, None) if is_linear else unread

    def route(hidden_states: Tensor, topk: int, **_: Any) -> tuple[Tensor, Tensor]:
        """`topk` counts any shared experts that SGLang keeps among the routed ones."""
        whole = rule if topk == rule.top_k else replace(rule, shared_slots=topk - rule.top_k)
        weights, ids = router.route(whole, hidden_states, gate.weight, None, config.correction_bias)
        if whole.shared_slots and abs(shared - 1) > 1e-6:
            weights[:, rule.top_k :] = shared
        return weights, ids

    gate.forward, config.custom_routing_function = skip_logits, route
    config.use_grouped_topk, method.scale, method.is_routed = False, 1, True
    method.layer.launch_early(True)
