"""Routes vLLM's known blocks with our router, in place of its gate's matmul and its top-k.

vLLM's router still records the choice, and maps it for EPLB.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_ep.integrations.gate import GateRouter, Rule, is_readable
from moe_ep.integrations.vllm.method import Serving
from moe_ep.integrations.vllm.shared import SharedExpert
from moe_ep.integrations.vllm.support import is_plain_linear
from moe_ep.tensors import Tensor

_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def fuse_blocks(model: Any, config: Any) -> None:
    """For a model that is built, and not yet loaded."""
    for block in model.modules():
        for runner in block.children():
            if type(runner) is MoERunner and (rule := _rule_of(runner)) is not None:
                method = runner.routed_experts.quant_method
                method.shared = SharedExpert.take(block, runner, config)
                method.is_routed = True
                runner._forward_impl = _Routing(runner, rule, method.shared)


def _rule_of(runner: Any) -> Rule | None:
    router, method = runner.router, runner.routed_experts.quant_method
    if not (
        isinstance(method, Serving)
        and not method.is_routed  # Blocks may share a runner.
        and type(router).__name__ in _ROUTERS
        and getattr(router, "_hash_indices_table", None) is None
        and router.bias_vl is None
        and is_plain_linear(runner.gate)
        and is_readable(runner.gate.weight)
        and runner.shared_expert_gate is None
        and runner.routed_input_transform is None
        and not runner.do_naive_dispatch_combine  # It gathers the logits beside the tokens.
    ):
        return None
    rule = Rule(
        len(runner.gate.weight),
        router.top_k,
        scoring=router.scoring_func,
        num_groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        group_top_k=1 if getattr(router, "e_score_correction_bias", None) is None else 2,
        renormalize=bool(router.renormalize),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        batch_invariant=method.options["batch_invariant"],
    )
    # vLLM ignores groups of one expert.
    return rule if rule.num_groups < rule.num_experts and rule.is_known() else None


class _Routing:
    """A runner's `_forward_impl`. Models may use its gate and router too, so they stay."""

    def __init__(self, runner: Any, rule: Rule, shared: SharedExpert | None) -> None:
        self._runner, self._stock, self._router = runner, runner._forward_impl, GateRouter()
        self._rule, self._matrix = rule, None
        if shared is not None:
            self._matrix = shared.matrix
            self._rule = replace(
                rule,
                scale=rule.scale * shared.routed_scale,
                shared_slots=shared.slots,
                has_shared_gate=shared.matrix is not None,
            )

    def __call__(self, *arguments: Any) -> Any:
        runner, router = vars(self._runner), vars(self._runner.router)
        runner["gate"], router["_compute_routing"] = None, self._route
        try:
            return self._stock(*arguments)
        finally:
            del runner["gate"], router["_compute_routing"]

    def _route(self, x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        matrix = self._runner._modules["gate"].weight if self._matrix is None else self._matrix
        bias = getattr(self._runner.router, "e_score_correction_bias", None)
        return self._router.route(self._rule, x, matrix, None, bias, get_moe_padding_mask(len(x)))
