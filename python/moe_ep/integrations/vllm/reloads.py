"""Keeps a bad reload from harming a served model.

vLLM reloads packed experts layer by layer, into new tensors of zeros. By itself it neither checks
that the checkpoint filled them, nor puts the old ones back after an error.
"""

from __future__ import annotations

from collections import defaultdict
from functools import wraps
from typing import Any

from vllm.model_executor.model_loader.reload import layerwise, lifecycle

from moe_ep.errors import MoEEpConfigError


def require_all_loaded(experts: Any, *, is_gated: bool, loads_scales: bool) -> None:
    """Refuses a reload that has left out any of this rank's experts' weights or scales."""
    info = layerwise.get_layerwise_info(experts)
    if info.kernel_tensors is None or not info.loaded_weights:
        return  # These were not loaded layer by layer.
    loaded: dict[tuple[str, Any], set[int]] = defaultdict(set)
    whole = set()
    for name, call in info.loaded_weights:
        expert = call.arguments.get("expert_id")
        if expert is None or call.arguments["loaded_weight"].dim() == 3:
            whole.add(name)
        else:
            local = experts._map_global_expert_id_to_local_expert_id(expert)
            loaded[name, call.arguments["shard_id"]].add(local)
    ends = ("weight", "weight_packed")
    scales = ("weight_scale", "weight_scale_inv", "weight_scale_2", "scales")
    for name, parameter in experts.named_parameters(recurse=False):
        if name in whole or not name.endswith(ends + scales if loads_scales else ends):
            continue
        for shard in ("w2",) if name.startswith("w2_") else ("w1", "w3") if is_gated else ("w1",):
            if missing := set(range(len(parameter))) - loaded[name, shard]:
                raise MoEEpConfigError(
                    f"The reload lacks {name} ({shard}) for {len(missing)} of the "
                    f"{len(parameter)} experts in {experts.layer_name}, which keeps its old ones. "
                    "Reload all of a layer's experts, in the format that the engine started with."
                )


def restoring(reload: Any) -> Any:
    """After an error, the layers that were not yet reloaded get their tensors back."""

    @wraps(reload)
    def reload_or_restore(vllm_config: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            reload(vllm_config, model, *arguments, **keywords)
        except Exception:
            for layer in model.modules():
                info = layerwise.get_layerwise_info(layer)
                if info.kernel_tensors is not None:
                    layerwise._place_kernel_tensors(layer, info)
                    info.reset()
            layerwise.LOADING_LAYERS.clear()
            lifecycle._weight_update_active = False
            raise

    return reload_or_restore
