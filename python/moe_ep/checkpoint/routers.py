"""What each model's MoE block does around its routed experts. A new family is a row here."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from moe_ep import _core
from moe_ep.checkpoint.families import model_name
from moe_ep.checkpoint.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RouterRule:
    """How a router chooses and weights: the core's `RouterConfig`, but for its sizes."""

    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    group_top_k: int = 2
    renormalize: bool = True
    epsilon: float = 1e-20
    scale: float = 1.0

    def router(self, gpu: int | None, num_experts: int, top_k: int) -> _core.Router:
        rule = {field.name: getattr(self, field.name) for field in fields(RouterRule)}
        return _core.Router(gpu, num_experts, top_k, **rule)


@dataclass(frozen=True)
class BlockRule(RouterRule):
    """`reads` lists the settings that a family's code reads. They replace their fields' values."""

    reads: str = ""
    biased: bool = False  # A correction bias takes part in the choice.
    logit_bias: bool = False
    hashed: bool = False  # Some layers look their experts up by the token's id.
    latent: bool = False  # The routed experts may lie between two projections.
    shared: bool = False
    shared_gate: bool = False
    shared_clamp: bool = True  # The shared expert is clamped as the routed ones are.
    combine: str = "sum"  # Of the routed and the shared experts' results; or "average".


_GROUPED = "norm_topk_prob routed_scaling_factor n_group topk_group"
_SIGMOID = BlockRule(scoring="sigmoid", biased=True)
_SHARED = replace(_SIGMOID, shared=True)
_QWEN = BlockRule("norm_topk_prob", shared=True, shared_gate=True)
_TYPES = {
    "afmoe": replace(_SHARED, reads="route_scale"),
    "aria aria_text hunyuan_v1_moe": BlockRule(shared=True),
    "axk2": replace(_SHARED, reads="norm_topk_prob routed_scaling_factor"),
    "cohere2_moe": BlockRule(
        "expert_selection_fn norm_topk_prob shared_expert_combination_strategy", shared=True
    ),
    "deepseek_ocr2_text deepseek_v2": BlockRule(
        "routed_scaling_factor n_group topk_group topk_method",
        group_top_k=1,
        renormalize=False,
        shared=True,
    ),
    "deepseek_v3 deepseek_v32 dots1 exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text "
    "glm5_next glm5_next_text glm_moe_dsa kimi_k2 solar_open": replace(_SHARED, reads=_GROUPED),
    "deepseek_v4": replace(_SHARED, reads="scoring_func routed_scaling_factor", hashed=True),
    "ernie4_5_moe": BlockRule(epsilon=1e-12, biased=True, shared=True),
    "flex_olmo mellum olmoe qwen3_moe qwen3_omni_moe_text": BlockRule("norm_topk_prob"),
    "gpt_oss openai_privacy_filter": BlockRule(logit_bias=True),
    "granitemoe granitemoe_swa granitemoehybrid granitemoeshared minimax mixtral qwen3_vl_moe "
    "qwen3_vl_moe_text": BlockRule(),
    "hy_v3": replace(_SHARED, reads="router_scaling_factor"),
    "hy_v4": replace(_SHARED, reads=_GROUPED, shared_clamp=False),
    "jamba": BlockRule(renormalize=False),
    "kimi_linear": replace(
        _SHARED, reads="moe_renormalize routed_scaling_factor num_expert_group topk_group"
    ),
    "laguna": replace(_SHARED, reads="moe_routed_scaling_factor"),
    "lfm2_moe": replace(
        _SIGMOID, reads="norm_topk_prob routed_scaling_factor use_expert_bias", epsilon=1e-6
    ),
    "llama4 llama4_text": BlockRule(scoring="sigmoid", renormalize=False, shared=True),
    "mimo_v2_flash": replace(_SIGMOID, reads=_GROUPED),
    "minimax_m2": _SIGMOID,
    "minimax_m3_vl minimax_m3_vl_text": replace(_SHARED, reads="routed_scaling_factor"),
    "mistral4": BlockRule(_GROUPED, shared=True),
    "nemotron_h": replace(_SHARED, reads=_GROUPED, latent=True),
    "qwen2_moe qwen3_next qwen4_exp qwen4_exp_text": _QWEN,
    "qwen3_5_moe qwen3_5_moe_text": replace(_QWEN, reads=""),
    "step3p5 step3p7": replace(_SHARED, reads="moe_router_scaling_factor"),
}
_RULES = {name: rule for names, rule in _TYPES.items() for name in names.split()}

_REASONS = {
    "axk1": "normalises the result inside its block",
    "diffusion_gemma diffusion_gemma_text gemma4 gemma4_text": (
        "gives its router and its experts different inputs"
    ),
    "inkling_mm_model inkling_text": "normalises its shared experts' weights with the routed ones'",
    "kimi_k3": "has a latent block that has not been compared with its own code",
    "longcat_flash": "also routes to experts that return their input",
    "phimoe": "routes by SparseMixer",
    "zaya": "has a router that carries state from layer to layer",
}
_REFUSALS = {name: reason for names, reason in _REASONS.items() for name in names.split()}

# The settings that stand for each field. One that a family does not read must agree with its code.
_SETTINGS = {
    "scoring": "scoring_func score_func score_function expert_selection_fn moe_router_activation "
    "moe_router_activation_func",
    "num_groups": "n_group num_expert_group num_expert_groups",
    "top_groups": "topk_group num_limited_groups",
    "renormalize": "norm_topk_prob moe_renormalize route_norm norm_expert_weight",
    "epsilon": "moe_norm_min",
    "scale": "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor "
    "moe_router_scaling_factor",
    "biased": "use_expert_bias use_routing_bias use_moe_router_bias moe_router_enable_expert_bias",
    "combine": "shared_expert_combination_strategy",
}
_FIELDS = {key: field for field, keys in _SETTINGS.items() for key in keys.split()}
_SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
# Other keys that sound like part of the block, unless they are for training or for attention.
_BLOCK_KEY = re.compile(r"(^|_)(router?|routing|scoring)(_|$)|^topk_|limits?_shared")
_HARMLESS = re.compile(r"loss|jitter|^output_|dtype|index|attn|attention|vision|audio")

_REMEDY = "Build a layer from load_experts, and keep the model's own router."


def read_rule(settings: Settings, ignore_keys: Collection[str] = ()) -> BlockRule:
    """The family's rule with the config's values. Refuses what is not known to be right."""
    rule = _family_rule(settings)
    reads = rule.reads.split()
    rule = replace(rule, **{_FIELDS[k]: _value(settings, k) for k in reads if k in _FIELDS})
    known = {key: [getattr(rule, field)] for key, field in _FIELDS.items()}
    known["topk_method"] = ["noaux_tc" if rule.biased else "greedy"]
    known["moe_router_use_sigmoid"] = [rule.scoring == "sigmoid"]
    known["shared_expert_combination_strategy"] = ["sum", "average"] if rule.shared else ["sum"]
    if "topk_method" in reads:
        known["topk_method"].append("group_limited_greedy")
        if settings.get("topk_method") != "group_limited_greedy":
            rule = replace(rule, num_groups=1, top_groups=1)
    if "expert_selection_fn" in reads and rule.scoring == "softmax":
        rule = replace(rule, renormalize=True)  # Its softmax is over the chosen experts.
    for key in settings.names():
        unknown = _BLOCK_KEY.search(key) and not _HARMLESS.search(key)
        if (key in known or unknown) and (key in reads or key not in ignore_keys):
            value = settings.get(key)
            if value not in (None, *known.get(key, [0])):
                raise settings.error(
                    f"config.json sets {key} to {value!r}, and it is not known what that does to "
                    f"the block of {model_name(settings)}. If you know that it does nothing, pass "
                    f"ignore_keys=[{key!r}]. {_REMEDY}"
                )
    return replace(rule, shared=rule.shared and settings.get(*_SHARED_COUNT_KEYS) != 0)


def _family_rule(settings: Settings) -> BlockRule:
    """A multimodal model in the table keeps its rule, whatever its text_config is called."""
    types = [str(section.get("model_type")) for section in reversed(settings.sections)]
    for name in types:
        if name in _REFUSALS:
            raise settings.error(f"model_type {name!r} {_REFUSALS[name]}. {_REMEDY}")
    for name in types:
        if name in _RULES:
            return _RULES[name]
    raise settings.error(
        f"the router of {model_name(settings) or 'a model without a model_type'} is not known, and "
        f"a config alone does not tell what a model's code does. {_REMEDY}"
    )


def _value(settings: Settings, key: str) -> Any:
    """Families differ in their defaults, so the key must be there. Null switches its step off."""
    kind, value = type(getattr(BlockRule, _FIELDS[key])), settings.get(key)
    if value is None and key in settings and kind is not str:
        return False if kind is bool else kind(1)
    fits = type(value) is kind or (kind, type(value)) == (float, int)
    if not fits or (kind in (int, float) and not 0 < value <= 2**30):
        wanted = {bool: "true or false", str: "a name", int: "a positive integer"}
        found = f"sets {key} to {value!r}" if key in settings else f"has no {key}"
        raise settings.error(
            f"config.json {found}. Set it to the model's, {wanted.get(kind, 'a positive number')}."
        )
    return kind(value)
