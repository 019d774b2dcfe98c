"""Where the plug-in meets vLLM: as it builds experts, loads a model, and finishes a step."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakSet

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import direct

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import UnservedError, summarize
from moe_ep.integrations.vllm.method import Serving, take_over
from moe_ep.integrations.vllm.reloads import Guard, guard_of, install_guards
from moe_ep.integrations.vllm.routing import fuse_blocks
from moe_ep.integrations.vllm.settings import read_options

_logger = init_logger(f"vllm.{__name__}")

_methods: WeakSet[Serving] = WeakSet()


@cache
def install() -> None:
    """vLLM's `register_oot` replaces a class by its exact name, so it would miss every subclass."""
    build, refusal = RoutedExperts.__init__, direct._module_refusal
    create, load = BaseModelLoader.create_model, BaseModelLoader.load_model

    @wraps(build)
    def build_served(experts: Any, *arguments: Any, **keywords: Any) -> None:
        choose = experts._get_quant_method
        vars(experts)["_get_quant_method"] = lambda *a, **k: _serve(
            partial(choose, *a, **k), experts
        )
        build(experts, *arguments, **keywords)
        del vars(experts)["_get_quant_method"]

    @wraps(create)
    def create_fused(loader: Any, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        model = create(loader, vllm_config, *arguments, **keywords)
        if read_options(vllm_config).fuse_block:
            fuse_blocks(model, vllm_config)
        if _methods_in(model):
            Guard(model)
        return model

    @wraps(load)
    def load_and_report(
        loader: Any, vllm_config: Any, model_config: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        model = load(loader, vllm_config, model_config, *arguments, **keywords)
        _report(model, vllm_config, model_config)
        if guard := guard_of(model):
            guard.accept(model_config)
        return model

    @wraps(refusal)
    def reason_to_reload_by_layer(model: Any) -> Any:
        """vLLM's other way writes into the parameters, which a packed layer has emptied."""
        is_packed = any(not method.in_place for method in _methods_in(model))
        return "moe_ep's packed experts" if is_packed else refusal(model)

    RoutedExperts.__init__, BaseModelLoader.load_model = build_served, load_and_report
    BaseModelLoader.create_model, direct._module_refusal = create_fused, reason_to_reload_by_layer
    install_guards()
    # vLLM keys its cache of compiled graphs on the variables that it knows. A graph differs if the
    # plug-in is on, and with each shared expert that we run.
    envs.environment_variables["MOE_EP_VLLM"] = lambda: str(
        1 + sum(method.shared is not None for method in list(_methods))
    )


@cache
def _poll_before_answering() -> None:
    """`get_output` waits for the step, so a step that failed raises and yields no token."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

    for kind in AsyncOutput, AsyncPoolingOutput:
        kind.get_output = _polling(kind.get_output)


def _polling(get_output: Any) -> Any:
    @wraps(get_output)
    def get_and_poll(step: Any) -> Any:
        output = get_output(step)
        for method in list(_methods):
            if method.layer is not None:
                method.layer.raise_recorded_errors()
        return output

    return get_and_poll


def _serve(choose: Callable[[], Any], experts: Any) -> Any:
    config = get_current_vllm_config()
    options = read_options(config)
    try:
        method, failure = choose(), None
    except (NotImplementedError, ValueError) as error:
        method, failure = _without_a_kernel(choose), error
    try:
        method = take_over(method, experts, config, options)
    except UnservedError as reason:
        if not options.leave_to_vllm:
            raise _refusal(experts.layer_name, str(reason)) from None
        if failure is not None:
            raise failure from None
        experts.moe_ep_reason = str(reason)
    else:
        _methods.add(method)
        _poll_before_answering()
    return method


def _without_a_kernel(choose: Callable[[], Any]) -> Any:
    """vLLM's methods fail if none of its own kernels takes the layer, and we need none of them."""
    selectors = [
        (module, name, selector)
        for path, module in list(sys.modules.items())
        if path.startswith("vllm.model_executor.layers.") and ".oracle." not in path
        for name, selector in vars(module).items()
        if re.fullmatch(r"select_\w+_moe_backend", name)
    ]
    for module, name, _ in selectors:
        setattr(module, name, lambda *_, **__: (None, None))
    try:
        return choose()
    finally:
        for module, name, selector in selectors:
            setattr(module, name, selector)


def _refusal(what: str, reason: str) -> MoEEpConfigError:
    return MoEEpConfigError(
        f"moe_ep cannot serve {what}: {reason}. Change that, unset MOE_EP_VLLM, or give such "
        """layers to vLLM with --additional-config '{"moe_ep": {"leave_to_vllm": true}}'."""
    )


def _methods_in(model: Any) -> list[Serving]:
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    return [method for method in methods if isinstance(method, Serving)]


def _report(model: Any, config: Any, model_config: Any) -> None:
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    # A stage of a pipeline, or a draft model, may hold only dense layers.
    is_whole = (
        model_config is config.model_config and config.parallel_config.pipeline_parallel_size == 1
    )
    leaves = read_options(config).leave_to_vllm
    if not leaves and not layers and is_whole and model_config.is_moe:
        raise _refusal(type(model).__name__, "it runs its experts without vLLM's RoutedExperts")
    clauses = summarize("vLLM", _methods_in(model), len(layers))
    left = Counter(each.moe_ep_reason for each in layers if hasattr(each, "moe_ep_reason"))
    clauses += [f"{count} left to vLLM, as {reason}" for reason, count in left.items()]
    _logger.info("%s.", "; ".join(clauses))
