"""What a model's config says of its MoE layers."""

from __future__ import annotations

from dataclasses import dataclass

from moe_ep.checkpoint.files import Checkpoint

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")


@dataclass(frozen=True)
class Geometry:
    """The sizes of a model's routed SwiGLU experts, and their clamp if they have one."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    clamp: float | None


def read_size(checkpoint: Checkpoint, *keys: str) -> int:
    """The first of these settings, which must be a positive integer."""
    value = checkpoint.setting(*keys)
    if type(value) is not int or value < 1:
        key = next((key for key in keys if checkpoint.setting(key) is not None), None)
        found = f"sets {key} to {value!r}" if key else f"has no {' or '.join(keys)}"
        raise checkpoint.error(f"config.json {found}. Set it to a positive integer.")
    return value


def read_geometry(checkpoint: Checkpoint) -> Geometry:
    """Refuses a model whose experts compute anything but SwiGLU."""
    activation = checkpoint.setting("hidden_act", "hidden_activation")
    if checkpoint.setting("swiglu_alpha") is not None:
        activation = "SwiGLU with swiglu_alpha"
    if activation not in (None, "silu", "swish"):
        raise checkpoint.error(f"its activation is {activation!r}. Choose a model with silu.")
    clamp = checkpoint.setting("swiglu_limit")
    if clamp is not None and type(clamp) not in (int, float):
        raise checkpoint.error(f"config.json sets swiglu_limit to {clamp!r}. Set it to a number.")
    return Geometry(
        hidden=read_size(checkpoint, "moe_latent_size", "hidden_size"),
        intermediate=read_size(checkpoint, "moe_intermediate_size", "intermediate_size"),
        experts=read_size(checkpoint, *EXPERT_COUNT_KEYS),
        top_k=read_size(checkpoint, *_TOP_K_KEYS),
        clamp=clamp or None,
    )
