"""The plug-in's options, and what it makes of SGLang's server arguments."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import (
    get_device,
    get_exec,
    get_lora,
    get_model,
    get_parallel,
    get_schedule,
    max_prefill_buffer_tokens,
    max_speculative_num_draft_tokens,
)

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import FORMATS_OF_VARYING_SIZE, SHARE_OF_TIMEOUT, UnservedError
from moe_ep.integrations.serving import check_engine_options, check_switches

OPTIONS = "MOE_EP_SGLANG_OPTIONS"
# For this back end, SGLang keeps the checkpoint's layout, and routes before it calls the experts.
RUNNER = "triton"

_SWITCHES = {"keep_host_copy": False, "fuse_block": True}
_MOST_REQUESTS = 4096  # SGLang's own bound, where --max-running-requests is left out.


@dataclass(frozen=True)
class Options:
    """What the user has put in MOE_EP_SGLANG_OPTIONS.

    Attributes:
        kernel: Fields of `AutoMegaMoeConfig`.
        keep_host_copy: Packed layers leave SGLang's parameters in host memory, to take updates.
        fuse_block: We also route a block that we know.
        max_tokens_per_rank: In place of the bound that SGLang's arguments give.
    """

    kernel: dict[str, Any]
    keep_host_copy: bool
    fuse_block: bool
    max_tokens_per_rank: int | None


def read_options() -> Options:
    text = os.environ.get(OPTIONS) or "{}"
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise MoEEpConfigError(f'{OPTIONS} is {text!r}; pass JSON, as in {{"timeout_s": 60}}.')
    check_engine_options(given, [*_SWITCHES, "max_tokens_per_rank"])
    switches = {name: given.pop(name, usual) for name, usual in _SWITCHES.items()}
    check_switches(switches)
    tokens = given.pop("max_tokens_per_rank", None)
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise MoEEpConfigError(f"max_tokens_per_rank is {tokens!r}; pass a positive integer.")
    return Options(given, max_tokens_per_rank=tokens, **switches)


def kernel_defaults() -> dict[str, Any]:
    return {
        "timeout_s": SHARE_OF_TIMEOUT * get_device().watchdog_timeout,
        "batch_invariant": get_exec().deterministic.enable_deterministic_inference,
    }


def dispatches() -> bool:
    """Whether tokens travel. Without an all-to-all back end, every rank has every token."""
    return not get_moe_a2a_backend().is_none()


def max_tokens_per_rank() -> int:
    """The most tokens in a forward pass of one rank, with the padding of its graphs."""
    schedule, parallel = get_schedule(), get_parallel()
    requests = (schedule.max_running_requests or 0) // parallel.attn_dp_size or _MOST_REQUESTS
    graphs = get_exec().graph.cuda_graph_config
    prefill = max_prefill_buffer_tokens() or schedule.max_prefill_tokens
    if not dispatches():  # A larger batch is split.
        return int(max(prefill * parallel.attn_dp_size, requests))
    decode = max(requests, graphs.decode.max_bs or 0) * (max_speculative_num_draft_tokens() or 1)
    return int(max(prefill, graphs.prefill.max_bs or 0, decode) + parallel.attn_tp_size - 1)


def require_settings(options: Options, weight_format: str, *, in_place: bool) -> None:
    """Refuses the server arguments that the plug-in does not serve."""
    execution, parallel, lora = get_exec(), get_parallel(), get_lora()
    moe, overlap, offload = execution.moe, execution.overlap, execution.offload
    runner, all_to_all = get_moe_runner_backend().value, get_moe_a2a_backend().value
    unsupported = {
        f"--moe-runner-backend {runner}": runner != RUNNER,
        f"--moe-a2a-backend {all_to_all}": all_to_all not in ("none", "deepep"),
        "--moe-a2a-backend deepep without chunked prefill or the option max_tokens_per_rank": (
            dispatches() and not (max_prefill_buffer_tokens() or options.max_tokens_per_rank)
        ),
        "LoRA": lora.enable_lora or lora.lora_paths,
        "--enable-two-batch-overlap": overlap.enable_two_batch_overlap,
        "--enable-single-batch-overlap": overlap.enable_single_batch_overlap,
        "--elastic-ep-backend": moe.elastic_ep_backend,
        "--enable-paged-experts": moe.enable_paged_experts,
        "--enable-waterfill": moe.enable_waterfill,
        "--kt-weight-path": moe.kt_weight_path,
        "--dwdp-size": parallel.dwdp_size > 1,
        "--enable-nvidia-megakernel": execution.kernel.enable_nvidia_megakernel,
        "offloading weights": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        "--weight-cache-mode": get_model().weight_cache_mode != "off",
    }
    if not in_place:
        held_as = options.kernel.get("weight_format") or weight_format
        unsupported |= {
            "loading weights that are to be packed during start-up": (
                get_model().is_startup_weight_load_overlap
            ),
            # The balancer would try to send the host's copy between GPUs.
            "--enable-eplb with keep_host_copy": moe.enable_eplb and options.keep_host_copy,
            "--enable-eplb with spare_slots": moe.enable_eplb and options.kernel.get("spare_slots"),
            f"--enable-eplb with {held_as} weights, whose size depends on their values,": (
                moe.enable_eplb and held_as in FORMATS_OF_VARYING_SIZE
            ),
        }
    for feature, is_asked in unsupported.items():
        if is_asked:
            raise UnservedError(f"{feature} is not available")
