"""Runs the experts of a transformers model. docs/frameworks.md shows how."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from moe_ep.checkpoint.model_config import TOP_K_KEYS
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.caller import warn_caller
from moe_ep.core.launcher import detect_launcher
from moe_ep.core.torch_support import has_process_group
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.serving import forward_in_pieces
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.reference import ACTIVATIONS
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

__all__ = ["NAME", "distribute_experts", "experts_forward"]

NAME = "moe_ep"

_MAX_TOKENS = 8192
_CLAMP_FIELDS = ("limit", "swiglu_limit")
_ORDERS: dict[str, Callable[[torch.Tensor], Sequence[torch.Tensor]]] = {
    "gate_up": lambda x: x.chunk(2, -1),
    "up_gate": lambda x: x.chunk(2, -1)[::-1],
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2]),
}


class _Served:
    """What an experts module holds. It is no submodule, so the model's tree stays as it was."""

    def __init__(self, layer: MoEEpMegaLayer, piece: int | None, source: object) -> None:
        self.layer = layer
        self.piece = piece  # None on several ranks, which must make equally many calls.
        self.source = source  # None once the module's own weights are gone.

    def __reduce__(self) -> Any:
        if self.source is None:
            raise TypeError("A model cannot be copied or pickled after distribute_experts.")
        return type(None), ()  # A copy of the model builds its own.


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Tensor:
    """What transformers calls for `experts_implementation="moe_ep"`."""
    served, weights = getattr(module, "_moe_ep", None), top_k_weights.float()
    if served is None or (served.source is not None and not torch.compiler.is_compiling()):
        served = _serve_alone(module, top_k_index.shape[-1])
        if torch.is_grad_enabled() and module.down_proj.requires_grad:
            weights = weights.detach().requires_grad_()  # So that training them is an error.
    t = MoEEpTensors(hidden_states.bfloat16(), top_k_index, weights)
    return forward_in_pieces(served.layer, t, served.piece).to(hidden_states.dtype)


def distribute_experts(
    model: Any,
    bootstrap: BootstrapConfig | None = None,
    *,
    device: Any = None,
    max_tokens_per_rank: int = _MAX_TOKENS,
    **options: Any,
) -> list[MoEEpMegaLayer]:
    """Leaves each rank its share of the model's experts, and sends tokens to the ranks with theirs.

    Collective, as every later forward is. Each rank has loaded the whole model, and runs its own
    batches. The experts' parameters are freed, so the model can no longer be saved.

    Args:
        model: A transformers model whose experts take `experts_implementation`.
        bootstrap: By default the ranks of torch's default group, else the launcher's, else one.
        device: Where the experts run; by default where their weights are.
        max_tokens_per_rank: The most tokens in one forward of a rank. One rank alone has no limit.
        options: Fields of `AutoMegaMoeConfig`, such as `weight_format`.

    Returns:
        This rank's layers, in the model's order, for `check` and `describe`.
    """
    modules = [m for m in model.modules() if hasattr(m, "has_gate") and hasattr(m, "is_transposed")]
    if not modules:
        raise MoEEpConfigError(
            f"model is a {type(model).__name__}, which has no experts that take "
            "experts_implementation; pass an MoE model that does, unquantised or in FP8."
        )
    if any(module.down_proj is None for module in modules):
        raise MoEEpConfigError("model has been distributed already; load it again to change that.")
    bootstrap = bootstrap or _default_bootstrap()
    kernels = [_kernel_for(m, options.get("top_k") or _top_k(m.config), options) for m in modules]
    model.set_experts_implementation(NAME)
    piece = max_tokens_per_rank if bootstrap.world_size == 1 else None
    for module, kernel in zip(modules, kernels, strict=True):
        module._moe_ep = None
        layer = _build(module, kernel, bootstrap, max_tokens_per_rank, device)
        module._moe_ep = _Served(layer, piece, None)
        for name, _ in list(module.named_parameters(recurse=False)):
            setattr(module, name, None)
    return [module._moe_ep.layer for module in modules]


def _serve_alone(module: Any, top_k: int) -> _Served:
    """A layer with a copy of the module's weights, made anew if they have moved or changed."""
    if torch.compiler.is_compiling():
        raise MoEEpConfigError("Call the model once, or distribute_experts, before compiling it.")
    source = [top_k, *map(_identity, module._parameters.values())]
    served: _Served | None = getattr(module, "_moe_ep", None)
    if served is None or served.source != source:
        served = module._moe_ep = None  # The old copy goes first.
        kernel = _kernel_for(module, top_k, {})
        layer = _build(module, kernel, BootstrapConfig(1, 0), _MAX_TOKENS, None)
        served = module._moe_ep = _Served(layer, _MAX_TOKENS, source)
    return served


def _identity(tensor: torch.Tensor | None) -> tuple[int, int] | None:
    if tensor is None:
        return None
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _default_bootstrap() -> BootstrapConfig:
    if has_process_group():
        return BootstrapConfig(torch.distributed.get_world_size(), torch.distributed.get_rank())
    launcher = detect_launcher()
    return BootstrapConfig(*((launcher.world_size, launcher.rank) if launcher else (1, 0)))


def _top_k(config: Any) -> int:
    for name in TOP_K_KEYS:
        if isinstance(value := getattr(config, name, None), int):
            return value
    raise MoEEpConfigError(f"The model's config has none of {TOP_K_KEYS}; pass top_k.")


def _kernel_for(module: Any, top_k: int, options: dict[str, Any]) -> AutoMegaMoeConfig:
    width = getattr(module, "intermediate_dim", None) if _is_packed(module) else None
    width = width or module.down_proj.shape[1 if module.is_transposed else 2]
    return replace(AutoMegaMoeConfig(width, top_k), **_activation_of(module) | options)


def _is_packed(module: Any) -> bool:
    return not module.down_proj.is_floating_point()


def _activation_of(module: Any) -> dict[str, Any]:
    """Tries the module's own function, since configs misname it and clamps live only in code."""
    magnitudes = torch.logspace(-1, 3, 16, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    x = torch.cartesian_prod(values, values)
    x = torch.cat([x, x.flip(0, 1) / 3], dim=1)  # Rows of four, which tell the orders apart.
    found = (module._apply_gate if module.has_gate else module.act_fn)(x.clone())

    limits = (getattr(module, name, None) for name in _CLAMP_FIELDS)
    clamps = [None, *(float(v) for v in limits if isinstance(v, int | float) and 0 < v < math.inf)]
    for (name, function), order, clamp in itertools.product(ACTIVATIONS.items(), _ORDERS, clamps):
        if (name == "relu2") == module.has_gate or (name == "swiglu_oai" and clamp is None):
            continue
        gate, up = _ORDERS[order](x) if module.has_gate else (x, x)
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        if torch.allclose(found, function(gate, up), rtol=1e-5, atol=1e-5):
            return {"activation": name, "w13_order": order, "clamp": clamp}
    raise MoEEpConfigError(
        f"{type(module).__name__} has an activation that is none of {', '.join(ACTIVATIONS)}, "
        "with or without a clamp; choose another experts_implementation for this model."
    )


def _pack_of(module: Any) -> MoEWeightPack:
    """Views of all the module's experts."""
    tensors = {}
    for ours, theirs in (
        ("w13", "gate_up_proj" if module.has_gate else "up_proj"),
        ("w2", "down_proj"),
    ):
        matrix = getattr(module, theirs).detach()
        tensors[ours] = matrix.mT if module.is_transposed else matrix
        if module.has_bias:
            tensors[f"{ours}_bias"] = getattr(module, f"{theirs}_bias").detach()
        if (scale := getattr(module, f"{theirs}_scale_inv", None)) is not None:
            scale = scale.detach() if _is_packed(module) else scale.detach().float()
            whole = module.block_size is None and not _is_packed(module)
            tensors[f"{ours}_scale"] = scale.flatten(1).squeeze(1) if whole else scale
    return MoEWeightPack(**tensors)


def _build(
    module: Any, kernel: AutoMegaMoeConfig, bootstrap: BootstrapConfig, max_tokens: int, device: Any
) -> MoEEpMegaLayer:
    pack = _pack_of(module)
    if pack.w2.dtype in (torch.float16, torch.float32):
        warn_caller(
            f"The experts are {pack.w2.dtype}, but moe_ep computes in bfloat16; "
            "load the model with dtype=torch.bfloat16 to avoid this warning."
        )
    num_experts, hidden_size = pack.w2.shape[:2]
    count = num_experts // bootstrap.world_size

    def share(tensor: Tensor) -> Tensor:
        mine = tensor[bootstrap.rank * count : (bootstrap.rank + 1) * count]
        return mine.to(device, torch.bfloat16 if mine.dtype == torch.float16 else None)

    named = {field.name: getattr(pack, field.name) for field in fields(pack)}
    mine = MoEWeightPack(**{name: share(x) for name, x in named.items() if x is not None})
    fleet_params = FleetParams(num_experts, max_tokens, hidden_size)
    return MoEEpMegaLayer(bootstrap, fleet_params, mine, MegaConfig(kernel))
