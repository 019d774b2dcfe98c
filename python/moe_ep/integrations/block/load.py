"""Reads one rank's part of a block."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from moe_ep import _core
from moe_ep.algo_knobs import AlgoKnob
from moe_ep.backends.mega.packed import telling_peers
from moe_ep.checkpoint.experts import check_load_options, load_experts, usable_device
from moe_ep.checkpoint.families import find_family
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.layouts import config_layer, find_block
from moe_ep.checkpoint.model_config import read_model_config
from moe_ep.checkpoint.quantization import Quantization
from moe_ep.checkpoint.routers import read_rule
from moe_ep.checkpoint.settings import Settings
from moe_ep.config import BootstrapConfig, require_integer, require_type
from moe_ep.core.bootstrap_utils import default_bootstrap
from moe_ep.core.torch_support import require_torch, torch
from moe_ep.errors import MoEEpConfigError

if TYPE_CHECKING:
    from moe_ep.integrations.block.module import MoEBlock


def load_block(
    model: str | os.PathLike[str],
    layer: int,
    bootstrap: BootstrapConfig | None = None,
    *,
    max_tokens_per_rank: int = 8192,
    device: Any = None,
    mtp: bool = False,
    ignore_keys: Collection[str] = (),
    fleet_knobs: Iterable[AlgoKnob] = (),
    **options: Any,
) -> MoEBlock:
    """One layer's router, shared experts and this rank's share of its routed experts. Collective.

    Args:
        model: A folder or a Hugging Face hub id, with config.json and safetensors files.
        layer: The layer's number in the tensors' names.
        bootstrap: By default the ranks of torch's default group, else the launcher's, else one.
        max_tokens_per_rank: The most tokens in one call of a rank.
        device: By default the bootstrap's, else "cuda" if there is a GPU, else the CPU. Under a
            launcher, "cuda" is the local rank's GPU.
        mtp: `layer` counts the layers of the multi-token prediction head.
        ignore_keys: Unknown settings of the router or the quantiser that change nothing.
        fleet_knobs: For the routed experts' layer.
        options: Fields of `AutoMegaMoeConfig`, for the routed experts.

    Raises:
        MoEEpConfigError: As `load_experts` does, and for a family, a router's setting or a tensor
            of the block that is not known. The other ranks then raise too.
    """
    require_torch("load_block")  # These modules need it, and the package does not.
    from moe_ep.checkpoint.block_parts import PartReader
    from moe_ep.integrations.block.build import build_block
    from moe_ep.integrations.serving import check_options

    bootstrap = default_bootstrap() if bootstrap is None else bootstrap
    require_type("bootstrap", bootstrap, BootstrapConfig)
    with telling_peers(bootstrap, SimpleNamespace(**options)):
        require_integer("layer", layer, 0)
        check_options(options)
        check_load_options(mtp, None, None, ignore_keys)
        target, checkpoint = _choose_device(bootstrap, device), Checkpoint(model)
        number = config_layer(checkpoint, layer, mtp)
        settings = Settings(checkpoint, number)
        # The config comes first, so that a refusal costs no shard's download.
        find_family(settings)
        rule, config = read_rule(settings, ignore_keys), read_model_config(checkpoint, number)
        if config.apply_weight_on_input and rule.scale != 1:
            raise checkpoint.error(
                f"it weights its experts' input, and scales their output by {rule.scale}. Build a "
                "layer from load_experts, and scale its result."
            )
        Quantization(checkpoint, quantized=False, ignored=ignore_keys)
        sizes, kernel = config.fleet_params(max_tokens_per_rank), config.megakernel(**options)
        _core.validate_config(sizes, replace(kernel, w13_order="gate_up"), bootstrap.world_size)
        reader = PartReader(checkpoint, settings, find_block(checkpoint, layer, mtp), target)
        parts = reader.read(rule, replace(config, top_k=kernel.top_k), ignore_keys)
        place = bootstrap.rank, bootstrap.world_size, target
        pack = load_experts(checkpoint, layer, *place, mtp=mtp, ignore_keys=ignore_keys)
    return build_block(rule, parts, pack, bootstrap, sizes, kernel, fleet_knobs)


def _choose_device(bootstrap: BootstrapConfig, device: Any) -> Any:
    if device is None and bootstrap.device is None:
        on_threads = isinstance(bootstrap.tcp_store, _core.Bootstrap)  # run_ranks names any GPU.
        device = "cuda" if not on_threads and torch.cuda.is_available() else "cpu"
    elif bootstrap.device is not None and (device is None or str(device) == "cuda"):
        device = int(bootstrap.device)
    target = usable_device(device)
    elsewhere = target.type == "cuda" and bootstrap.device not in (None, target.index)
    if elsewhere or target.type not in ("cpu", "cuda"):
        raise MoEEpConfigError(
            f'device is {device!r}, and the bootstrap\'s is {bootstrap.device}; pass "cpu" or this '
            "rank's GPU, or leave it out."
        )
    return target
