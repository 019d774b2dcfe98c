"""Routes transformers' known blocks with our router, while their experts are ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_hooks

from moe_ep.integrations.gate import GateRouter, Rule, is_readable
from moe_ep.integrations.transformers.forward import NAME


def _softmax(gate: Any, **more: Any) -> Rule:
    renormalize = bool(getattr(gate, "norm_topk_prob", True))
    return Rule(gate.weight.shape[0], gate.top_k, renormalize=renormalize, **more)


def _grouped(gate: Any) -> Rule:
    return _softmax(
        gate,
        scoring="sigmoid",
        num_groups=gate.num_group,
        top_groups=gate.topk_group,
        scale=float(gate.routed_scaling_factor),
    )


# Their classes' names begin so. Each returns logits that its block ignores, weights and ids.
_FAMILIES: dict[str, Callable[[Any], Rule]] = {
    "FlexOlmo GptOss Mellum MiniMax Mixtral Olmoe Qwen2Moe Qwen3_5Moe Qwen3Moe Qwen3Next "
    "Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen4ExpText": _softmax,
    "AXK1 DeepseekV3 DeepseekV32 Dots1 ExaoneMoe Glm4Moe Glm4MoeLite Glm4vMoeText Glm5NextText "
    "GlmMoeDsa HYV4 KimiLinear MiMoV2Flash NemotronH SolarOpen": _grouped,
}
RULES = {
    f"{family}Top{'K' if rule_of is _softmax else 'k'}Router": rule_of
    for families, rule_of in _FAMILIES.items()
    for family in families.split()
}


def adopt_router(block: Any, config: Any) -> None:
    """Makes the router of `block` follow the `experts_implementation` of `config`, if it can."""
    name = "router" if "router" in block._modules else "gate"
    gate = block._modules.get(name)
    block_kind: Any = type(block)
    kind: Any = type(gate)
    if "experts" not in block._modules or not kind.__module__.startswith("transformers.models."):
        return
    if kind.__name__ in RULES and RULES[kind.__name__](gate).is_known():
        _divert(block_kind, name, kind)
        vars(gate).setdefault("_moe_ep_router", GateRouter())
        gate._moe_ep_in_block, block._moe_ep_routes_as = False, config


@cache
def _divert(block_kind: Any, name: str, gate_kind: Any) -> None:
    """Anyone but its block gets the router's own results, with their logits."""
    run_block, run_gate, rule_of = block_kind.forward, gate_kind.forward, RULES[gate_kind.__name__]

    @wraps(run_block)
    def forward_block(block: Any, *arguments: Any, **keywords: Any) -> Any:
        config, gate = getattr(block, "_moe_ep_routes_as", None), getattr(block, name)
        is_ours = config is not None and config._experts_implementation == NAME
        if not (is_ours and getattr(config, "moe_ep_fuse_block", True)):
            return run_block(block, *arguments, **keywords)
        gate._moe_ep_in_block = hasattr(gate, "_moe_ep_router")
        try:
            return run_block(block, *arguments, **keywords)
        finally:
            gate._moe_ep_in_block = False

    @wraps(run_gate)
    def forward_gate(gate: Any, hidden_states: Any) -> Any:
        if not (
            type(gate) is gate_kind
            and getattr(gate, "_moe_ep_in_block", False)
            and type(gate.weight) is torch.nn.Parameter
            and is_readable(gate.weight)
            and type(hidden_states) is torch.Tensor
            and hidden_states.dtype == torch.bfloat16
        ):
            return run_gate(gate, hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        biases = getattr(gate, "bias", None), getattr(gate, "e_score_correction_bias", None)
        weights, ids = gate._moe_ep_router.route(rule_of(gate), x, gate.weight, *biases)
        # Others see the logits, as with `output_router_logits` or a parallel plan.
        is_watched = gate._forward_hooks or _global_forward_hooks or "forward" in vars(gate)
        return run_gate(gate, hidden_states)[0] if is_watched else None, weights, ids.long()

    block_kind.forward, gate_kind.forward = forward_block, forward_gate
