"""Sees to it that a model which accepts our name calls us. transformers does not check that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import wraps
from typing import Any

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.transformers.families import adopt, config_of, require_stock_experts
from moe_ep.integrations.transformers.forward import NAME, refusal
from moe_ep.integrations.transformers.routing import adopt_router

_HOLDS_EXPERTS = re.compile(r"((?<!Shared)Experts|MoE)$")


def check_models_of(base: Any) -> None:
    """Adds the checks to each way in which a `PreTrainedModel` takes `experts_implementation`."""
    post_init, set_implementation = base.post_init, base.set_experts_implementation
    from_pretrained, from_config = base.from_pretrained.__func__, base._from_config.__func__

    @wraps(post_init)
    def checked_post_init(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if _asks_for_us(model):  # It may be only a part, such as a vision tower.
            _experts_in(model, only_asking=True)
        return post_init(model, *arguments, **keywords)

    @wraps(from_config)
    def checked_from_config(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        model = from_config(kind, *arguments, **keywords)
        if keywords.get("experts_implementation") == NAME:
            experts_of(model)
        return model

    @wraps(from_pretrained)
    def checked_from_pretrained(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        result = from_pretrained(kind, *arguments, **keywords)  # Quantisers swap modules.
        model = result[0] if isinstance(result, tuple) else result
        if _asks_for_us(model):
            experts_of(model, only_asking=True)
        else:
            _experts_in(model, only_asking=True)
        return result

    @wraps(set_implementation)
    def checked_set(model: Any, experts_implementation: Any) -> None:
        by_part = isinstance(experts_implementation, dict)
        names = experts_implementation.values() if by_part else [experts_implementation]
        if any(name != NAME for name in names) and is_distributed(model):
            raise refusal(f"experts_implementation={experts_implementation!r}")
        if experts_implementation == NAME:
            switch_on(model, experts_of(model))
        else:
            set_implementation(model, experts_implementation)
            for module in model.modules():  # transformers passes over the families that we adopt.
                if (config := vars(module).get("_moe_ep_config")) is not None and not by_part:
                    config._experts_implementation_internal = experts_implementation
            _experts_in(model, only_asking=True)

    base.post_init, base.set_experts_implementation = checked_post_init, checked_set
    base.from_pretrained = classmethod(checked_from_pretrained)
    base._from_config = classmethod(checked_from_config)


def experts_of(model: Any, *, only_asking: bool = False) -> list[Any]:
    """The model's experts modules. Refuses a model that has none, or any that we cannot serve."""
    if not (modules := _experts_in(model, only_asking)):
        raise MoEEpConfigError(
            f"model is a {type(model).__name__}, which has no experts that take "
            "experts_implementation; pass an MoE model that does, unquantised or in FP8."
        )
    return modules


def switch_on(model: Any, modules: list[Any]) -> None:
    """Sets `experts_implementation` on the model's config, and on those that its experts follow."""
    for config in getattr(model, "config", None), *map(config_of, modules):
        if config is not None:
            config._experts_implementation_internal = NAME


def is_distributed(model: Any) -> bool:
    """Whether this rank lacks any of the model's experts as they were loaded."""
    served = (vars(module).get("_moe_ep") for module in model.modules())
    return any(each is not None and each.experts is not None for each in served)


def _asks_for_us(model: Any) -> bool:
    return getattr(model.config, "_experts_implementation", None) == NAME


def _experts_in(model: Any, only_asking: bool) -> list[Any]:
    """With `only_asking`, it passes over the sub-models that have another implementation."""
    parts = [
        (path, module, owner)
        for path, module, owner in _walk(type(model).__name__, model, None)
        if not only_asking or _asks_for_us(owner)
    ]
    for _, module, owner in parts:
        if owner is not None:
            adopt(module, owner.config)
            if (config := config_of(module._modules.get("experts"))) is not None:
                adopt_router(module, config)
    for path, module, _ in parts:
        require_stock_experts(module)
        holds = path.endswith(".experts") or _HOLDS_EXPERTS.search(type(module).__name__)
        if holds and all(config_of(inner) is None for inner in module.modules()):
            raise MoEEpConfigError(
                f"{path} is a {type(module).__name__}, which does not take experts_implementation, "
                "so moe_ep cannot serve it. Load a quantised model unquantised or in FP8; "
                "otherwise choose another experts_implementation."
            )
        is_replaced = getattr(model, "use_kernels", False) and hasattr(module, "kernel_layer_name")
        if is_replaced and hasattr(module, "experts"):
            raise MoEEpConfigError(
                f"use_kernels is True, which gives {path} a kernel that does not call its experts; "
                "leave it out, or choose another experts_implementation."
            )
    return list(dict.fromkeys(m for _, m, _ in parts if config_of(m) is not None))


def _walk(path: str, module: Any, owner: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each module, with its path and the nearest `PreTrainedModel` that it is part of."""
    owner = module if hasattr(type(module), "set_experts_implementation") else owner
    yield path, module, owner
    for name, child in module.named_children():
        yield from _walk(f"{path}.{name}", child, owner)
