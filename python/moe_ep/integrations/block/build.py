"""Builds one rank's part of a block from its tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch

from moe_ep import _core
from moe_ep.algo_knobs import AlgoKnob, FleetAlgoKnobTopologyCapacity, list_knobs
from moe_ep.backends.mega.packed import telling_peers
from moe_ep.checkpoint.block_parts import BlockParts
from moe_ep.checkpoint.routers import BlockRule
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.validation.weights import settle
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.block.module import MoEBlock
from moe_ep.integrations.block.router import Router
from moe_ep.integrations.graphs import WatchedLayer
from moe_ep.modes.config import MegaConfig
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.options import AutoMegaMoeConfig
from moe_ep.weights import MoEWeightPack


def build_block(
    rule: BlockRule,
    parts: BlockParts,
    pack: MoEWeightPack,
    bootstrap: BootstrapConfig,
    sizes: FleetParams,
    kernel: AutoMegaMoeConfig,
    fleet_knobs: Iterable[AlgoKnob] = (),
) -> MoEBlock:
    """`pack`, `sizes` and `kernel` are those of the routed experts. Collective."""
    slots = 0
    with telling_peers(bootstrap, kernel):
        knobs = list_knobs(fleet_knobs)
        if parts.shared and not parts.latent:
            capacities = (k.n for k in knobs if isinstance(k, FleetAlgoKnobTopologyCapacity))
            place = bootstrap.rank, bootstrap.world_size, next(capacities, None)
            options = settle(kernel, pack)
            slots = _core.shared_expert_slots(*place, sizes, pack, options, parts.shared)
        router, apart = Router(rule, parts, kernel, slots), None
        if parts.shared and not slots:
            apart = _shared_layer(parts.shared, bootstrap, sizes, kernel)
    config = MegaConfig(kernel, shared_expert=parts.shared if slots else None)
    experts = WatchedLayer(bootstrap, sizes, pack, config, fleet_knobs=knobs)
    experts.launch_early(True)
    averages = rule.combine == "average" and parts.shared is not None
    fixed = parts.latent, averages, bootstrap.stream, _fingerprint(parts)
    return MoEBlock(router, experts, apart, *fixed)


def _fingerprint(parts: BlockParts) -> bytes:
    """Of the tensors that no update changes."""
    fixed = parts.router, parts.logit_bias, parts.correction_bias, parts.shared_gate, parts.table
    digest = hashlib.sha256()
    for tensor in (*fixed, *(parts.latent or ())):
        if tensor is not None:
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.digest()


def _shared_layer(
    pack: MoEWeightPack, bootstrap: BootstrapConfig, routed: FleetParams, like: AutoMegaMoeConfig
) -> MoEEpMegaLayer:
    """A lone rank with one expert. No option rounds it further than its checkpoint does."""
    assert pack.formula is not None
    width = pack.w13.shape[1] // (1 if pack.formula.activation == "relu2" else 2)
    kernel = AutoMegaMoeConfig(
        width,
        1,
        batch_invariant=like.batch_invariant,
        max_sms=like.max_sms,
        timeout_s=like.timeout_s,
    )
    sizes = FleetParams(1, routed.max_tokens_per_rank, pack.w2.shape[1])
    alone = BootstrapConfig(1, 0, bootstrap.stream, device=bootstrap.device)
    try:
        return MoEEpMegaLayer(alone, sizes, pack, MegaConfig(kernel))
    except MoEEpConfigError as error:
        raise type(error)(f"The shared expert: {error}") from error
