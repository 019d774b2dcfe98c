"""Spreads a model's experts over ranks, and keeps it from being saved without them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch

from moe_ep.backends.mega.packed import telling_peers
from moe_ep.checkpoint.model_config import TOP_K_KEYS
from moe_ep.config import BootstrapConfig, require_type
from moe_ep.core.bootstrap_utils import default_bootstrap
from moe_ep.core.launcher import resolve_device
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.serving import asks_to_own, check_options
from moe_ep.integrations.transformers.agreement import digests_of, require_same
from moe_ep.integrations.transformers.families import config_of
from moe_ep.integrations.transformers.formula import formula_of
from moe_ep.integrations.transformers.forward import MAX_TOKENS, Served, own_tensors, refusal
from moe_ep.integrations.transformers.models import experts_of, is_distributed, switch_on
from moe_ep.integrations.transformers.share import ExpertShare
from moe_ep.integrations.transformers.weights import Tensors, is_microscaled, names_in, pack_of
from moe_ep.modes.mega_layer import MoEEpMegaLayer


def distribute_experts(
    model: Any,
    bootstrap: BootstrapConfig | None = None,
    *,
    device: Any = None,
    max_tokens_per_rank: int = MAX_TOKENS,
    compare_weights: bool = True,
    **options: Any,
) -> list[MoEEpMegaLayer]:
    """Leaves each rank its share of the model's experts, and sends tokens to the ranks with theirs.

    Collective, as every later forward is. Each rank has loaded the whole model, and runs its own
    batches. Whole weights can still be loaded into the model, but it cannot be saved. If this
    function raises, the model has all its weights as before.

    Args:
        model: A transformers model whose experts take `experts_implementation`.
        bootstrap: By default the ranks of torch's default group, else the launcher's, else one.
        device: Where the experts run; by default where their weights are.
        max_tokens_per_rank: The most tokens in one forward of a rank. One rank alone has no limit.
        compare_weights: Whether to refuse ranks whose experts differ in a sample of their values.
        options: Fields of `AutoMegaMoeConfig`, such as `weight_format`.

    Returns:
        This rank's layers, in the model's order, for `check`, `describe` and `resynchronize`.
    """
    bootstrap = bootstrap or default_bootstrap()
    require_type("bootstrap", bootstrap, BootstrapConfig)
    with telling_peers(bootstrap, SimpleNamespace(**options)):
        modules = _checked_experts(model, options)
        compares = compare_weights and bootstrap.world_size > 1
        digests = digests_of(model, modules) if compares else None
    if digests is not None:
        require_same(digests, bootstrap, options)
    planned = []
    for module in modules:
        with telling_peers(bootstrap, SimpleNamespace(**options)):
            served, tensors = _plan(module, bootstrap, device, max_tokens_per_rank, options)
            top_k = options.get("top_k") or _top_k(config_of(module))
        served.build(module, tensors, top_k, bootstrap)
        if served.owns_weights:
            tensors = {name: tensor[:0].clone() for name, tensor in tensors.items()}
        planned.append((served, tensors))
    # Every rank has every layer now. Only from here on does the model change.
    _guard_models()
    for module, (served, tensors) in zip(modules, planned, strict=True):
        _hand_over(module, served, tensors)
    switch_on(model, modules)
    return [served.layer for served, _ in planned if served.layer is not None]


def _checked_experts(model: Any, options: dict[str, Any]) -> list[Any]:
    check_options(options)
    modules = experts_of(model)
    if is_distributed(model):
        raise MoEEpConfigError("model has been distributed already; load it again to change that.")
    for module in modules:
        for name in names_in(module).values():
            if name not in module._parameters:
                raise MoEEpConfigError(
                    f"{type(module).__name__}.{name} is parametrised or wrapped, so it cannot be "
                    "distributed; merge or remove that first."
                )
        own_tensors(module, _parameters(module), None)
        formula_of(module)
        if "forward" in vars(module):
            raise MoEEpConfigError(
                f"{type(module).__name__}.forward is wrapped, as by a device_map or a parallel "
                "plan; load the model on one device without them."
            )
    return modules


def _plan(
    module: Any, bootstrap: BootstrapConfig, device: Any, max_tokens: int, options: dict[str, Any]
) -> tuple[Served, Tensors]:
    """What the module will hold, and this rank's experts on their device."""
    whole, ranks = _parameters(module), bootstrap.world_size
    count, rest = divmod(len(whole["w2"]), ranks)
    if rest:
        raise MoEEpConfigError(
            f"world_size is {ranks}, which does not divide the model's {len(whole['w2'])} experts; "
            "choose a number of ranks that does."
        )
    owns = asks_to_own(options) or is_microscaled(module, whole)
    mine = range(bootstrap.rank * count, (bootstrap.rank + 1) * count)
    served = Served(max_tokens, options, ranks, mine if owns or ranks > 1 else None, owns)
    if device is None and bootstrap.device is not None and whole["w2"].is_cuda:
        device = bootstrap.device
    target = whole["w2"].device if device is None else resolve_device(device)
    return served, {  # A view would keep all the experts alive.
        name: tensor.detach().to(target, copy=ranks > 1 and not owns)
        for name, tensor in own_tensors(module, whole, served.experts).items()
    }


def _hand_over(module: Any, served: Served, tensors: Tensors) -> None:
    module._moe_ep = served
    for ours, theirs in names_in(module).items():
        old = module._parameters[theirs]
        if served.experts is None:
            # LongCat's w13 has more rows than the layer reads.
            old.data = (tensors[ours] if len(tensors[ours]) == len(old) else old).to(tensors[ours])
        else:
            share = ExpertShare.of(tensors[ours], served.experts.start, len(old))
            module._parameters[theirs] = torch.nn.Parameter(share, requires_grad=False)
    if served.experts is not None:
        module.register_state_dict_pre_hook(_refuse_state_dict)
        module.register_load_state_dict_pre_hook(_before_loading)


def _parameters(module: Any) -> Tensors:
    return {ours: module._parameters[theirs] for ours, theirs in names_in(module).items()}


def _refuse_state_dict(*_: Any) -> None:
    raise refusal("state_dict")


def _before_loading(
    module: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Takes this rank's experts from `state`, which is torch's own shallow copy."""
    served, shares = module._moe_ep, _parameters(module)
    keys = {ours: prefix + theirs for ours, theirs in names_in(module).items()}
    given = {name: state[key] for name, key in keys.items() if key in state}
    if not given:
        return
    if served.owns_weights and len(given) < len(keys):
        raise MoEEpConfigError(
            f"state_dict lacks {', '.join(key for key in keys.values() if key not in state)}; "
            "converted experts change a module at a time, so pass all of the module's tensors."
        )
    for name, tensor in given.items():
        if getattr(tensor, "shape", None) != shares[name].shape:
            raise MoEEpConfigError(
                f"{keys[name]} has shape {list(getattr(tensor, 'shape', ()))}; pass all the "
                f"experts, {list(shares[name].shape)}, and each rank keeps its own."
            )
    if served.owns_weights:
        rank = served.experts.start // len(served.experts)
        ids = [expert for expert in served.layer.placement[rank].tolist() if expert >= 0]
        mine = {  # `rebalance` may have changed them.
            name: _pick(tensor, ids).to(shares[name].device)
            for name, tensor in own_tensors(module, given, None).items()
        }
        pack = served.labelled(module, pack_of(module, mine, in_place=False))
        served.layer.update_weights(replace(pack, expert_ids=ids))
        state.update({keys[name]: shares[name] for name in given})
    elif metadata.get("assign_to_params_buffers"):  # Assigning would keep all the experts alive.
        with torch.no_grad():
            state.update({keys[name]: shares[name].copy_(x) for name, x in given.items()})


def _pick(tensor: torch.Tensor, ids: list[int]) -> torch.Tensor:
    """Torch does not index every 8-bit float."""
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return plain.detach()[ids].view(tensor.dtype)


@cache
def _guard_models() -> None:
    """These write a config, create a repository or empty a file before they ask for the weights."""
    from transformers import GenerationMixin, PreTrainedModel

    for name in "save_pretrained", "push_to_hub":
        setattr(PreTrainedModel, name, _refusing(getattr(PreTrainedModel, name)))
    GenerationMixin.generate = _checking(GenerationMixin.generate)  # type: ignore[method-assign]
    torch.save = torch.serialization.save = _refusing_shares(torch.save)


def _refusing_shares(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def refuse_or_save(obj: Any, *arguments: Any, **keywords: Any) -> Any:
        pending, seen = [obj], set()
        while pending:
            if id(item := pending.pop()) in seen:
                continue
            seen.add(id(item))
            is_module = isinstance(item, torch.nn.Module)
            if isinstance(item, ExpertShare) or (is_module and is_distributed(item)):
                raise refusal("torch.save")
            if isinstance(item, dict | list | tuple):
                pending += item.values() if isinstance(item, dict) else item
        return save(obj, *arguments, **keywords)

    return refuse_or_save


def _refusing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def refuse_or_call(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_distributed(model):
            raise refusal(method.__name__)
        return method(model, *arguments, **keywords)

    return refuse_or_call


def _checking(generate: Callable[..., Any]) -> Callable[..., Any]:
    """No later call would report a peer that fell silent during the last token."""

    @wraps(generate)
    def generate_and_check(model: Any, *arguments: Any, **keywords: Any) -> Any:
        result = generate(model, *arguments, **keywords)
        for module in model.modules():
            if (served := vars(module).get("_moe_ep")) is not None and served.world_size > 1:
                served.layer.check()
        return result

    return generate_and_check


def _top_k(config: Any) -> int:
    for name in TOP_K_KEYS:
        if isinstance(value := getattr(config, name, None), int):
            return value
    raise MoEEpConfigError(f"The model's config has none of {TOP_K_KEYS}; pass top_k.")
