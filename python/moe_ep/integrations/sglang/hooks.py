"""Where the plug-in meets SGLang: as it reads its arguments, builds and loads a model, and answers.

SGLang's `HookRegistry` would only log a hook that it cannot apply, so these are applied directly.
"""

from __future__ import annotations

import logging
import sys
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

from sglang.srt.arg_groups.choices import add_mxfp8_moe_runner_backend_choices
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.eplb import expert_distribution
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_moe
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPBuffer
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.model_executor import model_runner
from sglang.srt.runtime_context import get_exec, get_parallel

from moe_ep.integrations.engines import summarize
from moe_ep.integrations.sglang.method import Serving
from moe_ep.integrations.sglang.routing import fuse_blocks
from moe_ep.integrations.sglang.settings import RUNNER, read_options
from moe_ep.integrations.sglang.support import require_model
from moe_ep.integrations.sglang.updates import install_guards, start_guarding

_logger = logging.getLogger(f"sglang.{__name__}")

_methods: WeakSet[Serving] = WeakSet()


@cache
def install() -> None:
    read_options()  # A mistake in them stops the launcher, before any rank starts.
    build = fused_moe.FusedMoE.__init__
    load = model_runner.load_model_with_memory_saver
    answer = SchedulerOutputStreamer.stream_output
    counter = expert_distribution._SinglePassGatherer.init_new

    @wraps(build)
    def build_served(experts: Any, *arguments: Any, **keywords: Any) -> None:
        keywords["quant_method"] = Serving(keywords.get("quant_method"))
        build(experts, *arguments, **keywords)

    @wraps(load)
    def load_and_serve(**keywords: Any) -> Any:
        """The workspace lies outside the memory saver's region, whose contents it discards."""
        loaded = load(**keywords)
        is_whole = not keywords["is_draft_worker"] and get_parallel().pp_size == 1
        require_model(loaded.model, keywords["model_config"].hf_text_config, is_whole=is_whole)
        _serve(loaded.model)
        if not keywords["is_draft_worker"]:
            start_guarding(loaded.model)
        return loaded

    @wraps(answer)
    def poll_and_answer(*arguments: Any, **keywords: Any) -> Any:
        """SGLang has waited for the step, so a step that failed raises and yields no token."""
        for method in list(_methods):
            assert method.layer is not None
            method.layer.raise_recorded_errors()
        return answer(*arguments, **keywords)

    def count_at_the_router(*arguments: Any, **keywords: Any) -> Any:
        """EPLB would take its counts from DeepEP, which never runs."""
        moe = get_exec().moe
        if moe.moe_a2a_backend == "deepep" and moe.expert_distribution_recorder_mode != "per_token":
            return expert_distribution._SelectExpertsSinglePassGatherer(*arguments, **keywords)
        return counter(*arguments, **keywords)

    install_guards()
    register_resolution_hook("handle_mega_moe")(_choose_runner)
    fused_moe.FusedMoE.__init__ = build_served
    fused_moe.create_moe_dispatcher = _dispatcher
    _replace_everywhere(get_moe_impl_class, lambda *_, **__: fused_moe.FusedMoE)
    DeepEPBuffer.clean_buffer = staticmethod(lambda: None)  # Graphs call it, and there is none.
    # Before Blackwell, its NVFP4 method insists on Marlin, for which it loads the same layout.
    modelopt_quant.get_moe_runner_backend = lambda: MoeRunnerBackend.MARLIN
    # Triton's kernels lack some formats that ours have, and SGLang's loaders are the same.
    CompressedTensorsConfig._is_wna16_triton_moe_supported = lambda *_: True
    add_mxfp8_moe_runner_backend_choices([RUNNER])
    model_runner.load_model_with_memory_saver = load_and_serve
    expert_distribution._SinglePassGatherer.init_new = staticmethod(count_at_the_router)
    SchedulerOutputStreamer.stream_output = poll_and_answer


def _replace_everywhere(function: Any, replacement: Any) -> None:
    """Models import it by name, and some may have done so already."""
    name = function.__name__
    for path, module in list(sys.modules.items()):
        if path.startswith("sglang.") and vars(module).get(name) is function:
            setattr(module, name, replacement)


def _choose_runner(server_args: Any, previous: Any) -> None:
    """For "auto", SGLang would choose by model and GPU, and most choices change the layout."""
    previous(server_args)
    if server_args.moe_runner_backend == "auto":
        declare_resolution(server_args, "moe_ep", moe_runner_backend=RUNNER)


def _dispatcher(config: Any, quant_method: Serving) -> Any:
    """It moves no token. Where tokens travel, the layer sends them, and needs their global ids."""
    dispatcher = StandardDispatcher(config)
    dispatcher.skip_local_expert_mapping = quant_method.travels
    return dispatcher


def _serve(model: Any) -> None:
    layers = [module for module in model.modules() if isinstance(module, fused_moe.FusedMoE)]
    methods = [experts.quant_method for experts in layers]
    for method, experts in zip(methods, layers, strict=True):
        method.build(experts)
        _methods.add(method)
    if read_options().fuse_block:
        fuse_blocks(model)
    clauses = summarize("SGLang", methods, len(layers))
    if any(method.travels for method in methods):
        clauses.append("it sends their tokens in place of DeepEP")
    _logger.info("%s.", "; ".join(clauses))
